"""A capture file of one port scan. The fault benchmark needs hundreds, so scapy builds the frames only once."""

import socket
from functools import cache
from pathlib import Path

from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether
from scapy.utils import RawPcapWriter

from common.storage.atomic_write import open_atomic

TARGET_ADDRESS = "10.8.0.9"
PORT_COUNT = 600
PACKET_INTERVAL_US = 1000
_PLACEHOLDER_ADDRESS = "10.255.254.253"  # replaced by the scanner's; the decoder does not verify checksums
_LINKTYPE_ETHERNET = 1


@cache
def _build_frames() -> list[bytes]:
    ethernet = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
    request = ethernet / IP(src=_PLACEHOLDER_ADDRESS, dst=TARGET_ADDRESS)
    response = ethernet / IP(src=TARGET_ADDRESS, dst=_PLACEHOLDER_ADDRESS)
    frames = []
    for port in range(1, PORT_COUNT + 1):
        frames.append(bytes(request / TCP(sport=40_000, dport=port, seq=1, flags="S", window=1024)))
        frames.append(bytes(response / TCP(sport=port, dport=40_000, ack=2, flags="RA", window=0)))
    return frames


def write_port_scan(path: Path, scanner_address: str, start_seconds: int) -> None:
    """Replace `path` atomically with a SYN scan of PORT_COUNT closed ports."""
    placeholder, scanner = map(socket.inet_aton, (_PLACEHOLDER_ADDRESS, scanner_address))
    with open_atomic(path) as file:
        writer = RawPcapWriter(file, linktype=_LINKTYPE_ETHERNET)
        writer.write_header(None)
        for index, frame in enumerate(_build_frames()):
            seconds, microseconds = divmod(index * PACKET_INTERVAL_US, 1_000_000)
            writer.write_packet(frame.replace(placeholder, scanner), sec=start_seconds + seconds, usec=microseconds)
