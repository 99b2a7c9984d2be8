"""The alert: one detection by one detector, before correlation into an incident.

Most detectors describe what they detected in an `Activity` record. A detector that keeps counting an attack's flows
between alerts passes a `LiveActivity` instead, and the correlator reads the counts from its `ActivityTracker`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Protocol

from common.events.incident import MAX_LISTED_ADDRESSES, SampleFlow
from common.packets.records import RecordArray


@dataclass(frozen=True)
class Activity:
    """Attack traffic. In an alert, the counts exclude what the detector's earlier alerts have reported."""

    first_seen: int  # packet time, in µs since 1970
    last_seen: int
    evidence: str  # sent to the SOC verbatim in every address mode, so it must not contain addresses or host names
    sources: tuple[str, ...] = ()  # IP addresses; the correlator adds the alert's `source` and `target`
    targets: tuple[str, ...] = ()
    flow_count: int = 0
    packet_count: int = 0
    example: SampleFlow | None = None

    def merge(self, later: "Activity") -> "Activity":
        """Return the union of both activities, with the evidence of `later`."""
        return Activity(
            first_seen=min(self.first_seen, later.first_seen),
            last_seen=max(self.last_seen, later.last_seen),
            evidence=later.evidence,
            sources=tuple(dict.fromkeys(self.sources + later.sources))[:MAX_LISTED_ADDRESSES],
            targets=tuple(dict.fromkeys(self.targets + later.targets))[:MAX_LISTED_ADDRESSES],
            flow_count=self.flow_count + later.flow_count,
            packet_count=self.packet_count + later.packet_count,
            example=later.example or self.example,
        )


class IncidentHandle(Protocol):
    """A detector's read-only view of an open incident."""

    @property
    def serial(self) -> int:
        """A positive integer, unique among open incidents even modulo `MAX_OPEN_INCIDENTS`."""

    @property
    def close_time(self) -> int:
        """The monotonic time, in µs, at which the incident closes unless another alert arrives."""


class ActivityTracker(Protocol):
    """One detector's running statistics for one open incident."""

    @property
    def packet_count(self) -> int: ...

    @property
    def mean_flow_interval_us(self) -> int:
        """The mean time between the attack's flows, or 0 if there are too few. A slow attack stays open longer."""

    def summarize_activity(self, attack_class: str) -> Activity:
        """Return the totals so far, with evidence worded for `attack_class`."""

    def get_observations(self) -> RecordArray:
        """Return the incident's recent flows, as OBSERVATION records."""

    def close(self) -> None:
        """Free the detector's state for the incident, which has closed."""


class LiveActivity(ABC):
    """Attack traffic that the detector keeps counting once it knows which incident the traffic belongs to."""

    incident_serial = 0  # of the open incident that already contains most of this traffic, or 0
    is_renewal = False  # the alert only extends that incident, and has no new flows to check for suppression

    @abstractmethod
    def get_observations(self) -> RecordArray:
        """Return the alert's flows, as OBSERVATION records."""

    @abstractmethod
    def attach_to_incident(self, incident: IncidentHandle) -> ActivityTracker | None:
        """Count the traffic toward `incident`, and return the detector's one tracker for that incident.

        If the detector already tracks `incident`, it may return None, which withdraws the alert.
        """


@dataclass(frozen=True, slots=True)
class Alert:
    attack_class: str  # a name in ATTACK_CLASSES, or the name of a model output
    clock: int  # the flow meter's monotonic time, in µs
    confidence: float  # from 0 to 1
    activity: Activity | LiveActivity
    source: IPv4Address | IPv6Address | None = None  # the attacker, if known
    target: IPv4Address | IPv6Address | None = None  # the victim, if known
