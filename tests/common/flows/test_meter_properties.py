import random

import numpy as np
import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoReply, ICMPv6EchoRequest, IPv6
from scapy.layers.l2 import Ether

from common.flows.feature_schema import FEATURE_NAMES
from tests.support import reference_meter
from tests.support.capture_builders import SECOND_US, START_US, build_ethernet_header, build_pcap

TCP_FLAG_CHOICES = ["S", "SA", "FA", "FA", "F", "R", "FR", "SEC", "UAP", "", *["A", "PA"] * 8]
# Each time threshold of the meter, and 1 µs above it.
LONG_IATS_US = [threshold * SECOND_US + excess for threshold in (1, 5, 60, 120) for excess in (0, 1)] + [
    2 * SECOND_US,
    300 * SECOND_US,
]


def build_random_frame(rng, conversation, from_server):
    ip_layer, protocol, *endpoints = conversation
    (src, sport), (dst, dport) = reversed(endpoints) if from_server else endpoints
    if protocol == "tcp":
        options = rng.choice([[], [("MSS", 1460)], [("Timestamp", (1, 2))]])
        window = rng.choice([0, 512, 65535])
        layer = TCP(sport=sport, dport=dport, flags=rng.choice(TCP_FLAG_CHOICES), window=window, options=options)
    elif protocol == "udp":
        layer = UDP(sport=sport, dport=dport)
    elif ip_layer is IP:
        layer = ICMP(type=rng.choice([0, 8, 8, 11]), code=rng.choice([0, 0, 1]))
    else:
        layer = rng.choice([ICMPv6EchoRequest, ICMPv6EchoReply])(code=rng.choice([0, 0, 1]))
    return bytes(
        build_ethernet_header() / ip_layer(src=src, dst=dst) / layer / bytes(rng.choice([0, 1, 90, 1400]))
    ).ljust(60, b"\0")


def generate_random_traffic(seed, packet_count=90):
    """Return a few conversations with nearly equal flow keys, IATs of all magnitudes and slight reordering."""
    rng = random.Random(seed)
    conversations = []
    for _ in range(rng.randint(1, 4)):
        ip_layer, hosts = rng.choice([(IP, ["192.0.2.1", "192.0.2.2"]), (IPv6, ["2001:db8::1", "2001:db9::1"])])
        endpoints = rng.sample([(host, port) for host in hosts for port in (40000, 40001)], 2)
        conversations.append((ip_layer, rng.choice(["tcp", "tcp", "tcp", "udp", "icmp"]), *endpoints))
    time, from_server, long_iat_probability, traffic = START_US, False, rng.choice([0.03, 0.3]), []
    for _ in range(packet_count):
        time += (
            rng.choice(LONG_IATS_US)
            if rng.random() < long_iat_probability
            else rng.choice([0, 1, rng.randrange(200_000)])
        )
        from_server ^= rng.random() < 0.25
        reorder_offset = rng.randrange(SECOND_US) if rng.random() < 0.05 else 0
        traffic.append((time - reorder_offset, build_random_frame(rng, rng.choice(conversations), from_server)))
    return traffic


def generate_erratic_traffic(seed):
    """Return frames whose timestamps have outliers and lasting jumps, both forward and backward."""
    rng = random.Random(seed)
    jumps = [0] * 12 + [sign * size * SECOND_US for sign in (1, -1) for size in (1, 3, 119, 123, 10**8)]
    frames = [frame for _, frame in generate_random_traffic(3, 40)]
    time, traffic = START_US, []
    for _ in range(3000):
        time = min(max(time + rng.choice(jumps) * (rng.random() < 0.1) + 1000, START_US // 2), START_US * 2)
        traffic.append((time + rng.choice(jumps), rng.choice(frames)))
    return traffic


def sort_flows(flows):
    names = ("timestamp", "protocol", "src_ip", "src_port", "dst_ip", "dst_port", "flow_duration", "tot_fwd_pkts")
    return sorted(flows, key=lambda flow: [flow[name] for name in (*names, "flow_pkts_s", "pkt_len_mean", "icmp_type")])


def test_every_feature_matches_reference_meter(metered):
    nonzero_features = set()
    for seed in range(60):
        traffic = generate_random_traffic(seed)
        expected = sort_flows(reference_meter.compute_flows((time, Ether(frame)) for time, frame in traffic))
        for actual_flow, expected_flow in zip(sort_flows(metered(traffic).flows), expected, strict=True):
            features = {name: pytest.approx(expected_flow[name], rel=1e-12) for name in FEATURE_NAMES}
            assert actual_flow == expected_flow | features, f"{seed=}"
        nonzero_features |= {name for flow in expected for name, value in flow.items() if value}
    assert nonzero_features >= set(FEATURE_NAMES)


@pytest.fixture(scope="module")
def multi_flow_capture():
    return build_pcap(
        sorted(
            (timed_frame for seed in range(12) for timed_frame in generate_random_traffic(seed)),
            key=lambda timed_frame: timed_frame[0] >> 20,
        )
    )


@pytest.mark.parametrize("capacity", [5, 4096])
@pytest.mark.parametrize("emit_interim", [False, True])
def test_records_are_independent_of_chunk_size_and_hash_seed(metered, multi_flow_capture, capacity, emit_interim):
    expected = metered(multi_flow_capture, capacity=capacity, emit_interim=emit_interim, seed=0).flow_records
    assert len(expected) > 100
    for seed, chunk in enumerate([37, 1500, 4096, 100_003], 1):
        records = metered(
            multi_flow_capture, capacity=capacity, emit_interim=emit_interim, seed=seed << 60, chunk=chunk
        ).flow_records
        assert np.array_equal(records, expected)


@pytest.mark.parametrize("capacity", [1, 2, 5, 4096])
@pytest.mark.parametrize("options", [{}, {"emit_interim": True}, {"emit_interim": True, "emit_final": False}])
def test_erratic_timestamps_lose_no_packets_and_produce_valid_features(metered, capacity, options):
    traffic = generate_erratic_traffic(capacity)
    records = metered(traffic, capacity=capacity, **options).flow_records
    assert records["new_fwd_pkts"].sum() + records["new_bwd_pkts"].sum() == len(traffic)
    assert (np.diff(records["clock"]) >= 0).all()
    assert records["flow_duration"].max() <= 120 * SECOND_US
    for name in set(FEATURE_NAMES) - {"icmp_type", "icmp_code"}:
        assert ((records[name] >= 0) & np.isfinite(records[name])).all(), name


@pytest.mark.parametrize("capacity", [5, 4096])
def test_records_of_erratic_timestamps_are_independent_of_chunk_size(metered, capacity):
    content = build_pcap(generate_erratic_traffic(capacity))
    expected = metered(content, capacity=capacity, emit_interim=True).flow_records
    for chunk in (100, 1500):
        assert np.array_equal(
            metered(content, capacity=capacity, emit_interim=True, chunk=chunk).flow_records, expected
        )


@pytest.mark.parametrize("emit_interim", [False, True])
def test_table_growth_does_not_change_records(metered, multi_flow_capture, monkeypatch, emit_interim):
    monkeypatch.setattr("common.flows.meter.should_grow", lambda table: True)
    expected = metered(multi_flow_capture, emit_interim=emit_interim).flow_records
    for capacity in (1, 3, 5, 7):
        assert np.array_equal(
            metered(multi_flow_capture, emit_interim=emit_interim, capacity=capacity, max_capacity=4096).flow_records,
            expected,
        )
