"""Generates traffic with spoofed source addresses and writes it to a pcap file. This module opens no socket."""

import struct
from collections.abc import Iterator
from ipaddress import ip_network
from pathlib import Path

from lab.scenario import CaptureSpec, ScenarioRandom
from lab.testbed import MAX_PACKETS, SNAP_LENGTH

ICMP, TCP, UDP, FRAGMENT, GRE, ICMP6 = 1, 6, 17, 44, 47, 58
FIN, SYN, RST, PSH, ACK, URG = (1 << bit for bit in range(6))
SOURCES = {4: ip_network("198.18.0.0/15"), 6: ip_network("2001:db8:1::/48")}
VICTIMS = {4: ip_network("203.0.113.0/24"), 6: ip_network("2001:db8:2::/120")}
MTU = 1500
MIN_FRAME_BYTES = 60
START_EPOCH_SECONDS = 1_700_000_000


class SyntheticFlood:
    """A flood against one victim, as a capture of 20 ms to 60 s."""

    def __init__(self, rng: ScenarioRandom) -> None:
        self.rng = rng
        self.ip_version = 6 if rng.bernoulli(0.15) else 4
        self._victim = VICTIMS[self.ip_version][rng.randint(1, 254)]
        self.victim = self._victim.packed
        self.duration_seconds = rng.log_uniform(0.02, 60)
        self.packet_count = rng.log_uniform_int(max(1500, 200 * self.duration_seconds), MAX_PACKETS * 0.6)
        self._frames: list[tuple[float, int, bytes]] = []  # timestamp, wire length, captured bytes

    def generate_sources(self, count: int) -> list[bytes]:
        network = SOURCES[self.ip_version]
        first, size = int(network[0]), len(self.victim)
        return [(first + self.rng.randrange(1, network.num_addresses)).to_bytes(size) for _ in range(count)]

    def generate_arrival_times(self, packets_per_arrival: float = 1) -> Iterator[float]:
        """Yield Poisson arrival times until the capture has `packet_count` packets, at about `packets_per_arrival`."""
        timestamp = 0.0
        while len(self._frames) < self.packet_count:
            timestamp += self.rng.expovariate(self.packet_count / packets_per_arrival / self.duration_seconds)
            yield timestamp

    def add_tcp(
        self,
        timestamp: float,
        source: bytes,
        target: bytes,
        ports: tuple[int, int],
        flags: int,
        window: int,
        options_size: int = 0,
        payload_size: int = 0,
    ) -> None:
        sequence_numbers = self.rng.getrandbits(32), self.rng.getrandbits(32) if flags & ACK else 0
        header = (
            struct.pack("!HHIIBBH4x", *ports, *sequence_numbers, (20 + options_size) << 2, flags, window)
            + b"\x01" * options_size
        )
        self.add_ip(timestamp, source, target, TCP, header, payload_size)

    def add_udp(
        self, timestamp: float, source: bytes, target: bytes, ports: tuple[int, int], payload_size: int
    ) -> None:
        self.add_ip(timestamp, source, target, UDP, struct.pack("!HHH2x", *ports, 8 + payload_size), payload_size)

    def add_icmp_echo(
        self, timestamp: float, source: bytes, target: bytes, payload_size: int, *, reply: bool = False
    ) -> None:
        protocol, icmp_type = (ICMP, 0 if reply else 8) if self.ip_version == 4 else (ICMP6, 129 if reply else 128)
        self.add_ip(
            timestamp, source, target, protocol, struct.pack("!B3xHH", icmp_type, 1, len(self._frames)), payload_size
        )

    def add_port_unreachable(self, timestamp: float, source: bytes, target: bytes, quoted_size: int) -> None:
        protocol, icmp_type, code = (ICMP, 3, 3) if self.ip_version == 4 else (ICMP6, 1, 4)
        self.add_ip(
            timestamp, source, target, protocol, struct.pack("!BB6x", icmp_type, code), min(28 + quoted_size, 548)
        )

    def add_ip(
        self, timestamp: float, source: bytes, target: bytes, protocol: int, header: bytes, payload_size: int
    ) -> None:
        """Add a datagram, fragmented if it exceeds the MTU. Payloads and transport checksums are zeros."""
        size, identifier = len(header) + payload_size, self.rng.getrandbits(16)
        max_fragment_size = MTU - 20 if self.ip_version == 4 else (MTU - 48) // 8 * 8
        for offset in range(0, size, max_fragment_size):
            fragment_size, more_fragments = min(max_fragment_size, size - offset), offset + max_fragment_size < size
            if self.ip_version == 4:
                fields = 0x45, 20 + fragment_size, identifier, more_fragments << 13 | offset // 8, 57, protocol
                ip_header = struct.pack("!BxHHHBB", *fields)
                checksum = -int.from_bytes(ip_header + source + target) % 0xFFFF
                ip_header = b"\x08\x00" + ip_header + checksum.to_bytes(2) + source + target
            else:
                extension = (
                    struct.pack("!BxHI", protocol, offset | more_fragments, identifier)
                    if size > max_fragment_size
                    else b""
                )
                fixed = struct.pack(
                    "!B3xHBB", 0x60, len(extension) + fragment_size, FRAGMENT if extension else protocol, 57
                )
                ip_header = b"\x86\xdd" + fixed + source + target + extension
            frame = b"\x02\0\0\0\0\x02\x02\0\0\0\0\x01" + ip_header
            length = max(len(frame) + fragment_size, MIN_FRAME_BYTES)
            frame = (frame if offset else frame + header).ljust(SNAP_LENGTH, b"\0")[: min(length, SNAP_LENGTH)]
            self._frames.append((timestamp + offset * 8e-9, length, frame))  # fragments follow at 1 Gbit/s

    def build_spec(self, description: str, **minimums: float) -> CaptureSpec:
        description = f"{description}; IPv{self.ip_version}, written to the file"
        return CaptureSpec(
            description, ["*"], [str(self._victim)], {"packets": self.packet_count / 4, "rate": 50, **minimums}
        )

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, SNAP_LENGTH, 1))
            for timestamp, length, frame in sorted(self._frames):
                seconds, microseconds = divmod(round(timestamp * 1e6), 1_000_000)
                file.write(
                    struct.pack("<IIII", START_EPOCH_SECONDS + seconds, microseconds, len(frame), length) + frame
                )
