"""The schema of soc.db, as the migrations that build it."""

import json

from common.federation.job_config import JobConfig
from common.privacy.accounting import compute_mu_squared
from common.storage.database import Database

_SCHEMA_V1 = """
CREATE TABLE gateways (
    name TEXT PRIMARY KEY, public_key TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0, seen REAL, heard TEXT,
    dropped REAL
);
CREATE TABLE certificates (
    serial TEXT PRIMARY KEY, name TEXT NOT NULL, expires INTEGER NOT NULL, pem TEXT NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX certificates_by_name ON certificates (name, expires);
CREATE TABLE models (
    version INTEGER PRIMARY KEY, id TEXT NOT NULL, classes TEXT NOT NULL, gate TEXT NOT NULL, job INTEGER,
    restores INTEGER, released REAL NOT NULL, "by" TEXT NOT NULL, file BLOB
);
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, settings TEXT NOT NULL, gateways TEXT NOT NULL DEFAULT '[]',
    gate TEXT NOT NULL DEFAULT '{}', state TEXT NOT NULL DEFAULT 'queued', outcome TEXT NOT NULL DEFAULT '',
    created REAL NOT NULL, "by" TEXT NOT NULL, version INTEGER, checkpoint BLOB
);
CREATE TABLE rounds (
    job INTEGER, round INTEGER, closed REAL NOT NULL, benign_right REAL, attack_right REAL, gateways TEXT NOT NULL,
    PRIMARY KEY (job, round)
);
CREATE TABLE link (id INTEGER PRIMARY KEY CHECK (id = 1), problem TEXT);
CREATE TABLE refusals (reason TEXT PRIMARY KEY, count INTEGER NOT NULL)
"""
_SCHEMA_V2 = """
ALTER TABLE jobs ADD COLUMN rounds_announced INTEGER NOT NULL DEFAULT 0;
ALTER TABLE gateways ADD COLUMN announced_cost REAL NOT NULL DEFAULT 0;
ALTER TABLE gateways ADD COLUMN max_cost_limit REAL NOT NULL DEFAULT 0;
ALTER TABLE gateways ADD COLUMN duplicate_detected_at REAL;
ALTER TABLE gateways ADD COLUMN wire_version INTEGER
"""


def _migrate_to_v2(database: Database) -> None:
    """Version 1 recorded closed rounds only, for its last 100 jobs. Assume the most that a job can have announced."""
    database.execute_statements(_SCHEMA_V2)
    last_pruned_job = database.fetch_scalar("SELECT number FROM jobs ORDER BY 1 DESC LIMIT 100, 1") or 0
    started_jobs = database.execute("SELECT number, settings, gateways FROM jobs WHERE version NOTNULL").fetchall()
    for job_id, raw_settings, names in started_jobs:
        job = JobConfig.model_validate_json(raw_settings)
        last_closed = database.fetch_scalar("SELECT max(round) FROM rounds WHERE job = ?", job_id) or 0
        round_count = job.rounds if job_id <= last_pruned_job else min(last_closed + 1, job.rounds)
        database.execute("UPDATE jobs SET rounds_announced = ? WHERE number = ?", (round_count, job_id))
        charges = ((round_count * job.row_mu_squared, name) for name in json.loads(names))
        database.executemany("UPDATE gateways SET announced_cost = announced_cost + ? WHERE name = ?", charges)
    query = "SELECT name, json_extract(heard, '$.epsilon'), json_extract(heard, '$.delta') FROM gateways"
    for name, epsilon, delta in database.execute(f"{query} WHERE heard NOTNULL").fetchall():
        database.execute(
            "UPDATE gateways SET max_cost_limit = ? WHERE name = ?", (compute_mu_squared(epsilon, delta), name)
        )


MIGRATIONS = (_SCHEMA_V1, _migrate_to_v2)
