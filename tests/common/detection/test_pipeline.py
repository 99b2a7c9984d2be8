"""The pipeline with the default model, on synthetic traffic whose counts are known by construction."""

import gc
from dataclasses import replace
from ipaddress import ip_network

import numpy as np
import pytest

from common.detection.aggregate.engine import EngineState
from common.detection.allowlist import AllowRule
from common.detection.flow_classifier import FlowClassifier
from common.detection.incidents.statistics import MAX_OPEN_INCIDENTS
from common.detection.pipeline import DetectionPipeline, FlowAnalyzer
from common.errors import InvalidDataError
from common.flows.meter import FlowMeter
from common.model.artifact import Model
from common.model.inference import Predictor
from common.packets.records import ICMP, SECOND_US, SYN, TCP, UDP
from tests.support import packet_scenarios
from tests.support.packet_scenarios import START_SECONDS, generate_port_scan, merge_packets

ATTACKER, VICTIM = "10.0.0.5", "10.0.0.9"


@pytest.fixture(scope="module")
def model():
    return Model.load()


def detect_transitions(model, packets, batch_size=None, **options):
    pipeline, batch_size = DetectionPipeline(model, seed=0, **options), batch_size or len(packets)
    batches = (packets[offset : offset + batch_size] for offset in range(0, len(packets), batch_size))
    return [each for batch in batches for each in pipeline.process_packets(batch)] + pipeline.flush()


def detect_closed_incidents(model, packets, **options):
    incidents = detect_transitions(model, packets, **options)
    opened_ids = sorted(each.id for each in incidents if each.state == "open")
    assert opened_ids == sorted({each.id for each in incidents if each.state == "closed"})
    return [each for each in incidents if each.state == "closed"]


def get_kinds_and_hosts(incidents):
    return [(each.kind, each.sources, each.targets) for each in incidents]


def test_scan_is_one_incident_with_exact_evidence(model):
    (incident,) = detect_closed_incidents(model, merge_packets(generate_port_scan(ATTACKER, VICTIM, 1000)))
    assert get_kinds_and_hosts([incident]) == [("portscan", (ATTACKER,), (VICTIM,))]
    assert (incident.flows, incident.packets, incident.first_seen) == (1000, 1000, START_SECONDS * SECOND_US)
    assert incident.evidence == "1,000 ports on 1 host in 2 s, 100% unanswered"


@pytest.mark.parametrize("hosts", [(ATTACKER, VICTIM), ("2001:db8::5", "2001:db8::9")])
@pytest.mark.parametrize(("probes", "replies"), [(True, False), (True, True), (False, True)])
def test_scanner_is_the_source_in_either_capture_direction(model, hosts, probes, replies):
    incidents = detect_closed_incidents(
        model, merge_packets(generate_port_scan(*hosts, 500, probes=probes, replies=replies))
    )
    assert get_kinds_and_hosts(incidents) == [("portscan", hosts[:1], hosts[1:])]


def test_slow_scan_is_one_incident(model):
    (incident,) = detect_closed_incidents(
        model, merge_packets(generate_port_scan(ATTACKER, VICTIM, 150, interval_seconds=15, replies=True))
    )
    assert (incident.kind, incident.flows) == ("portscan", 150)


def test_host_sweep_is_a_portscan(model):
    probes = (
        packet_scenarios.make_packet(host / 100, (ATTACKER, 50123), (f"10.0.1.{host}", 23), SYN)
        for host in range(1, 255)
    )
    (incident,) = detect_closed_incidents(model, merge_packets(probes))
    assert (incident.kind, incident.sources, incident.flows) == ("portscan", (ATTACKER,), 254)


@pytest.mark.parametrize("replies", [False, True])
def test_spoofed_flood_is_one_incident_for_its_target(model, replies):
    (incident,) = detect_closed_incidents(
        model, merge_packets(packet_scenarios.generate_spoofed_flood(VICTIM, 20_000, replies=replies))
    )
    assert (incident.kind, incident.targets, incident.flows) == ("ddos", (VICTIM,), 20_000)
    sources = int(incident.evidence.split("about ")[1].split()[0].replace(",", ""))
    assert sources == pytest.approx(20_000, rel=0.05)


def test_amplification_targets_the_receiving_host(model):
    (incident,) = detect_closed_incidents(model, merge_packets(packet_scenarios.generate_amplification(VICTIM, 10_000)))
    assert (incident.kind, incident.targets, incident.packets) == ("ddos", (VICTIM,), 10_000)
    assert incident.example.dest_ip == VICTIM


@pytest.mark.parametrize("packet_fields", [(SYN, 0, TCP), (0, 32, UDP)])
def test_single_flow_flood_is_detected(model, packet_fields):
    packets = merge_packets(
        packet_scenarios.make_packet(index / 5000, (ATTACKER, 4444), (VICTIM, 80), *packet_fields)
        for index in range(20_000)
    )
    (incident,) = detect_closed_incidents(model, packets)
    assert (incident.kind, incident.flows, incident.packets) == ("ddos", 1, 20_000)


def test_slowloris_is_dos(model):
    (incident,) = detect_closed_incidents(
        model, merge_packets(packet_scenarios.generate_slowloris(ATTACKER, VICTIM, 300))
    )
    assert get_kinds_and_hosts([incident]) == [("dos", (ATTACKER,), (VICTIM,))]
    assert incident.evidence.startswith("300 connections")
    assert incident.evidence.endswith("100% held open")


def test_scan_and_subsequent_brute_force_are_two_incidents(model):
    packets = merge_packets(
        generate_port_scan(ATTACKER, VICTIM, 1000),
        packet_scenarios.generate_ftp_brute_force(ATTACKER, VICTIM, 80, start=20),
    )
    assert sorted((each.kind, each.flows) for each in detect_closed_incidents(model, packets)) == [
        ("bruteforce", 80),
        ("portscan", 1000),
    ]


def test_two_scanners_are_two_incidents(model):
    incidents = detect_closed_incidents(
        model, merge_packets(generate_port_scan(ATTACKER, VICTIM, 300), generate_port_scan("10.0.0.6", VICTIM, 300))
    )
    assert sorted(each.sources for each in incidents) == [(ATTACKER,), ("10.0.0.6",)]


def test_scan_is_detected_during_a_flood(model):
    packets = merge_packets(
        packet_scenarios.generate_spoofed_flood(VICTIM, 60_000),
        generate_port_scan(ATTACKER, "10.0.0.7", 300, start=20, interval_seconds=0.02),
    )
    assert sorted((each.kind, each.targets) for each in detect_closed_incidents(model, packets)) == [
        ("ddos", (VICTIM,)),
        ("portscan", ("10.0.0.7",)),
    ]


def generate_dns_lookups(server, seconds):
    for index in range(seconds * 33):
        client = (f"10.0.2.{index % 3 + 1}", 20000 + index)
        yield packet_scenarios.make_packet(index / 33, client, (server, 53), 0, 40, UDP)
        yield packet_scenarios.make_packet(index / 33 + 0.001, (server, 53), client, 0, 120, UDP)


def test_scan_incident_excludes_legitimate_clients(model):
    packets = merge_packets(
        generate_dns_lookups(VICTIM, 120), generate_port_scan(ATTACKER, VICTIM, 1000, start=30, replies=True)
    )
    assert get_kinds_and_hosts(detect_closed_incidents(model, packets)) == [("portscan", (ATTACKER,), (VICTIM,))]


@pytest.mark.parametrize("lookup_seconds", [110, 120, 140])
def test_flood_incident_excludes_legitimate_clients(model, lookup_seconds):
    flood = packet_scenarios.generate_spoofed_flood(VICTIM, 10_000, start=30)
    (incident,) = detect_closed_incidents(model, merge_packets(generate_dns_lookups(VICTIM, lookup_seconds), flood))
    assert (incident.kind, incident.packets) == ("ddos", 10_000)


def test_second_flood_vector_joins_the_incident(model):
    udp_flood = (
        packet_scenarios.make_packet(
            20 + index / 2000, (f"10.1.{index // 250}.{index % 250}", 4000), (VICTIM, 53), 0, 500, UDP
        )
        for index in range(10_000)
    )
    (incident,) = detect_closed_incidents(
        model, merge_packets(packet_scenarios.generate_spoofed_flood(VICTIM, 10_000), udp_flood)
    )
    assert (incident.kind, incident.packets) == ("ddos", 20_000)


def test_fast_scan_is_not_a_flood(model):
    packets = merge_packets(generate_port_scan(ATTACKER, VICTIM, 9000, interval_seconds=0.0001, replies=True))
    assert get_kinds_and_hosts(detect_closed_incidents(model, packets)) == [("portscan", (ATTACKER,), (VICTIM,))]


def test_scan_and_later_flood_from_one_source_are_two_incidents(model):
    flood = (
        packet_scenarios.make_packet(30 + index / 2000, (ATTACKER, 1024 + index), ("10.0.0.7", 80), SYN)
        for index in range(10_000)
    )
    incidents = detect_closed_incidents(model, merge_packets(generate_port_scan(ATTACKER, VICTIM, 1000), flood))
    assert get_kinds_and_hosts(incidents) == [
        ("portscan", (ATTACKER,), (VICTIM,)),
        ("ddos", (ATTACKER,), ("10.0.0.7",)),
    ]


def test_reflection_on_an_allowed_host_is_detected(model):
    packets = merge_packets(packet_scenarios.generate_amplification(VICTIM, 5000))
    assert [
        each.targets for each in detect_closed_incidents(model, packets, allow_rules=[AllowRule(ip_network(VICTIM))])
    ] == [(VICTIM,)]


def test_camera_stream_raises_no_incident(model):
    packets = merge_packets(
        packet_scenarios.make_packet(index / 800, (ATTACKER, 40000), (VICTIM, 5004), 0, 1316, UDP)
        for index in range(20_000)
    )
    assert detect_transitions(model, packets) == []


def test_modbus_polling_raises_no_incident(model):
    assert (
        detect_transitions(model, merge_packets(packet_scenarios.generate_modbus_polling(ATTACKER, VICTIM, 900))) == []
    )


def test_incident_opens_within_three_seconds_and_closes_on_an_idle_link(model):
    pipeline = DetectionPipeline(model)
    incidents = pipeline.process_packets(
        merge_packets(generate_port_scan(ATTACKER, VICTIM, 100))
    ) + pipeline.advance_time((START_SECONDS + 3) * SECOND_US)
    assert [each.state for each in incidents] == ["open"]
    assert pipeline.advance_time((START_SECONDS + 60) * SECOND_US) == []
    assert [each.state for each in pipeline.advance_time((START_SECONDS + 200) * SECOND_US)] == ["closed"]
    assert pipeline.flush() == []


def test_later_scan_opens_a_new_incident_and_stray_probes_do_not(model):
    stray_probes = generate_port_scan(ATTACKER, "10.0.0.7", 5, start=300)
    packets = merge_packets(
        generate_port_scan(ATTACKER, VICTIM, 300), stray_probes, generate_port_scan(ATTACKER, VICTIM, 200, start=600)
    )
    assert [(each.flows, each.targets) for each in detect_closed_incidents(model, packets)] == [
        (300, (VICTIM,)),
        (200, (VICTIM,)),
    ]


@pytest.mark.parametrize("batch_size", [1, 97, 5000])
def test_incidents_do_not_depend_on_batch_size(model, batch_size):
    packets = merge_packets(
        generate_port_scan(ATTACKER, VICTIM, 400, replies=True),
        packet_scenarios.generate_ftp_brute_force("10.0.0.6", VICTIM, 40),
        packet_scenarios.generate_spoofed_flood("10.0.0.7", 3000, start=200),
    )
    expected = detect_transitions(model, packets)
    assert len(expected) == 6
    assert detect_transitions(model, packets, batch_size) == expected


def test_attacks_beyond_max_open_incidents_are_all_counted(model):
    count = MAX_OPEN_INCIDENTS + 20
    scans = [
        generate_port_scan(
            f"10.1.{index // 200}.{index % 200}", f"10.2.{index // 200}.{index % 200}", 100, start=index / 10
        )
        for index in range(count)
    ]
    incidents = detect_closed_incidents(model, merge_packets(*scans))
    assert MAX_OPEN_INCIDENTS <= len(incidents) <= count
    assert sum(each.flows for each in incidents) == 100 * count


def test_allow_rule_applies_only_to_its_source_and_target(model):
    packets = merge_packets(
        generate_port_scan(ATTACKER, VICTIM, 300, replies=True),
        generate_port_scan(ATTACKER, "10.9.0.1", 300),
        generate_port_scan("10.0.0.6", VICTIM, 300),
    )
    rule = AllowRule(ip_network(ATTACKER), target=ip_network("10.0.0.0/24"))
    assert sorted(get_kinds_and_hosts(detect_closed_incidents(model, packets, allow_rules=[rule]))) == [
        ("portscan", (ATTACKER,), ("10.9.0.1",)),
        ("portscan", ("10.0.0.6",), (VICTIM,)),
    ]


def meter_flows(packets):
    meter = FlowMeter(emit_interim=True, emit_final=False)
    return np.concatenate(
        [records.copy() for batches in (meter.process_packets(packets), meter.flush()) for records in batches]
    )


@pytest.mark.parametrize(
    ("stride", "probability", "expected_kinds"), [(1, 0.9, ["tamper"]), (1, 0.5, []), (10, 0.9, [])]
)
def test_learned_class_needs_many_confidently_flagged_flows(model, stride, probability, expected_kinds):
    records = meter_flows(merge_packets(packet_scenarios.generate_modbus_polling(ATTACKER, VICTIM, 200)))
    probabilities = np.zeros((len(records), len(model.classes) + 1), np.float32)
    probabilities[::stride, -1] = probability
    probabilities[:, 0] = 1 - probabilities[:, -1]
    analyzer = FlowAnalyzer(model)
    analyzer.swap_model(replace(model, classes=(*model.classes, "tamper")))
    incidents = [
        each
        for each in analyzer.process_flows(records, probabilities) + analyzer.advance_clock()
        if each.state == "closed"
    ]
    assert [(each.kind, each.flows) for each in incidents] == [(kind, 400) for kind in expected_kinds]


def test_swap_model_rejects_corrupt_classifier_and_detection_continues(model):
    pipeline = DetectionPipeline(model)
    with pytest.raises(InvalidDataError, match="aggregate detector is corrupt"):
        pipeline.swap_model(replace(model, aggregate_detector=model.aggregate_detector | {"output_bias": [1, 2]}))
    incidents = pipeline.process_packets(merge_packets(generate_port_scan(ATTACKER, VICTIM, 300))) + pipeline.flush()
    assert {(each.kind, each.model) for each in incidents} == {("portscan", model.id)}


def test_flow_classifier_deduplication_preserves_probabilities(model):
    records = meter_flows(
        merge_packets(
            generate_port_scan(ATTACKER, VICTIM, 900), packet_scenarios.generate_ftp_brute_force(ATTACKER, VICTIM, 400)
        )
    )
    expected = Predictor(model).predict_probabilities(
        np.stack([records[name] for name in model.columns], 1).astype(np.float32)
    )
    np.testing.assert_allclose(FlowClassifier(model).predict_probabilities(records), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_and_predictions_give_consistent_incidents(model, seed):
    """Random packets among a few hosts, random confident predictions, and low thresholds."""
    rng, count = np.random.default_rng(seed), 3000
    packets = merge_packets([packet_scenarios.make_packet(0, (ATTACKER, 1), (VICTIM, 1))] * count)
    for field, values in (("src_lo", 4), ("dst_lo", 4), ("src_port", 60000), ("dst_port", 60000)):
        packets[field] += rng.integers(rng.choice([1, 3, values]), size=count).astype(packets[field].dtype)
    packets["protocol"] = rng.choice(rng.choice([TCP, TCP, UDP, ICMP, 47], 2), count)
    packets["flags"] = rng.choice(rng.integers(32, size=3), count) * (packets["protocol"] == TCP)
    packets["icmp_type"] = np.where(packets["protocol"] == ICMP, rng.choice([0, 3, 8, 11], count), -1)
    packets["icmp_code"], packets["payload"] = packets["icmp_type"], rng.choice([0, 0, 100], count)
    packets["time"] += (rng.pareto(1, count) * 10 ** rng.uniform(1, 5)).cumsum().astype(int)
    records = meter_flows(packets)
    predictions = rng.choice(rng.integers(len(model.classes), size=2), len(records), p=[0.9, 0.1])
    low_thresholds = model.aggregate_detector | {"threshold": rng.choice([0.0, 0.5]), "enough": {}}
    analyzer = FlowAnalyzer(replace(model, aggregate_detector=low_thresholds))
    incidents = (
        analyzer.process_flows(records, np.eye(len(model.classes), dtype=np.float32)[predictions])
        + analyzer.advance_clock()
    )
    closed = [each for each in incidents if each.state == "closed"]
    assert sorted(each.id for each in incidents if each.state == "open") == sorted(each.id for each in closed)
    assert sum(each.packets for each in closed) <= count
    assert all(
        each.sources and each.targets and each.first_seen <= each.last_seen and each.to_eve() for each in incidents
    )


def test_finished_pipeline_frees_its_tables_without_the_cycle_collector(model):
    def count_engines():
        return sum(type(each) is EngineState for each in gc.get_objects())

    packets = merge_packets(generate_port_scan(ATTACKER, VICTIM, 1000))
    detect_transitions(model, packets)  # compiling may retain an engine
    gc.collect()
    gc.disable()
    try:
        initial_count = count_engines()
        assert detect_transitions(model, packets)
        assert count_engines() == initial_count
    finally:
        gc.enable()
