from unittest.mock import Mock

import pytest

from common.messaging.messages import DUPLICATE_EXPIRY_SECONDS, Heartbeat
from server.fleet.duplicate_detector import DuplicateDetector


def record_heartbeats(detector, instances, first_sequence=0):
    for sequence, instance in enumerate(instances, first_sequence):
        detector.record_heartbeat(
            "a", Heartbeat(sequence=sequence, version=1, epsilon=1, delta=1e-5, instance=instance)
        )


@pytest.mark.parametrize(("instances", "expected"), [([1, 2, 3], False), ([1, 2, 1], False), ([1, 2, 1, 2], True)])
def test_duplicate_requires_two_recurring_instances(instances, expected):
    record_heartbeats(detector := DuplicateDetector(), instances)
    assert ("a" in detector.detected_at) is expected


def test_duplicate_expires_when_instances_stop_alternating():
    clock = Mock(return_value=1000)
    record_heartbeats(detector := DuplicateDetector(clock), [1, 2, 1, 2, 2])
    assert detector.detected_at == {"a": 1000}
    clock.return_value += DUPLICATE_EXPIRY_SECONDS
    record_heartbeats(detector, [2], first_sequence=10)
    assert detector.detected_at == {}
