"""Training on a missed attack that is labeled with a built-in class."""

from dataclasses import replace

import numpy as np
import pytest

from agent.store.labeled_flows import FlowStore, LabeledBatch, TrainingRequest
from common.detection.pipeline import FlowAnalyzer
from common.federation.job_config import JobConfig
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.meter import FlowMeter
from common.model.artifact import Model
from tests.support import packet_scenarios, toy_model


def make_model(*classes, **detector_settings):
    return replace(toy_model.get_trained_model(), classes=classes, aggregate_detector=detector_settings)


def test_added_class_with_disabled_alerts_gets_a_second_output():
    model = make_model("benign", "botnet", enough={"botnet": 1e9, "worm": 1e9})
    assert JobConfig(add_classes=["botnet", "worm"]).get_output_classes(model) == (
        "benign",
        "botnet",
        "botnet+",
        "worm",
    )


def test_added_builtin_class_gets_a_second_output_that_its_flows_train(tmp_path):
    job = JobConfig(add_classes=["DoS", "worm", "portscan"])
    classes = job.get_output_classes(make_model("benign", "dos", "worm"))
    assert classes == ("benign", "dos", "worm", "dos+", "portscan")
    assert JobConfig(add_classes=["dos"]).get_output_classes(make_model(*classes)) == classes
    targets = []
    with FlowStore(tmp_path) as store:
        store.add_flows([LabeledBatch(np.arange(2), np.ones((2, len(FEATURE_NAMES))), np.array(["dos", "worm"]))], 9)
        request = TrainingRequest("soc", 1, 1, 1.0, 0, classes, FEATURE_NAMES)
        store.train_and_charge(request, 1, lambda _, labels, __: (targets.extend(labels) or b"", b""))
    assert targets == [3, 2]


@pytest.mark.parametrize("attack_class", ["bruteforce", "ddos"])
def test_second_output_opens_an_incident_of_the_builtin_class(attack_class):
    model, meter = Model.load(None), FlowMeter(emit_interim=True, emit_final=False)
    packets = packet_scenarios.merge_packets(packet_scenarios.generate_modbus_polling("10.0.0.5", "10.0.0.9", 30))
    rows = np.concatenate([rows.copy() for part in (meter.process_packets(packets), meter.flush()) for rows in part])
    probabilities = np.zeros((len(rows), len(model.classes) + 1), np.float32)
    probabilities[:, -1] = 1
    detector = FlowAnalyzer(replace(model, classes=(*model.classes, f"{attack_class}+"), aggregate_detector={}))
    incidents = detector.process_flows(rows, probabilities) + detector.advance_clock()
    assert [(incident.state, incident.kind) for incident in incidents] == [
        ("open", attack_class),
        ("closed", attack_class),
    ]
