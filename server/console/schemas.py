"""The request and response schemas of the API, which the pages render too.

Field names, descriptions and class docstrings are published in /api/openapi.json; `openapi` maps the class names.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

from common.config.loader import Settings
from common.events.eve import get_protocol_name
from common.events.incident_report import AddressMode
from common.federation.job_config import JobConfig
from server.operations.incidents import IncidentHistory
from server.operations.jobs import JobOperations, JobProgress
from server.operations.status import GatewayState, GatewayStatus, SocStatus
from server.store.incident_records import IncidentRecord
from server.store.incident_search import TriageStatus
from server.store.jobs import JobState, RoundRecord
from server.store.models import ModelVersionRecord
from server.store.verdicts import VerdictAction, VerdictRecord

Item = TypeVar("Item")


def to_utc_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="The path of the next page, or null on the last.")


class IncidentView(BaseModel):
    gateway: str
    id: str
    state: Literal["open", "closed"]
    kind: str
    verdict: TriageStatus
    label: str | None = Field(description="The class that it was renamed to.")
    reported: datetime = Field(description="By the SOC's clock. The other two times are by the gateway's.")
    first_seen: datetime
    last_seen: datetime
    addresses: AddressMode
    sources: list[str]
    targets: list[str]
    protocol: str
    port: int
    flows: int
    packets: int
    confidence: float
    evidence: str
    model: str
    src_ip: str | None = Field(None, description="Of the flow that `protocol` and `port` are from, like those below.")
    src_port: int | None = None
    dest_ip: str | None = None
    community_id: str | None = None

    @classmethod
    def from_record(cls, record: IncidentRecord) -> Self:
        report = record.report
        converted_fields = {
            "reported": to_utc_datetime(record.reported_at),
            "first_seen": to_utc_datetime(report.first_seen // 1000 / 1000),  # µs, truncated to ms
            "last_seen": to_utc_datetime(report.last_seen // 1000 / 1000),
            "protocol": get_protocol_name(report.protocol) if report.has_flow else "",
        }
        return cls.model_validate(
            {"gateway": record.gateway, "verdict": record.verdict, "label": record.label}
            | report.model_dump(mode="json")
            | converted_fields
            | report.get_example_fields()
        )


def _normalize_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class NewVerdict(Settings):
    action: Annotated[VerdictAction, BeforeValidator(_normalize_case)]
    label: str | None = Field(None, description="The class, for `rename`.")


class VerdictView(BaseModel):
    action: VerdictAction
    label: str | None
    by: str
    given: datetime
    outcome: str | None = Field(description="The gateway's answer; null until it gives one.")

    @classmethod
    def from_record(cls, record: VerdictRecord) -> Self:
        created_at = to_utc_datetime(record.created_at)
        return cls(action=record.action, label=record.label, by=record.actor, given=created_at, outcome=record.outcome)


class IncidentDetail(IncidentView):
    verdicts: list[VerdictView] = []

    @classmethod
    def from_history(cls, history: IncidentHistory) -> Self:
        detail = cls.from_record(history.record)
        detail.verdicts = [VerdictView.from_record(verdict) for verdict in history.verdicts]
        return detail


class GatewayView(BaseModel):
    name: str
    status: GatewayState
    problems: list[str]
    last_seen: datetime | None
    certificate_expires: datetime | None
    incidents_waiting: int
    model_version: int | None = None
    drops: int | None = Field(None, description="Packets, since its service started.")
    queued: int | None = Field(None, description="Summaries that it has yet to deliver.")
    trains: bool | None = None
    epsilon_spent: float | None = Field(None, description="At most: every round that it was selected for counts.")
    epsilon_limit: float | None = None
    duplicate: bool = Field(False, description="Whether two gateways are running with its bundle.")
    receiving_packets: bool | None = Field(None, description="Null if it is offline or reads capture files.")
    link_up: bool | None = Field(None, description="Of its capture interface. Also null under `share: nothing`.")
    packet_rate: float | None = Field(None, description="Packets per second. Null when `link_up` is.")

    @classmethod
    def from_status(cls, gateway: GatewayStatus, untriaged_count: int) -> Self:
        record = gateway.record
        fields: dict[str, object] = {
            "name": record.name,
            "status": gateway.state,
            "problems": gateway.warnings,
            "last_seen": record.last_seen_at,
            "certificate_expires": record.certificate_expires_at,
            "incidents_waiting": untriaged_count,
        }
        if heartbeat := record.last_heartbeat:
            fields |= {
                "model_version": heartbeat.version,
                "drops": heartbeat.dropped_packet_count,
                "queued": heartbeat.outbox_size,
                "trains": heartbeat.training_enabled,
                "epsilon_spent": record.epsilon_spent,
                "epsilon_limit": heartbeat.epsilon,
                "duplicate": record.has_duplicate,
                **record.get_sensor_status(),
            }
        return cls.model_validate(fields)


def build_gateway_views(status: SocStatus, gateways: Iterable[GatewayStatus]) -> list[GatewayView]:
    untriaged_counts = {name: counts.untriaged_count for name, counts in status.incident_counts_by_gateway.items()}
    return [GatewayView.from_status(gateway, untriaged_counts.get(gateway.record.name, 0)) for gateway in gateways]


class ValidationCounts(BaseModel):
    """A class's public rows, and how many the base model (`before`) and this model (`after`) classify correctly."""

    rows: int
    before: int
    after: int


class RoundView(BaseModel):
    round: int
    closed: datetime
    updates: int
    epsilon: float = Field(description="The cost of this round and those before it. The job's is what was spent.")
    benign_right: float | None = Field(description="The share of the public benign rows.")
    attack_right: float | None

    @classmethod
    def from_record(cls, record: RoundRecord, config: JobConfig) -> Self:
        return cls(
            round=record.round_number,
            closed=to_utc_datetime(record.closed_at),
            updates=len(record.gateway_names),
            epsilon=config.compute_epsilon_after(record.round_number),
            benign_right=record.benign_accuracy,
            attack_right=record.attack_accuracy,
        )


class JobView(BaseModel):
    number: int
    state: JobState
    outcome: str
    by: str
    created: datetime
    gateways: int
    rounds_closed: int
    rounds_announced: int
    epsilon: float = Field(description="Spent so far, by every round that was announced.")
    settings: JobConfig
    gate: dict[str, ValidationCounts]

    @classmethod
    def from_progress(cls, progress: JobProgress) -> Self:
        record = progress.record
        fields = {
            "number": record.job_id,
            "state": record.state,
            "outcome": record.outcome,
            "by": record.created_by,
            "created": record.created_at,
            "gateways": len(record.gateway_names),
            "rounds_closed": progress.closed_round_count,
            "rounds_announced": record.announced_round_count,
            "epsilon": record.epsilon_spent,
            "settings": record.settings,
            "gate": record.validation_report,
        }
        return cls.model_validate(fields)


class JobDetail(JobView):
    rounds: list[RoundView] = []


def build_job_detail(jobs: JobOperations, job_id: int) -> JobDetail:
    detail = JobDetail.from_progress(jobs.get_progress(job_id))
    detail.rounds = [RoundView.from_record(record, detail.settings) for record in jobs.list_rounds(job_id)]
    return detail


class ModelView(BaseModel):
    version: int
    id: str
    classes: list[str]
    live: bool
    released: datetime
    by: str
    job: int | None
    restores: int | None = Field(description="The version that a rollback brought back.")
    has_file: bool = Field(description="Whether it can be rolled back to.")
    gate: dict[str, ValidationCounts]
    gateways: int = Field(description="How many last said that they run it.")

    @classmethod
    def from_record(cls, record: ModelVersionRecord, status: SocStatus) -> Self:
        deployment_fields = {
            "live": record.version == status.active_version,
            "gateways": status.gateway_counts_by_version[record.version],
        }
        return cls.model_validate(record.to_external_dict() | deployment_fields)


def build_model_views(status: SocStatus, limit: int, before: int | None = None) -> list[ModelView]:
    """Return up to `limit` versions below `before`, newest first."""
    records = [record for record in reversed(status.model_versions) if before is None or record.version < before]
    return [ModelView.from_record(record, status) for record in records[:limit]]
