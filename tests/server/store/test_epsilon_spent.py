"""The SOC's upper bounds on ε, including those for a database migrated from 0.1.0."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from common.federation.job_config import JobConfig
from common.messaging.messages import Heartbeat
from common.privacy.accounting import compute_epsilon, compute_mu_squared
from common.privacy.formatting import format_epsilon
from server.store.soc import SocStore
from tests.formats.write_sample import SAMPLES_DIRECTORY


@pytest.fixture
def soc_directory(tmp_path):
    """Job 1 is done, after 20 rounds. Job 2 has closed 2 of 10, and its one gateway has a limit of ε = 2."""
    shutil.unpack_archive(SAMPLES_DIRECTORY / "0.1.0.tar.xz", tmp_path)
    return tmp_path / "soc"


def test_migration_charges_open_round(soc_directory):
    with SocStore(soc_directory) as store:
        assert [job.announced_round_count for job in store.list_recent_jobs(9)] == [20, 3]
        assert store.get_gateway("baggage").epsilon_spent == pytest.approx(
            compute_epsilon(1.3 * compute_mu_squared(1, 1e-5), 1e-5)
        )


def test_migration_charges_all_rounds_of_pruned_job_and_none_of_unstarted_job(soc_directory):
    with closing(sqlite3.connect(soc_directory / "soc.db")) as database, database:
        database.execute("UPDATE jobs SET state = 'cancelled' WHERE number = 2")
        database.execute("DELETE FROM rounds")
        query = """INSERT INTO jobs (number, settings, state, created, "by") VALUES (?, '{}', 'failed', 0, 'ann')"""
        database.executemany(query, [(job_id,) for job_id in range(3, 103)])
    with SocStore(soc_directory) as store:
        assert [store.get_job(job_id).epsilon_spent for job_id in (1, 2, 3)] == pytest.approx([1, 1, 0])


def test_gateway_spending_is_bounded_by_highest_reported_limit(soc_directory):
    with SocStore(soc_directory) as store:
        store.record_announcement(store.add_job(JobConfig(rounds=1, privacy={"epsilon": 2}), "ann"), 1, ["baggage"])
        assert store.get_gateway("baggage").epsilon_spent == pytest.approx(2)
        store.record_heartbeat("baggage", Heartbeat(sequence=1, version=2, epsilon=0.5, delta=1e-5, epsilon_spent=0.5))
        assert store.get_gateway("baggage").epsilon_spent == pytest.approx(2)


@pytest.mark.parametrize(("epsilon", "expected"), [(0, "0.00"), (0.001, "0.01"), (0.194, "0.20"), (0.1 + 0.2, "0.30")])
def test_format_epsilon_rounds_up(epsilon, expected):
    assert format_epsilon(epsilon, 2) == expected
