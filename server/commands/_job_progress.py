"""Submits a job for `ids-server train`, and reports its progress on stderr."""

import sys
import time
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from common.errors import ConflictError, OperationFailedError
from common.federation.job_config import JobConfig
from common.privacy.formatting import format_epsilon
from common.text import format_count
from server.auth.principal import get_local_principal
from server.operations.context import SocStores
from server.operations.jobs import JobOperations, JobProgress
from server.operations.status import StatusOperations
from server.store.jobs import JobState
from server.store.soc import resolve_soc_directory

POLL_INTERVAL_SECONDS = 0.1


def submit_and_follow_job(state_directory: Path | None, config: JobConfig) -> JobProgress:
    """Block until the job ends. Raise unless it succeeds."""
    principal = get_local_principal()
    with SocStores(resolve_soc_directory(state_directory)) as stores:
        jobs, status_operations = JobOperations(stores, principal), StatusOperations(stores, principal)
        stores.require_soc()
        if not status_operations.get_status().is_running:
            raise ConflictError(f"{stores.state_directory}: the SOC is not running; start it with `ids-server serve`")
        job_id = jobs.submit_job(config)
        _follow_job(jobs, status_operations, job_id, config.rounds)
        progress = jobs.get_progress(job_id)
    record = progress.record
    if record.state != JobState.DONE:
        cost = f"; it spent up to ε = {format_epsilon(record.epsilon_spent)}" if record.announced_round_count else ""
        raise OperationFailedError(f"job {job_id} {record.state}: {record.outcome}{cost}")
    return progress


def _follow_job(jobs: JobOperations, status_operations: StatusOperations, job_id: int, round_count: int) -> None:
    """Show a progress bar on a terminal, and otherwise print one line per round."""
    console = Console(stderr=True)
    columns = f"job {job_id}, round", MofNCompleteColumn(), BarColumn(), "{task.description}", TimeElapsedColumn()
    last_round_number, last_connection_error, activity = 0, None, "waiting for the gateways"
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress_bar:
        task = progress_bar.add_task(activity, total=round_count)
        while True:
            has_ended = jobs.get_job(job_id).has_ended  # read first, so that the last round is not missed
            closed_rounds = jobs.list_rounds(job_id, after=last_round_number)
            record = jobs.get_job(job_id)  # read last, so that its ε covers `closed_rounds` and the next round
            cost = f"ε = {format_epsilon(record.epsilon_spent, 2)} so far"
            for closed_round in closed_rounds:
                last_round_number = closed_round.round_number
                activity = format_count(len(closed_round.gateway_names), "update")
                if progress_bar.disable:
                    line = f"job {job_id}, round {last_round_number}/{round_count}: {activity}, {cost}"
                    print(line, file=sys.stderr, flush=True)
            progress_bar.update(task, completed=last_round_number, description=f"{activity}, {cost}")
            if has_ended:
                return
            status = status_operations.get_status()
            if status.connection_error not in (None, last_connection_error) and record.state == JobState.RUNNING:
                message = f"job {job_id} waits: {status.connection_error}"
                console.print(message, markup=False, highlight=False, soft_wrap=True)
            last_connection_error = status.connection_error
            if not status.is_running:
                raise OperationFailedError(
                    f"the SOC has stopped; job {job_id} resumes when `ids-server serve` runs again"
                )
            time.sleep(POLL_INTERVAL_SECONDS)
