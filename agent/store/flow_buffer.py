"""The latest incidents and unlabeled flows, kept for labeling in one SQLite file of bounded size.

The flows are in two partitions of equal capacity: flows of incidents, and a sample of the others. Each flow has a
priority value, which is high if its stratum is large (see agent/labeling/sampler.py). A full sample evicts the flows
with the highest priority × age. A full incident partition first evicts the flows that precede the latest incidents, and
then those with the highest priority, so that a flood does not displace a smaller incident. Labeled flows are copied to
the flow store, and eviction here does not affect them.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from agent.store.incident_journal import IncidentJournal, Transition
from agent.suppression.signature import FlowMatchKeys, IncidentSignature
from common.detection.incidents.correlator import INCIDENT_UPDATE_INTERVAL_US
from common.detection.incidents.description import coarsen_evidence
from common.errors import StorageError
from common.events.incident import Incident
from common.flows.feature_schema import FEATURE_NAMES
from common.packets.records import FLOW_KEY, RecordArray
from common.storage.database import Database, SqliteStore
from common.storage.state_directory import create_state_directory

FLOW_BUFFER_FILENAME = "recent.db"
MAX_STORED_INCIDENTS = 5000
PROTECTED_INCIDENT_COUNT = 200  # the latest incidents, whose flows are evicted last
MAX_TIMESTAMP_US = 1 << 62

# The key is oriented from client to server. A change to this dtype needs a migration.
BUFFERED_FLOW = np.dtype(
    [*FLOW_KEY, ("state_flags", "u2"), ("timestamp", "i8"), ("features", "f4", len(FEATURE_NAMES))]
)
_EVICTION_TARGET_FRACTION = 0.9  # of a partition's capacity, so that eviction is rare
_FETCH_BATCH_SIZE = 8192

# Table and column names are those of release 0.1.0:
#   ranks      each flow's start time, partition (`behind` is `in_incident`) and priority (`rank`). It is separate from
#              `flows`, so that queries and eviction read only a few bytes of each flow.
#   halves     the row count (`held`) of each partition
#   incidents  `pattern` is the signature, and `newest_flow` is the last flow id at the incident's opening
#   repeats    suppression statistics, by verdict
#   progress   the labeling cursor
_SCHEMA_V1 = """
CREATE TABLE flows (id INTEGER PRIMARY KEY, flow BLOB NOT NULL);
CREATE TABLE ranks (id INTEGER PRIMARY KEY, time INTEGER NOT NULL, behind INTEGER NOT NULL, rank REAL NOT NULL);
CREATE TABLE halves (behind INTEGER PRIMARY KEY, held INTEGER NOT NULL);
INSERT INTO halves VALUES (0, 0), (1, 0);
CREATE TABLE incidents (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, first INTEGER NOT NULL, last INTEGER NOT NULL,
    incident TEXT NOT NULL, pattern TEXT NOT NULL, newest_flow INTEGER NOT NULL
);
CREATE INDEX incidents_by_time ON incidents (last, first);
CREATE TABLE repeats (verdict INTEGER PRIMARY KEY, count INTEGER NOT NULL, last INTEGER NOT NULL);
CREATE TABLE progress (flow INTEGER NOT NULL, verdict INTEGER NOT NULL);
INSERT INTO progress VALUES (0, 0)
"""


def _coarsen_open_incidents(database: Database) -> None:
    """Their closings will be sent to the SOC, and the address estimates in version 1 are unkeyed."""
    query = "SELECT id, incident FROM incidents WHERE json_extract(incident, '$.state') = 'open'"
    for incident_id, incident in database.execute(query).fetchall():
        coarsened = json.dumps(coarsen_evidence(json.loads(incident)))
        database.execute("UPDATE incidents SET incident = ? WHERE id = ?", (coarsened, incident_id))


MIGRATIONS = (_SCHEMA_V1, _coarsen_open_incidents)
_INCIDENT_ADAPTER = TypeAdapter(Incident)
_EMPTY_SIGNATURE_JSON = IncidentSignature.create_empty().to_json()


class SampledBatch(NamedTuple):
    flows: RecordArray  # of BUFFERED_FLOW
    in_incident: NDArray[np.bool_]
    priorities: NDArray[np.float64]


class StoredIncident(NamedTuple):
    """An incident and its signature. Its flows are those that match the signature and start within `time_range`."""

    incident: Incident
    signature: IncidentSignature

    @property
    def time_range(self) -> tuple[int, int]:
        return _get_time_range(self.incident)

    def find_matching_flows(self, match_keys: FlowMatchKeys, timestamps: NDArray[np.int64]) -> NDArray[np.intp]:
        """Return the indices of the incident's flows. `timestamps` are the flows' start times."""
        indices, (start, end) = self.signature.find_matching_flows(match_keys), self.time_range
        return indices[(start <= timestamps[indices]) & (timestamps[indices] <= end)]


def _get_time_range(incident: Incident) -> tuple[int, int]:
    """The range of an open incident extends past its last update, because it may have continued since."""
    return incident.first_seen, incident.last_seen + 2 * INCIDENT_UPDATE_INTERVAL_US * (incident.state == "open")


def _serialize_incident(incident: Incident) -> tuple[str, int, int, str]:
    return incident.id, *_get_time_range(incident), _INCIDENT_ADAPTER.dump_json(incident).decode()


class FlowBuffer(SqliteStore):
    def __init__(self, state_directory: Path) -> None:
        create_state_directory(state_directory)
        super().__init__(state_directory / FLOW_BUFFER_FILENAME, MIGRATIONS)
        self._db.execute("PRAGMA synchronous = NORMAL")  # a power failure may lose the last seconds of the sample
        self._journal = IncidentJournal(state_directory)
        with suppress(StorageError):  # flows can be labeled without the newest incidents
            self.apply_journal()

    def __exit__(self, *_: object) -> None:
        self._journal.close()
        super().__exit__()

    def add_flows(self, sample: SampledBatch, max_flows: int) -> None:
        """Store `sample`, and evict flows from a partition that exceeds half of `max_flows`. Needs a transaction."""
        ids = range(start := self.last_flow_id + 1, start + len(sample.flows))
        self._db.executemany(
            "INSERT INTO flows VALUES (?, ?)",
            zip(ids, sample.flows.view(f"V{BUFFERED_FLOW.itemsize}").tolist(), strict=True),
        )
        columns = sample.flows["timestamp"].tolist(), sample.in_incident.tolist(), sample.priorities.tolist()
        self._db.executemany("INSERT INTO ranks VALUES (?, ?, ?, ?)", zip(ids, *columns, strict=True))
        capacity = max_flows // 2
        for in_incident in (False, True):
            added_count = int(np.count_nonzero(sample.in_incident == in_incident))
            self._db.execute("UPDATE halves SET held = held + ? WHERE behind = ?", (added_count, in_incident))
            row_count = self._db.fetch_scalar("SELECT held FROM halves WHERE behind = ?", in_incident)
            if row_count > capacity:
                self._evict_flows(in_incident, row_count - int(_EVICTION_TARGET_FRACTION * capacity))

    def _evict_flows(self, in_incident: bool, flow_count: int) -> None:
        """Age is a difference of flow ids, so no clock is involved. The newest flow stays, so ids are never reused."""
        last_unprotected_id = self._db.fetch_scalar(
            "SELECT newest_flow FROM incidents ORDER BY number DESC LIMIT ?, 1", PROTECTED_INCIDENT_COUNT
        )
        order = f"id > {last_unprotected_id or 0}, rank DESC" if in_incident else "rank * (?2 - id) DESC"
        query = f"SELECT id FROM ranks WHERE behind = ?1 AND id < ?2 ORDER BY {order} LIMIT ?3"
        evicted_rows = sorted(self._db.execute(query, (in_incident, self.last_flow_id, flow_count)))
        for table in ("flows", "ranks"):
            self._db.executemany(f"DELETE FROM {table} WHERE id = ?", evicted_rows)
        self._db.execute("UPDATE halves SET held = held - ? WHERE behind = ?", (len(evicted_rows), in_incident))

    @property
    def last_flow_id(self) -> int:
        """The id of the newest flow, or 0."""
        return self._db.fetch_scalar("SELECT max(id) FROM ranks") or 0

    def get_flow_extent(self, after_flow_id: int = 0) -> tuple[int, int, int]:
        """Return the count, the earliest start time and the latest start time of the flows after `after_flow_id`."""
        return self._db.execute(
            "SELECT count(*), min(time), max(time) FROM ranks WHERE id > ?", (after_flow_id,)
        ).fetchone()

    def iter_flows(self, since: int, until: int, after_flow_id: int = 0) -> Iterator[RecordArray]:
        """Yield batches of the flows that start from `since` to `until`, inclusive, in µs."""
        query = "SELECT flow FROM ranks CROSS JOIN flows USING (id) WHERE id > ? AND time BETWEEN ? AND ?"
        cursor = self._db.execute(query, (after_flow_id, since, until))
        while rows := cursor.fetchmany(_FETCH_BATCH_SIZE):
            yield np.frombuffer(b"".join(flow for (flow,) in rows), BUFFERED_FLOW)

    def apply_journal(self) -> None:
        """Store the incidents that have opened or closed since the last call. Applying one twice changes nothing."""
        if not (transitions := self._journal.get_unstored_transitions()):
            return
        self._db.execute("PRAGMA synchronous = FULL")  # the journal drops their signatures next
        try:
            with self.transaction():
                for transition in transitions.values():
                    self._apply_transition(transition)
                expired = "number <= (SELECT max(number) FROM incidents) - ?"
                self._db.execute(f"DELETE FROM incidents WHERE {expired}", (MAX_STORED_INCIDENTS,))
        finally:
            self._db.execute("PRAGMA synchronous = NORMAL")
        self._journal.mark_stored(max(transitions))

    def _apply_transition(self, transition: Transition) -> None:
        incident, signature, _ = transition
        self._db.execute(
            "INSERT INTO incidents VALUES (NULL, ?1, ?2, ?3, ?4, coalesce(?5, ?6), ?7) ON CONFLICT (id) "
            "DO UPDATE SET first = ?2, last = ?3, incident = ?4, pattern = coalesce(?5, pattern) WHERE ?8",
            (
                *_serialize_incident(incident),
                signature,
                _EMPTY_SIGNATURE_JSON,
                self.last_flow_id,
                incident.state == "closed",
            ),
        )

    def update_open_incidents(self, stored_incidents: Iterable[StoredIncident]) -> None:
        """Store the latest counts and signatures. Only the journal adds or closes an incident."""
        self._db.executemany(
            "UPDATE incidents SET first = ?2, last = ?3, incident = ?4, pattern = ?5 WHERE id = ?1 "
            "AND json_extract(incident, '$.state') = 'open' AND json_extract(incident, '$.packets') < ?6",
            (
                (*_serialize_incident(incident), signature.to_json(), incident.packets)
                for incident, signature in stored_incidents
            ),
        )

    def list_incidents(self) -> list[Incident]:
        """Return every stored incident, oldest first."""
        rows = self._db.execute("SELECT incident FROM incidents")
        return [_INCIDENT_ADAPTER.validate_json(incident) for (incident,) in rows]

    def find_incidents_by_prefix(self, id_prefix: str) -> list[StoredIncident]:
        return self._select_incidents("id >= ?1 AND id < ?1 || '~'", id_prefix)

    def find_incidents_between(self, since: int, until: int) -> list[StoredIncident]:
        return self._select_incidents("last >= ? AND first <= ?", since, until)

    def _select_incidents(self, condition: str, *parameters: object) -> list[StoredIncident]:
        cursor = self._db.execute(f"SELECT incident, pattern FROM incidents WHERE {condition}", parameters)
        return [
            StoredIncident(_INCIDENT_ADAPTER.validate_json(incident), IncidentSignature.from_json(signature))
            for incident, signature in cursor
        ]

    def record_suppressions(self, verdict_id: int, suppressed_count: int, last_suppressed_at: int) -> None:
        query = "INSERT INTO repeats VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET count = count + ?2, last = ?3"
        self._db.execute(query, (verdict_id, suppressed_count, last_suppressed_at))

    def get_suppression_stats(self) -> dict[int, tuple[int, int]]:
        """Return the count of suppressed incidents and the time of the last suppression, by verdict id."""
        rows = self._db.execute("SELECT verdict, count, last FROM repeats")
        return {verdict_id: (count, last_suppressed_at) for verdict_id, count, last_suppressed_at in rows}

    @property
    def labeling_cursor(self) -> tuple[int, int]:
        """(flow id, verdict id): the flows up to the first have been matched against the verdicts up to the second."""
        return self._db.execute("SELECT flow, verdict FROM progress").fetchone()

    @labeling_cursor.setter
    def labeling_cursor(self, cursor: tuple[int, int]) -> None:
        self._db.execute("UPDATE progress SET flow = ?, verdict = ?", cursor)
