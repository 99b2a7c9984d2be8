"""Writes a capture file of one long SYN flood, for tests that stop a gateway partway through a file."""

import struct
from pathlib import Path

import numpy as np
from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether

PACKETS_PER_SECOND = 20_000


def write_flood(path: Path, packet_count: int, start_seconds: int = 1_700_000_000) -> None:
    """Write the capture atomically, so that a gateway that watches the directory never reads a partial file."""
    frame = bytes(
        Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
        / IP(src="10.0.0.5", dst="10.0.0.9")
        / TCP(sport=40_000, dport=80, flags="S")
    )
    records = np.zeros(packet_count, [("time", "<u4", 2), ("lengths", "<u4", 2), ("frame", f"S{len(frame)}")])
    seconds, index_in_second = np.divmod(np.arange(packet_count), PACKETS_PER_SECOND)
    records["time"] = np.stack([start_seconds + seconds, index_in_second * (1_000_000 // PACKETS_PER_SECOND)], axis=1)
    records["lengths"], records["frame"] = len(frame), frame
    temporary_path = path.with_name(f".{path.name}")
    temporary_path.write_bytes(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65_535, 1) + records.tobytes())
    temporary_path.replace(path)
