"""The incident event log in incidents.db: a bounded sequence of accepted reports, which the event sinks read."""

import json
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from common.events.incident_report import IncidentReport
from common.storage.state_directory import EVE_FILE
from server.store.cursors import CursorStore

MAX_INCIDENT_EVENTS = 100_000  # a sink that falls further behind misses events
_EVE_PATH_KEY_PREFIX = "EVE log path "  # a stored key; followed by the percent-encoded path
_REVISION_FIELD = "is_revision"  # added to a stored report; IncidentReport ignores unknown fields


class IncidentEvent(NamedTuple):
    """An incident has opened or closed."""

    sequence: int
    gateway: str
    report: IncidentReport
    is_revision: bool = False  # the report replaces an earlier closing report that had fewer packets


class IncidentEventStore(CursorStore):
    """The `news` table, and the position of the EVE log."""

    def append_event(self, gateway: str, report: IncidentReport, is_revision: bool = False) -> None:
        """Append an event, and delete those beyond the last MAX_INCIDENT_EVENTS."""
        report_json = report.model_dump_json()
        if is_revision:
            report_json = json.dumps(json.loads(report_json) | {_REVISION_FIELD: True})
        sequence = self._db.execute("INSERT INTO news VALUES (NULL, ?, ?)", (gateway, report_json)).lastrowid
        self._db.execute("DELETE FROM news WHERE number <= ? - ?", (sequence, MAX_INCIDENT_EVENTS))

    def read_events(self, after_sequence: int, limit: int) -> list[IncidentEvent]:
        query = f"""
            SELECT number, gateway, summary, json_extract(summary, '$.{_REVISION_FIELD}')
            FROM news WHERE number > ? ORDER BY number LIMIT ?
        """
        rows = self._db.execute(query, (after_sequence, limit)).fetchall()
        return [
            IncidentEvent(sequence, gateway, IncidentReport.model_validate_json(report_json), bool(is_revision))
            for sequence, gateway, report_json, is_revision in rows
        ]

    def get_last_event_sequence(self) -> int:
        """Return 0 if there has been no event."""
        return self._db.fetch_scalar("SELECT max(number) FROM news") or 0

    def get_eve_location(self) -> tuple[Path, int]:
        """Return the EVE log's path, and the sequence number of the last line written before it moved there."""
        query = "SELECT name, number FROM marks WHERE name GLOB ?"
        key, sequence = self._db.execute(query, (f"{_EVE_PATH_KEY_PREFIX}*",)).fetchone() or (EVE_FILE, 0)
        stored_path = unquote(key.removeprefix(_EVE_PATH_KEY_PREFIX), errors="surrogateescape")
        return self._db.path.parent.resolve() / stored_path, sequence

    def set_eve_location(self, path: Path, sequence: int) -> None:
        """A resolved `path` within the state directory is stored relative to it, so that the directory can move."""
        state_directory = self._db.path.parent.resolve()
        stored_path = path.relative_to(state_directory) if path.is_relative_to(state_directory) else path
        with self.transaction():
            self._db.execute("DELETE FROM marks WHERE name GLOB ?", (f"{_EVE_PATH_KEY_PREFIX}*",))
            self.set_cursor(_EVE_PATH_KEY_PREFIX + quote(bytes(stored_path)), sequence)
