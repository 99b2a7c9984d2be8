"""The incident: one attack, as the `replay` table, the EVE log and the SOC all show it.

The field names of both dataclasses are stored in the gateway's databases.
"""

from dataclasses import dataclass
from typing import Any, Literal

from common.events.eve import build_eve_alert, format_eve_time, get_protocol_name

MAX_LISTED_ADDRESSES = 5  # in each of `sources` and `targets`

IncidentState = Literal["open", "closed"]


@dataclass(frozen=True)
class SampleFlow:
    """One of an incident's flows, by which to look it up in other tools."""

    src_ip: str
    src_port: int
    dest_ip: str
    dest_port: int
    protocol: int
    community_id: str


@dataclass(frozen=True)
class Incident:
    id: str
    state: IncidentState
    kind: str  # the attack class
    sources: tuple[str, ...]  # the most active addresses
    targets: tuple[str, ...]
    first_seen: int  # µs since 1970
    last_seen: int
    flows: int
    packets: int
    confidence: float
    evidence: str
    model: str  # the id of the model that was active when the incident opened
    example: SampleFlow | None = None  # None if the attack has no flow, as with ARP

    def to_eve(self) -> dict[str, Any]:
        """Return an alert event in Suricata's EVE format, with an additional `incident` object."""
        return {
            "timestamp": format_eve_time(self.last_seen),
            "flow_id": int(self.id[:12], 16),  # 48 bits, so that parsers that use floats keep it exact
            "event_type": "alert",
            **self._build_flow_fields(),
            "alert": build_eve_alert(self.kind),
            "incident": {
                "id": self.id,
                "state": self.state,
                "kind": self.kind,
                "sources": list(self.sources),
                "targets": list(self.targets),
                "first_seen": format_eve_time(self.first_seen),
                "last_seen": format_eve_time(self.last_seen),
                "flows": self.flows,
                "packets": self.packets,
                "confidence": self.confidence,
                "evidence": self.evidence,
                "model": self.model,
            },
        }

    def _build_flow_fields(self) -> dict[str, Any]:
        """Return EVE's flow fields. Without `example`, return only the address of each side that has a single host."""
        if self.example is None:
            sides = {"src_ip": self.sources, "dest_ip": self.targets}
            return {name: addresses[0] for name, addresses in sides.items() if len(addresses) == 1}
        return {
            "src_ip": self.example.src_ip,
            "src_port": self.example.src_port,
            "dest_ip": self.example.dest_ip,
            "dest_port": self.example.dest_port,
            "proto": get_protocol_name(self.example.protocol),
            "community_id": self.example.community_id,
        }
