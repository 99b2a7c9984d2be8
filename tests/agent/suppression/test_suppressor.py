"""The suppressor, on synthetic observations."""

import numpy as np

from agent.suppression.signature import IncidentSignature
from agent.suppression.suppressor import SignatureSuppressor, Suppression, SuppressionRule
from common.detection.observations import NEW_FLOW, OBSERVATION
from common.packets.records import SECOND_US

VERDICT_ID = 7


def make_observations(source=1, seconds=1000, count=10):
    observations = np.zeros(count, OBSERVATION)
    observations["src_lo"], observations["state_flags"] = source, NEW_FLOW
    observations["first_seen"] = observations["last_seen"] = seconds * SECOND_US
    return observations


def create_suppressor(observations):
    suppressor = SignatureSuppressor()
    signature = IncidentSignature.create_empty().merge_observations(["dos"], observations)
    suppressor.rules = {VERDICT_ID: SuppressionRule("ab" * 8, signature)}
    return suppressor


def test_suppressor_matches_only_same_class_and_source():
    suppressor = create_suppressor(make_observations())
    assert suppressor.is_suppressed("dos", make_observations)
    assert not suppressor.is_suppressed("bruteforce", make_observations)
    assert not suppressor.is_suppressed("dos", lambda: make_observations(source=2))


def test_suppressor_counts_consecutive_alerts_as_one_incident():
    suppressor, expected = create_suppressor(make_observations()), {1000: True, 1010: False, 5000: True}
    for seconds in expected:
        assert suppressor.is_suppressed("dos", lambda seconds=seconds: make_observations(seconds=seconds))
    assert suppressor.drain_suppressions() == [
        Suppression(VERDICT_ID, seconds * SECOND_US, is_new) for seconds, is_new in expected.items()
    ]
    assert suppressor.drain_suppressions() == []


def test_suppressor_never_matches_alert_or_rule_without_flows():
    assert not create_suppressor(make_observations()).is_suppressed("dos", lambda: make_observations(count=0))
    assert not create_suppressor(make_observations(count=0)).is_suppressed("dos", make_observations)
