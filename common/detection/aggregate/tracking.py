"""The aggregate detector's state for each open incident.

Once the correlator has assigned an alert to an incident, the alert's aggregate is bound to that incident. The engine
then adds the aggregate's matching observations to the incident's statistics, without returning to Python.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from common.detection.aggregate.attribution import Attribution, get_attribution_ttl
from common.detection.aggregate.engine import EngineState, backfill_incident
from common.detection.aggregate.keys import BY_DST, BY_SRC_SERVICE
from common.detection.incidents.description import describe_incident
from common.detection.incidents.statistics import (
    INCIDENT_STATS,
    MAX_OPEN_INCIDENTS,
    build_sample_flow,
    get_top_addresses,
)
from common.events.alert import Activity, IncidentHandle, LiveActivity
from common.packets.records import RecordArray

_MIN_FLOWS_FOR_INTERVAL = 4
_OVERLAP_SAMPLE_SIZE = 1000  # the most recent observations, which decide between several overlapping incidents


class AggregateTracker:
    """The `ActivityTracker` for one incident: a view of its record in the engine's `incident_stats`."""

    def __init__(self, engine: EngineState, incident: IncidentHandle, on_close: Callable[[], object]) -> None:
        self.incident = incident
        self.stats = engine.incident_stats[incident.serial % MAX_OPEN_INCIDENTS]
        self.stats["serial"] = incident.serial
        self.bound_slots: set[int] = set()  # of the aggregates that have been bound to the incident
        self.has_known_source = False  # a single source has raised an alert by itself
        self._engine, self._on_close = engine, on_close

    @property
    def packet_count(self) -> int:
        return int(self.stats["packet_count"])

    @property
    def mean_flow_interval_us(self) -> int:
        flow_count = int(self.stats["flow_count"])
        if flow_count < _MIN_FLOWS_FOR_INTERVAL:
            return 0
        return int(self.stats["last_seen"] - self.stats["first_seen"]) // (flow_count - 1)

    def summarize_activity(self, attack_class: str) -> Activity:
        return Activity(
            first_seen=int(self.stats["first_seen"]),
            last_seen=int(self.stats["last_seen"]),
            evidence=describe_incident(attack_class, self.stats),
            sources=tuple(map(str, get_top_addresses(self.stats["sources"]))),
            targets=tuple(map(str, get_top_addresses(self.stats["targets"]))),
            flow_count=int(self.stats["flow_count"]),
            packet_count=self.packet_count,
            example=build_sample_flow(self.stats),
        )

    def get_observations(self) -> RecordArray:
        history = self._engine.history
        return history.compress(history["incident_serial"] == self.incident.serial)

    def close(self) -> None:
        """Free the statistics. Reset the bound aggregates, whose counts would otherwise reopen the incident."""
        serial, aggregates = self.incident.serial, self._engine.table.aggregates
        self._engine.incident_stats[serial % MAX_OPEN_INCIDENTS] = np.zeros((), INCIDENT_STATS)
        for slot in self.bound_slots:
            if serial in aggregates["bindings"]["serial"][slot]:
                aggregates["counts"][slot] = aggregates["bitmaps"][slot] = 0
        self._on_close()


class TrackerRegistry:
    """The trackers of the open incidents, by incident serial."""

    def __init__(self, engine: EngineState) -> None:
        self._engine = engine
        self._trackers: dict[int, AggregateTracker] = {}

    def get_tracker(self, incident_serial: int) -> AggregateTracker | None:
        return self._trackers.get(incident_serial)

    def create_tracker(self, incident: IncidentHandle) -> AggregateTracker:
        tracker = self._trackers[incident.serial] = AggregateTracker(
            self._engine, incident, on_close=lambda: self._trackers.pop(incident.serial)
        )
        return tracker

    def get_next_close_time(self, limit: int) -> int:
        """Return the earliest `close_time` of the tracked incidents, or `limit` if that is earlier."""
        return min([limit, *[tracker.incident.close_time for tracker in self._trackers.values()]])


class AttributedActivity(LiveActivity):
    """Newly attributed flows, which bind their aggregate to the incident."""

    def __init__(
        self, engine: EngineState, trackers: TrackerRegistry, attribution: Attribution, detection: np.void, origin: int
    ) -> None:
        self._engine, self._trackers, self._attribution, self._origin = engine, trackers, attribution, origin
        self._slot, self._key_type = int(detection["slot"]), int(detection["key_type"])
        serials = engine.history["incident_serial"][attribution.history_indices]
        if 2 * np.count_nonzero(serials) >= len(serials):
            self.incident_serial = Counter(serials[serials > 0][-_OVERLAP_SAMPLE_SIZE:].tolist()).most_common(1)[0][0]

    def get_observations(self) -> RecordArray:
        return self._engine.history.take(self._attribution.history_indices)

    def attach_to_incident(self, incident: IncidentHandle) -> AggregateTracker | None:
        attack_class, binding = self._attribution.attack_class, self._attribution.binding
        tracker = self._trackers.get_tracker(incident.serial)
        if tracker is None:
            tracker = self._trackers.create_tracker(incident)
            tracker.stats["is_from_flow_model"] = binding["predicted_class"] > 0
        elif attack_class == "dos" and self._key_type == BY_DST and tracker.has_known_source:
            return None  # the target's remaining flows are from its legitimate clients
        tracker.has_known_source |= self._key_type == BY_SRC_SERVICE
        tracker.bound_slots.add(self._slot)

        binding["serial"] = incident.serial
        binding["expires_at"] = binding["created_at"] + get_attribution_ttl(attack_class)
        self._engine.table.aggregates["bindings"][self._slot, self._origin] = binding
        indices = self._attribution.history_indices
        backfill_incident(self._engine, binding, indices[self._engine.history["incident_serial"][indices] == 0])
        return tracker


class RenewedActivity(LiveActivity):
    """A repeated detection for an aggregate whose `binding` is recent, which only extends that binding."""

    is_renewal = True

    def __init__(self, tracker: AggregateTracker, binding: np.void, attack_class: str, clock: int) -> None:
        self.incident_serial = tracker.incident.serial
        self._tracker, self._binding = tracker, binding
        self._expires_at = clock + get_attribution_ttl(attack_class)

    def get_observations(self) -> RecordArray:
        return self._tracker.get_observations()

    def attach_to_incident(self, incident: IncidentHandle) -> AggregateTracker:
        self._binding["expires_at"] = self._expires_at
        return self._tracker
