import struct

import pytest
from scapy.layers.inet import GRE, ICMP, IP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import (
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
    fragment6,
)
from scapy.layers.l2 import ARP

from tests.support.capture_builders import (
    CLIENT_IP,
    SERVER_IP,
    add_timestamps,
    build_ethernet_header,
    build_pcap,
    build_tcp_frame,
    build_udp_frame,
)
from tests.support.link_frames import LINK_ENCAPSULATIONS

IPV4_HEADER, IPV6_HEADER = IP(src=CLIENT_IP, dst=SERVER_IP), IPv6(src="2001:db8::1", dst="2001:db8::2")
DATAGRAM = UDP(sport=40000, dport=9) / bytes(25)
SIZE_FEATURES = ("tot_fwd_pkts", "totlen_fwd_pkts", "fwd_header_len")


@pytest.mark.parametrize("ip_header", [IPV4_HEADER, IPV6_HEADER], ids=["IPv4", "IPv6"])
@pytest.mark.parametrize("encapsulation", LINK_ENCAPSULATIONS)
def test_decoder_finds_ip_header_in_every_encapsulation(metered, encapsulation, ip_header):
    link_type, encapsulate = LINK_ENCAPSULATIONS[encapsulation]
    result = metered(build_pcap(add_timestamps(encapsulate(bytes(ip_header / DATAGRAM))), link_type))
    assert result.get_values("src_ip", "dst_ip", "src_port", *SIZE_FEATURES) == [
        (ip_header.src, ip_header.dst, 40000, 1, 25, 8)
    ]


def test_snap_length_does_not_affect_sizes(metered):
    timed_frames = add_timestamps(build_tcp_frame("PA", 1000, options=[("Timestamp", (1, 2))]), build_udp_frame(700))
    assert metered(build_pcap(timed_frames, snap_length=54)).get_values(*SIZE_FEATURES) == [(1, 1000, 32), (1, 700, 8)]


def test_decoder_counts_frame_truncated_before_ports(metered):
    result = metered(build_pcap(add_timestamps(build_tcp_frame()), snap_length=36))
    assert (result.flows, result.skipped_counts) == ([], {"truncated before its addresses and ports": 1})


def test_ethernet_padding_is_not_payload(metered):
    assert metered(add_timestamps(bytes(build_tcp_frame()).ljust(64, b"\0"))).get_values(*SIZE_FEATURES) == [(1, 0, 20)]


@pytest.mark.parametrize("ip_header", [IP(src=CLIENT_IP, dst=SERVER_IP, len=0), IPv6(src="::1", dst="::2", plen=0)])
def test_zero_ip_length_falls_back_to_wire_length(metered, ip_header):
    frame = build_ethernet_header() / ip_header / TCP(chksum=0) / bytes(70_000)
    assert metered(build_pcap(add_timestamps(frame), snap_length=128)).get_values(*SIZE_FEATURES) == [(1, 70_000, 20)]


def test_decoder_skips_and_counts_non_ip_frames(metered):
    arp = build_ethernet_header() / ARP(hwsrc="02:00:00:00:00:01", psrc=CLIENT_IP, pdst=SERVER_IP)
    spanning_tree, lldp = (
        build_ethernet_header(type=38) / b"\x42\x42\x03".ljust(46, b"\0"),
        build_ethernet_header(type=0x88CC) / bytes(46),
    )
    result = metered(add_timestamps(arp, build_udp_frame(), spanning_tree, lldp))
    assert (len(result.flows), result.skipped_counts) == (1, {"not IP": 3})


@pytest.mark.parametrize("fields", [{"ihl": 4}, {"len": 19}, {"version": 5}])
def test_decoder_counts_malformed_ip_header(metered, fields):
    frame = build_ethernet_header(type=0x0800) / bytes(IP(src=CLIENT_IP, dst=SERVER_IP, **fields) / UDP(chksum=0))
    assert metered(add_timestamps(frame)).skipped_counts == {"malformed IP header": 1}


def test_decoder_counts_encrypted_80211_frame(metered):
    frame = bytearray(LINK_ENCAPSULATIONS["802.11"][1](bytes(IPV4_HEADER / DATAGRAM)))
    frame[1] |= 0x40
    assert metered(build_pcap(add_timestamps(frame), 105)).skipped_counts == {"encrypted or aggregated 802.11": 1}


@pytest.mark.parametrize(
    "ip_header",
    [
        IP(src=CLIENT_IP, dst=SERVER_IP, options=[IPOption_NOP()] * 8),
        IPV6_HEADER
        / IPv6ExtHdrHopByHop()
        / IPv6ExtHdrRouting(addresses=["::3"])
        / IPv6ExtHdrFragment()
        / IPv6ExtHdrDestOpt(),
    ],
    ids=["options", "extension headers"],
)
def test_ip_options_and_extension_headers_are_not_payload(metered, ip_header):
    assert metered(add_timestamps(build_ethernet_header() / ip_header / DATAGRAM)).get_values(
        "protocol", "dst_port", *SIZE_FEATURES
    ) == [(17, 9, 1, 25, 8)]


LARGE_DATAGRAM = UDP(sport=40000, dport=9) / bytes(3000)
FRAGMENTS = {
    "IPv4": fragment(IPV4_HEADER / LARGE_DATAGRAM, 1200),
    "IPv6": fragment6(IPV6_HEADER / IPv6ExtHdrFragment(id=7) / LARGE_DATAGRAM, 1280),
}


@pytest.mark.parametrize("version", FRAGMENTS)
def test_later_fragments_inherit_ports_of_first_fragment(metered, version):
    result = metered(add_timestamps(*(build_ethernet_header() / ip_fragment for ip_fragment in FRAGMENTS[version])))
    assert result.get_values("protocol", "dst_port", *SIZE_FEATURES) == [(17, 9, 3, 3000, 8)]


@pytest.mark.parametrize("version", FRAGMENTS)
def test_later_fragments_have_no_ports_if_first_fragment_is_missing(metered, version):
    result = metered(add_timestamps(*(build_ethernet_header() / ip_fragment for ip_fragment in FRAGMENTS[version][1:])))
    assert result.get_values("protocol", "src_port", "dst_port", "tot_fwd_pkts") == [(17, 0, 0, 2)]


def test_decoder_uses_outer_header_of_tunnel(metered):
    frame = build_ethernet_header() / IPV4_HEADER / GRE() / IP(src="10.0.0.1", dst="10.0.0.2") / DATAGRAM
    assert metered(add_timestamps(frame)).get_values("src_ip", "protocol", "dst_port") == [(CLIENT_IP, 47, 0)]


def test_decoder_reads_icmp_type_code_and_payload_length(metered):
    frame = build_ethernet_header() / IPV4_HEADER / ICMP(type=3, code=1) / IPV4_HEADER / DATAGRAM
    assert metered(add_timestamps(frame)).get_values("icmp_type", "icmp_code", "dst_port", *SIZE_FEATURES) == [
        (3, 1, 0, 1, 53, 0)
    ]


def test_decoder_reads_sctp_ports(metered):
    frame = build_ethernet_header() / IP(src=CLIENT_IP, dst=SERVER_IP, proto=132) / struct.pack("!HH28x", 5, 6)
    assert metered(add_timestamps(frame)).get_values("protocol", "src_port", "dst_port", "totlen_fwd_pkts") == [
        (132, 5, 6, 20)
    ]
