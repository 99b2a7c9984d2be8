"""Builds the gateway's heartbeats, and tracks the SOC's acknowledgements of them."""

import math
import secrets
import time
from collections.abc import Callable

from agent.capture.sensor import SensorStatus
from agent.config import GatewayConfig
from common.messaging.messages import DUPLICATE_EXPIRY_SECONDS, Heartbeat, HeartbeatAck, StateResync
from common.messaging.tls import get_certificate_expiry
from common.privacy.accounting import compute_epsilon

ACK_TIMEOUT_SECONDS = 15


class HeartbeatBuilder:
    """Holds the values that heartbeats report. The sequence number, the job id and the spending never decrease."""

    def __init__(self, config: GatewayConfig, wall_clock_ns: Callable[[], int] = time.time_ns) -> None:
        self.instance_id = secrets.randbits(63)  # distinguishes two processes that have the same identity
        self.mu_squared_spent = 0.0
        # The main thread assigns these two.
        self.dropped_packet_count = 0
        self.sensor_status = SensorStatus()
        self._config = config
        self._wall_clock_ns = wall_clock_ns
        self._sequence = 0
        self._latest_job_id = 0
        self._reported_sensor_status = SensorStatus()

    @property
    def has_sensor_changed(self) -> bool:
        """Whether the sensor's state, as far as the SOC may know it, differs from that in the last heartbeat."""
        current, reported = self._get_reportable_sensor_status(), self._reported_sensor_status
        return (current.receiving_packets, current.link_up) != (reported.receiving_packets, reported.link_up)

    def record_job(self, job_id: int) -> None:
        self._latest_job_id = max(self._latest_job_id, job_id)

    def record_spending(self, mu_squared_spent: float) -> None:
        self.mu_squared_spent = max(self.mu_squared_spent, mu_squared_spent)

    def apply_resync(self, resync: StateResync) -> bool:
        """Advance to the SOC's record of this gateway. Return False if the last heartbeat was already ahead of it."""
        is_behind = resync.sequence >= self._sequence or resync.mu_squared_spent > self.mu_squared_spent
        self._sequence = max(self._sequence, resync.sequence)
        self.record_spending(resync.mu_squared_spent)
        return is_behind

    def build_heartbeat(
        self, *, model_version: int, outbox_size: int, disk_full: bool, certificate: str | None, is_stopping: bool
    ) -> Heartbeat:
        """The sequence number follows the wall clock in µs, so that it also increases across restarts."""
        self._sequence = max(self._sequence + 1, self._wall_clock_ns() // 1000)
        self._reported_sensor_status = sensor = self._get_reportable_sensor_status()
        limit = self._config.privacy
        return Heartbeat(
            sequence=self._sequence,
            instance=self.instance_id,
            version=model_version,
            job=self._latest_job_id,
            mu_squared_spent=self.mu_squared_spent,
            epsilon=limit.epsilon,
            delta=limit.delta,
            epsilon_spent=min(compute_epsilon(self.mu_squared_spent, limit.delta), limit.epsilon),
            training_enabled=self._config.training_enabled,
            outbox_size=outbox_size,
            dropped_packet_count=self.dropped_packet_count,
            disk_full=disk_full,
            certificate_expires=get_certificate_expiry(certificate),
            is_stopping=is_stopping,
            receiving_packets=sensor.receiving_packets,
            link_up=sensor.link_up,
            packet_rate=sensor.packet_rate,
        )

    def _get_reportable_sensor_status(self) -> SensorStatus:
        sensor = self.sensor_status
        if self._config.incident_reporting == "nothing":
            return SensorStatus(receiving_packets=sensor.receiving_packets)
        return sensor


class AckTracker:
    """Detects a SOC that acknowledges no heartbeat, and a second process with this gateway's identity."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._ack_deadline = math.inf  # of the oldest unacknowledged heartbeat on this connection
        self._duplicate_expires_at = -math.inf

    @property
    def is_overdue(self) -> bool:
        return self._clock() >= self._ack_deadline

    @property
    def has_duplicate(self) -> bool:
        """Whether the SOC has recently reported another process with this gateway's identity."""
        return self._clock() < self._duplicate_expires_at

    def record_heartbeat(self) -> None:
        self._ack_deadline = min(self._ack_deadline, self._clock() + ACK_TIMEOUT_SECONDS)

    def record_ack(self, ack: HeartbeatAck) -> None:
        self.reset_deadline()
        self._duplicate_expires_at = self._clock() + DUPLICATE_EXPIRY_SECONDS if ack.duplicate else -math.inf

    def reset_deadline(self) -> None:
        self._ack_deadline = math.inf
