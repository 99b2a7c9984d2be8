"""The durable record of every incident's opening and closing.

A transition is committed here before it is visible anywhere else. The EVE log, the outbox and the flow buffer each
consume it later and then clear their own pending marker, so a crash at any point loses nothing.

A capture file that is read again repeats its transitions, and the journal ignores them. The exception is a closing with
more packets than the recorded one, which means that the file was incomplete when it was first read. That closing is
appended too, and supersedes the earlier one.
"""

import dataclasses
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from common.detection.incidents.description import coarsen_evidence
from common.errors import StorageError
from common.events.incident import Incident
from common.storage.database import Database

log = logging.getLogger(__name__)

JOURNAL_FILENAME = "outbox.db"
MAX_TRANSITIONS = 100_000  # beyond it the oldest are deleted, delivered or not
MAX_PENDING_SIGNATURES = 10_000  # an opening and a closing for each incident that the flow buffer can hold

_SCHEMA_V1 = """
CREATE TABLE incidents (number INTEGER PRIMARY KEY AUTOINCREMENT, incident TEXT NOT NULL);
CREATE TABLE verdicts (fleet TEXT PRIMARY KEY, id INTEGER NOT NULL, outcome TEXT NOT NULL)
"""
_TRANSITION_TABLES = """
CREATE TABLE transitions (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, state TEXT NOT NULL, packet_count INTEGER NOT NULL,
    incident TEXT NOT NULL, pending_log INTEGER NOT NULL, pending_soc INTEGER NOT NULL, UNIQUE (id, state, packet_count)
);
CREATE INDEX pending_log ON transitions (sequence) WHERE pending_log;
CREATE INDEX pending_soc ON transitions (sequence) WHERE pending_soc;
CREATE TABLE pending_signatures (sequence INTEGER PRIMARY KEY, signature TEXT NOT NULL)
"""


def _convert_outbox_to_journal(database: Database) -> None:
    """Version 1 held only what the SOC had not acknowledged, and could hold a transition twice.

    The later copy is kept, because the earlier one may be from a partly read file. Evidence is coarsened, because the
    address estimates in version 1 are unkeyed and would identify a subnet to the SOC.
    """
    database.execute_statements(_TRANSITION_TABLES)
    rows = database.execute("SELECT incident FROM incidents ORDER BY number").fetchall()
    incidents = (coarsen_evidence(json.loads(incident_json)) for (incident_json,) in rows)
    for key, incident in {(incident["id"], incident["state"]): incident for incident in incidents}.items():
        query = "INSERT INTO transitions VALUES (NULL, ?, ?, ?, ?, 0, 1)"
        database.execute(query, (*key, incident["packets"], json.dumps(incident)))
    database.execute("DROP TABLE incidents")


MIGRATIONS = (_SCHEMA_V1, _convert_outbox_to_journal)

_IS_UNCLOSED = "NOT EXISTS (SELECT 1 FROM transitions AS other WHERE other.id = transitions.id AND state = 'closed')"
_INCIDENT_ADAPTER = TypeAdapter(Incident)


class Transition(NamedTuple):
    """The opening or the closing of an incident."""

    incident: Incident
    signature: str | None = None  # as JSON; None keeps the signature that the flow buffer has
    is_logged: bool = False  # the EVE log has it already


class JournalDatabase:
    """A connection for one thread. If the file cannot be opened yet, as on a full disk, each use retries."""

    def __init__(self, state_directory: Path) -> None:
        self.state_directory = state_directory

    @cached_property
    def _db(self) -> Database:
        return Database(self.state_directory / JOURNAL_FILENAME, MIGRATIONS)

    def check_format(self) -> None:
        """Raise UnsupportedVersionError if a later release wrote the file."""
        with suppress(StorageError, OSError):
            Database(self.state_directory / JOURNAL_FILENAME, MIGRATIONS).close()

    def close(self) -> None:
        if database := vars(self).pop("_db", None):
            database.close()


class IncidentJournal(JournalDatabase):
    _is_overflowing = False

    def append_transitions(self, transitions: Iterable[Transition], report_to_soc: bool) -> list[Transition]:
        """Commit `transitions`, and return those that were not duplicates."""
        appended = []
        with self._db.transaction():
            for transition in transitions:
                incident, signature, is_logged = transition
                if self._is_duplicate(incident):
                    continue
                row = incident.id, incident.state, incident.packets, json.dumps(dataclasses.asdict(incident))
                query = "INSERT INTO transitions VALUES (NULL, ?, ?, ?, ?, ?, ?)"
                sequence = self._db.execute(query, (*row, not is_logged, report_to_soc)).lastrowid
                self._db.execute("INSERT INTO pending_signatures VALUES (?, ?)", (sequence, signature or ""))
                appended.append(transition)
            if appended:
                self._delete_oldest()
        return appended

    def get_open_incidents(self) -> list[Incident]:
        """Return the incidents that have no closing, as they were when they opened."""
        rows = self._db.execute(f"SELECT incident FROM transitions WHERE {_IS_UNCLOSED} ORDER BY sequence")
        return [_INCIDENT_ADAPTER.validate_json(incident) for (incident,) in rows]

    def get_unlogged_incidents(self, limit: int) -> list[Incident]:
        query = "SELECT incident FROM transitions WHERE pending_log ORDER BY sequence LIMIT ?"
        return [_INCIDENT_ADAPTER.validate_json(incident) for (incident,) in self._db.execute(query, (limit,))]

    def mark_logged(self, incident_id: str, state: str, packet_count: int) -> None:
        """Record that the EVE log holds this transition and every earlier one."""
        self._db.execute(
            "UPDATE transitions SET pending_log = 0 WHERE pending_log "
            "AND sequence <= (SELECT sequence FROM transitions WHERE id = ? AND state = ? AND packet_count = ?)",
            (incident_id, state, packet_count),
        )

    def get_unstored_transitions(self) -> dict[int, Transition]:
        """Return the transitions that the flow buffer may lack, by sequence number."""
        query = "SELECT sequence, incident, signature FROM pending_signatures JOIN transitions USING (sequence)"
        return {
            sequence: Transition(_INCIDENT_ADAPTER.validate_json(incident), signature or None)
            for sequence, incident, signature in self._db.execute(f"{query} ORDER BY sequence")
        }

    def mark_stored(self, last_sequence: int) -> None:
        """Record that the flow buffer holds every transition up to `last_sequence`."""
        self._db.execute("DELETE FROM pending_signatures WHERE sequence <= ?", (last_sequence,))

    def _is_duplicate(self, incident: Incident) -> bool:
        query = "SELECT max(packet_count) FROM transitions WHERE id = ? AND state = ?"
        recorded_count = self._db.fetch_scalar(query, incident.id, incident.state)
        return recorded_count is not None and (incident.state == "open" or incident.packets <= recorded_count)

    def _delete_oldest(self) -> None:
        """Enforce the size limits. The opening of an unclosed incident is kept, so that a restart can close it."""
        newest = self._db.fetch_scalar("SELECT max(sequence) FROM transitions")
        self._db.execute("DELETE FROM pending_signatures WHERE sequence <= ?", (newest - MAX_PENDING_SIGNATURES,))
        expired = f"FROM transitions WHERE sequence <= {newest - MAX_TRANSITIONS} AND NOT ({_IS_UNCLOSED})"
        is_overflowing = bool(self._db.fetch_scalar(f"SELECT max(pending_soc) {expired}"))
        self._db.execute(f"DELETE {expired}")
        if is_overflowing and not self._is_overflowing:
            log.warning("%d incident reports are queued for the SOC, so the oldest are being dropped", MAX_TRANSITIONS)
        self._is_overflowing = is_overflowing
