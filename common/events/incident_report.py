"""The wire form of an incident, which a gateway sends to the SOC. The gateway's settings select the address mode."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, IPvAnyAddress

from common.events.incident import Incident, IncidentState, SampleFlow

MAX_REPORTED_ADDRESSES = 16
MAX_EVIDENCE_LENGTH = 500  # characters
MAX_KIND_LENGTH = 64
YEAR_10000_US = 253_402_300_800_000_000  # the first timestamp that `datetime` cannot represent


def _reject_scope_id(address: Any) -> Any:
    if getattr(address, "scope_id", None):  # the part after "%" can be arbitrary text
        raise ValueError("an address must not have a scope id")
    return address


IncidentId = Annotated[str, Field(pattern=r"^[0-9a-f]{12,32}$")]
AddressMode = Literal["pseudonyms", "plain", "hidden"]
_Address = Annotated[IPvAnyAddress, AfterValidator(_reject_scope_id)]
_Addresses = Annotated[tuple[_Address, ...], Field(max_length=MAX_REPORTED_ADDRESSES, fail_fast=True)]
_Timestamp = Annotated[int, Field(ge=0, lt=YEAR_10000_US)]  # µs since 1970
_Count = Annotated[int, Field(ge=0, lt=1 << 63)]
_Port = Annotated[int, Field(ge=0, lt=1 << 16)]


class _WireModel(BaseModel):
    """Unknown fields are ignored, so that a later release of the gateway can add fields."""

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)


class ReportedSampleFlow(_WireModel):
    """The endpoints of the flow that a report's `port` and `protocol` are from. Field names are EVE's."""

    src_ip: _Address
    dest_ip: _Address
    src_port: _Port | None = None  # None unless addresses are plain, like `community_id`
    community_id: Annotated[str, Field(max_length=64)] | None = None


class IncidentReport(_WireModel):
    id: IncidentId
    state: IncidentState
    kind: Annotated[str, Field(min_length=1, max_length=MAX_KIND_LENGTH)]
    addresses: AddressMode  # a pseudonym is an address in the discard prefix 100::/64 (RFC 6666)
    sources: _Addresses
    targets: _Addresses
    port: _Port  # the destination port of the sample flow
    protocol: Annotated[int, Field(ge=0, lt=1 << 8)]
    first_seen: _Timestamp
    last_seen: _Timestamp
    flows: _Count
    packets: _Count
    confidence: Annotated[float, Field(ge=0, le=1)]
    evidence: Annotated[str, Field(max_length=MAX_EVIDENCE_LENGTH)]
    model: Annotated[str, Field(max_length=64)]
    example: ReportedSampleFlow | None = None  # None without a flow, if addresses are hidden, and from release 0.1.0
    # False if the incident has no sample flow, in which case `port` and `protocol` are 0. Serialized only if False.
    has_flow: Annotated[bool, Field(exclude_if=bool)] = True

    def get_example_fields(self) -> dict[str, Any]:
        """Return those of the sample flow's `src_ip`, `src_port`, `dest_ip` and `community_id` that are known.

        Without `example`, an endpoint is known only if the incident has a single host on that side. The lists omit
        hosts with few packets, which the evidence still counts.
        """
        if self.example:
            return self.example.model_dump(mode="json", exclude_none=True)
        sides = (("src_ip", self.sources, " sources"), ("dest_ip", self.targets, " hosts"))
        return {name: str(hosts[0]) for name, hosts, plural in sides if len(hosts) == 1 and plural not in self.evidence}

    def to_eve(self) -> dict[str, Any]:
        """Return the gateway's EVE event for the incident, without the fields that were redacted."""
        flow_fields: dict[str, Any] = dict.fromkeys(ReportedSampleFlow.model_fields) | self.get_example_fields()
        event = Incident(
            **self.model_dump(exclude={"addresses", "sources", "targets", "port", "protocol", "example", "has_flow"}),
            sources=tuple(map(str, self.sources)),
            targets=tuple(map(str, self.targets)),
            example=SampleFlow(**flow_fields, dest_port=self.port, protocol=self.protocol) if self.has_flow else None,
        ).to_eve()
        event["incident"]["addresses"] = self.addresses
        return {key: value for key, value in event.items() if value is not None}
