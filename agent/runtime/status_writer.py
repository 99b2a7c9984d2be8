"""Keeps the status file up to date."""

import time
from collections.abc import Callable

from agent.config import GatewayConfig
from agent.fleet.client import FleetClient
from agent.sinks.incident_recorder import IncidentRecorder
from agent.store.status_file import ServiceStatus

STATUS_INTERVAL_SECONDS = 5


class StatusWriter:
    """The main thread updates `status` in place. Each write adds the incident count and the fleet client's state."""

    def __init__(
        self,
        config: GatewayConfig,
        source: str,
        incident_recorder: IncidentRecorder,
        fleet_client: FleetClient | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.status = ServiceStatus(
            source=source,
            epsilon_limit=config.privacy.epsilon,
            delta=config.privacy.delta,
            max_flows=config.store.max_flows,
        )
        self._state_directory = config.state_dir
        self._incident_recorder = incident_recorder
        self._fleet_client = fleet_client
        self._clock = clock
        self._next_write_at = 0.0

    @property
    def is_write_due(self) -> bool:
        return self._clock() >= self._next_write_at

    def schedule_write(self) -> None:
        self._next_write_at = 0

    def run_periodic_tasks(self) -> None:
        if self.is_write_due or self._has_fleet_state_changed():
            self.write_status()

    def write_status(self) -> None:
        """This also retries the incident recorder's failed writes, and updates the heartbeat's capture statistics."""
        self._next_write_at = self._clock() + STATUS_INTERVAL_SECONDS
        status = self.status
        self._incident_recorder.flush()
        status.incidents = self._incident_recorder.opened_count
        if client := self._fleet_client:
            client.heartbeat_builder.dropped_packet_count = status.dropped_packet_count
            client.heartbeat_builder.sensor_status = status.sensor
            request = client.round_client.active_request
            status.job_classes = request.settings.add_classes if request else ()
            status.is_training = client.is_training
            status.connection_error = client.mqtt_client.connection_error
            status.connection_warnings = client.warnings
            status.rejection_counts = dict(client.mqtt_client.rejection_counts)
        status.write(self._state_directory)

    def _has_fleet_state_changed(self) -> bool:
        client, status = self._fleet_client, self.status
        return client is not None and (
            client.is_training != status.is_training
            or client.mqtt_client.connection_error != status.connection_error
            or client.warnings != status.connection_warnings
        )
