"""Training jobs in soc.db, with their checkpoints and closed rounds."""

import json
import math
import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from common.federation.job_config import JobConfig
from server.store.gateways import GatewayStore
from server.store.models import RETENTION_COUNT, ValidationReport


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


_IS_OPEN = f"state IN ('{JobState.QUEUED}', '{JobState.RUNNING}')"
# In the order of the fields of JobRecord and RoundRecord.
_JOB_COLUMNS = 'number, settings, gateways, gate, state, outcome, created, "by", version, rounds_announced'
_ROUND_COLUMNS = "round, closed, benign_right, attack_right, gateways"


class JobRecord(NamedTuple):
    job_id: int
    settings: JobConfig
    gateway_names: list[str]  # set when the job starts, like `base_version`
    validation_report: ValidationReport
    state: JobState
    outcome: str
    created_at: float
    created_by: str
    base_version: int  # of the model that the job starts from
    announced_round_count: int  # a gateway is charged when it sends an update, whether or not the round closes

    @property
    def epsilon_spent(self) -> float:
        return self.settings.compute_epsilon_after(self.announced_round_count) if self.announced_round_count else 0.0

    @property
    def has_ended(self) -> bool:
        return self.state not in (JobState.QUEUED, JobState.RUNNING)


class RoundRecord(NamedTuple):
    round_number: int
    closed_at: float
    benign_accuracy: float | None  # on the public rows, of the job's model after this round
    attack_accuracy: float | None
    gateway_names: list[str]  # whose updates were aggregated


class JobStore(GatewayStore):
    """The `jobs` and `rounds` tables. Job ids and privacy charges involve the gateways, hence the base class."""

    def add_job(self, job: JobConfig, actor: str) -> int:
        """Queue `job`, and return its id."""
        job_id = self._compute_next_id("job", self._db.fetch_scalar("SELECT max(number) FROM jobs") or 0)
        query = 'INSERT INTO jobs (number, settings, created, "by") VALUES (?, ?, ?, ?)'
        self._db.execute(query, (job_id, job.model_dump_json(), time.time(), actor))
        expired_job_id = "SELECT number FROM jobs ORDER BY number DESC LIMIT 1 OFFSET ?"
        self._db.execute(f"DELETE FROM rounds WHERE job = ({expired_job_id})", (RETENTION_COUNT,))
        return job_id

    def start_job(self, job_id: int, base_version: int, gateway_names: list[str]) -> None:
        query = "UPDATE jobs SET state = ?, version = ?, gateways = ? WHERE number = ?"
        self._db.execute(query, (JobState.RUNNING, base_version, json.dumps(gateway_names), job_id))

    def end_job(
        self, job_id: int, state: JobState, outcome: str, validation_report: ValidationReport | None = None
    ) -> None:
        """Set the final `state`, and delete the checkpoint. This has no effect on a job that has already ended."""
        query = f"UPDATE jobs SET state = ?, outcome = ?, gate = ?, checkpoint = NULL WHERE number = ? AND {_IS_OPEN}"
        self._db.execute(query, (state, outcome, json.dumps(validation_report or {}), job_id))

    def get_job(self, job_id: int) -> JobRecord:
        return self._select_jobs("WHERE number = ?", job_id)[0]

    def get_open_job(self) -> JobRecord | None:
        """Return the queued or running job. At most one is open, so it has the highest id."""
        return next(iter(self._select_jobs(f"WHERE number = (SELECT max(number) FROM jobs) AND {_IS_OPEN}")), None)

    def get_last_ended_job_id(self) -> int:
        """Return 0 if no job has ended."""
        return self._db.fetch_scalar(f"SELECT max(number) FROM jobs WHERE NOT {_IS_OPEN}") or 0

    def list_recent_jobs(self, limit: int, before: float = math.inf) -> list[JobRecord]:
        """Return the last `limit` jobs with an id below `before`, oldest first. Ids may have gaps."""
        return self._select_jobs("WHERE number < ? ORDER BY number DESC LIMIT ?", before, limit)[::-1]

    def save_checkpoint(self, job_id: int, checkpoint: bytes) -> None:
        self._db.execute("UPDATE jobs SET checkpoint = ? WHERE number = ?", (checkpoint, job_id))

    def load_checkpoint(self, job_id: int) -> bytes | None:
        return self._db.fetch_scalar("SELECT checkpoint FROM jobs WHERE number = ?", job_id)

    def record_announcement(self, job_id: int, round_number: int, gateway_names: Iterable[str]) -> None:
        """Charge a round to the job and to the selected gateways. A round that is reopened is charged once."""
        with self.transaction():
            job = self.get_job(job_id)
            if round_number > job.announced_round_count:
                self._db.execute("UPDATE jobs SET rounds_announced = ? WHERE number = ?", (round_number, job_id))
                self._charge_gateways(gateway_names, job.settings.row_mu_squared)

    def add_round(self, job_id: int, round_record: RoundRecord) -> None:
        """Store a closed round, and charge it if its announcement was not recorded."""
        self.record_announcement(job_id, round_record.round_number, round_record.gateway_names)
        *scalar_fields, gateway_names = round_record
        query = f"INSERT INTO rounds (job, {_ROUND_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)"
        self._db.execute(query, (job_id, *scalar_fields, json.dumps(gateway_names)))

    def list_rounds(self, job_id: int, after: int = 0) -> list[RoundRecord]:
        """Return the closed rounds with a number above `after`, in order."""
        query = f"SELECT {_ROUND_COLUMNS} FROM rounds WHERE job = ? AND round > ? ORDER BY round"
        rows = self._db.execute(query, (job_id, after))
        return [RoundRecord._make((*scalar_fields, json.loads(names))) for *scalar_fields, names in rows]

    def _select_jobs(self, clause: str, *parameters: Any) -> list[JobRecord]:
        return [
            _parse_job_row(row) for row in self._db.execute(f"SELECT {_JOB_COLUMNS} FROM jobs {clause}", parameters)
        ]


def _parse_job_row(row: tuple[Any, ...]) -> JobRecord:
    job_id, raw_settings, names, report, state, *rest = row
    settings = JobConfig.model_validate_json(raw_settings)
    return JobRecord(job_id, settings, json.loads(names), json.loads(report), JobState(state), *rest)
