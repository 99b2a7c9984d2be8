"""Benchmarks `ids-agent start` on an isolated link: detection latency, and packet rate without drops."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.namespaces import GATEWAY_IP, UNASSIGNED_IP, VethLink, create_isolated_link
from benchmarks.processes import IDS_AGENT
from benchmarks.report import Report

MAX_LATENCY_SECONDS = 3
ATTACK_COMMANDS = {
    "nmap SYN scan, 500 ports a second": f"nmap -n -Pn -sS -p1-2500 --max-rate 500 {GATEWAY_IP}",
    "hping3 SYN flood, up to 10,000 packets a second": f"hping3 -n -q -S -p 80 -i u100 -c 40000 {GATEWAY_IP}",
}
UDP_SEGMENT = 103  # linux/udp.h
PAYLOAD_BYTES = 18  # gives the minimum Ethernet frame size
SEND_SECONDS = 5


class GatewayProcess:
    """An `ids-agent start` process that captures on eth0 in the gateway namespace of a link."""

    def __init__(self, link: VethLink, state_directory: Path, *options: str | Path) -> None:
        self._state_directory = state_directory
        command = [IDS_AGENT, "start", "-i", "eth0", "--state-dir", state_directory, *options]
        with link.gateway.enter_namespace():
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)

    def _read_line(self, stream: Any, timeout: float) -> bytes:
        """Return the next line, or no bytes at EOF or after `timeout` seconds."""
        return stream.readline() if select.select([stream], [], [], timeout)[0] else b""

    def wait_until_ready(self) -> None:
        stderr_output = b""
        while b"watching" not in stderr_output:
            if not (line := self._read_line(self.process.stderr, 120)):
                raise RuntimeError(f"the gateway did not start: {stderr_output.decode()}")
            stderr_output += line

    def read_next_incident(self, timeout: float) -> dict[str, Any] | None:
        line = self._read_line(self.process.stdout, timeout)
        return json.loads(line)["incident"] if line else None

    def get_cpu_seconds(self) -> float:
        return int(Path(f"/proc/{self.process.pid}/schedstat").read_text().split()[0]) / 1e9

    def stop(self) -> dict[str, Any]:
        """Terminate the process, and return the contents of its final status file."""
        self.process.terminate()
        self.process.wait(60)
        return json.loads((self._state_directory / "health.json").read_text())


@contextmanager
def run_gateway(link: VethLink, *options: str | Path) -> Iterator[GatewayProcess]:
    with tempfile.TemporaryDirectory() as state_directory:
        gateway = GatewayProcess(link, Path(state_directory), *options)
        with gateway.process:
            try:
                gateway.wait_until_ready()
                yield gateway
            finally:
                gateway.process.kill()


def measure_latency(report: Report, name: str, command: str) -> list[str]:
    with create_isolated_link() as link, run_gateway(link) as gateway:
        with link.sender.enter_namespace():
            start_time = time.time()
            attack = subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        with attack:
            incident, now = gateway.read_next_incident(10), time.time()
            attack.kill()
    if not incident:
        return [name, "none", "", "", report.check_target(name, f"{MAX_LATENCY_SECONDS} s", False)]
    latency_seconds = now - datetime.fromisoformat(incident["first_seen"]).timestamp()
    target_cell = report.check_target(name, f"{MAX_LATENCY_SECONDS} s", latency_seconds <= MAX_LATENCY_SECONDS)
    return [name, incident["kind"], f"{now - start_time:.2f}", f"{latency_seconds:.2f}", target_cell]


def send_flows(link: VethLink, packets_per_flow: int) -> int:
    """Send UDP flows for SEND_SECONDS at the maximum rate of one core, and return the packet count.

    The kernel segments each `sendto` call into `packets_per_flow` packets.
    """
    link.sender.run_commands("ethtool -K eth0 tx-udp-segmentation off")
    sent_count, data, deadline = 0, bytes(PAYLOAD_BYTES * packets_per_flow), time.monotonic() + SEND_SECONDS
    while time.monotonic() < deadline:
        with link.sender.enter_namespace(), socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.setsockopt(socket.SOL_UDP, UDP_SEGMENT, PAYLOAD_BYTES)
            for port in range(1, 2001):
                sent_count += sender.sendto(data, (UNASSIGNED_IP, port)) // PAYLOAD_BYTES
    return sent_count


def measure_packet_rate(packets_per_flow: int) -> list[str]:
    with create_isolated_link() as link, run_gateway(link) as gateway:
        start_cpu_seconds, start_time = gateway.get_cpu_seconds(), time.monotonic()
        if packets_per_flow:
            sent_count = send_flows(link, packets_per_flow)
        else:
            sent_count = 0
            time.sleep(SEND_SECONDS)
        elapsed_seconds = time.monotonic() - start_time
        cpu_utilization = (gateway.get_cpu_seconds() - start_cpu_seconds) / elapsed_seconds
        status = gateway.stop()
    name = f"{packets_per_flow}-packet flows" if packets_per_flow else "silence"
    return [
        name,
        f"{sent_count / elapsed_seconds:,.0f}",
        f"{sent_count:,}",
        f"{status['packets']:,}",
        f"{status['drops']:,}",
        f"{cpu_utilization:.1%}",
    ]


def benchmark_live_capture(report: Report) -> None:
    if os.geteuid() or not all(map(shutil.which, ("ip", "ethtool", "nmap", "hping3"))):
        print("skipping live capture: it needs root, iproute2, ethtool, nmap and hping3", file=sys.stderr)
        return
    header = ["attack", "incident", "s from launch", "s from its first packet", "target"]
    report.print_table(
        "Live: time to an incident", header, [measure_latency(report, *attack) for attack in ATTACK_COMMANDS.items()]
    )
    header = ["traffic", "packets a second", "sent", "read", "dropped", "gateway's share of a core"]
    report.print_table("Live: rate", header, [measure_packet_rate(packets_per_flow) for packets_per_flow in (0, 1, 64)])
