"""Builds the signature of each incident from the pipeline's updates. No I/O."""

from collections.abc import Collection

from agent.store.flow_buffer import StoredIncident
from agent.store.incident_journal import Transition
from agent.suppression.signature import IncidentSignature
from common.detection.incidents.statistics import MAX_OPEN_INCIDENTS
from common.events.incident import Incident
from common.packets.records import RecordArray

MAX_TRACKED_INCIDENTS = 2 * MAX_OPEN_INCIDENTS  # closed incidents are included, because their flows may end later


class IncidentTracker:
    """The pipeline's `IncidentListener`. Its caller stores the results of the two `drain_` methods."""

    def __init__(self) -> None:
        self._incidents: dict[str, StoredIncident] = {}  # by id, least recently updated first
        self._transitions: list[Transition] = []
        self._updates: dict[str, StoredIncident] = {}

    @property
    def incidents(self) -> Collection[StoredIncident]:
        """A live view of the open and recently closed incidents."""
        return self._incidents.values()

    def on_update(self, incident: Incident, attack_classes: Collection[str], observations: RecordArray) -> None:
        previous = self._incidents.pop(incident.id, None)
        signature = previous.signature if previous else IncidentSignature.create_empty()
        current = StoredIncident(incident, signature.merge_observations(attack_classes, observations))
        self._incidents[incident.id] = current
        if len(self._incidents) > MAX_TRACKED_INCIDENTS:
            oldest_closed = min(self.incidents, key=lambda tracked: tracked.incident.state == "open")
            del self._incidents[oldest_closed.incident.id]
        if previous and previous.incident.state == incident.state:
            self._updates[incident.id] = current
        else:
            self._transitions.append(Transition(incident, current.signature.to_json()))

    def drain_transitions(self) -> list[Transition]:
        """Return the openings and closings since the last call, with their signatures."""
        transitions, self._transitions = self._transitions, []
        return transitions

    def drain_updates(self) -> list[StoredIncident]:
        """Return the latest version of each incident that has grown since the last call."""
        updates, self._updates = self._updates, {}
        return list(updates.values())
