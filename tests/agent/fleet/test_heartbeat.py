"""Heartbeat construction and acknowledgement tracking, on injected clocks."""

from agent.config import GatewayConfig
from agent.fleet.heartbeat import ACK_TIMEOUT_SECONDS, AckTracker, HeartbeatBuilder
from common.messaging.messages import DUPLICATE_EXPIRY_SECONDS, HeartbeatAck, StateResync


def build_heartbeat(builder):
    return builder.build_heartbeat(model_version=1, outbox_size=0, disk_full=False, certificate=None, is_stopping=False)


def test_sequence_increases_when_wall_clock_goes_back(tmp_path):
    builder = HeartbeatBuilder(GatewayConfig(state_dir=tmp_path), iter([5000, 1000, 9000]).__next__)
    assert [build_heartbeat(builder).sequence for _ in range(3)] == [5, 6, 9]


def test_resync_only_raises_sequence_and_spending(tmp_path):
    builder = HeartbeatBuilder(GatewayConfig(state_dir=tmp_path), lambda: 0)
    assert builder.apply_resync(StateResync(sequence=100, mu_squared_spent=0.25))
    assert not builder.apply_resync(StateResync(sequence=50, mu_squared_spent=0.1))
    heartbeat = build_heartbeat(builder)
    assert (heartbeat.sequence, heartbeat.mu_squared_spent, heartbeat.epsilon_spent) == (101, 0.25, heartbeat.epsilon)


def test_ack_is_overdue_from_oldest_heartbeat_and_duplicate_report_expires():
    now = 0
    tracker = AckTracker(lambda: now)
    tracker.record_heartbeat()
    now = ACK_TIMEOUT_SECONDS - 1
    tracker.record_heartbeat()
    assert not tracker.is_overdue
    now += 1
    assert tracker.is_overdue
    tracker.record_ack(HeartbeatAck(instance=1, duplicate=True))
    assert (tracker.is_overdue, tracker.has_duplicate) == (False, True)
    now += DUPLICATE_EXPIRY_SECONDS
    assert not tracker.has_duplicate
