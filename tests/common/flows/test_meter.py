import time

import numpy as np
import pytest
from scapy.layers.inet import IP, TCP

from common.capture.reader import CaptureReader
from common.flows.meter import FlowMeter
from tests.support.capture_builders import (
    CLIENT_IP,
    SECOND_US,
    SERVER_IP,
    START_US,
    add_timestamp,
    add_timestamps,
    build_ethernet_header,
    build_pcap,
    build_tcp_frame,
    build_udp_frame,
    concatenate_batches,
)

EVICTION_COUNTER = "exported early from a full table"
YEAR_SECONDS = 365 * 86_400
PACKET_COUNT_FIELDS = ("tot_fwd_pkts", "tot_bwd_pkts")


def test_features_match_hand_computed_values(metered):
    (flow,) = metered(
        [
            add_timestamp(0, build_tcp_frame("S", window=1000, options=[("MSS", 1460)])),
            add_timestamp(0.5, build_tcp_frame("SA", from_server=True, window=2000)),
            add_timestamp(1, build_tcp_frame("PA", 100)),
            add_timestamp(8, build_tcp_frame("PA", 300, from_server=True)),
        ]
    ).flows
    expected = {
        "src_ip": CLIENT_IP,
        "timestamp": START_US,
        "flow_duration": 8 * SECOND_US,
        "flow_byts_s": 50,
        "flow_iat_max": 7 * SECOND_US,
        "bwd_iat_tot": 7.5 * SECOND_US,
        "fwd_header_len": 44,
        "pkt_len_var": 20_000,
        "subflow_bwd_byts": 150,
        "init_fwd_win_byts": 1000,
        "init_bwd_win_byts": 2000,
        "active_mean": SECOND_US,
        "idle_mean": 7 * SECOND_US,
    }
    assert {name: flow[name] for name in expected} == expected


def test_single_packet_flow_has_zero_rates(metered):
    assert metered(add_timestamps(build_udp_frame(10))).get_values(
        *PACKET_COUNT_FIELDS, "flow_byts_s", "flow_pkts_s"
    ) == [(1, 0, 0, 0)]


def test_unidirectional_flow_is_exported(metered):
    assert metered(add_timestamps(build_tcp_frame("S"), build_tcp_frame("A"), build_tcp_frame("PA", 9))).get_values(
        *PACKET_COUNT_FIELDS
    ) == [(3, 0)]


def test_reordered_syn_ack_does_not_swap_client_and_server(metered):
    result = metered(
        [
            add_timestamp(0.001, build_tcp_frame("SA", from_server=True)),
            add_timestamp(0, build_tcp_frame("S")),
            add_timestamp(0.002, build_tcp_frame("A")),
        ]
    )
    assert result.get_values("src_ip", "dst_ip", "dst_port", *PACKET_COUNT_FIELDS) == [(CLIENT_IP, SERVER_IP, 80, 2, 1)]


def test_flow_between_ports_of_one_host_has_two_directions(metered):
    request, reply = (
        build_ethernet_header() / IP(src=CLIENT_IP, dst=CLIENT_IP) / TCP(sport=src_port, dport=dst_port)
        for src_port, dst_port in ((5, 6), (6, 5))
    )
    assert metered(add_timestamps(request, reply, request)).get_values(*PACKET_COUNT_FIELDS) == [(2, 1)]


def test_connection_keeps_direction_and_start_time_across_timeouts(metered):
    result = metered(
        [
            add_timestamp(0, build_tcp_frame("S")),
            add_timestamp(120, build_tcp_frame()),
            add_timestamp(121, build_tcp_frame(from_server=True)),
            add_timestamp(1000, build_tcp_frame(from_server=True)),
        ]
    )
    assert result.get_values("src_ip", *PACKET_COUNT_FIELDS, "total_tcp_flow_time") == [
        (CLIENT_IP, 2, 0, 120 * SECOND_US),
        (CLIENT_IP, 0, 1, 121 * SECOND_US),
        (CLIENT_IP, 0, 1, 1000 * SECOND_US),
    ]


def test_out_of_order_packet_has_zero_iat_and_is_counted(metered):
    result = metered(
        [
            add_timestamp(10, build_udp_frame()),
            add_timestamp(11, build_udp_frame()),
            add_timestamp(4, build_udp_frame()),
            add_timestamp(12, build_udp_frame()),
        ]
    )
    assert result.get_values("flow_duration", "flow_iat_min", "flow_iat_max") == [(2 * SECOND_US, 0, SECOND_US)]
    assert result.meter.counters["packets out of time order"] == 1


@pytest.mark.parametrize("years", [-20, 20])
@pytest.mark.parametrize("outlier_index", range(7))
def test_outlier_timestamp_does_not_expire_or_split_other_flows(metered, years, outlier_index):
    traffic = [add_timestamp(second, build_tcp_frame(port=1 + second % 2)) for second in range(6)]
    expected = metered(traffic).flows
    traffic.insert(outlier_index, add_timestamp(years * YEAR_SECONDS, build_udp_frame()))
    assert [flow for flow in metered(traffic).flows if flow["protocol"] == 6] == expected


@pytest.mark.parametrize("years", [-20, 20])
def test_concatenated_captures_produce_separate_flows(metered, years):
    traffic = [
        add_timestamp(start + second, build_udp_frame(from_server=second % 2))
        for start in (0, years * YEAR_SECONDS)
        for second in range(4)
    ]
    assert metered(traffic).get_values(*PACKET_COUNT_FIELDS, "flow_duration") == [(2, 2, 3 * SECOND_US)] * 2


def test_meter_does_not_read_system_clock(metered, monkeypatch):
    content = build_pcap(
        add_timestamps(build_udp_frame(), build_udp_frame(), build_udp_frame(), interval_us=70 * SECOND_US)
    )
    expected = metered(content).flow_records
    with monkeypatch.context() as patch:
        for name in ("time", "time_ns", "monotonic", "monotonic_ns", "clock_gettime"):
            patch.delattr(time, name)
        records = metered(content).flow_records
    assert len(records) == 2
    assert np.array_equal(records, expected)


def test_full_table_evicts_closed_and_embryonic_flows_before_open_flow(metered):
    syn = bytearray(bytes(build_tcp_frame("S")))
    flood = [bytes(syn[:34] + port.to_bytes(2) + syn[36:]) for port in range(1, 1001)]
    closed = [build_tcp_frame("S", port=50000), build_tcp_frame("RA", port=50000, from_server=True)]
    result = metered(
        add_timestamps(
            build_tcp_frame("S"),
            build_tcp_frame("SA", from_server=True),
            build_tcp_frame("A"),
            *closed,
            *flood,
            build_tcp_frame("A"),
        ),
        capacity=64,
    )
    assert result.flow_records["src_port"][0] == 50000
    assert sorted(result.get_values("src_port", *PACKET_COUNT_FIELDS)) == [
        *((port, 1, 0) for port in range(1, 1001)),
        (40000, 3, 1),
        (50000, 1, 1),
    ]
    assert 1002 - 64 <= result.meter.counters[EVICTION_COUNTER] < 1002


def test_table_of_open_flows_evicts_oldest(metered):
    result = metered(
        add_timestamps(
            *(build_udp_frame(port=port, from_server=from_server) for port in range(20) for from_server in (0, 1))
        ),
        capacity=16,
    )
    assert result.flow_records["src_port"].tolist() == list(range(20))
    assert result.meter.counters[EVICTION_COUNTER] == 4


@pytest.fixture
def packets(tmp_path):
    (tmp_path / "handshake.pcap").write_bytes(
        build_pcap(add_timestamps(build_tcp_frame("S"), build_tcp_frame("SA", from_server=True)))
    )
    (batch,) = CaptureReader(tmp_path / "handshake.pcap")
    return batch


def test_flows_expire_on_idle_link(packets):
    meter = FlowMeter(capacity=16)
    assert not list(meter.process_packets(packets))
    assert not list(meter.advance_time(START_US + 119 * SECOND_US))
    assert concatenate_batches(meter.advance_time(START_US + 125 * SECOND_US))[
        ["final", *PACKET_COUNT_FIELDS]
    ].tolist() == [(True, 1, 1)]
    assert not list(meter.flush())


def test_active_flow_emits_interim_record_after_one_second(packets):
    meter = FlowMeter(emit_interim=True, capacity=16)
    assert not [*meter.process_packets(packets), *meter.advance_time(START_US + SECOND_US - 1)]
    assert concatenate_batches(meter.advance_time(START_US + SECOND_US + 20_000))[
        ["final", "new_fwd_pkts", *PACKET_COUNT_FIELDS]
    ].tolist() == [(False, 1, 1, 1)]
    assert concatenate_batches(meter.flush())[["final", "new_fwd_pkts", *PACKET_COUNT_FIELDS]].tolist() == [
        (True, 0, 1, 1)
    ]


def test_answered_syn_flood_does_not_evict_open_connection(metered):
    flood = [
        frame
        for port in range(40)
        for frame in (build_tcp_frame("S", port=port), build_tcp_frame("SA", port=port, from_server=True))
    ]
    result = metered(
        add_timestamps(
            build_tcp_frame("S"),
            build_tcp_frame("SA", from_server=True),
            build_tcp_frame("A"),
            *flood,
            build_tcp_frame("PA", 5),
        ),
        capacity=16,
    )
    assert result.get_values("src_port", *PACKET_COUNT_FIELDS) == [(40000, 3, 1), *((port, 1, 1) for port in range(40))]


def build_interleaved_queries(query_count):
    """Return UDP queries and responses, where each response follows the next query."""
    queries, responses = (
        [bytes(build_udp_frame(port=port, from_server=from_server)) for port in range(query_count)]
        for from_server in (False, True)
    )
    return [queries[0], *(frame for pair in zip(queries[1:], responses, strict=False) for frame in pair), responses[-1]]


def test_eviction_keeps_pending_queries_and_active_connection(metered):
    keepalives = [build_tcp_frame(from_server=True), build_tcp_frame()]
    frames = [build_tcp_frame("S"), build_tcp_frame("SA", from_server=True), build_tcp_frame()]
    for index, frame in enumerate(build_interleaved_queries(200)):
        frames += [frame] if index % 50 else [frame, *keepalives]
    result = metered(add_timestamps(*frames), capacity=64)
    assert result.meter.counters[EVICTION_COUNTER] > 100
    assert result.get_values("src_port", *PACKET_COUNT_FIELDS) == [
        (40000, 10, 9),
        *((port, 1, 1) for port in range(200)),
    ]


def test_flood_does_not_evict_one_way_stream(metered):
    result = metered(
        add_timestamps(
            build_udp_frame(), build_udp_frame(), *(build_udp_frame(port=port) for port in range(40)), build_udp_frame()
        ),
        capacity=16,
    )
    assert result.get_values("src_port", *PACKET_COUNT_FIELDS)[0] == (40000, 3, 0)


def test_table_grows_up_to_max_capacity_except_for_flood(metered):
    def count_evictions(frames, max_capacity):
        return metered(add_timestamps(*frames), capacity=32, max_capacity=max_capacity).meter.counters[EVICTION_COUNTER]

    assert count_evictions(build_interleaved_queries(128), max_capacity=128) == 0
    assert count_evictions(build_interleaved_queries(128), max_capacity=64) == 64
    assert count_evictions([build_tcp_frame("S", port=port) for port in range(128)], max_capacity=128) == 96
