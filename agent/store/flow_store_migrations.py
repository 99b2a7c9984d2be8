"""The schema of flows.db and its migrations. A change to FEATURE_NAMES needs a new migration."""

import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from agent.store.fingerprints import TIMESTAMP_BUCKET_US, FeatureFingerprinter
from agent.store.flow_origins import MAX_ROUNDING_ERROR_US, Precision, build_origins
from agent.store.traffic_index import INSERT_ENTRY, build_entries
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.flow_state import FLOW_ACTIVE_TIMEOUT_US
from common.storage.database import Database
from common.tables.dialects import COMMON_FEATURES

_BATCH_SIZE = 1 << 14

# `ledger` is separate from `flows` so that a round rewrites a few bytes of each flow instead of its features.
_SCHEMA_V1 = """
CREATE TABLE flows (id INTEGER PRIMARY KEY, fingerprint INTEGER NOT NULL UNIQUE, features BLOB NOT NULL);
CREATE TABLE ledger (id INTEGER PRIMARY KEY, label TEXT NOT NULL, spent REAL NOT NULL DEFAULT 0);
CREATE TABLE labels (id INTEGER, verdict INTEGER, label TEXT NOT NULL, PRIMARY KEY (id, verdict)) WITHOUT ROWID;
CREATE TABLE evicted (id INTEGER PRIMARY KEY CHECK (id = 1), filter BLOB NOT NULL);
CREATE TABLE answers (
    fleet TEXT PRIMARY KEY, job INTEGER NOT NULL, round INTEGER NOT NULL, upload BLOB NOT NULL, memory BLOB NOT NULL,
    cost REAL NOT NULL, owed REAL NOT NULL
);
CREATE TABLE verdicts (
    action TEXT NOT NULL, label TEXT NOT NULL, subject TEXT NOT NULL, by TEXT NOT NULL, given INTEGER NOT NULL,
    incident TEXT, selection TEXT, until INTEGER, seen INTEGER NOT NULL, from_soc INTEGER NOT NULL,
    number INTEGER PRIMARY KEY, flows INTEGER NOT NULL, undone_by TEXT
);
CREATE INDEX verdicts_by_incident ON verdicts (incident);
CREATE TABLE dismissals (verdict INTEGER PRIMARY KEY, pattern TEXT NOT NULL)
"""

# `traffic.flow` is NULL once the flow is evicted, and `ledger.budget_id` is NULL unless the flow shares its budget.
# A benign selection that named hosts or peers may have corrected an attack label, so it keeps its precedence.
_SCHEMA_V2 = """
CREATE TABLE traffic (
    id INTEGER PRIMARY KEY, flow INTEGER, position INTEGER NOT NULL, begin_us INTEGER NOT NULL,
    end_us INTEGER NOT NULL, error_us INTEGER NOT NULL, totals_hash INTEGER NOT NULL, features_hash INTEGER NOT NULL,
    precision INTEGER NOT NULL
);
CREATE INDEX traffic_by_flow ON traffic (flow);
CREATE INDEX traffic_by_position ON traffic (precision, position, end_us);
CREATE INDEX traffic_by_features ON traffic (features_hash, precision, position);
ALTER TABLE ledger ADD COLUMN budget_id INTEGER;
CREATE INDEX ledger_by_budget ON ledger (budget_id) WHERE budget_id IS NOT NULL;
CREATE TABLE missing_rounds (charged_at INTEGER NOT NULL, mu_squared REAL NOT NULL);
CREATE TABLE evicted_spending (max_mu_squared REAL NOT NULL);
INSERT INTO evicted_spending VALUES (0);
ALTER TABLE verdicts ADD COLUMN preserves_attacks INTEGER NOT NULL DEFAULT 0;
UPDATE verdicts SET preserves_attacks = 1 WHERE action = 'label' AND label = 'benign'
    AND NOT coalesce(json_array_length(selection, '$.hosts'), 0)
    AND NOT coalesce(json_array_length(selection, '$.peers'), 0)
"""


def _migrate_to_v2(database: Database) -> None:
    database.execute_statements(_SCHEMA_V2)
    _index_v1_flows(database)
    _share_budgets_of_overlapping_flows(database)
    _widen_imported_entries(database)


def _index_v1_flows(database: Database) -> None:
    """Fill `traffic` from the fingerprints and the features, which are all that version 1 stored."""
    portable_indices = [FEATURE_NAMES.index(name) for name in COMMON_FEATURES]
    fingerprinter, feature_fingerprints = FeatureFingerprinter(), set[int]()
    for _, _, features in _iter_flow_batches(database):
        feature_fingerprints.update(fingerprinter.compute_fingerprints(features[:, portable_indices]).tolist())
    for flow_ids, fingerprints, features in _iter_flow_batches(database):
        origins = build_origins(np.array(fingerprints))
        lacks_endpoints = [fingerprint in feature_fingerprints for fingerprint in fingerprints]
        origins["precision"][lacks_endpoints] = Precision.NO_ENDPOINTS
        origins["connection"][lacks_endpoints] = 0
        entries = zip(flow_ids, build_entries(origins, features, time.time_ns() // 1000), strict=True)
        rows = ((flow_id, entry.positions[0], *entry.stored_fields) for flow_id, entry in entries)
        database.executemany(INSERT_ENTRY, rows)


def _iter_flow_batches(database: Database) -> Iterator[tuple[tuple[int, ...], tuple[int, ...], NDArray[np.float32]]]:
    cursor = database.execute("SELECT id, fingerprint, features FROM flows")
    while rows := cursor.fetchmany(_BATCH_SIZE):
        flow_ids, fingerprints, features = zip(*rows, strict=True)
        yield flow_ids, fingerprints, np.frombuffer(b"".join(features), "<f4").reshape(len(rows), -1)


def _share_budgets_of_overlapping_flows(database: Database) -> None:
    """Give each chain of overlapping flows one budget, charged with the most that any instant of it has spent."""
    query = f"""
        SELECT flow, position, position + end_us / {TIMESTAMP_BUCKET_US}, spent
        FROM traffic JOIN ledger ON ledger.id = flow WHERE precision = ? ORDER BY position
    """
    open_spans: list[tuple[int, float]] = []  # end position and μ² spent
    chain_ids: list[int] = []
    chains: dict[int, tuple[list[int], float]] = {}  # by the first flow's id, which becomes the budget's
    for flow_id, position, end_position, spent in database.execute(query, (Precision.EXACT,)):
        open_spans = [span for span in open_spans if span[0] > position]
        if not open_spans:
            chain_ids = []
        open_spans.append((end_position, spent))
        chain_ids.append(flow_id)
        if len(chain_ids) > 1:
            _, max_spent = chains.get(chain_ids[0], ([], 0))
            chains[chain_ids[0]] = chain_ids, max(max_spent, sum(span[1] for span in open_spans))
    rows = ((budget_id, spent, flow_id) for budget_id, (flow_ids, spent) in chains.items() for flow_id in flow_ids)
    database.executemany("UPDATE ledger SET budget_id = ?, spent = ? WHERE id = ?", rows)


def _widen_imported_entries(database: Database) -> None:
    """Cover everything that a version 1 row may stand for.

    Its start is known only to the bucket. If it was imported, or its verdicts no longer say, the start may also be
    rounded to the minute or in another time zone, and a later import of its first part may have shortened it.
    """
    database.execute("UPDATE traffic SET end_us = end_us + ?", (TIMESTAMP_BUCKET_US - 1,))
    query = """
        UPDATE traffic SET precision = ?1, error_us = ?2, begin_us = -?2, end_us = ?3 + ?2 WHERE precision = ?4 AND (
            SELECT coalesce(max(action = 'import'), 1) FROM labels JOIN verdicts ON number = verdict
            WHERE labels.id = traffic.flow
        )
    """
    max_end_us = FLOW_ACTIVE_TIMEOUT_US + TIMESTAMP_BUCKET_US - 1
    database.execute(query, (Precision.TABLE_TIME, MAX_ROUNDING_ERROR_US, max_end_us, Precision.EXACT))


MIGRATIONS = (_SCHEMA_V1, _migrate_to_v2)
