"""Small capture files for service and command tests, written with scapy."""

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

START_SECONDS = 1_700_000_000


def _write_capture(path, packets, interval_seconds):
    frames = [Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / packet for packet in packets]
    for index, frame in enumerate(frames):
        frame.time = START_SECONDS + index * interval_seconds
    wrpcap(str(path), frames)
    return path


def write_datagrams(path, endpoints, tcp=False):
    """Write one UDP packet, or TCP if `tcp`, for each (src_ip, src_port, dst_ip, dst_port) in `endpoints`."""
    layer = TCP if tcp else UDP
    packets = (
        IP(src=src_ip, dst=dst_ip) / layer(sport=src_port, dport=dst_port) / bytes(30)
        for src_ip, src_port, dst_ip, dst_port in endpoints
    )
    return _write_capture(path, packets, interval_seconds=0.123457)


def write_scan(path, scanner="10.0.0.5", target="10.0.0.9"):
    """Write a SYN scan of 500 closed ports."""
    packets = []
    for port in range(1, 501):
        packets.append(IP(src=scanner, dst=target) / TCP(sport=40000, dport=port, flags="S", options=[("MSS", 1460)]))
        packets.append(IP(src=target, dst=scanner) / TCP(sport=port, dport=40000, flags="RA"))
    return _write_capture(path, packets, interval_seconds=0.001)
