"""An isolated chain of network namespaces: clients, optional routers, and servers."""

import ctypes
import fcntl
import json
import os
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_network
from pathlib import Path

from lab.relay import relay_frames
from lab.scenario import LabError

# Benchmarking (RFC 2544) and documentation (RFC 5737, RFC 3849) ranges, by IP version.
CLIENTS = {4: ip_network("198.18.0.0/16"), 6: ip_network("2001:db8:1::/48")}
SERVERS = {4: ip_network("198.19.0.0/16"), 6: ip_network("2001:db8:2::/48")}
ROUTERS = {4: ip_network("192.0.2.0/24"), 6: ip_network("2001:db8:3::/48")}
ON_LINK = [ip_network(network) for network in ("127.0.0.0/8", "224.0.0.0/4", "::1", "fe80::/64", "ff00::/8")]

# A node's interfaces are named for the end of the chain that they face.
TO_SERVERS, TO_CLIENTS = "to-servers", "to-clients"
MAC = {TO_SERVERS: "02:00:00:00:00:01", TO_CLIENTS: "02:00:00:00:00:02"}

CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
_libc = ctypes.CDLL(None, use_errno=True)


def run_command(*command: object, stdin: str = "") -> str:
    result = subprocess.run(
        [str(argument) for argument in command], input=stdin, capture_output=True, text=True, timeout=60
    )
    if result.returncode:
        raise LabError(f"{' '.join(result.args)}: {result.stderr.strip()}")
    return result.stdout


def require_isolation(links: set[str]) -> None:
    """Raise `LabError` if the current namespace has a link not in `links`, or a route outside the lab's ranges."""
    for link in json.loads(run_command("ip", "-json", "link")):
        if link["ifname"] not in {"lo", *links}:
            raise LabError(f"not isolated: unexpected interface {link['ifname']}")
    allowed = [*CLIENTS.values(), *SERVERS.values(), *ROUTERS.values(), *ON_LINK]
    for route in json.loads(run_command("ip", "-json", "route", "show", "table", "all")):
        destination = ip_network(route["dst"].replace("default", "0.0.0.0/0"))
        if not any(destination[0] in network and destination[-1] in network for network in allowed):
            raise LabError(f"not isolated: there is a route to {route['dst']}")


class Node:
    """A network namespace with its `addresses`. The first is its default source and its neighbors' gateway."""

    def __init__(self, name: str, addresses: list[str]) -> None:
        self.name = name
        self.addresses = addresses
        self.links: set[str] = set()
        run_command("ip", "netns", "add", name)
        self.run_ip_commands("link set lo up")

    def enter(self) -> None:
        _set_namespace(os.open(f"/run/netns/{self.name}", os.O_RDONLY))

    @contextmanager
    def use_namespace(self) -> Iterator[None]:
        """Create sockets and processes in this namespace. Never `await` in the block: all tasks share the thread."""
        previous = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.enter()
        try:
            yield
        finally:
            _set_namespace(previous)

    def run_command(self, *command: object, stdin: str = "") -> str:
        with self.use_namespace():
            return run_command(*command, stdin=stdin)

    def run_ip_commands(self, *commands: str) -> None:
        self.run_command("ip", "-batch", "-", stdin="\n".join(commands))

    def set_sysctls(self, settings: dict[str, object]) -> None:
        with self.use_namespace():
            for name, value in settings.items():
                Path("/proc/sys/net", name).write_text(str(value))

    def add_filter_rules(self, *rules: str) -> None:
        """Apply nftables `rules` to packets from the clients."""
        chain = "\n".join(f'iifname "{TO_CLIENTS}" {rule}' for rule in rules)
        table = f"table inet lab {{\nchain input {{\ntype filter hook input priority 0\n{chain}\n}}\n}}\n"
        self.run_command("nft", "-f", "-", stdin=table)

    def configure_link(self, link: str, neighbor: "Node", network: object, mtu: int) -> None:
        """Bring `link` up, and route `network` through `neighbor`."""
        gateway, source = neighbor.addresses[0], self.addresses[0]
        dad_option = "nodad" if ":" in source else ""
        self.links.add(link)
        self.run_ip_commands(
            f"link set {link} addrgenmode none",
            f"link set {link} address {MAC[link]} mtu {mtu} up",
            *(f"address add {address} dev {link} {dad_option}" for address in self.addresses),
            f"neighbour add {gateway} lladdr {MAC[TO_CLIENTS if link == TO_SERVERS else TO_SERVERS]} dev {link}",
            f"route add {gateway} dev {link} src {source}",
            f"route add {network} via {gateway} dev {link} src {source}",
        )

    def create_tap(self, link: str) -> int:
        with self.use_namespace():
            tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", link.encode(), IFF_TAP | IFF_NO_PI))
        return tap


def join_directly(client_end: Node, server_end: Node, offloads: bool) -> None:
    client_end.run_ip_commands(f"link add {TO_SERVERS} type veth peer name {TO_CLIENTS} netns {server_end.name}")
    if not offloads:
        for node, link in (client_end, TO_SERVERS), (server_end, TO_CLIENTS):
            node.run_command("ethtool", "--offload", link, "tx", "off", "tso", "off", "gso", "off", "gro", "off")


def join_by_relay(client_end: Node, server_end: Node, round_trip: float, loss: float, seed: float) -> None:
    taps = client_end.create_tap(TO_SERVERS), server_end.create_tap(TO_CLIENTS)
    if os.fork() == 0:
        try:
            relay_frames(*taps, round_trip / 2, loss, seed)
        finally:
            os._exit(1)


def _set_namespace(descriptor: int) -> None:
    failed = _libc.setns(descriptor, CLONE_NEWNET)
    os.close(descriptor)
    if failed:
        raise OSError(ctypes.get_errno(), "cannot change the network namespace")
