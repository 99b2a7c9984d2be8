"""The correlator by itself, without any detector."""

import dataclasses
import subprocess
import sys
from ipaddress import ip_address
from unittest.mock import Mock

import pytest

from common.detection.incidents.correlator import (
    INCIDENT_IDLE_TIMEOUT_US,
    INCIDENT_UPDATE_INTERVAL_US,
    IncidentCorrelator,
)
from common.detection.incidents.statistics import MAX_OPEN_INCIDENTS
from common.events.alert import Activity, Alert
from common.events.attack_classes import ATTACK_CLASSES
from common.packets.records import SECOND_US


def make_alert(attack_class="portscan", clock=0, source_index=1, target_index=1):
    activity = Activity(clock, clock, "evidence", packet_count=1)
    source, target = ip_address("10.1.0.0") + source_index, ip_address("10.2.0.0") + target_index
    return Alert(attack_class, clock, 0.9, activity, source, target)


@pytest.fixture
def correlator():
    return IncidentCorrelator("model id", seed=1)


@pytest.mark.parametrize(
    ("attack_class", "changes", "opens_incident"),
    [
        ("portscan", {"target_index": 2}, False),
        ("portscan", {"source_index": 2}, True),
        ("ddos", {"source_index": 2}, False),
        ("ddos", {"target_index": 2}, True),
    ],
)
def test_correlation_key_of_the_class_selects_the_incident(correlator, attack_class, changes, opens_incident):
    correlator.handle_alert(make_alert(attack_class))
    assert bool(correlator.handle_alert(make_alert(attack_class, **changes))) == opens_incident


def test_incident_closes_one_idle_timeout_after_its_last_alert(correlator):
    correlator.handle_alert(make_alert())
    correlator.handle_alert(make_alert(clock=SECOND_US, target_index=2))
    assert correlator.close_idle_incidents(SECOND_US + INCIDENT_IDLE_TIMEOUT_US - 1) == []
    (incident,) = correlator.close_idle_incidents(SECOND_US + INCIDENT_IDLE_TIMEOUT_US)
    assert (incident.state, incident.packets, incident.targets) == ("closed", 2, ("10.2.0.1", "10.2.0.2"))


def test_attack_class_overrides_the_idle_timeout(correlator, monkeypatch):
    timeout_us = 3600 * SECOND_US
    monkeypatch.setitem(ATTACK_CLASSES, "dos", dataclasses.replace(ATTACK_CLASSES["dos"], idle_timeout_us=timeout_us))
    correlator.handle_alert(make_alert("dos"))
    assert correlator.close_idle_incidents(timeout_us - 1) == []
    assert len(correlator.close_idle_incidents(timeout_us)) == 1


@pytest.mark.parametrize(("clock", "expected_states"), [(SECOND_US, []), (60 * SECOND_US, ["closed", "open"])])
def test_full_correlator_evicts_only_an_idle_incident(correlator, clock, expected_states):
    for index in range(MAX_OPEN_INCIDENTS):
        correlator.handle_alert(make_alert(source_index=index))
    transitions = correlator.handle_alert(make_alert(clock=clock, source_index=MAX_OPEN_INCIDENTS))
    assert [incident.state for incident in transitions] == expected_states


def test_suppressed_alert_opens_no_incident():
    suppressor = Mock(is_suppressed=lambda attack_class, get_observations: attack_class == "dos")
    correlator = IncidentCorrelator("model id", 1, suppressor=suppressor)
    assert correlator.handle_alert(make_alert("dos")) == []
    assert len(correlator.handle_alert(make_alert("portscan"))) == 1


def test_listener_is_notified_only_when_an_incident_opens_grows_or_closes():
    listener = Mock()
    correlator = IncidentCorrelator("model id", 1, listener)
    (opened,) = correlator.handle_alert(make_alert())
    correlator.notify_listener(0)
    correlator.handle_alert(make_alert(clock=SECOND_US))
    correlator.notify_listener(INCIDENT_UPDATE_INTERVAL_US)
    correlator.close_incidents({opened.id})
    incidents = [call.args[0] for call in listener.on_update.call_args_list]
    assert [(each.state, each.packets) for each in incidents] == [("open", 1), ("open", 2), ("closed", 2)]


def test_correlator_does_not_import_the_aggregate_detector():
    code = "import sys, common.detection.incidents.correlator; print('common.detection.aggregate' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
