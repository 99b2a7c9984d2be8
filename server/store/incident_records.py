"""Incident records in incidents.db, with their search index and aggregate counts.

An incident's key is the time at which the SOC first received it, in µs. Gateway clocks are often wrong, so lists, time
filters and charts all use that key.
"""

from typing import Any, NamedTuple

from common.events.incident_report import IncidentReport
from server.store.cursors import CursorKey, CursorStore
from server.store.incident_search import IncidentQuery, TriageStatus, build_index_terms

MICROSECONDS_PER_SECOND = 1_000_000
SECONDS_PER_HOUR = 3600
_MAX_KEY = (1 << 63) - 1


class IncidentRecord(NamedTuple):
    key: int
    gateway: str
    verdict: TriageStatus
    label: str | None  # the class that an analyst reclassified it as
    report: IncidentReport

    @property
    def reported_at(self) -> float:
        return self.key / MICROSECONDS_PER_SECOND


class GatewayIncidentCounts(NamedTuple):
    stored_count: int = 0
    untriaged_count: int = 0
    open_untriaged_count: int = 0


class IncidentRecordStore(CursorStore):
    """The `incidents` table, and the tables derived from it. Every write keeps them consistent."""

    def get_incident(self, gateway: str, incident_id: str) -> IncidentRecord | None:
        return next(iter(self._select_incidents("WHERE gateway = ? AND id = ?", gateway, incident_id)), None)

    def get_incidents(self, keys: list[int]) -> list[IncidentRecord]:
        """Return the incidents with those `keys`, newest first."""
        return self._select_incidents("WHERE key IN (SELECT value FROM json_each(?)) ORDER BY key DESC", str(keys))

    def search_keys(self, query: IncidentQuery, limit: int, before: int | None = None) -> list[int]:
        """Return up to `limit` keys below `before` of incidents that match `query`, newest first."""
        start_key = 0 if query.since is None else round(query.since * MICROSECONDS_PER_SECOND)
        end_key = _MAX_KEY if query.until is None else round(query.until * MICROSECONDS_PER_SECOND)
        clause = "WHERE rowid >= ? AND rowid < ? ORDER BY rowid DESC LIMIT ?"
        parameters = start_key, min(before or _MAX_KEY, end_key), limit
        if expression := query.build_match_expression():
            rows = self._db.execute(f"SELECT rowid FROM search(?) {clause}", (expression, *parameters))
        else:
            rows = self._db.execute(f"SELECT rowid FROM incidents {clause}", parameters)
        return [key for (key,) in rows.fetchall()]

    def count_incidents(self) -> int:
        return self.get_cursor(CursorKey.INCIDENT_COUNT) or 0

    def get_counts_by_gateway(self) -> dict[str, GatewayIncidentCounts]:
        rows = self._db.execute("SELECT gateway, stored, waiting, ongoing FROM holdings")
        return {gateway: GatewayIncidentCounts(*counts) for gateway, *counts in rows}

    def get_counts_by_kind(self, limit: int) -> dict[str, int]:
        """Return the incident counts of the `limit` most frequent attack classes, in descending order."""
        return dict(self._db.execute("SELECT kind, count FROM kinds ORDER BY count DESC LIMIT ?", (limit,)))

    def get_hourly_counts(self, since: float) -> list[tuple[int, str, int]]:
        """Return rows of (start of the hour in Unix seconds, attack class, incident count)."""
        query = f"SELECT hour * {SECONDS_PER_HOUR}, kind, count FROM hours WHERE hour >= ?"
        return self._db.execute(query, (since // SECONDS_PER_HOUR,)).fetchall()

    def get_bucket_counts(self, keys: list[int], bucket_seconds: int) -> list[tuple[int, str, int]]:
        """Like `get_hourly_counts`, but for the incidents with those `keys` and for any `bucket_seconds`."""
        query = f"""
            SELECT incidents.key / {MICROSECONDS_PER_SECOND} / :step * :step, kind, count(*)
            FROM json_each(:keys) CROSS JOIN incidents ON incidents.key = value GROUP BY 1, 2
        """
        return self._db.execute(query, {"step": bucket_seconds, "keys": str(keys)}).fetchall()

    def list_reclassified_labels(self, limit: int) -> list[str]:
        """Return the classes that analysts have reclassified incidents as, most frequent first."""
        query = "SELECT label FROM incidents WHERE label IS NOT NULL GROUP BY label ORDER BY count(*) DESC LIMIT ?"
        return [label for (label,) in self._db.execute(query, (limit,))]

    def _select_incidents(self, clause: str, *parameters: Any) -> list[IncidentRecord]:
        rows = self._db.execute(f"SELECT key, gateway, verdict, label, summary FROM incidents {clause}", parameters)
        return [
            IncidentRecord(key, gateway, TriageStatus(status), label, IncidentReport.model_validate_json(report_json))
            for key, gateway, status, label, report_json in rows.fetchall()
        ]

    # For subclasses, which call these within a transaction.

    def _find_unused_key(self, timestamp: float) -> int:
        key = int(timestamp * MICROSECONDS_PER_SECOND)
        while self._db.fetch_scalar("SELECT 1 FROM incidents WHERE key = ?", key):
            key += 1
        return key

    def _find_eviction_candidate(self) -> IncidentRecord:
        """Return the oldest incident of the gateway that has the most, so that it cannot evict another's history."""
        gateway = self._db.fetch_scalar("SELECT gateway FROM holdings ORDER BY stored DESC LIMIT 1")
        (oldest,) = self._select_incidents("WHERE gateway = ? ORDER BY key LIMIT 1", gateway)
        return oldest

    def _insert_incident(self, incident: IncidentRecord) -> None:
        key, gateway, status, label, report = incident
        row = key, report.kind, gateway, report.id, status, label, report.model_dump_json()
        self._db.execute("INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        terms = build_index_terms(gateway, report, status, label)
        self._db.execute("INSERT INTO search (rowid, terms) VALUES (?, ?)", (key, terms))
        self._update_aggregates(incident, 1)

    def _delete_incident(self, incident: IncidentRecord) -> None:
        self._db.execute("DELETE FROM incidents WHERE key = ?", (incident.key,))
        self._db.execute("DELETE FROM search WHERE rowid = ?", (incident.key,))
        self._update_aggregates(incident, -1)
        self._db.execute("DELETE FROM hours WHERE hour = ? AND count = 0", (_get_hour(incident),))
        self._db.execute("DELETE FROM kinds WHERE kind = ? AND count = 0", (incident.report.kind,))

    def _replace_incident(self, old: IncidentRecord, new: IncidentRecord) -> None:
        self._delete_incident(old)
        self._insert_incident(new)

    def _update_aggregates(self, incident: IncidentRecord, delta: int) -> None:
        """Add `delta` to each count that includes `incident`, so that no page has to scan the incidents."""
        upsert, kind = "ON CONFLICT DO UPDATE SET count = count + excluded.count", incident.report.kind
        self._db.execute(f"INSERT INTO hours VALUES (?, ?, ?) {upsert}", (_get_hour(incident), kind, delta))
        self._db.execute(f"INSERT INTO kinds VALUES (?, ?) {upsert}", (kind, delta))
        untriaged_delta = delta * (incident.verdict == TriageStatus.UNTRIAGED)
        self._db.execute(
            """
            INSERT INTO holdings VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET
            stored = stored + excluded.stored, waiting = waiting + excluded.waiting,
            ongoing = ongoing + excluded.ongoing
            """,
            (incident.gateway, delta, untriaged_delta, untriaged_delta * (incident.report.state == "open")),
        )
        self.set_cursor(CursorKey.INCIDENT_COUNT, self.count_incidents() + delta)


def _get_hour(incident: IncidentRecord) -> int:
    return incident.key // MICROSECONDS_PER_SECOND // SECONDS_PER_HOUR
