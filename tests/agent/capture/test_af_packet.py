import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Dot1Q

from agent.capture.af_packet import BLOCK_BYTES, BLOCK_COUNT, SNAP_LENGTH, LiveCapture
from benchmarks.namespaces import SENDER_IP, UNASSIGNED_IP, create_isolated_link
from common.errors import ConfigError, NotFoundError
from common.flows.meter import FlowMeter
from common.packets.records import PACKET_RECORD, SECOND_US
from tests.support.capture_builders import build_ethernet_header, concatenate_batches
from tests.support.requirements import skip_unless


@pytest.fixture
def link():
    skip_unless(os.geteuid() == 0 and shutil.which("ip"), "needs root and iproute2, for network namespaces")
    with create_isolated_link() as link:
        yield link


@contextmanager
def open_capture(link, interface="eth0", capture_filter=None):
    with link.gateway.enter_namespace(), LiveCapture(interface, capture_filter) as capture:
        yield capture


def send_datagrams(namespace, ports, size=10, destination_ip=UNASSIGNED_IP):
    with namespace.enter_namespace(), socket.socket(type=socket.SOCK_DGRAM) as sender:
        for port in ports:
            sender.sendto(bytes(size), (destination_ip, port))


def drain_packets(capture):
    return np.concatenate([np.zeros(0, PACKET_RECORD), *(packets.copy() for packets in capture.drain())])


def test_capture_is_promiscuous_and_records_full_length_and_timestamp(link):
    with open_capture(link) as capture:
        start_time_us = time.time() * SECOND_US
        send_datagrams(link.sender, [7, 8], size=1400)
        packets = drain_packets(capture)
        assert b"promiscuity 1" in subprocess.check_output(["ip", "-details", "link", "show", "eth0"])
    assert packets[["dst_port", "payload"]].tolist() == [(7, 1400), (8, 1400)]
    assert start_time_us <= packets["time"][0] <= time.time() * SECOND_US


def test_capture_applies_filter(link):
    with open_capture(link, capture_filter="udp dst port 8") as capture:
        send_datagrams(link.sender, [7, 8, 9])
        assert drain_packets(capture)["dst_port"].tolist() == [8]


def test_capture_filter_matches_stripped_vlan_tag(link):
    with open_capture(link, capture_filter="vlan 20 and udp") as capture:
        with link.sender.enter_namespace(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
            for vlan in (10, 20):
                frame = (
                    build_ethernet_header() / Dot1Q(vlan=vlan) / IP(src=SENDER_IP, dst=UNASSIGNED_IP) / UDP(dport=vlan)
                )
                sender.sendto(bytes(frame), ("eth0", 0))
        assert drain_packets(capture)["dst_port"].tolist() == [20]


def test_loopback_capture_does_not_duplicate_packets(link):
    with open_capture(link, "lo", "udp") as capture:
        send_datagrams(link.gateway, [7, 8], destination_ip="127.0.0.1")
        assert drain_packets(capture)["dst_port"].tolist() == [7, 8]


def test_capture_reads_raw_ip_interface(link):
    skip_unless(Path("/dev/net/tun").exists(), "needs the tun driver")
    with link.gateway.enter_namespace(), Path("/dev/net/tun").open("r+b", 0) as tunnel:
        fcntl.ioctl(tunnel, 0x400454CA, struct.pack("16sH22x", b"tun0", 1))  # TUNSETIFF, IFF_TUN
        link.gateway.run_commands("ip address add 198.51.100.1/24 dev tun0", "ip link set tun0 up")
        with open_capture(link, "tun0", "udp dst port 8") as capture:
            send_datagrams(link.gateway, [7, 8], destination_ip="198.51.100.2")
            assert drain_packets(capture)[["dst_port", "payload"]].tolist() == [(8, 10)]


def test_capture_counts_every_unread_packet_as_dropped(link):
    sent_count = BLOCK_BYTES * BLOCK_COUNT // SNAP_LENGTH
    with open_capture(link) as capture:
        send_datagrams(link.sender, [7] * sent_count, size=SNAP_LENGTH)
        read_count = 0
        while batch_size := len(capture.read(0.3)):
            read_count += batch_size
        send_datagrams(link.sender, [8] * 1000)
        assert drain_packets(capture)["dst_port"].tolist() == [8] * 1000
    assert 0 < capture.dropped_packet_count == sent_count - read_count


@pytest.mark.parametrize("outage", ["down", "removed"])
def test_capture_resumes_after_link_outage(link, outage):
    with open_capture(link) as capture:
        link.gateway.run_commands("ip link set eth0 down" if outage == "down" else "ip link delete eth0")
        assert not any(len(capture.read(0.01)) for _ in range(3))
        assert not capture._poller.poll(0), "an uncleared error would cause a busy loop"
        link.gateway.run_commands("ip link set eth0 up") if outage == "down" else link.connect()
        for _ in range(50):
            send_datagrams(link.sender, [7])
            if len(capture.read(0.1)):
                return
    pytest.fail("no packet was captured after the outage")


def test_watermark_expires_flows_on_idle_link(link):
    meter = FlowMeter(capacity=16)
    with open_capture(link) as capture:
        send_datagrams(link.sender, [7])
        assert not list(meter.process_packets(capture.read(5)))
        assert not len(capture.read(0.2))
        assert not list(meter.advance_time(capture.watermark))
        assert concatenate_batches(meter.advance_time(capture.watermark + 125 * SECOND_US))["dst_port"].tolist() == [7]


@pytest.mark.parametrize(
    ("interface", "capture_filter", "error_type", "message"),
    [
        ("eth9", None, NotFoundError, "no interface 'eth9'; this machine has lo, eth0"),
        ("eth0", "udp prot 8", ConfigError, "'udp prot 8': .*syntax"),
    ],
)
def test_capture_error_names_invalid_interface_or_filter(link, interface, capture_filter, error_type, message):
    with pytest.raises(error_type, match=message), open_capture(link, interface, capture_filter):
        pass


def test_start_command_explains_missing_capability(link, tmp_path):
    command = ["setpriv", "--bounding-set=-net_raw", sys.executable, "-m", "agent", "start", "-i", "eth0"]
    with link.gateway.enter_namespace():
        result = subprocess.run([*command, "--state-dir", tmp_path], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "AmbientCapabilities=CAP_NET_RAW" in result.stderr
    assert "Traceback" not in result.stderr
