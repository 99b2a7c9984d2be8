"""Finds the stored flows that an incoming flow may be a copy of, so that no traffic gets a second privacy budget.

A flow's position is the hash of its connection plus the time bucket of its start. The flows of one connection are
therefore adjacent and in time order, and no address is stored. There are two kinds of match:

- An overlap is the same traffic: the same connection, and time spans that intersect within their rounding errors,
  as do those of a flow and of its parts in a split capture.
- A probable match may be the same traffic. It is either
  - the same connection and equal totals, where either time is from a table and the two differ by a possible time
    zone offset: a multiple of 15 minutes, up to 26 hours; or
  - equal portable features, where either flow lacks its time or its endpoints and nothing known contradicts it.

Equal values are common, as in a scan, so an entry is the probable match of at most one flow of each input file.
Entries are never modified, except that they outlive an evicted flow.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agent.store.fingerprints import TIMESTAMP_BUCKET_US
from agent.store.flow_origins import (
    MAX_ROUNDING_ERROR_US,
    Precision,
    compute_earliest_starts_us,
    estimate_rounding_errors_us,
)
from common.flows.feature_schema import FEATURE_NAMES, FEATURES
from common.flows.flow_state import FLOW_ACTIVE_TIMEOUT_US
from common.packets.records import SECOND_US, RecordArray
from common.storage.database import Database
from common.tables.dialects import COMMON_FEATURES

MAX_EVICTED_ENTRIES = 2_000_000  # an older evicted flow is recognized only by its fingerprint
DURATION_INDEX = FEATURE_NAMES.index("flow_duration")
INSERT_ENTRY = "INSERT INTO traffic VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"  # flow, position, `stored_fields`

_TOTALS_INDICES = [
    FEATURE_NAMES.index(name)
    for name in ("flow_duration", "tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts", "totlen_bwd_pkts")
]
# The other portable features are means and rates, which these determine, and standard deviations. A spreadsheet may
# round them, and hashing a rounded value would miss the match.
_PORTABLE_INTEGER_INDICES = [
    index for index, feature in enumerate(FEATURES) if feature.is_integer and feature.name in COMMON_FEATURES
]
_DURATION_ERROR_US = 4  # of a float32 up to FLOW_ACTIVE_TIMEOUT_US
_MAX_ERROR_BUCKETS = MAX_ROUNDING_ERROR_US // TIMESTAMP_BUCKET_US + 1
_CONNECTION_RANGE_BUCKETS = 1 << 39  # the positions of one connection, from 1970 to 2144
_ZONE_STEP_BUCKETS = 15 * 60 * SECOND_US // TIMESTAMP_BUCKET_US
_ZONE_OFFSETS_BUCKETS = [sign * step * _ZONE_STEP_BUCKETS for step in range(1, 26 * 4 + 1) for sign in (1, -1)]
_ZONE_OFFSETS_JSON = json.dumps(_ZONE_OFFSETS_BUCKETS)
_MIN_INT64, _MAX_INT64 = -(1 << 63), (1 << 63) - 1


class TrafficEntry(NamedTuple):
    positions: list[int]  # one for each interpretation of the date; without a time, the bucket is that of the import
    connection: int
    earliest_bucket: int  # a lower bound on the true start
    begin_us: int  # the time span, widened by `error_us`, relative to the start of the position's bucket
    end_us: int
    error_us: int
    totals_hash: int
    features_hash: int
    precision: int

    @property
    def stored_fields(self) -> tuple[object, ...]:
        return self[3:]


class TrafficMatch(NamedTuple):
    flow_id: int | None  # None if the flow has been evicted
    totals_hash: int
    precision: int


def build_entries(origins: RecordArray, features: NDArray[np.float32], now_us: int) -> list[TrafficEntry]:
    has_time = origins["precision"] >= Precision.TABLE_TIME
    starts_us = np.where(has_time[:, None], origins["starts_us"], now_us)
    errors_us = estimate_rounding_errors_us(origins)
    offsets_us = starts_us[:, 0] % TIMESTAMP_BUCKET_US
    # The meter starts a connection's next flow more than FLOW_ACTIVE_TIMEOUT_US later, so the two spans stay disjoint.
    durations_us = np.nan_to_num(features[:, DURATION_INDEX]).astype(np.float64) + _DURATION_ERROR_US
    columns = (
        origins["connection"][:, None] + starts_us // TIMESTAMP_BUCKET_US,
        origins["connection"],
        compute_earliest_starts_us(origins, now_us) // TIMESTAMP_BUCKET_US,
        offsets_us - errors_us,
        offsets_us + durations_us.clip(0, FLOW_ACTIVE_TIMEOUT_US).astype(np.int64) + errors_us,
        errors_us,
        _hash_rows(features[:, _TOTALS_INDICES]),
        _hash_rows(features[:, _PORTABLE_INTEGER_INDICES]),
        origins["precision"],
    )
    return list(map(TrafficEntry._make, zip(*(column.tolist() for column in columns), strict=True)))


def _hash_rows(values: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return a multiply-xorshift hash of each row. The values are stored."""
    hashes = np.zeros(len(values), np.uint64)
    for column in values.astype("<f4").view("<u4").T:
        hashes = (hashes ^ column) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes.view(np.int64)


class TrafficIndex:
    """The `traffic` table, for use within one transaction. Call `finish_source` after each input file."""

    def __init__(self, database: Database) -> None:
        self._db = database
        # Most stores hold only exact entries, and then an exact flow needs no search for a probable match.
        query = "SELECT 1 FROM traffic WHERE precision = ?"
        self._stored_precisions = {each for each in Precision if database.fetch_scalar(query, each)}
        self._deferred_entries: list[tuple[int, TrafficEntry]] = []
        # The probable matches of the current source.
        self._paired_entry_ids: set[int] = set()
        self._feature_cursors: dict[tuple[int, int, int], tuple[int, int]] = {}
        self._last_zone_offset = 0

    def find_isolated(self, entries: list[TrafficEntry]) -> NDArray[np.bool_]:
        """Return a mask of the `entries` that cannot match a stored entry or each other, using one query.

        This is the fast path of a large import: such an entry has no neighbor within the largest distance of a match.
        """
        min_precision = min(self._stored_precisions | {entry.precision for entry in entries})
        if min_precision < Precision.TABLE_TIME:
            return np.zeros(len(entries), bool)
        radius = FLOW_ACTIVE_TIMEOUT_US // TIMESTAMP_BUCKET_US + 2
        if min_precision == Precision.TABLE_TIME:
            radius += max(_ZONE_OFFSETS_BUCKETS)
        candidate_positions = np.array([entry.positions for entry in entries])
        positions = candidate_positions[:, 0]
        is_isolated = np.asarray((candidate_positions == positions[:, None]).all(axis=1))
        order = np.argsort(positions)
        is_near_next = np.diff(positions[order]).view(np.uint64) <= radius
        is_isolated[order[:-1][is_near_next]] = is_isolated[order[1:][is_near_next]] = False
        query = """
            SELECT key FROM json_each(?1) WHERE EXISTS (
                SELECT 1 FROM traffic WHERE precision IN (?2, ?3) AND position BETWEEN value - ?4 AND value + ?4
            )
        """
        parameters = json.dumps(positions.tolist()), Precision.TABLE_TIME, Precision.EXACT, radius
        is_isolated[[index for (index,) in self._db.execute(query, parameters)]] = False
        return is_isolated

    def find_overlaps(self, entry: TrafficEntry) -> list[TrafficMatch]:
        if entry.precision < Precision.TABLE_TIME:
            return []
        query = f"""
            SELECT flow, totals_hash, precision FROM traffic
            WHERE precision = ?1 AND position BETWEEN ?2 - ?5 AND ?2 + ?6
            AND (position - ?2) * {TIMESTAMP_BUCKET_US} + end_us >= ?3
            AND (position - ?2) * {TIMESTAMP_BUCKET_US} + begin_us <= ?4
        """
        matches: list[TrafficMatch] = []
        for precision, margin in (Precision.EXACT, 2), (Precision.TABLE_TIME, _MAX_ERROR_BUCKETS + 1):
            if precision in self._stored_precisions:
                lookbehind = (FLOW_ACTIVE_TIMEOUT_US - entry.begin_us) // TIMESTAMP_BUCKET_US + margin
                lookahead = entry.end_us // TIMESTAMP_BUCKET_US + margin
                for position in set(entry.positions):
                    parameters = precision.value, position, entry.begin_us, entry.end_us, lookbehind, lookahead
                    matches += map(TrafficMatch._make, self._db.execute(query, parameters))
        return matches

    def pair_probable_match(self, entry: TrafficEntry) -> TrafficMatch | None:
        """Return a probable match that the current source has not been paired with yet, and mark it as paired."""
        for precision in sorted(self._stored_precisions, reverse=True):
            common_precision = min(precision, entry.precision)
            if common_precision == Precision.EXACT:
                continue
            pair = self._pair_by_zone_offset if common_precision == Precision.TABLE_TIME else self._pair_by_features
            if match := pair(entry, precision):
                return match
        return None

    def _pair_by_zone_offset(self, entry: TrafficEntry, precision: Precision) -> TrafficMatch | None:
        exists_query = "SELECT 1 FROM traffic WHERE precision = ?1 AND position BETWEEN ?2 - ?3 AND ?2 + ?3"
        query = f"""
            SELECT traffic.id, flow, value FROM json_each(?1) CROSS JOIN traffic INDEXED BY traffic_by_position
            WHERE precision = ?2 AND position BETWEEN ?3 + value - ?6 AND ?3 + value + ?6 AND totals_hash = ?4
            AND abs(position - ?3 - value) <= max(error_us, ?5) / {TIMESTAMP_BUCKET_US} + 1
        """
        margin = entry.error_us // TIMESTAMP_BUCKET_US + 1 if precision == Precision.EXACT else _MAX_ERROR_BUCKETS
        for position in dict.fromkeys(entry.positions):
            if not self._db.fetch_scalar(exists_query, precision, position, max(_ZONE_OFFSETS_BUCKETS) + margin):
                continue
            # The rows of one table have one offset, so the previous row's is tried first.
            for offsets_json in f"[{self._last_zone_offset}]", _ZONE_OFFSETS_JSON:
                parameters = offsets_json, precision, position, entry.totals_hash, entry.error_us, margin
                for entry_id, flow_id, offset in self._db.execute(query, parameters):
                    if entry_id not in self._paired_entry_ids:
                        self._paired_entry_ids.add(entry_id)
                        self._last_zone_offset = offset
                        return TrafficMatch(flow_id, entry.totals_hash, precision)
        return None

    def _pair_by_features(self, entry: TrafficEntry, precision: Precision) -> TrafficMatch | None:
        """Advance a cursor over the entries with equal features, in the order of (position, id)."""
        connection = 0 if precision == Precision.NO_ENDPOINTS else entry.connection
        if entry.precision == Precision.NO_ENDPOINTS:
            min_position, max_position = _MIN_INT64, _MAX_INT64
        else:
            # A row without a time cannot describe traffic that started after its import.
            earliest_bucket = entry.earliest_bucket if precision < Precision.TABLE_TIME else 0
            min_position = min(connection + earliest_bucket, _MAX_INT64)
            max_position = min(connection + _CONNECTION_RANGE_BUCKETS, _MAX_INT64)
        cursor_key = entry.features_hash, precision, connection
        position, entry_id = max(self._feature_cursors.get(cursor_key, (min_position, 0)), (min_position, 0))
        select = """
            SELECT position, id, flow, totals_hash FROM traffic INDEXED BY traffic_by_features
            WHERE features_hash = ? AND precision = ?
        """
        same_position = f"{select} AND position = ? AND id > ? ORDER BY id LIMIT 1"
        later_position = f"{select} AND position > ? AND position <= ? ORDER BY position, id LIMIT 1"
        row = (
            self._db.execute(same_position, (entry.features_hash, precision, position, entry_id)).fetchone()
            or self._db.execute(later_position, (entry.features_hash, precision, position, max_position)).fetchone()
        )
        if not row:
            return None
        self._feature_cursors[cursor_key] = row[:2]
        return TrafficMatch(row[2], row[3], precision)

    def add_entries(self, entries: Iterable[tuple[int, TrafficEntry]]) -> None:
        """Add (flow id, entry) pairs. A table's rows are distinct flows, so they are deferred until `finish_source`."""
        exact_entries: list[tuple[int, TrafficEntry]] = []
        for flow_id, entry in entries:
            (exact_entries if entry.precision == Precision.EXACT else self._deferred_entries).append((flow_id, entry))
        self._insert_entries(exact_entries)

    def _insert_entries(self, entries: list[tuple[int, TrafficEntry]]) -> None:
        rows = (
            (flow_id, position, *entry.stored_fields) for flow_id, entry in entries for position in set(entry.positions)
        )
        self._db.executemany(INSERT_ENTRY, rows)
        self._stored_precisions.update(map(Precision, {entry.precision for _, entry in entries}))

    def finish_source(self) -> None:
        self._insert_entries(self._deferred_entries)
        self._deferred_entries.clear()
        self._paired_entry_ids.clear()
        self._feature_cursors.clear()

    def delete_entries(self, flow_ids: list[int]) -> None:
        self._db.executemany("DELETE FROM traffic WHERE flow = ?", zip(flow_ids))

    def mark_evicted(self, flow_ids: list[int]) -> None:
        self._db.executemany("UPDATE traffic SET flow = NULL WHERE flow = ?", zip(flow_ids))
        excess_ids = "SELECT id FROM traffic WHERE flow IS NULL ORDER BY id DESC LIMIT -1 OFFSET ?"
        self._db.execute(f"DELETE FROM traffic WHERE id IN ({excess_ids})", (MAX_EVICTED_ENTRIES,))
