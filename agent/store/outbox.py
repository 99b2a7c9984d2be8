"""The journal's transitions that the SOC has not acknowledged, and the last verdict received from the SOC."""

import json
from typing import Any

from agent.store.incident_journal import JournalDatabase
from common.messaging.messages import VerdictStatus


class Outbox(JournalDatabase):
    def get_oldest_pending(self, limit: int) -> list[tuple[int, dict[str, Any]]]:
        """Incidents are unredacted here, so that what is sent follows the `share` setting at the time of sending."""
        query = "SELECT sequence, incident FROM transitions WHERE pending_soc ORDER BY sequence LIMIT ?"
        return [(sequence, json.loads(incident)) for sequence, incident in self._db.execute(query, (limit,))]

    def mark_acknowledged(self, last_sequence: int) -> None:
        self._db.execute("UPDATE transitions SET pending_soc = 0 WHERE pending_soc AND sequence <= ?", (last_sequence,))

    def count_pending(self) -> int:
        return self._db.fetch_scalar("SELECT count(*) FROM transitions WHERE pending_soc")

    def get_last_verdict(self, fleet_id: str) -> tuple[int, VerdictStatus] | None:
        return self._db.execute("SELECT id, outcome FROM verdicts WHERE fleet = ?", (fleet_id,)).fetchone()

    def record_verdict_status(self, fleet_id: str, verdict_id: int, status: VerdictStatus) -> None:
        self._db.execute("REPLACE INTO verdicts VALUES (?, ?, ?)", (fleet_id, verdict_id, status))
