"""Submitting, inspecting and canceling federated jobs. The running SOC finds a submitted job in the store."""

from typing import Any, NamedTuple

from common.errors import ConfigError, ConflictError, NotFoundError
from common.federation.job_config import JobConfig
from server.operations.context import MAX_SQLITE_INTEGER, Operations
from server.store.jobs import JobRecord, JobState, RoundRecord
from server.store.soc import SocStore


class JobNotFoundError(NotFoundError):
    """No job has the requested id."""


class JobProgress(NamedTuple):
    record: JobRecord
    closed_round_count: int

    def to_external_dict(self) -> dict[str, Any]:
        """Return the fields under their names in `--json` output. `epsilon` covers every announced round."""
        record = self.record
        return {
            "job": record.job_id,
            "state": record.state,
            "outcome": record.outcome,
            "rounds": record.settings.rounds,
            "rounds_closed": self.closed_round_count,
            "rounds_announced": record.announced_round_count,
            "gateways": record.gateway_names,
            "epsilon": record.epsilon_spent,
            "delta": record.settings.privacy.delta,
        }


class JobOperations(Operations):
    def submit_job(self, config: JobConfig) -> int:
        return submit_job(self._stores.soc, config, self.principal.actor)

    def cancel_open_job(self) -> int:
        return cancel_open_job(self._stores.soc, self.principal.actor)

    def cancel_job(self, job_id: int) -> None:
        """Cancel the open job only if it is `job_id`, so that a stale page cannot cancel a later job."""
        store = self._stores.soc
        with store.transaction():
            if not (record := store.get_open_job()) or record.job_id != job_id:
                raise ConflictError(f"job {job_id} is not running")
            self.cancel_open_job()

    def get_job(self, job_id: int) -> JobRecord:
        records = self._stores.soc.list_recent_jobs(1, job_id + 1) if 0 < job_id < MAX_SQLITE_INTEGER else []
        if not records or records[0].job_id != job_id:
            raise JobNotFoundError("There is no such job.")
        return records[0]

    def get_progress(self, job_id: int) -> JobProgress:
        return self._compute_progress(self.get_job(job_id))

    def list_jobs(self, limit: int, before: int | None = None) -> list[JobProgress]:
        """Return up to `limit` jobs with ids below `before`, newest first."""
        records = self._stores.soc.list_recent_jobs(limit, before or MAX_SQLITE_INTEGER)
        return [self._compute_progress(record) for record in reversed(records)]

    def list_rounds(self, job_id: int, after: int = 0) -> list[RoundRecord]:
        """Return the closed rounds with numbers above `after`, oldest first."""
        return self._stores.soc.list_rounds(job_id, after)

    def _compute_progress(self, record: JobRecord) -> JobProgress:
        if record.state == JobState.DONE:  # every round closed, although retention may have deleted their records
            return JobProgress(record, record.settings.rounds)
        return JobProgress(record, len(self.list_rounds(record.job_id)))


def submit_job(store: SocStore, config: JobConfig, actor: str) -> int:
    """Queue a job, and return its id."""
    if config.privacy.epsilon == "none":
        raise ConfigError("privacy.epsilon: none is for simulations; no gateway trains without noise")
    with store.transaction():
        if open_job := store.get_open_job():
            raise ConflictError(
                f"job {open_job.job_id} has not ended, and one job runs at a time; see `ids-server cancel`"
            )
        return store.add_job(config, actor)


def cancel_open_job(store: SocStore, actor: str) -> int:
    """Cancel the queued or running job, and return its id."""
    with store.transaction():
        if not (open_job := store.get_open_job()):
            raise ConflictError("no job is running")
        store.end_job(open_job.job_id, JobState.CANCELLED, f"{actor} ended it")
    return open_job.job_id
