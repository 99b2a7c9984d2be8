"""The job scheduler, with an injected clock and no broker."""

from unittest.mock import Mock

import pytest

from common.federation.job_config import JobConfig
from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.envelope import MessageRejectedError, RejectionReason
from common.messaging.messages import Heartbeat, JobEnd, TrainResponse
from common.messaging.mqtt_client import ConnectionState, ConnectionStatus
from server.fleet.job_scheduler import LIVENESS_INTERVAL_SECONDS, RECONNECT_GRACE_SECONDS, JobScheduler
from server.store.jobs import JobState
from server.store.soc import IDENTITY_FILE, SocStore

CONNECTED = ConnectionStatus(ConnectionState.CONNECTED)
DISCONNECTED = ConnectionStatus(ConnectionState.DISCONNECTED, "lost the broker")


@pytest.fixture
def store(tmp_path):
    """A store with one queued job."""
    Identity.generate_for_soc(BrokerAddress(host="127.0.0.1", port=1)).write(tmp_path / IDENTITY_FILE)
    with SocStore(tmp_path) as store:
        store.add_job(JobConfig(), "ana")
        yield store


@pytest.fixture
def clock():
    return Mock(return_value=0.0)


@pytest.fixture
def runner(monkeypatch):
    runner = Mock()
    runner.record.job_id = 1
    monkeypatch.setattr("server.fleet.job_runner.JobRunner", lambda *_: runner)
    return runner


@pytest.fixture
def scheduler(store, clock, runner):
    return JobScheduler(store, clock)


def add_online_gateway(store, name, **fields):
    store.add_gateway(name, "00" * 32)
    store.record_heartbeat(name, Heartbeat(**{"sequence": 1, "version": 0, "epsilon": 1, "delta": 1e-5} | fields))


def test_queued_job_waits_for_first_connection_attempt_and_fails_with_its_error(store, scheduler):
    scheduler.handle_tick(ConnectionStatus(ConnectionState.STARTING))
    assert (store.get_job(1).state, scheduler.get_announcement()) == (JobState.QUEUED, None)
    scheduler.handle_tick(DISCONNECTED)
    assert (store.get_job(1).state, store.get_job(1).outcome) == (JobState.FAILED, "lost the broker")
    assert scheduler.get_announcement() == JobEnd(job=1)


def test_queued_job_waits_for_offline_gateway_until_grace_period_after_connect(store, scheduler, clock):
    add_online_gateway(store, "a")
    store.add_gateway("offline", "00" * 32)
    clock.return_value = 100
    scheduler.handle_connect()
    clock.return_value += RECONNECT_GRACE_SECONDS - 1
    assert not scheduler.handle_tick(CONNECTED)
    clock.return_value += 1
    assert scheduler.handle_tick(CONNECTED)
    assert (store.get_job(1).state, store.get_job(1).gateway_names) == (JobState.RUNNING, ["a"])


@pytest.mark.parametrize(
    ("fields", "expected_outcome"),
    [
        ({"is_stopping": True}, "no gateway is online"),
        ({"version": 1}, "later models or jobs"),
        ({"job": 1}, "later models or jobs"),
        ({"training_enabled": False}, "train: false"),
        ({"epsilon": 0.5}, "the highest limit is ε = 0.5 "),
    ],
)
def test_job_fails_with_reason_that_no_gateway_is_eligible(store, scheduler, clock, fields, expected_outcome):
    add_online_gateway(store, "a", **fields)
    clock.return_value = RECONNECT_GRACE_SECONDS
    scheduler.handle_tick(CONNECTED)
    assert store.get_job(1).state is JobState.FAILED
    assert expected_outcome in store.get_job(1).outcome


def test_runner_is_ticked_once_per_liveness_interval(store, scheduler, clock, runner):
    add_online_gateway(store, "a")
    for _ in range(5):
        scheduler.handle_tick(CONNECTED)
    assert runner.handle_tick.call_count == 1
    clock.return_value += LIVENESS_INTERVAL_SECONDS
    scheduler.handle_tick(CONNECTED)
    assert runner.handle_tick.call_count == 2


def test_running_job_is_unloaded_while_disconnected_and_then_resumes(store, scheduler, runner):
    add_online_gateway(store, "a")
    assert scheduler.handle_tick(CONNECTED)
    scheduler.handle_tick(DISCONNECTED)
    assert (scheduler.has_pending_job(), store.get_job(1).state) == (True, JobState.RUNNING)
    assert scheduler.handle_tick(CONNECTED)
    assert scheduler.get_announcement() is runner.train_request


def test_update_for_cancelled_job_is_stale(store, scheduler):
    add_online_gateway(store, "a")
    scheduler.handle_tick(CONNECTED)
    store.end_job(1, JobState.CANCELLED, "ana ended it")
    scheduler.handle_tick(CONNECTED)
    with pytest.raises(MessageRejectedError) as raised:
        scheduler.handle_train_response("a", TrainResponse(job=1, round=1))
    assert raised.value.reason is RejectionReason.STALE
