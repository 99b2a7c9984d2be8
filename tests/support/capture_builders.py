"""Builders for frames and capture files, and `MeteredCapture`, which runs a file through the flow meter."""

import struct

import numpy as np
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Ether

from common.capture.reader import CHUNK_BYTES, CaptureReader
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.meter import FlowMeter, extract_flows
from common.flows.records import FLOW_RECORD
from common.packets.addresses import join_address

SECOND_US = 10**6
START_US = 1_700_000_000 * SECOND_US
CLIENT_IP, SERVER_IP = "192.0.2.1", "198.51.100.2"


def build_ethernet_header(**fields):
    """Both MAC addresses are set, so that scapy does not resolve them over the network."""
    return Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02", **fields)


def _build_headers(transport, client_port, server_port, from_server, **fields):
    client, server = (CLIENT_IP, client_port), (SERVER_IP, server_port)
    (src_ip, src_port), (dst_ip, dst_port) = (server, client) if from_server else (client, server)
    return build_ethernet_header() / IP(src=src_ip, dst=dst_ip) / transport(sport=src_port, dport=dst_port, **fields)


def build_tcp_frame(flags="A", size=0, port=40000, from_server=False, **fields):
    """Build a segment with `size` payload bytes between the client's `port` and the server's port 80."""
    return _build_headers(TCP, port, 80, from_server, flags=flags, **fields) / bytes(size)


def build_udp_frame(size=0, port=40000, from_server=False):
    """Build a datagram with `size` payload bytes between the client's `port` and the server's port 9."""
    return _build_headers(UDP, port, 9, from_server) / bytes(size)


def add_timestamps(*frames, interval_us=1000):
    return [(START_US + index * interval_us, frame) for index, frame in enumerate(frames)]


def add_timestamp(seconds, frame):
    return START_US + round(seconds * SECOND_US), frame


def build_pcap(timed_frames, link_type=1, byte_order="<", nanoseconds=False, snap_length=262144):
    magic, scale = (0xA1B23C4D, 1000) if nanoseconds else (0xA1B2C3D4, 1)
    parts = [struct.pack(f"{byte_order}IHHiIII", magic, 2, 4, 0, 0, snap_length, link_type)]
    for timestamp, frame in timed_frames:
        data = bytes(frame)
        captured = data[:snap_length]
        seconds, microseconds = divmod(timestamp, SECOND_US)
        parts += [struct.pack(f"{byte_order}4I", seconds, microseconds * scale, len(captured), len(data)), captured]
    return b"".join(parts)


def build_pcapng_block(block_type, body, byte_order="<"):
    body += bytes(-len(body) % 4)
    size = struct.pack(f"{byte_order}I", len(body) + 12)
    return struct.pack(f"{byte_order}I", block_type) + size + body + size


def build_section_block(byte_order="<"):
    return build_pcapng_block(0x0A0D0D0A, struct.pack(f"{byte_order}IHHq", 0x1A2B3C4D, 1, 0, -1), byte_order)


def build_interface_block(link_type=1, resolution=None, offset_seconds=None, byte_order="<"):
    options = struct.pack(f"{byte_order}HH", 2, 5) + b"eth10\0\0\0"
    if resolution is not None:
        options += struct.pack(f"{byte_order}HHB3x", 9, 1, resolution)
    if offset_seconds is not None:
        options += struct.pack(f"{byte_order}HHq", 14, 8, offset_seconds)
    return build_pcapng_block(1, struct.pack(f"{byte_order}H2xI", link_type, 0) + options + bytes(4), byte_order)


def build_packet_block(ticks, frame, interface_index=0, byte_order="<"):
    data = bytes(frame)
    return build_pcapng_block(
        6,
        struct.pack(f"{byte_order}5I", interface_index, *divmod(ticks, 1 << 32), len(data), len(data)) + data,
        byte_order,
    )


def build_pcapng(timed_frames, link_type=1, byte_order="<"):
    packets = (build_packet_block(timestamp, frame, byte_order=byte_order) for timestamp, frame in timed_frames)
    return build_section_block(byte_order) + build_interface_block(link_type, byte_order=byte_order) + b"".join(packets)


def concatenate_batches(batches):
    return np.concatenate([np.zeros(0, FLOW_RECORD), *(batch.copy() for batch in batches)])


def convert_to_dicts(flow_records):
    return [
        {name: record[name].item() for name in ("src_port", "dst_port", "protocol", "timestamp", *FEATURE_NAMES)}
        | {
            f"{endpoint}_ip": str(join_address(record[f"{endpoint}_hi"], record[f"{endpoint}_lo"]))
            for endpoint in ("src", "dst")
        }
        for record in flow_records
    ]


class MeteredCapture:
    """The flows of a capture file, sorted by start time, with the reader and the meter that produced them."""

    def __init__(self, path, chunk=CHUNK_BYTES, capacity=4096, **options):
        self.capture, self.meter = CaptureReader(path, chunk_bytes=chunk), FlowMeter(capacity=capacity, **options)
        self.flow_records = concatenate_batches(extract_flows(self.capture, self.meter))

    @property
    def flows(self):
        return sorted(convert_to_dicts(self.flow_records), key=lambda flow: flow["timestamp"])

    def get_values(self, *names):
        return [tuple(flow[name] for name in names) for flow in self.flows]

    @property
    def skipped_counts(self):
        return {reason: count for reason, count in self.capture.counters.items() if count and reason != "metered"}
