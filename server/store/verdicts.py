"""Analysts' verdicts in incidents.db: each incident's history, and the queue of those not yet acknowledged."""

import time
from enum import StrEnum
from typing import NamedTuple

from common.class_labels import BENIGN, parse_class_name
from common.errors import ConfigError, LimitExceededError, NotFoundError
from common.messaging.messages import VerdictMessage, VerdictStatus
from server.store.cursors import CursorKey
from server.store.incident_records import IncidentRecordStore
from server.store.incident_search import TriageStatus

MAX_VERDICTS_PER_INCIDENT = 100


class VerdictAction(StrEnum):
    CONFIRM = "confirm"
    DISMISS = "dismiss"
    RECLASSIFY = "rename"
    UNDO = "undo"


_TRIAGE_STATUS_BY_ACTION = {
    VerdictAction.CONFIRM: TriageStatus.CONFIRMED,
    VerdictAction.DISMISS: TriageStatus.DISMISSED,
    VerdictAction.RECLASSIFY: TriageStatus.RECLASSIFIED,
    VerdictAction.UNDO: TriageStatus.UNTRIAGED,
}


class VerdictRecord(NamedTuple):
    action: VerdictAction
    label: str | None
    actor: str
    created_at: float
    outcome: VerdictStatus | None  # None until the gateway acknowledges the verdict


class VerdictStore(IncidentRecordStore):
    """The `verdicts` table. A verdict also sets its incident's triage status, hence the base class."""

    def record_verdict(
        self, gateway: str, incident_id: str, action: VerdictAction, label: str | None, actor: str
    ) -> None:
        """Record a verdict, and queue it for the gateway.

        A verdict that changes nothing is skipped, unless the gateway did not apply the previous one.
        """
        with self.transaction():
            if not (incident := self.get_incident(gateway, incident_id)):
                raise NotFoundError(f"{gateway} has no incident {incident_id}")
            action, label = _normalize_verdict(action, label, incident.report.kind)
            triaged_incident = incident._replace(verdict=_TRIAGE_STATUS_BY_ACTION[action], label=label)
            history = self.list_verdicts(gateway, incident_id)
            has_previous_failed = bool(history) and history[-1].outcome not in (None, "applied")
            if triaged_incident == incident and not has_previous_failed:
                return
            if len(history) >= MAX_VERDICTS_PER_INCIDENT:
                raise LimitExceededError(f"an incident takes {MAX_VERDICTS_PER_INCIDENT} verdicts at most")
            self._replace_incident(incident, triaged_incident)
            row = self._allocate_verdict_id(), gateway, incident_id, action, label, actor, time.time()
            self._db.execute("INSERT INTO verdicts VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", row)

    def list_verdicts(self, gateway: str, incident_id: str) -> list[VerdictRecord]:
        """Return the incident's verdicts, oldest first."""
        query = "SELECT action, label, by, given, outcome FROM verdicts WHERE gateway = ? AND incident = ? ORDER BY id"
        rows = self._db.execute(query, (gateway, incident_id))
        return [VerdictRecord(VerdictAction(action), *rest) for action, *rest in rows]

    def list_pending_verdicts(self) -> list[tuple[str, VerdictMessage]]:
        """Return each gateway's name with its oldest unacknowledged verdict."""
        oldest_ids = "SELECT min(id) FROM verdicts WHERE outcome IS NULL GROUP BY gateway"
        query = f"SELECT gateway, id, incident, action, label, by FROM verdicts WHERE id IN ({oldest_ids})"
        return [
            (gateway, VerdictMessage(id=verdict_id, incident=incident_id, action=action, label=label, actor=actor))
            for gateway, verdict_id, incident_id, action, label, actor in self._db.execute(query)
        ]

    def count_pending_verdicts(self) -> int:
        return self._db.fetch_scalar("SELECT count(*) FROM verdicts WHERE outcome IS NULL")

    def acknowledge_verdict(self, gateway: str, verdict_id: int, outcome: VerdictStatus) -> bool:
        """Store `outcome`. Return False, and change nothing, unless the verdict was pending for `gateway`."""
        query = "UPDATE verdicts SET outcome = ? WHERE id = ? AND gateway = ? AND outcome IS NULL"
        return self._db.execute(query, (outcome, verdict_id, gateway)).rowcount > 0

    def _allocate_verdict_id(self) -> int:
        """The id is at least the time in µs, so that a store restored from a backup does not reuse one."""
        verdict_id = max((self.get_cursor(CursorKey.LAST_VERDICT_ID) or 0) + 1, time.time_ns() // 1000)
        self.set_cursor(CursorKey.LAST_VERDICT_ID, verdict_id)
        return verdict_id

    def _delete_verdicts(self, gateway: str, incident_id: str) -> None:
        self._db.execute("DELETE FROM verdicts WHERE gateway = ? AND incident = ?", (gateway, incident_id))


def _normalize_verdict(action: VerdictAction, label: str | None, attack_class: str) -> tuple[VerdictAction, str | None]:
    """Reclassifying as benign is a dismissal, and reclassifying as the detected `attack_class` is a confirmation."""
    if action != VerdictAction.RECLASSIFY:
        return action, None
    if not label:
        raise ConfigError("to rename an incident, give a class name of up to 64 characters, such as exfiltration")
    class_name = parse_class_name(label)
    if class_name == BENIGN:
        return VerdictAction.DISMISS, None
    if class_name == attack_class:
        return VerdictAction.CONFIRM, None
    return VerdictAction.RECLASSIFY, class_name
