"""Monitors the capture interface: its link state, its packet rate, and whether it delivers packets at all."""

from collections import deque

from pydantic import BaseModel

from common.messaging.messages import HEARTBEAT_INTERVAL_SECONDS

SILENCE_TIMEOUT_SECONDS = 60


class SensorStatus(BaseModel, frozen=True):
    """Every field is None for a gateway that reads capture files."""

    receiving_packets: bool | None = None  # also None until the first packet or SILENCE_TIMEOUT_SECONDS
    link_up: bool | None = None
    packet_rate: float | None = None  # packets per second

    def format_warning(self, interface: str) -> str | None:
        if self.link_up is False:
            return f"{interface} is down, so the gateway sees no traffic"
        if self.receiving_packets is False:
            return (
                f"{interface} has delivered no IP packet for {SILENCE_TIMEOUT_SECONDS} s; "
                "check the mirror port and the capture filter"
            )
        return None


class SensorMonitor:
    """Derives a SensorStatus from periodic samples. Times are monotonic seconds."""

    def __init__(self, now: float) -> None:
        self._samples = deque([(now, 0)])  # (time, cumulative packet count)
        self._silent_since = now
        self._has_received = False

    def add_sample(self, now: float, packet_count: int, link_up: bool) -> SensorStatus:
        """Record the cumulative `packet_count`. The returned rate is the mean over the last heartbeat interval."""
        if packet_count > self._samples[-1][1]:
            self._silent_since, self._has_received = now, True
        if not link_up:
            self._silent_since, self._has_received = now, False
        self._samples.append((now, packet_count))
        while now - self._samples[1][0] >= HEARTBEAT_INTERVAL_SECONDS:
            self._samples.popleft()
        start_time, start_count = self._samples[0]
        is_silent = not link_up or now - self._silent_since >= SILENCE_TIMEOUT_SECONDS
        return SensorStatus(
            receiving_packets=False if is_silent else self._has_received or None,
            link_up=link_up,
            packet_rate=round((packet_count - start_count) / max(now - start_time, 1), 2),
        )
