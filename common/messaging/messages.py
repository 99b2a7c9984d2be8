"""The messages between the SOC and its gateways. They are ordered by model version, job and round, never by time.

A receiver ignores unknown fields, except in a job's settings, where one could change the job's privacy cost.
A 0.1.0 gateway rejects unknown fields and kinds, so messages that the SOC sends to it must gain neither.
Each `kind` and `channel` value, and each name in `map_external_names`, is part of the wire format.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from common.config.loader import map_external_names
from common.config.validation_errors import format_validation_error
from common.events.incident_report import IncidentId, IncidentReport
from common.federation.job_config import JobConfig
from common.messaging.credentials import MemberName
from common.messaging.topics import Route

HEARTBEAT_INTERVAL_SECONDS = 20
DUPLICATE_EXPIRY_SECONDS = 60  # after two instances last alternated; must exceed mqtt_client.MAX_BACKOFF_SECONDS
MAX_INCIDENT_BATCH_SIZE = 100
WireInteger = Annotated[int, Field(ge=0, lt=1 << 63)]
_MuSquared = Annotated[float, Field(ge=0)]


class _WireModel(BaseModel):
    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)


class _Message(_WireModel):
    route: ClassVar[Route]
    channel: ClassVar[str]
    body: bytes = Field(default=b"", exclude=True, repr=False)  # sent unencoded after the JSON header


class UnreadableSettings(_WireModel):
    """Replaces a job's settings that this release cannot validate, so that the rest of the message is still usable."""

    reason: str  # printable ASCII


def _parse_settings(raw_value: Any, _: ValidatorFunctionWrapHandler) -> JobConfig | UnreadableSettings:
    try:
        return JobConfig.model_validate(raw_value, by_name=False)
    except ValidationError as error:
        return UnreadableSettings(reason=ascii(format_validation_error(error, JobConfig))[1:-1][:200])


_JobSettings = Annotated[JobConfig | UnreadableSettings, WrapValidator(_parse_settings)]


class ModelLineage(_WireModel):
    """The job that produced a model."""

    job: WireInteger
    version: WireInteger  # of the job's base model
    settings: _JobSettings


class ModelRelease(_Message):
    """The fleet's active model. The body is the model file."""

    route, channel = Route.BROADCAST, "model"
    kind: Literal["release"] = "release"
    version: WireInteger
    origin: ModelLineage | None = None  # None if the SOC administrator published it


class TrainRequest(_Message):
    """Opens a round. The body is the global weights, as a delta to the model with that `version`."""

    route, channel = Route.BROADCAST, "job"
    kind: Literal["invitation"] = "invitation"
    job: WireInteger
    round: WireInteger
    version: WireInteger
    settings: _JobSettings
    gateways: tuple[MemberName, ...]


class JobEnd(_Message):
    """Replaces the job's last TrainRequest as the broker's retained message."""

    route, channel = Route.BROADCAST, "job"
    kind: Literal["job end"] = "job end"
    job: WireInteger


class TrainResponse(_Message):
    """The body is a gateway's noised update."""

    route, channel = Route.UPLINK, "update"
    kind: Literal["update"] = "update"
    job: WireInteger
    round: WireInteger


class UpdateAck(_Message):
    """Acknowledges a TrainResponse, so that the gateway stops resending it."""

    route, channel = Route.DOWNLINK, "receipt"
    kind: Literal["receipt"] = "receipt"
    job: WireInteger
    round: WireInteger


class Heartbeat(_Message):
    """A gateway's periodic status. No field depends on its stored flows or labels."""

    model_config = map_external_names(
        sequence="beat",
        mu_squared_spent="cost",
        training_enabled="trains",
        dropped_packet_count="drops",
        outbox_size="queued",
        is_stopping="leaving",
    )

    route, channel = Route.UPLINK, "heartbeat"
    kind: Literal["heartbeat"] = "heartbeat"
    sequence: WireInteger  # monotonically increasing, like `mu_squared_spent`
    version: WireInteger  # of the newest model release that passed validation on the public rows
    job: WireInteger = 0  # the highest job id that the gateway has received
    mu_squared_spent: _MuSquared = 0  # total of all rounds for which it has sent an update
    epsilon: Annotated[float, Field(gt=0, le=100)]  # the gateway administrator's limit
    delta: Annotated[float, Field(ge=1e-15, le=0.01)]
    epsilon_spent: Annotated[float, Field(ge=0, le=100)] = 0  # by a flow that was used in every one of those rounds
    training_enabled: bool = True
    dropped_packet_count: WireInteger = 0  # since the service started
    outbox_size: WireInteger = 0  # unacknowledged incident reports
    disk_full: bool = False
    certificate_expires: Annotated[int, Field(ge=0, lt=1 << 37)] | None = None  # Unix time in seconds
    is_stopping: bool = False
    # The remaining fields are None from a 0.1.0 gateway.
    instance: WireInteger | None = None  # random for each process, to detect two gateways that use one bundle
    receiving_packets: bool | None = None  # False if the sensor is idle; None if it reads capture files
    link_up: bool | None = None  # of the capture interface; None under `share: nothing`, like `packet_rate`
    packet_rate: Annotated[float, Field(ge=0, le=1e12)] | None = None  # packets per second


class HeartbeatAck(_Message):
    """Acknowledges a heartbeat that has an `instance`. Every process that uses the gateway's bundle may receive it."""

    route, channel = Route.DOWNLINK, "receipt"
    kind: Literal["heartbeat ack"] = "heartbeat ack"
    instance: WireInteger
    duplicate: bool = False  # another instance is running with the same bundle


class StateResync(_Message):
    """The last accepted counters, in reply to a heartbeat with lower ones (after a clock step or a ledger restore)."""

    model_config = map_external_names(sequence="beat", mu_squared_spent="cost")

    route, channel = Route.DOWNLINK, "receipt"
    kind: Literal["reminder"] = "reminder"
    sequence: WireInteger
    mu_squared_spent: _MuSquared


class CertificateRenewal(_Message):
    """The body is a renewed PEM certificate for the gateway's key."""

    route, channel = Route.DOWNLINK, "certificate"
    kind: Literal["renewal"] = "renewal"


class IncidentBatch(_Message):
    """Incident reports from a gateway's outbox."""

    route, channel = Route.UPLINK, "summaries"
    kind: Literal["summaries"] = "summaries"
    batch: WireInteger  # a random id, which IncidentBatchAck echoes
    # Without `fail_fast`, collecting every validation error of a large message would take gigabytes.
    summaries: Annotated[tuple[IncidentReport, ...], Field(max_length=MAX_INCIDENT_BATCH_SIZE, fail_fast=True)]


class IncidentBatchAck(_Message):
    """The SOC has committed the batch to disk."""

    route, channel = Route.DOWNLINK, "receipt"
    kind: Literal["summaries receipt"] = "summaries receipt"
    batch: WireInteger


class VerdictMessage(_Message):
    """An analyst's verdict on an incident. The SOC sends a gateway one at a time, in order, until acknowledged."""

    model_config = map_external_names(actor="by")

    route, channel = Route.DOWNLINK, "verdict"
    kind: Literal["verdict"] = "verdict"
    id: WireInteger  # increasing across the fleet
    incident: IncidentId
    action: Literal["confirm", "dismiss", "rename", "undo"]
    label: Annotated[str, Field(min_length=1, max_length=64)] | None = None  # the class, for `rename`
    actor: Annotated[str, Field(max_length=128)]


VerdictStatus = Literal["applied", "not allowed", "unknown incident", "flows gone", "failed"]


class VerdictAck(_Message):
    """Acknowledges a VerdictMessage, with the result of applying it."""

    route, channel = Route.UPLINK, "receipt"
    kind: Literal["verdict receipt"] = "verdict receipt"
    id: WireInteger
    outcome: VerdictStatus


SocMessage = (
    ModelRelease
    | TrainRequest
    | JobEnd
    | UpdateAck
    | HeartbeatAck
    | StateResync
    | CertificateRenewal
    | IncidentBatchAck
    | VerdictMessage
)
GatewayMessage = TrainResponse | Heartbeat | IncidentBatch | VerdictAck
Message = SocMessage | GatewayMessage
MESSAGE_HEADER_ADAPTER: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])
