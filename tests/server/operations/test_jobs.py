import pytest

from common.errors import ConflictError
from common.federation.job_config import JobConfig
from server.auth.principal import Principal, PrincipalType
from server.operations.jobs import JobNotFoundError, JobOperations
from server.store.jobs import JobState


@pytest.fixture
def jobs(stores):
    return JobOperations(stores, Principal(PrincipalType.CONSOLE_USER, "bo"))


def test_cancellation_is_final_and_allows_next_job(stores, jobs):
    job_id = jobs.submit_job(JobConfig())
    assert jobs.cancel_open_job() == job_id
    stores.soc.end_job(job_id, JobState.FAILED, "too late")
    record = jobs.get_job(job_id)
    assert (record.state, record.outcome) == (JobState.CANCELLED, "bo ended it")
    with pytest.raises(ConflictError, match="no job is running"):
        jobs.cancel_open_job()
    assert jobs.submit_job(JobConfig()) == job_id + 1


def test_cancel_job_with_stale_id_leaves_later_job_open(jobs):
    stale_id = jobs.submit_job(JobConfig())
    jobs.cancel_job(stale_id)
    job_id = jobs.submit_job(JobConfig())
    with pytest.raises(ConflictError, match=f"job {stale_id} is not running"):
        jobs.cancel_job(stale_id)
    assert not jobs.get_job(job_id).has_ended
    with pytest.raises(JobNotFoundError):
        jobs.get_job(job_id + 1)


@pytest.mark.parametrize(
    ("principal_type", "expected_actor"),
    [(PrincipalType.SYSTEM_USER, "ann"), (PrincipalType.CONSOLE_USER, "ann"), (PrincipalType.TOKEN, "token:ann")],
)
def test_submit_job_records_principal(stores, principal_type, expected_actor):
    jobs = JobOperations(stores, Principal(principal_type, "ann"))
    assert jobs.get_job(jobs.submit_job(JobConfig())).created_by == expected_actor
