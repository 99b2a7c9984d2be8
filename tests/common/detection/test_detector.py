"""The `Detector` interface, with a toy detector whose alerts have no flow."""

import dataclasses

import numpy as np
import pytest
from pydantic import TypeAdapter

from agent.fleet.redaction import build_incident_report
from common.detection import pipeline as pipeline_module
from common.detection.detector import Detector
from common.detection.observations import ALLOWED, NEW_FLOW
from common.detection.pipeline import DetectionPipeline
from common.errors import InvalidDataError
from common.events.alert import Activity, Alert
from common.events.attack_classes import ATTACK_CLASSES, AttackClass, CorrelationKey, Severity
from common.events.incident import Incident
from common.events.incident_report import IncidentReport
from common.model.artifact import Model
from common.packets.addresses import join_address
from common.packets.records import SYN
from tests.support.packet_scenarios import generate_port_scan, make_packet, merge_packets

ATTACKER, VICTIM = "10.0.0.5", "10.0.0.9"
TRIGGER_PORT = 31337
TOY_CLASS = AttackClass("toy", 1_900_099, "Misc Attack", Severity.HIGH, CorrelationKey.SOURCE)


class ToyDetector(Detector):
    """Alerts on the client of each flow to TRIGGER_PORT, without reporting the flow."""

    def process_flows(self, batch):
        observations = batch.observations
        is_new = observations["state_flags"] & (NEW_FLOW | ALLOWED) == NEW_FLOW
        for observation in observations[is_new & (observations["dst_port"] == TRIGGER_PORT)]:
            timestamp = int(observation["first_seen"])
            activity = Activity(timestamp, timestamp, "used the trigger port", packet_count=1)
            source = join_address(observation["src_hi"], observation["src_lo"])
            yield Alert("toy", int(observation["clock"]), 0.8, activity, source=source)


@pytest.fixture(scope="module")
def model():
    return Model.load()


@pytest.fixture(autouse=True)
def _register_toy_detector(monkeypatch):
    monkeypatch.setitem(ATTACK_CLASSES, "toy", TOY_CLASS)
    monkeypatch.setattr(pipeline_module, "DETECTOR_TYPES", (*pipeline_module.DETECTOR_TYPES, ToyDetector))


def generate_triggers(*offsets_seconds):
    return [make_packet(offset, (ATTACKER, 40000 + offset), (VICTIM, TRIGGER_PORT), SYN) for offset in offsets_seconds]


def detect_transitions(model, packets, batch_count=1):
    pipeline = DetectionPipeline(model, seed=1)
    batches = np.array_split(packets, batch_count)
    return [each for batch in batches for each in pipeline.process_packets(batch)] + pipeline.flush()


@pytest.fixture
def incident(model):
    opened, closed = detect_transitions(model, merge_packets(generate_triggers(0, 10, 20)))
    assert (opened.state, closed.state, opened.id) == ("open", "closed", closed.id)
    return closed


def test_alerts_without_a_flow_become_one_incident(incident, model):
    assert (incident.kind, incident.sources, incident.targets) == ("toy", (ATTACKER,), ())
    assert (incident.flows, incident.packets, incident.example, incident.model) == (0, 3, None, model.id)
    assert incident.last_seen - incident.first_seen == 20_000_000


def test_eve_event_has_the_class_signature_and_no_flow_fields(incident):
    event = incident.to_eve()
    assert event.keys() == {"timestamp", "flow_id", "event_type", "src_ip", "alert", "incident"}
    assert event["src_ip"] == ATTACKER
    assert [event["alert"][key] for key in ("signature_id", "category", "severity")] == [1_900_099, "Misc Attack", 1]


@pytest.mark.parametrize("address_mode", ["plain", "pseudonyms", "hidden"])
def test_report_without_a_flow_is_valid_at_the_soc(incident, address_mode):
    payload = build_incident_report(dataclasses.asdict(incident), address_mode, b"key").model_dump_json()
    event = IncidentReport.model_validate_json(payload).to_eve()
    assert event["incident"].pop("addresses") == address_mode
    assert not event.keys() & {"proto", "dest_port"}
    assert (ATTACKER in payload, event == incident.to_eve()) == (address_mode == "plain",) * 2


def test_incident_without_a_flow_survives_serialization(incident):
    adapter = TypeAdapter(Incident)
    assert adapter.validate_json(adapter.dump_json(incident)) == incident


@pytest.mark.parametrize("batch_count", [1, 7, 303])
def test_alerts_of_two_detectors_are_correlated_in_clock_order(model, batch_count):
    packets = merge_packets(generate_triggers(0, 60, 400), generate_port_scan("10.0.0.6", VICTIM, 300, start=30))
    assert [(each.kind, each.state) for each in detect_transitions(model, packets, batch_count)] == [
        ("toy", "open"),
        ("portscan", "open"),
        ("portscan", "closed"),
        ("toy", "closed"),
        ("toy", "open"),
        ("toy", "closed"),
    ]


def test_alerts_of_two_detectors_with_one_class_and_host_are_one_incident(model, monkeypatch):
    class SweepDetector(ToyDetector):
        def process_flows(self, batch):
            return [dataclasses.replace(alert, attack_class="portscan") for alert in super().process_flows(batch)]

    monkeypatch.setattr(pipeline_module, "DETECTOR_TYPES", (pipeline_module.AggregateDetector, SweepDetector))
    packets = merge_packets(generate_triggers(0), generate_port_scan(ATTACKER, VICTIM, 300, start=60))
    _, closed = detect_transitions(model, packets)
    assert (closed.kind, closed.flows, closed.packets) == ("portscan", 300, 301)
    assert closed.example.src_ip == ATTACKER


def test_swap_model_is_rolled_back_if_a_later_detector_rejects_the_model(model, monkeypatch):
    def reject_model(self, model):
        raise InvalidDataError("unsuitable model")

    monkeypatch.setattr(ToyDetector, "swap_model", reject_model)
    pipeline = DetectionPipeline(model)
    with pytest.raises(InvalidDataError, match="unsuitable model"):
        pipeline.swap_model(dataclasses.replace(model, aggregate_detector=model.aggregate_detector | {"threshold": 2}))
    incidents = pipeline.process_packets(merge_packets(generate_port_scan(ATTACKER, VICTIM, 300))) + pipeline.flush()
    assert {(each.kind, each.model) for each in incidents} == {("portscan", model.id)}
