"""Synthesizes TCP, UDP and ICMP sessions, and writes them to a pcap file. Nothing here opens a socket.

As in a capture with a short snap length, each record holds the packet's headers and its original length.
"""

import random
import socket
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from common.packets.records import ACK, FIN, ICMP, PSH, RST, SECOND_US, SYN, TCP, UDP
from common.storage.atomic_write import open_atomic

LINKTYPE_ETHERNET = 1
SNAP_LENGTH_BYTES = 96
TCP_HEADER = struct.Struct("!HHIIBBH4x")
UDP_HEADER = struct.Struct("!HHH2x")
ICMP_HEADER = struct.Struct("!B3xHH")
_FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, SNAP_LENGTH_BYTES, LINKTYPE_ETHERNET)
_RECORD_HEADER = struct.Struct("<IIII")
_ETHERNET_IPV4_HEADER = struct.Struct("!2s4s2s4sH BxH4xBB2x4s4s")
_MAC_PREFIX = b"\x02\x00"  # locally administered; the IPv4 address completes the MAC address
_ETHER_TYPE_IPV4 = 0x0800
_IPV4_VERSION_AND_LENGTH = 0x45
_IPV4_HEADER_BYTES = 20
_TTL = 64
_ICMP_ECHO_REQUEST, _ICMP_ECHO_REPLY = 8, 0
_ICMP_ECHO_PAYLOAD_BYTES = 56
_SECONDS_PER_BYTE = 8e-8  # 100 Mbit/s
_CLIENT, _SERVER = 0, 1  # a session's sides, as indices; the peer of `side` is `1 - side`


@dataclass(frozen=True)
class TcpStackProfile:
    """The TCP parameters of one operating system."""

    window: int
    syn_option_bytes: int
    option_bytes: int
    max_segment_bytes: int
    response_delay_seconds: float  # the median time to respond to a packet


@dataclass(frozen=True)
class Host:
    address: str
    stack: TcpStackProfile
    round_trip_seconds: float = 0.0003  # between the capture point and the host


class _Packet(NamedTuple):
    timestamp_us: int
    payload_bytes: int
    headers: bytes


class PcapGenerator:
    """Collects packets in any order. Offsets are relative to `start_seconds`, which is a Unix time."""

    def __init__(self, start_seconds: float, duration_seconds: float, rng: random.Random) -> None:
        self.start_seconds, self.duration_seconds, self.rng = start_seconds, duration_seconds, rng
        self._packets: list[_Packet] = []

    def add_packet(
        self, offset_seconds: float, sender: Host, receiver: Host, protocol: int, header: bytes, payload_bytes: int
    ) -> None:
        """Add an IPv4 packet with the transport `header`, unless `offset_seconds` is beyond the capture's end."""
        if offset_seconds >= self.duration_seconds:
            return
        source, destination = socket.inet_aton(sender.address), socket.inet_aton(receiver.address)
        total_length = _IPV4_HEADER_BYTES + len(header) + payload_bytes
        ethernet_fields = _MAC_PREFIX, destination, _MAC_PREFIX, source, _ETHER_TYPE_IPV4
        ip_fields = _IPV4_VERSION_AND_LENGTH, total_length, _TTL, protocol, source, destination
        headers = _ETHERNET_IPV4_HEADER.pack(*ethernet_fields, *ip_fields) + header
        self._packets.append(_Packet(round((self.start_seconds + offset_seconds) * SECOND_US), payload_bytes, headers))

    def write(self, path: Path) -> int:
        """Replace `path` atomically with the packets in time order, and return their count."""
        with open_atomic(path) as file:
            file.write(_FILE_HEADER)
            for timestamp_us, payload_bytes, headers in sorted(self._packets, key=lambda packet: packet.timestamp_us):
                lengths = len(headers), len(headers) + payload_bytes
                file.write(_RECORD_HEADER.pack(*divmod(timestamp_us, SECOND_US), *lengths) + headers)
        return len(self._packets)


class Session:
    """The traffic between a client and a server's `port`. `offset_seconds` is the time of its next packet."""

    def __init__(
        self, pcap_generator: PcapGenerator, offset_seconds: float, client: Host, server: Host, port: int
    ) -> None:
        self.pcap_generator, self.rng, self.offset_seconds = pcap_generator, pcap_generator.rng, offset_seconds
        self.hosts = client, server
        self.ports = self.rng.randrange(32768, 61000), port

    def advance_time(self, seconds: float) -> None:
        self.offset_seconds += seconds

    def _add_response_delay(self, side: int) -> None:
        host = self.hosts[side]
        self.advance_time(host.round_trip_seconds * self.rng.lognormvariate(0, 0.15))
        self.advance_time(host.stack.response_delay_seconds * self.rng.lognormvariate(0, 0.5))

    def _add_packet(self, side: int, protocol: int, header: bytes, payload_bytes: int) -> None:
        sender, receiver = self.hosts[side], self.hosts[1 - side]
        self.pcap_generator.add_packet(self.offset_seconds, sender, receiver, protocol, header, payload_bytes)


class DatagramSession(Session):
    def exchange_messages(self, request_bytes: int, response_bytes: int = 0) -> None:
        self._add_udp_datagram(_CLIENT, request_bytes)
        if response_bytes:
            self._add_response_delay(_SERVER)
            self._add_udp_datagram(_SERVER, response_bytes)

    def exchange_icmp_echo(self, sequence: int) -> None:
        for side, icmp_type in (_CLIENT, _ICMP_ECHO_REQUEST), (_SERVER, _ICMP_ECHO_REPLY):
            self._add_response_delay(side)
            header = ICMP_HEADER.pack(icmp_type, self.ports[_CLIENT], sequence)
            self._add_packet(side, ICMP, header, _ICMP_ECHO_PAYLOAD_BYTES)

    def _add_udp_datagram(self, side: int, payload_bytes: int) -> None:
        header = UDP_HEADER.pack(self.ports[side], self.ports[1 - side], UDP_HEADER.size + payload_bytes)
        self._add_packet(side, UDP, header, payload_bytes)


class TcpSession(Session):
    """The constructor adds the three-way handshake."""

    def __init__(
        self, pcap_generator: PcapGenerator, offset_seconds: float, client: Host, server: Host, port: int
    ) -> None:
        super().__init__(pcap_generator, offset_seconds, client, server, port)
        self._sequence_numbers = [self.rng.getrandbits(30), self.rng.getrandbits(30)]
        self._add_control_segments((_CLIENT, SYN), (_SERVER, SYN | ACK), (_CLIENT, ACK))

    def exchange_messages(
        self, request_bytes: int, response_bytes: int = 0, server_latency_seconds: float = 0.0
    ) -> None:
        self._transfer_data(_CLIENT, request_bytes)
        if response_bytes:
            self.advance_time(server_latency_seconds * self.rng.lognormvariate(0, 0.6))
            self._transfer_data(_SERVER, response_bytes)

    def perform_tls_handshake(self) -> None:
        self.exchange_messages(self.rng.choice((247, 318, 517)), self.rng.randrange(1400, 4800), 0.002)
        self.exchange_messages(self.rng.choice((80, 93, 126)), self.rng.choice((51, 258, 542)))

    def close(self, reset: bool = False) -> None:
        if reset:
            self._add_control_segments((_CLIENT, RST | ACK))
        else:
            self._add_control_segments((_CLIENT, FIN | ACK), (_SERVER, FIN | ACK), (_CLIENT, ACK))

    def _add_control_segments(self, *sides_and_flags: tuple[int, int]) -> None:
        for side, flags in sides_and_flags:
            self._add_response_delay(side)
            self._add_segment(side, flags)

    def _transfer_data(self, side: int, remaining_bytes: int) -> None:
        """The congestion window doubles each round trip, as in slow start. Every second segment is acknowledged."""
        max_segment_bytes = min(host.stack.max_segment_bytes for host in self.hosts)
        window_segments = max(2, min(10, self.hosts[1 - side].stack.window // max_segment_bytes))
        while remaining_bytes:
            self._add_response_delay(side)
            segment_count = min(window_segments, -(-remaining_bytes // max_segment_bytes))
            for _ in range(segment_count):
                segment_bytes = min(remaining_bytes, max_segment_bytes)
                remaining_bytes -= segment_bytes
                self._add_segment(side, ACK if remaining_bytes else ACK | PSH, segment_bytes)
                self.advance_time(segment_bytes * _SECONDS_PER_BYTE)
            self._add_response_delay(1 - side)
            for unacknowledged_count in reversed(range(0, segment_count, 2)):
                self._add_segment(1 - side, ACK, unacknowledged_bytes=unacknowledged_count * max_segment_bytes)
                self.advance_time(self.rng.uniform(1e-5, 2e-4))
            window_segments *= 2

    def _add_segment(self, side: int, flags: int, payload_bytes: int = 0, unacknowledged_bytes: int = 0) -> None:
        stack = self.hosts[side].stack
        option_bytes = stack.syn_option_bytes if flags & SYN else stack.option_bytes
        ack_number = self._sequence_numbers[1 - side] - unacknowledged_bytes if flags & ACK else 0
        ports, data_offset = (self.ports[side], self.ports[1 - side]), (TCP_HEADER.size + option_bytes) // 4
        header = TCP_HEADER.pack(
            *ports, self._sequence_numbers[side], ack_number, data_offset << 4, flags, stack.window
        )
        self._add_packet(side, TCP, header + bytes(option_bytes), payload_bytes)
        self._sequence_numbers[side] += payload_bytes + bool(flags & (SYN | FIN))
