"""The environment of a live scenario: its network, client and server processes, and packet capture."""

import asyncio
import re
import shutil
import socket
import subprocess
from collections.abc import Coroutine
from itertools import pairwise
from pathlib import Path
from typing import Any

from lab import network
from lab.network import CLIENTS, ROUTERS, SERVERS, TO_CLIENTS, TO_SERVERS, Node
from lab.scenario import CaptureSpec, LabError, ScenarioRandom

SNAP_LENGTH = 96  # Ethernet, IPv6 and a TCP header with the options of a SYN
MAX_PACKETS = 50_000
LOG_PATH = Path("/run/lab/log")  # stdout and stderr of every program

Actor = Coroutine[Any, Any, object]


class Testbed:
    """After `build_network`, the scenario's own sockets and `run` use the clients' namespace."""

    def __init__(self, rng: ScenarioRandom, capture: Path) -> None:
        self.rng = rng
        self.duration_seconds = rng.log_uniform_int(20, 70)
        self._capture = capture
        self._log = LOG_PATH.open("a", buffering=1)

    def build_network(
        self,
        clients: int = 1,
        servers: int = 1,
        *,
        span: int = 254,
        routers: int = 0,
        round_trip: float | None = None,
        ipv6: float = 0.15,
    ) -> None:
        """Build the network. The servers are among the `span` addresses of `address_block`.

        `ipv6` is the probability of IPv6. `round_trip` is in seconds, and is drawn at random if None.
        """
        rng = self.rng
        self.ip_version = version = 6 if rng.bernoulli(ipv6) else 4
        self.family = socket.AF_INET6 if version == 6 else socket.AF_INET
        self.round_trip = rng.choose(0, rng.log_uniform(0.001, 0.2)) if round_trip is None else round_trip
        loss = rng.choose(0, 0, rng.log_uniform(0.001, 0.03)) if self.round_trip else 0
        first = 256 * rng.randrange(256 - span // 256) + 1
        self.address_block = [str(SERVERS[version][first + offset]) for offset in range(span)]
        self.clients = [str(CLIENTS[version][host]) for host in rng.sample(range(1, rng.choose(1000, 65000)), clients)]
        self.servers = rng.sample(self.address_block, servers)
        self.server = self.servers[0]
        self.client_side, self.server_side = Node("clients", self.clients), Node("servers", self.servers)
        hops = [Node(f"router{hop}", [str(ROUTERS[version][hop + 1])]) for hop in range(routers)]
        chain = [self.client_side, *hops, self.server_side]

        mtu = rng.choose(1500, 1500, 1500, 1492, 1400)
        for client_end, server_end in pairwise(chain):
            if self.round_trip and server_end is self.server_side:
                network.join_by_relay(client_end, server_end, self.round_trip, loss, rng.random())
            else:
                network.join_directly(client_end, server_end, offloads=rng.bernoulli(0.15))
            client_end.configure_link(TO_SERVERS, server_end, SERVERS[version], mtu)
            server_end.configure_link(TO_CLIENTS, client_end, CLIENTS[version], mtu)
        self.server_side.run_ip_commands(f"route add blackhole {SERVERS[version]}")
        for hop in hops:
            hop.set_sysctls({"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1})
        for node in chain:
            node.set_sysctls(_draw_tcp_settings(rng))
            with node.use_namespace():
                network.require_isolation(node.links)
        self.client_side.enter()

        self._capture_point = rng.choose((self.client_side, TO_SERVERS), (self.server_side, TO_CLIENTS))
        self._conditions = (
            f"IPv{version}, round trip {self.round_trip * 1000:.0f} ms, loss {loss:.1%}, "
            f"seen at the {self._capture_point[0].name}"
        )

    def limit_bandwidth(self, bits_per_second: int) -> None:
        shaper = f"root tbf rate {bits_per_second} burst 16k latency 80ms".split()
        for node, link in (self.client_side, TO_SERVERS), (self.server_side, TO_CLIENTS):
            node.run_command("tc", "qdisc", "add", "dev", link, *shaper)

    def build_url(self, scheme: str, port: int, path: str = "") -> str:
        return f"{scheme}://{self.host}:{port}{path}"

    @property
    def host(self) -> str:
        return f"[{self.server}]" if self.ip_version == 6 else self.server

    async def start_daemon(self, port: int, *command: object) -> None:
        """Start a daemon in the servers' namespace, and wait until it listens on TCP `port`."""
        with self.server_side.use_namespace():
            daemon = subprocess.Popen(
                _resolve_command(command), stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log
            )
            probe = socket.socket(self.family)
        with probe:
            while probe.connect_ex((self.server, port)):
                if daemon.poll() is not None:
                    raise LabError(f"{command[0]} did not start: {_read_log_tail()}")
                await asyncio.sleep(0.2)

    async def run(self, *command: object, may_fail: bool = False, stdin: str = "") -> None:
        """Run a program in the clients' namespace, and wait for it to exit."""
        process = await asyncio.create_subprocess_exec(
            *_resolve_command(command), stdin=subprocess.PIPE, stdout=self._log, stderr=self._log
        )
        await process.communicate(stdin.encode())
        if process.returncode and not may_fail:
            raise LabError(f"{command[0]} exited with status {process.returncode}: {_read_log_tail()}")

    async def capture_traffic(self, *actors: Actor, warmup_seconds: float = 0) -> None:
        """Capture until `actors` finish, `duration_seconds` elapse or `MAX_PACKETS` are captured.

        The actors start `warmup_seconds` before the capture, so that it begins with connections in progress.
        """
        started = asyncio.Event()

        async def run_actors() -> None:
            if not warmup_seconds:
                await started.wait()
            await asyncio.gather(*actors)

        actors_task = asyncio.create_task(run_actors())
        await asyncio.sleep(warmup_seconds)
        node, link = self._capture_point
        options = f"-n -p -Z root -B 8192 -i {link} -s {SNAP_LENGTH} -c {MAX_PACKETS} -w".split()
        with node.use_namespace():
            tcpdump = subprocess.Popen(
                _resolve_command(("tcpdump", *options, self._capture)), stderr=subprocess.PIPE, text=True
            )
        assert tcpdump.stderr
        if "listening" not in (first_line := await asyncio.to_thread(tcpdump.stderr.readline)):
            raise LabError(first_line)
        started.set()
        tcpdump_exit = asyncio.create_task(asyncio.to_thread(tcpdump.stderr.read))
        await asyncio.wait(
            [actors_task, tcpdump_exit], timeout=self.duration_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        await asyncio.wait([tcpdump_exit], timeout=1.5)  # the kernel delivers packets to tcpdump up to 1 s late
        tcpdump.terminate()
        await tcpdump_exit
        if actors_task.done():
            actors_task.result()
        actors_task.cancel()

    def log(self, line: str) -> None:
        print(line, file=self._log)

    def require_logged(self, pattern: str, min_count: float) -> None:
        """Require `min_count` matches of `pattern` in the log, for events that headers do not show (failed logins)."""
        if (match_count := len(re.findall(pattern, LOG_PATH.read_text(errors="replace")))) < min_count:
            raise LabError(f"{pattern!r} was logged {match_count} times, expected {min_count:.0f}: {_read_log_tail()}")

    def build_spec(self, description: str, **minimums: float) -> CaptureSpec:
        """Return the spec of traffic from clients to servers. Long address lists are replaced by their network."""
        clients = self.clients if len(self.clients) <= 16 else [str(CLIENTS[self.ip_version])]
        servers = self.servers if len(self.servers) == 1 else [str(SERVERS[self.ip_version])]
        return CaptureSpec(f"{description}; {self._conditions}", clients, servers, minimums)


def _draw_tcp_settings(rng: ScenarioRandom) -> dict[str, object]:
    """Draw sysctls that differ between operating systems, so that a model cannot overfit to one TCP stack."""
    return {
        "ipv4/tcp_timestamps": rng.choose(1, 1, 0),
        "ipv4/tcp_window_scaling": rng.choose(1, 1, 1, 0),
        "ipv4/tcp_rmem": f"4096 {rng.choose(8192, 16384, 32768, 58400, 87380, 131072, 131072)} 6291456",
        "ipv4/tcp_syn_retries": rng.choose(2, 4, 6),
        "ipv4/tcp_synack_retries": rng.choose(2, 5),
        "ipv4/ip_local_port_range": rng.choose("32768 60999", "49152 65535"),
        "ipv4/icmp_ratelimit": rng.choose(1000, 1000, 0),
    }


def _resolve_command(command: tuple[object, ...]) -> list[str]:
    if not (program := shutil.which(str(command[0]))):
        raise LabError(f"{command[0]} is not installed: docs/lab.md lists the packages")
    return [program, *map(str, command[1:])]


def _read_log_tail() -> str:
    return LOG_PATH.read_text(errors="replace")[-600:].strip()
