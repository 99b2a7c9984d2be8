"""The incident tracker, and the storage of an incident that has no flows."""

import numpy as np

from agent.config import GatewayConfig
from agent.labeling.incident_tracker import MAX_TRACKED_INCIDENTS, IncidentTracker
from agent.labeling.service import LabelingService
from agent.store.incident_journal import IncidentJournal
from agent.suppression.signature import IncidentSignature
from common.detection.observations import OBSERVATION
from tests.support.incident_factory import make_incident

NO_OBSERVATIONS = np.zeros(0, OBSERVATION)


def test_tracker_separates_transitions_from_updates_and_accumulates_signature():
    tracker, observations = IncidentTracker(), np.zeros(1, OBSERVATION)
    for port, state in enumerate(["open", "open", "open", "closed"]):
        observations["dst_port"] = port
        tracker.on_update(make_incident(state=state, packets=port), ["portscan"], observations)
    opening, closing = tracker.drain_transitions()
    assert (opening.incident.packets, closing.incident.state) == (0, "closed")
    assert str(IncidentSignature.from_json(closing.signature)).endswith("the same 4 ports")
    assert [update.incident.packets for update in tracker.drain_updates()] == [2]
    assert (tracker.drain_transitions(), tracker.drain_updates()) == ([], [])


def test_full_tracker_evicts_oldest_closed_incident():
    tracker = IncidentTracker()
    incidents = tracker.incidents
    for index in range(MAX_TRACKED_INCIDENTS + 1):
        incident = make_incident(id=f"{index:016}", state="closed" if index else "open")
        tracker.on_update(incident, ["portscan"], NO_OBSERVATIONS)
    assert [int(tracked.incident.id) for tracked in incidents] == [0, *range(2, MAX_TRACKED_INCIDENTS + 1)]


def test_incident_without_flows_is_tracked_stored_and_dismissed(tmp_path):
    tracker, incident = IncidentTracker(), make_incident(flows=0, example=None)
    tracker.on_update(incident, [incident.kind], NO_OBSERVATIONS)
    IncidentJournal(tmp_path).append_transitions(tracker.drain_transitions(), report_to_soc=False)
    with LabelingService(GatewayConfig(state_dir=tmp_path)) as labeling_service:
        assert labeling_service.flow_buffer.list_incidents() == [incident]
        labeling_service.label_incident(incident.id, "benign")
        assert len(labeling_service.flow_store.verdict_log.list_active_dismissals()) == 1
