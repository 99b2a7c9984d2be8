"""The SOC's status. `ids-server status`, the Overview page, the API and the metrics all format one `SocStatus`."""

import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from common.messaging.credentials import Identity
from common.messaging.tls import format_expiry_warning, get_certificate_expiry
from common.storage.lock import is_service_running
from common.storage.state_directory import is_disk_full
from server.auth.principal import Principal
from server.operations.context import Operations, SocStores
from server.operations.gateway_warnings import get_gateway_warnings
from server.operations.jobs import JobOperations, JobProgress
from server.store.cursors import CursorKey
from server.store.gateways import SENSOR_FIELDS, GatewayRecord
from server.store.incident_records import GatewayIncidentCounts
from server.store.incident_search import IncidentQuery, TriageStatus
from server.store.models import ModelVersionRecord
from server.store.soc import read_soc_identity

RECENT_JOB_COUNT = 5
DROP_WARNING_WINDOW_SECONDS = 3600
# A gateway that is killed never closes its incidents, so older open incidents are not counted.
CONFIRMED_INCIDENT_WINDOW_SECONDS = 86_400
MAX_COUNTED_INCIDENTS = 10_000  # per triage status


class GatewayState(StrEnum):
    """In order of decreasing urgency."""

    OFFLINE = "offline"
    WARNING = "warning"
    NEVER_SEEN = "never seen"
    ONLINE = "online"
    REVOKED = "revoked"


class GatewayStatus(NamedTuple):
    record: GatewayRecord
    state: GatewayState
    critical_warnings: list[str]  # the SOC may be missing the gateway's incidents
    warnings: list[str]  # `critical_warnings`, then the others

    @classmethod
    def from_record(cls, record: GatewayRecord, active_version: int) -> Self:
        if record.is_revoked:
            return cls(record, GatewayState.REVOKED, [], [])
        critical_warnings = get_gateway_warnings(record)
        warnings = [*critical_warnings, *_iterate_minor_warnings(record, active_version)]
        if not record.last_heartbeat:
            state = GatewayState.NEVER_SEEN
        elif not record.is_online:
            state = GatewayState.OFFLINE
        else:
            state = GatewayState.WARNING if warnings else GatewayState.ONLINE
        return cls(record, state, critical_warnings, warnings)

    @property
    def is_online(self) -> bool:
        return self.state in (GatewayState.ONLINE, GatewayState.WARNING)


def _iterate_minor_warnings(gateway: GatewayRecord, active_version: int) -> Iterator[str]:
    if expiry_warning := format_expiry_warning(gateway.certificate_expires_at):
        yield f"its certificate {expiry_warning}"
    if gateway.last_heartbeat and gateway.is_online:
        if gateway.last_heartbeat.disk_full:
            yield "its disk is full"
        if gateway.last_drop_at and time.time() - gateway.last_drop_at < DROP_WARNING_WINDOW_SECONDS:
            yield "it dropped packets in the last hour"
        if gateway.last_heartbeat.version != active_version:
            yield "it is not on the live model"


class SocStatus:
    """The status for one request or command.

    Each attribute is computed on first access and then cached, so a caller pays only for what it reads. It must be
    read while the stores are open.
    """

    def __init__(self, stores: SocStores, principal: Principal) -> None:
        self._stores = stores
        self._jobs = JobOperations(stores, principal)
        self.state_directory = stores.state_directory

    # The service

    @cached_property
    def is_running(self) -> bool:
        return is_service_running(self.state_directory)

    @cached_property
    def is_disk_full(self) -> bool:
        return is_disk_full(self.state_directory)

    @cached_property
    def connection_error(self) -> str | None:
        """Why the service is not connected to its broker."""
        return self._stores.soc.get_connection_error()

    @cached_property
    def _identity(self) -> Identity:
        return read_soc_identity(self.state_directory)  # the store's copy may predate `ids-server renew`

    @cached_property
    def certificate_expires_at(self) -> int | None:
        return get_certificate_expiry(self._identity.certificate)

    @cached_property
    def certificate_warning(self) -> str | None:
        return format_expiry_warning(self.certificate_expires_at)

    @cached_property
    def rejection_counts(self) -> dict[str, int]:
        """The number of rejected messages, by reason."""
        return self._stores.soc.get_rejection_counts()

    # Gateways

    @cached_property
    def gateways(self) -> list[GatewayStatus]:
        """Sorted by name, including revoked gateways."""
        return [GatewayStatus.from_record(record, self.active_version) for record in self._stores.soc.list_gateways()]

    @cached_property
    def enrolled_gateways(self) -> list[GatewayStatus]:
        return [gateway for gateway in self.gateways if gateway.state is not GatewayState.REVOKED]

    @cached_property
    def gateway_counts_by_state(self) -> Counter[GatewayState]:
        return Counter(gateway.state for gateway in self.gateways)

    @cached_property
    def gateway_counts_by_version(self) -> Counter[int]:
        """By the model version in each enrolled gateway's last heartbeat."""
        heartbeats = (gateway.record.last_heartbeat for gateway in self.enrolled_gateways)
        return Counter(heartbeat.version for heartbeat in heartbeats if heartbeat)

    # Models and jobs

    @cached_property
    def active_version(self) -> int:
        return self._stores.soc.get_active_version()

    @cached_property
    def model_versions(self) -> list[ModelVersionRecord]:
        """Oldest first. The last one is active."""
        return self._stores.soc.list_model_versions()

    @cached_property
    def last_job(self) -> JobProgress | None:
        return next(iter(self._jobs.list_jobs(1)), None)

    @cached_property
    def has_open_job(self) -> bool:
        return self._stores.soc.get_open_job() is not None

    # Incidents

    @cached_property
    def incident_count(self) -> int:
        return self._stores.incidents.count_incidents()

    @cached_property
    def incident_counts_by_gateway(self) -> dict[str, GatewayIncidentCounts]:
        return self._stores.incidents.get_counts_by_gateway()

    @cached_property
    def untriaged_count(self) -> int:
        return sum(counts.untriaged_count for counts in self.incident_counts_by_gateway.values())

    @cached_property
    def open_untriaged_count(self) -> int:
        return sum(counts.open_untriaged_count for counts in self.incident_counts_by_gateway.values())

    @cached_property
    def open_confirmed_count(self) -> int:
        """Recent open incidents that an analyst has confirmed or reclassified."""
        since = time.time() - CONFIRMED_INCIDENT_WINDOW_SECONDS
        queries = (
            IncidentQuery(state="open", verdict=triage_status, since=since)
            for triage_status in (TriageStatus.CONFIRMED, TriageStatus.RECLASSIFIED)
        )
        return sum(len(self._stores.incidents.search_keys(query, MAX_COUNTED_INCIDENTS)) for query in queries)

    @cached_property
    def pending_verdict_count(self) -> int:
        return self._stores.incidents.count_pending_verdicts()

    @cached_property
    def incident_event_count(self) -> int:
        return self._stores.incidents.get_last_event_sequence()

    @cached_property
    def sink_backlogs(self) -> dict[CursorKey, int]:
        """The number of undelivered events of each sink that has a cursor."""
        cursors = {sink: self._stores.incidents.get_cursor(sink) for sink in (CursorKey.EVE_LOG, CursorKey.WEBHOOK)}
        return {sink: self.incident_event_count - cursor for sink, cursor in cursors.items() if cursor is not None}

    # `ids-server status --json`

    def to_external_dict(self) -> dict[str, Any]:
        """Return the status under its names in `--json` output."""
        return {
            "running": self.is_running,
            "state_dir": str(self.state_directory),
            "broker": str(self._identity.broker),
            "certificate_expires": _format_timestamp(self.certificate_expires_at),
            "model": describe_model_version(self.model_versions[-1]) if self.model_versions else None,
            "gateways": [_describe_gateway(gateway, self.is_running) for gateway in self.gateways],
            "jobs": [job.to_external_dict() for job in reversed(self._jobs.list_jobs(RECENT_JOB_COUNT))],
            "refused": self.rejection_counts,
            "warnings": list(self._iterate_administrator_warnings()),
        }

    def _iterate_administrator_warnings(self) -> Iterator[str]:
        if self.is_running and self.connection_error:
            yield self.connection_error
        if self.certificate_warning:
            yield f"the certificate of the SOC and the broker {self.certificate_warning}; run `ids-server renew`"
        for gateway in self.enrolled_gateways:
            name, heartbeat = gateway.record.name, gateway.record.last_heartbeat
            yield from (f"{name}: {warning}" for warning in gateway.critical_warnings)
            issued = self._stores.soc.get_latest_certificate(name)
            expires_at = gateway.record.certificate_expires_at or (issued.expires_at if issued else None)
            if expires_at and (expiry_warning := format_expiry_warning(expires_at)):
                command = f"enroll {name} --replace" if expires_at <= time.time() else "renew"
                yield f"the certificate of {name} {expiry_warning}; run `ids-server {command}`"
            if heartbeat and heartbeat.version > self.active_version:
                yield (
                    f"{name} has model version {heartbeat.version}, which this SOC has no record of; "
                    f"if it was restored from a backup, run `ids-server rollback {self.active_version}`"
                )
            if heartbeat and heartbeat.disk_full:
                yield f"{name} cannot write to its disk"


class StatusOperations(Operations):
    def get_status(self) -> SocStatus:
        return SocStatus(self._stores, self.principal)


def get_soc_status(state_directory: Path | None) -> dict[str, Any]:
    """Return the report that `ids-server status` prints, as the local user."""
    with StatusOperations.open_as_local_user(state_directory) as operations:
        return operations.get_status().to_external_dict()


def describe_model_version(record: ModelVersionRecord) -> dict[str, Any]:
    """Return `record` as it appears in `--json` output."""
    overrides = {"released": _format_timestamp(record.released_at), "has_file": bool(record.has_file)}
    return record.to_external_dict() | overrides


def _describe_gateway(gateway: GatewayStatus, is_soc_running: bool) -> dict[str, Any]:
    record = gateway.record
    fields = {"name": record.name, "online": is_soc_running and gateway.is_online, "revoked": record.is_revoked}
    if not (heartbeat := record.last_heartbeat):
        return fields | {"last_seen": None}
    return fields | {
        "last_seen": _format_timestamp(record.last_seen_at),
        "model_version": heartbeat.version,
        "epsilon_limit": heartbeat.epsilon,
        "certificate_expires": _format_timestamp(heartbeat.certificate_expires),
        "epsilon_spent": record.epsilon_spent,
        "duplicate": record.has_duplicate,
        **heartbeat.model_dump(include={"training_enabled", "dropped_packet_count", "outbox_size", "disk_full"}),
        **(record.get_sensor_status() if is_soc_running else dict.fromkeys(SENSOR_FIELDS)),
    }


def _format_timestamp(timestamp: float | None) -> str | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
