"""Verdicts from end to end: the detector, the flow recorder, the verdict handler and the stores."""

import numpy as np
import pytest

from agent.config import GatewayConfig, StoreConfig
from agent.labeling.flow_filter import FlowFilter
from agent.labeling.formatting import build_listing
from agent.labeling.service import LabelingService, NoMatchingFlowsError
from agent.labeling.verdict_handler import VerdictHandler
from agent.runtime.gateway_pipeline import GatewayPipeline
from agent.store.incident_journal import IncidentJournal
from agent.store.labeled_flows import StoreFullError, TrainingRequest
from common.capture.reader import CaptureReader
from common.flows.feature_schema import FEATURE_NAMES
from common.messaging import messages
from common.model.artifact import Model
from common.packets.records import SECOND_US, UDP
from common.runtime.polling import wait_until
from tests.support import packet_scenarios
from tests.support.packet_scenarios import START_SECONDS, merge_packets
from tests.support.scapy_captures import write_scan

HOST, SERVER, OTHER = "10.0.0.5", "10.0.0.9", "10.0.0.77"


class GatewayHarness:
    """Drives a detector as the service does."""

    def __init__(self, config, detector, labeling_service):
        self.config, self.detector, self.labeling_service = config, detector, labeling_service

    def process_traffic(self, *traffic, until):
        """Return the incidents that open by `until` seconds."""
        packets, incidents, pipeline = merge_packets(*traffic), [], self.detector.pipeline
        for batch in np.array_split(packets, len(packets) // 500 + 1):
            incidents += pipeline.process_packets(batch) + self.detector.run_periodic_tasks()
        incidents += pipeline.advance_time((START_SECONDS + until) * SECOND_US)
        self.wait_for_writer()
        return [incident for incident in incidents if incident.state == "open"]

    def wait_for_writer(self):
        """Wait for a complete cycle of the writer thread. Return the incidents that dismissals have closed."""
        transitions, recorder = self.detector.incident_tracker.drain_transitions(), self.detector.flow_recorder
        IncidentJournal(self.config.state_dir).append_transitions(transitions, report_to_soc=False)
        closed_incidents = self.detector.run_periodic_tasks()
        recorder.flush()
        target_count = recorder.write_cycle_count + 2
        wait_until(lambda: recorder.write_cycle_count >= target_count, "the writer thread", interval_seconds=0.002)
        return closed_incidents + self.detector.run_periodic_tasks()

    def dismiss_incident(self, incident):
        self.labeling_service.label_incident(incident.id, "benign")
        return self.wait_for_writer()

    def undo_verdict(self, reference):
        self.labeling_service.undo_verdicts([self.labeling_service.find_verdict_to_undo(str(reference))])
        self.wait_for_writer()

    def send_soc_verdict(self, incident_id, action, label=None):
        handler = VerdictHandler(self.config, self.detector.flow_recorder.write_pending)
        status = handler.handle_verdict(
            messages.VerdictMessage(id=1, incident=incident_id, action=action, label=label, actor="ana")
        )
        self.wait_for_writer()
        return status

    @property
    def label_counts(self):
        usages = self.labeling_service.flow_store.get_budget_usage(1)
        return {usage.label: usage.flow_count for usage in usages if usage.label}


@pytest.fixture
def gateway(tmp_path, monkeypatch, request):
    monkeypatch.setattr("agent.labeling.flow_recorder.FLUSH_INTERVAL_SECONDS", 0.01)
    config = GatewayConfig(state_dir=tmp_path, store=StoreConfig(**getattr(request, "param", {})))
    with (
        GatewayPipeline(config, Model.load(None), seed=0) as detector,
        LabelingService(config, "admin") as labeling_service,
    ):
        yield GatewayHarness(config, detector, labeling_service)


def generate_dns_queries(client, count, start=0.0, port=53):
    for index in range(count):
        endpoints = (client, 20000 + index), (SERVER, port)
        yield packet_scenarios.make_packet(start + index, *endpoints, payload=40, protocol=UDP)
        yield packet_scenarios.make_packet(start + index + 0.01, *endpoints[::-1], payload=90, protocol=UDP)


def generate_scan(start=0, host=HOST, target=SERVER, ports=200):
    return packet_scenarios.generate_port_scan(host, target, ports, start, replies=True)


def get_kinds(incidents):
    return [incident.kind for incident in incidents]


def test_verdict_labels_only_flows_of_incident(gateway):
    (incident,) = gateway.process_traffic(
        generate_scan(3), generate_dns_queries(HOST, 10), generate_dns_queries(OTHER, 10), until=400
    )
    assert gateway.label_counts == {}
    assert gateway.labeling_service.label_incident(
        incident.id[:6].upper(), None, dry_run=True
    ).insert_stats.new_counts == {"portscan": 200}
    assert (gateway.label_counts, gateway.labeling_service.flow_store.verdict_log.list_verdicts()) == ({}, [])
    gateway.labeling_service.label_incident(incident.id, None)
    assert gateway.label_counts == {"portscan": 200}


def test_recorded_flow_equals_imported_flow(gateway, tmp_path):
    capture = write_scan(tmp_path / "scan.pcap")
    incident, _ = gateway.detector.pipeline.replay_capture(CaptureReader(capture))
    gateway.wait_for_writer()
    gateway.labeling_service.label_incident(incident.id, None)
    rows = []
    for job in 1, 2:
        request = TrainingRequest("soc", job, 1, 1.0, 0, ("portscan",), FEATURE_NAMES)
        gateway.labeling_service.flow_store.train_and_charge(
            request, 9, lambda features, *_: (rows.append(features) or b"", b"")
        )
        stats = gateway.labeling_service.import_files([capture], FlowFilter(), "portscan").insert_stats
    assert (stats.new_counts, stats.existing_count, len(rows[0])) == ({}, 500, 500)
    assert np.array_equal(*rows)


def test_verdict_labels_later_flows_unless_undone(gateway):
    first, second = gateway.process_traffic(generate_scan(), generate_scan(1, host=OTHER, ports=300), until=10)
    assert gateway.labeling_service.label_incident(first.id, "worm").has_pending_flows
    gateway.labeling_service.label_incident(second.id, None)
    gateway.undo_verdict("last")
    assert gateway.label_counts == {}
    gateway.process_traffic(until=400)
    assert gateway.label_counts == {"worm": 200}


def test_filter_verdict_labels_later_flows(gateway):
    gateway.process_traffic(generate_dns_queries(HOST, 200), until=200)
    gateway.labeling_service.label_matching_flows(
        FlowFilter(hosts=(HOST,), until=(START_SECONDS + 149) * SECOND_US), "tunnel"
    )
    assert 0 < gateway.label_counts["tunnel"] < 100
    gateway.process_traffic(until=400)
    assert gateway.label_counts == {"tunnel": 150}


def test_filter_selects_by_host_peer_port_and_time(gateway):
    gateway.process_traffic(
        generate_dns_queries(HOST, 10),
        generate_dns_queries(HOST, 7, port=123),
        generate_dns_queries(OTHER, 5),
        until=400,
    )

    def count_matches(**criteria):
        return gateway.labeling_service.label_matching_flows(
            FlowFilter(**criteria), "x", dry_run=True
        ).insert_stats.new_counts["x"]

    assert count_matches(hosts=[HOST]) == count_matches(hosts=[SERVER], peers=["10.0.0.0/29"]) == 17
    assert count_matches(hosts=[SERVER], ports=[53]) == 15
    assert (
        count_matches(hosts=[OTHER], since=(START_SECONDS + 1) * SECOND_US, until=(START_SECONDS + 3) * SECOND_US) == 3
    )
    with pytest.raises(
        NoMatchingFlowsError,
        match=r"no flows of 10\.0\.0\.5 with 10\.0\.0\.77 .* has 22 flows from 2023-11-14 22:13:20",
    ):
        count_matches(hosts=[HOST], peers=[OTHER])


def test_benign_filter_skips_incidents_and_attack_labels(gateway):
    gateway.process_traffic(generate_scan(3), generate_dns_queries(HOST, 10), generate_dns_queries(OTHER, 5), until=400)
    gateway.labeling_service.label_matching_flows(FlowFilter(hosts=[OTHER]), "tunnel")
    result = gateway.labeling_service.label_matching_flows(FlowFilter(since=START_SECONDS * SECOND_US), "benign")
    assert (result.skipped_counts.total(), result.insert_stats.preserved_count) == (200, 5)
    assert gateway.label_counts == {"benign": 10, "tunnel": 5}
    assert (
        gateway.labeling_service.label_matching_flows(
            FlowFilter(hosts=["10.0.0.0/24"]), "benign"
        ).insert_stats.preserved_count
        == 5
    )
    replaced = gateway.labeling_service.label_matching_flows(FlowFilter(hosts=[OTHER]), "benign", overwrite=True)
    assert replaced.insert_stats.relabeled_counts == {"tunnel": 5}


def test_benign_filter_does_not_preempt_pending_attack_verdict(gateway, monkeypatch):
    gateway.process_traffic(generate_dns_queries(HOST, 200), until=200)
    gateway.labeling_service.label_matching_flows(FlowFilter(hosts=(HOST,)), "tunnel")
    with monkeypatch.context() as patch:
        patch.setattr(LabelingService, "label_pending_flows", lambda _: None)
        gateway.process_traffic(until=400)
        gateway.labeling_service.label_matching_flows(FlowFilter(hosts=(SERVER,)), "benign")
    gateway.wait_for_writer()
    assert gateway.label_counts == {"tunnel": 200}


def test_verdicts_are_undone_in_any_order_without_restoring_budget(gateway):
    (incident,) = gateway.process_traffic(generate_scan(), until=400)
    row_counts = []

    def train(job):
        request = TrainingRequest("soc", job, 1, 1.0, 0, ("benign", "portscan", "worm"), ("flow_duration",))
        gateway.labeling_service.flow_store.train_and_charge(
            request, 1, lambda rows, *_: (row_counts.append(len(rows)) or b"", b"")
        )

    for label in None, "worm", "benign":
        gateway.labeling_service.label_incident(incident.id, label)
    train(1)
    for verdict_id, expected_counts in (2, {"benign": 200}), (3, {"portscan": 200}), (1, {}):
        gateway.undo_verdict(verdict_id)
        assert gateway.label_counts == expected_counts
    gateway.labeling_service.label_matching_flows(FlowFilter(hosts=[HOST]), "worm")
    train(2)
    assert (gateway.label_counts, row_counts) == ({"worm": 200}, [200, 0])


def test_dismissal_suppresses_and_counts_recurrences_until_undone(gateway):
    (incident,) = gateway.process_traffic(generate_scan(), until=400)
    gateway.dismiss_incident(incident)
    assert (
        gateway.process_traffic(
            generate_scan(2000), generate_scan(4000), generate_dns_queries(HOST, 40, 1980), until=5000
        )
        == []
    )
    (listed,) = build_listing(gateway.labeling_service)["verdicts"]
    assert (listed["quiets"], listed["repeats"], listed["by"]) == (True, 2, "admin")
    assert gateway.label_counts == {"benign": 200}
    gateway.undo_verdict(1)
    assert get_kinds(gateway.process_traffic(generate_scan(6000), until=7000)) == ["portscan"]


def test_dismissal_survives_restart_until_later_verdict(gateway):
    (incident,) = gateway.process_traffic(generate_scan(), until=400)
    gateway.dismiss_incident(incident)
    with GatewayPipeline(gateway.config, Model.load(None), seed=0) as detector:
        restarted = GatewayHarness(gateway.config, detector, gateway.labeling_service)
        assert restarted.process_traffic(generate_scan(2000), until=3000) == []
        gateway.labeling_service.label_incident(incident.id, None)
        restarted.wait_for_writer()
        assert get_kinds(restarted.process_traffic(generate_scan(4000), until=5000)) == ["portscan"]


@pytest.mark.parametrize(
    ("attack", "kind"),
    [
        (lambda: generate_scan(2000, ports=2000), "portscan"),
        (lambda: generate_scan(2000, target=OTHER), "portscan"),
        (lambda: generate_scan(2000, host=OTHER), "portscan"),
        (lambda: (packet for index in range(8) for packet in generate_scan(2000 + 5 * index)), "portscan"),
        (lambda: packet_scenarios.generate_ftp_brute_force(HOST, SERVER, 60, start=2000), "bruteforce"),
    ],
    ids=["more ports", "another target", "another source", "far more often", "another kind"],
)
def test_attack_that_differs_from_dismissed_incident_is_reported(gateway, attack, kind):
    gateway.dismiss_incident(*gateway.process_traffic(generate_scan(), until=400))
    assert get_kinds(gateway.process_traffic(generate_scan(1998), attack(), until=3000)) == [kind]


def test_dismissal_closes_ongoing_incident_so_that_it_hides_no_attack(gateway):
    (incident,) = gateway.process_traffic(packet_scenarios.generate_ftp_brute_force(HOST, SERVER, 200), until=230)
    assert [(closed.id, closed.state) for closed in gateway.dismiss_incident(incident)] == [(incident.id, "closed")]
    assert (
        gateway.process_traffic(packet_scenarios.generate_ftp_brute_force(HOST, SERVER, 200, start=235), until=465)
        == []
    )
    both = (packet_scenarios.generate_ftp_brute_force(HOST, target, 60, start=470) for target in (SERVER, OTHER))
    assert [opened.targets for opened in gateway.process_traffic(*both, until=800)] == [(OTHER,)]


def test_soc_undoes_only_its_own_verdicts(gateway):
    (incident,) = gateway.process_traffic(generate_scan(), until=400)
    gateway.labeling_service.label_incident(incident.id, None)
    assert (gateway.send_soc_verdict(incident.id, "rename", "Worm "), gateway.label_counts) == (
        "applied",
        {"worm": 200},
    )
    assert (
        gateway.send_soc_verdict(incident.id, "dismiss"),
        gateway.process_traffic(generate_scan(2000), until=3000),
    ) == ("applied", [])
    assert build_listing(gateway.labeling_service)["verdicts"][-1]["by"] == "ana at the SOC"
    assert (gateway.send_soc_verdict(incident.id, "undo"), gateway.label_counts) == ("applied", {"portscan": 200})
    assert get_kinds(gateway.process_traffic(generate_scan(4000), until=5000)) == ["portscan"]
    assert gateway.send_soc_verdict("f" * 16, "confirm") == "unknown incident"
    assert gateway.send_soc_verdict(incident.id, "rename", "???") == "failed"


@pytest.mark.parametrize("gateway", [{"max_flows": 50}], indirect=True)
def test_full_store_rejects_labels_but_accepts_dismissal(gateway):
    (incident,) = gateway.process_traffic(generate_scan(), until=400)
    with pytest.raises(StoreFullError):
        gateway.labeling_service.label_incident(incident.id, None)
    gateway.dismiss_incident(incident)
    assert (gateway.label_counts, gateway.process_traffic(generate_scan(2000), until=3000)) == ({}, [])


@pytest.mark.parametrize("gateway", [{"recent_flows": 4000}], indirect=True)
def test_flood_evicts_no_labels_earlier_incident_or_sample(gateway):
    (earlier,) = gateway.process_traffic(
        generate_scan(), generate_dns_queries(OTHER, 50), generate_dns_queries(HOST, 30), until=400
    )
    gateway.labeling_service.label_matching_flows(FlowFilter(hosts=[OTHER]), "tunnel")
    (flood,) = gateway.process_traffic(packet_scenarios.generate_spoofed_flood(SERVER, 60_000, start=500), until=900)
    assert gateway.labeling_service.flow_buffer.get_flow_extent()[0] <= 2000 + 80 + 200
    gateway.labeling_service.label_incident(earlier.id, None)
    gateway.labeling_service.label_incident(flood.id, None)
    gateway.labeling_service.label_matching_flows(FlowFilter(hosts=[HOST], ports=[53]), "benign")
    assert gateway.label_counts.items() >= {"tunnel": 50, "portscan": 200, "benign": 30}.items()
    assert gateway.label_counts["ddos"] > 1000


def test_corrupt_flow_buffer_does_not_stop_detection(tmp_path, caplog):
    (tmp_path / "recent.db").write_bytes(b"junk" * 1000)
    with GatewayPipeline(GatewayConfig(state_dir=tmp_path), Model.load(None)) as detector:
        incidents = detector.pipeline.process_packets(merge_packets(generate_scan())) + detector.pipeline.flush()
    assert get_kinds(incidents) == ["portscan"] * 2
    assert "recent.db: file is not a database" in caplog.text
