"""The coordinator with a real broker, against scripted gateways that may violate the protocol."""

import dataclasses
import time
from contextlib import ExitStack

import numpy as np
import pytest

from common.errors import StorageError
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate
from common.learning.client_update import train_serialized_round
from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.messages import (
    Heartbeat,
    HeartbeatAck,
    IncidentBatch,
    IncidentBatchAck,
    JobEnd,
    StateResync,
    TrainRequest,
    TrainResponse,
    VerdictAck,
    VerdictMessage,
)
from common.messaging.mqtt_client import ConnectionState, ConnectionStatus, MqttClient
from common.model.artifact import Model
from common.runtime.polling import wait_until
from common.storage.lock import lock_state_directory
from server.broker.embedded import LOOPBACK_HOST, find_free_port, run_embedded_broker
from server.commands._formatting import format_soc_status
from server.console.overview import build_overview
from server.console.schemas import build_gateway_views, build_job_detail
from server.fleet.coordinator import STORE_RETRY_DELAY_SECONDS, Coordinator
from server.metrics import collect_soc_metrics
from server.operations.enrollment import revoke_gateway
from server.operations.jobs import JobOperations, cancel_open_job, submit_job
from server.operations.model_registry import publish_model
from server.operations.status import StatusOperations, get_soc_status
from server.store.incidents import IncidentStore
from server.store.jobs import JobState
from server.store.soc import IDENTITY_FILE, SocStore
from server.store.verdicts import VerdictAction
from tests.support.incident_factory import make_incident_report

JOB = JobConfig(rounds=3)


class FleetHarness:
    """A coordinator and three connected gateways, named a, b and c."""

    def __init__(self, state_directory, stack):
        soc = Identity.generate_for_soc(BrokerAddress(host=LOOPBACK_HOST, port=find_free_port()))
        soc.write(state_directory / IDENTITY_FILE)
        self.store = stack.enter_context(SocStore(state_directory))
        self.incident_store = stack.enter_context(IncidentStore(state_directory))
        publish_model(self.store, None, "the model", "test")
        stack.enter_context(run_embedded_broker(soc.broker.port, lambda *_: True))
        self.soc_client = stack.enter_context(MqttClient(soc, self.store.get_public_key))
        self.clock_offset_seconds = 0
        self.coordinator = Coordinator(self.store, self.incident_store, self.soc_client, self.read_clock)
        self.gateway_clients, self.received_messages = {}, {name: [] for name in "abc"}
        for name in "abc":
            identity = soc.generate_for_gateway(name)
            self.store.add_gateway(name, identity.public_key)
            self.gateway_clients[name] = stack.enter_context(MqttClient(identity))
        self.run_until(lambda: all(self.received_messages.values()))
        self.run_until(lambda: all(client.connection_status.is_connected for client in self.gateway_clients.values()))
        for name in "abc":
            self.send_heartbeat(name)
        self.run_until(lambda: all(gateway.is_online for gateway in self.store.list_gateways()))

    def read_clock(self):
        return time.monotonic() + self.clock_offset_seconds

    def run_until(self, condition):
        def check_or_run_iteration():
            if condition():
                return True
            self.coordinator.run_iteration()
            for name in self.gateway_clients:
                self.receive_messages(name)
            return False

        wait_until(check_or_run_iteration, timeout_seconds=120, interval_seconds=0)

    def receive_messages(self, name):
        messages = self.received_messages[name]
        while self.gateway_clients[name].poll(0, lambda: None, lambda _, message: messages.append(message)):
            pass

    def get_last_message(self, message_type, name="a"):
        messages = reversed(self.received_messages[name])
        return next((message for message in messages if isinstance(message, message_type)), None)

    def send_heartbeat(self, name, **fields):
        self.gateway_clients[name].send(Heartbeat(sequence=time.time_ns(), version=1, epsilon=1, delta=1e-5, **fields))

    def send_updates(self, names, round_number, transform=lambda update: update):
        self.run_until(lambda: (request := self.get_last_message(TrainRequest)) and request.round == round_number)
        model, request = Model.load(), self.get_last_message(TrainRequest)
        serialized_update = train_serialized_round(model, JOB, request.body, model.public_rows[:0], [], None)[0]
        for name in names:
            body = transform(ClientUpdate.from_bytes(serialized_update)).to_bytes()
            self.gateway_clients[name].send(TrainResponse(job=request.job, round=round_number, body=body))

    def list_round_participants(self):
        return ["".join(round_record.gateway_names) for round_record in self.store.list_rounds(1)]


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setattr("server.store.gateways.HEARTBEAT_INTERVAL_SECONDS", 3600)  # the tests send no periodic ones
    with ExitStack() as stack:
        yield FleetHarness(tmp_path, stack)


def test_invalid_updates_are_counted_and_round_closes_without_offline_gateway(harness):
    submit_job(harness.store, JOB, "test")
    harness.send_updates("a", 1, lambda update: dataclasses.replace(update, model_delta=update.model_delta * np.nan))
    harness.send_updates("a", 1, lambda update: dataclasses.replace(update, model_delta=update.model_delta[1:]))
    harness.send_updates("aab", 1)
    harness.run_until(lambda: "repeated" in harness.store.get_rejection_counts())
    harness.send_heartbeat("c", is_stopping=True)
    harness.run_until(harness.list_round_participants)
    harness.send_heartbeat("c")
    harness.run_until(lambda: harness.store.get_gateway("c").is_online)
    harness.send_updates("abc", 2)
    harness.run_until(lambda: len(harness.list_round_participants()) == 2)
    assert (harness.list_round_participants(), harness.store.get_rejection_counts()) == (
        ["ab", "abc"],
        {"misshapen": 2, "repeated": 1},
    )

    for name in "bc":
        revoke_gateway(harness.store, name)
    harness.send_heartbeat("b")
    harness.run_until(
        lambda: not harness.store.get_open_job() and "unknown sender" in harness.store.get_rejection_counts()
    )
    assert "revoked that it has no quorum" in harness.store.get_job(1).outcome


def test_job_fails_at_deadline_without_quorum(harness):
    submit_job(harness.store, JobConfig(round_timeout_seconds=0.1), "test")
    harness.run_until(lambda: not harness.store.get_open_job())
    assert "needs 2 of 3 gateways, and 0 answered" in harness.store.get_job(1).outcome


def test_model_that_fails_validation_is_not_released(harness):
    divergent_hyperparameters = {"server_rate": 100, "old_pace": 1, "rehearsal": 0, "public_steps": 0}
    submit_job(harness.store, JobConfig(rounds=1, hyperparameters=divergent_hyperparameters), "test")
    sample_normal = np.random.default_rng(0).standard_normal
    harness.send_updates(
        "abc",
        1,
        lambda update: dataclasses.replace(update, model_delta=sample_normal(len(update.model_delta), np.float32)),
    )
    harness.run_until(lambda: not harness.store.get_open_job())
    assert (harness.store.get_job(1).state, len(harness.store.list_model_versions())) == (JobState.FAILED, 1)
    assert "fails its check" in harness.store.get_job(1).outcome


def test_deadline_is_suspended_while_disconnected_and_job_can_be_cancelled(harness):
    submit_job(harness.store, JobConfig(round_timeout_seconds=1e-6), "test")
    harness.run_until(lambda: harness.store.get_job(1).state is JobState.RUNNING)
    harness.soc_client.connection_status = ConnectionStatus(ConnectionState.DISCONNECTED, "lost the broker")
    harness.run_until(harness.store.get_connection_error)
    assert harness.store.get_job(1).state is JobState.RUNNING
    cancel_open_job(harness.store, "ann")
    harness.soc_client.connection_status = ConnectionStatus(ConnectionState.CONNECTED)
    harness.run_until(lambda: harness.get_last_message(JobEnd) == JobEnd(job=1))


def test_job_cancelled_while_starting_stays_cancelled(harness):
    def replace_job_and_list_gateways():
        del harness.store.list_gateways
        cancel_open_job(harness.store, "ann")
        submit_job(harness.store, JOB, "ann")
        return harness.store.list_gateways()

    submit_job(harness.store, JOB, "test")
    harness.store.list_gateways = replace_job_and_list_gateways
    harness.run_until(lambda: harness.get_last_message(TrainRequest))
    assert [job.state for job in harness.store.list_recent_jobs(2)] == [JobState.CANCELLED, JobState.RUNNING]


def test_stale_heartbeat_triggers_state_resync(harness):
    harness.send_heartbeat("a", mu_squared_spent=0.5)
    harness.send_heartbeat("a", mu_squared_spent=0.25)
    harness.run_until(lambda: harness.get_last_message(StateResync) and harness.store.get_rejection_counts())
    heartbeat = harness.store.get_gateway("a").last_heartbeat
    assert (harness.get_last_message(StateResync), harness.store.get_rejection_counts()) == (
        StateResync(sequence=heartbeat.sequence, mu_squared_spent=0.5),
        {"stale": 1},
    )


def test_batch_is_acknowledged_only_after_commit_and_verdict_is_delivered(harness, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise StorageError("the disk is full")

    incident_batch = IncidentBatch(batch=7, summaries=(make_incident_report(1),))
    with monkeypatch.context() as patch:
        patch.setattr(harness.incident_store, "add_report", raise_disk_full)
        harness.gateway_clients["a"].send(incident_batch)
        harness.run_until(lambda: "the disk is full" in caplog.text)
    harness.clock_offset_seconds += STORE_RETRY_DELAY_SECONDS
    for batch in 8, 9:
        harness.gateway_clients["a"].send(incident_batch.model_copy(update={"batch": batch}))
    harness.run_until(lambda: harness.get_last_message(IncidentBatchAck) == IncidentBatchAck(batch=9))
    assert [message.batch for message in harness.received_messages["a"] if isinstance(message, IncidentBatchAck)] == [
        8,
        9,
    ]
    assert harness.incident_store.count_incidents() == 1

    harness.incident_store.record_verdict("a", make_incident_report(1).id, VerdictAction.DISMISS, None, "ann")
    harness.run_until(lambda: harness.get_last_message(VerdictMessage))
    harness.gateway_clients["a"].send(VerdictAck(id=harness.get_last_message(VerdictMessage).id, outcome="applied"))
    harness.run_until(lambda: not harness.incident_store.list_pending_verdicts())
    assert harness.get_last_message(VerdictMessage, "b") is None


def get_metrics(harness):
    samples = (sample for metric in collect_soc_metrics(harness.store.state_directory) for sample in metric.samples)
    return {(sample.name.removeprefix("fedids_soc_"), *sample.labels.values()): sample.value for sample in samples}


def send_heartbeats(harness, instances, **fields):
    """Send one heartbeat of gateway a per instance, and wait until the last is stored."""
    marker = time.time_ns()
    for instance in instances[:-1]:
        harness.send_heartbeat("a", instance=instance, **fields)
    harness.send_heartbeat("a", instance=instances[-1], outbox_size=marker, **fields)
    harness.run_until(lambda: harness.store.get_gateway("a").last_heartbeat.outbox_size == marker)


def test_announced_round_is_charged_once_in_every_report(harness):
    def get_reported_epsilons():
        status = get_soc_status(harness.store.state_directory)
        with StatusOperations.open_as_local_user(harness.store.state_directory) as operations:
            soc_status = operations.get_status()
            gateway_view = build_gateway_views(soc_status, soc_status.gateways)[0]
        with JobOperations.open_as_local_user(harness.store.state_directory) as operations:
            job_detail = build_job_detail(operations, 1)
        gateway_epsilons = status["gateways"][0]["epsilon_spent"], gateway_view.epsilon_spent
        metric = get_metrics(harness)["gateway_epsilon_spent", "a"]
        return [status["jobs"][0]["epsilon"], job_detail.epsilon, *gateway_epsilons, metric]

    submit_job(harness.store, JOB, "test")
    harness.run_until(lambda: harness.get_last_message(TrainRequest))
    assert get_reported_epsilons() == [JOB.compute_epsilon_after(1)] * 5
    harness.send_updates("abc", 1)
    harness.run_until(lambda: harness.get_last_message(TrainRequest).round == 2)
    harness.received_messages["a"].clear()
    # A restart reopens the round.
    harness.coordinator = Coordinator(harness.store, harness.incident_store, harness.soc_client)
    harness.run_until(lambda: harness.get_last_message(TrainRequest))
    cancel_open_job(harness.store, "ann")
    assert get_reported_epsilons() == [JOB.compute_epsilon_after(2)] * 5


def test_only_heartbeat_with_instance_is_acknowledged(harness):
    send_heartbeats(harness, [None, 7])
    harness.run_until(lambda: harness.get_last_message(HeartbeatAck))
    assert [message for message in harness.received_messages["a"] if isinstance(message, HeartbeatAck)] == [
        HeartbeatAck(instance=7)
    ]


def test_alternating_instances_are_reported_as_duplicate_but_restarts_are_not(harness, monkeypatch, caplog):
    send_heartbeats(harness, [1, 1, 2, 3, 9, 3], mu_squared_spent=0.5)  # two restarts, and one stray heartbeat
    assert get_soc_status(harness.store.state_directory)["warnings"] == []
    send_heartbeats(harness, [2], mu_squared_spent=0.5)
    (warning,) = get_soc_status(harness.store.state_directory)["warnings"]
    assert warning.startswith("a: two gateways are running with its bundle")
    assert warning in caplog.text
    harness.send_heartbeat("a", instance=4, mu_squared_spent=0)
    harness.send_heartbeat("a", instance=5, mu_squared_spent=0.5)
    harness.run_until(lambda: harness.get_last_message(HeartbeatAck) == HeartbeatAck(instance=5, duplicate=True))
    assert harness.get_last_message(StateResync) is None
    submit_job(harness.store, JOB, "test")
    harness.run_until(lambda: harness.get_last_message(TrainRequest))
    assert harness.get_last_message(TrainRequest).gateways == ("b", "c")

    monkeypatch.setattr("server.store.gateways.DUPLICATE_EXPIRY_SECONDS", 0)
    send_heartbeats(harness, [5], mu_squared_spent=0.5)
    monkeypatch.undo()
    assert get_soc_status(harness.store.state_directory)["warnings"] == []


def test_wire_version_warning_lasts_until_valid_heartbeat(harness):
    harness.gateway_clients["a"]._client.publish("fedids/from/a/heartbeat", b"\x02any text")
    harness.run_until(harness.store.get_rejection_counts)
    expected = "a: it uses wire version 2 and the SOC uses wire version 1; upgrade the SOC"
    assert get_soc_status(harness.store.state_directory)["warnings"] == [expected]
    send_heartbeats(harness, [1])
    assert get_soc_status(harness.store.state_directory)["warnings"] == []


def test_sensor_status_reaches_status_metrics_and_console(harness):
    harness.send_heartbeat("a", receiving_packets=False, link_up=False, packet_rate=0)
    harness.send_heartbeat("b", receiving_packets=False)
    harness.send_heartbeat("c", receiving_packets=True, link_up=True, packet_rate=12.5)
    harness.run_until(
        lambda: all(gateway.last_heartbeat.receiving_packets is not None for gateway in harness.store.list_gateways())
    )
    with lock_state_directory(harness.store.state_directory):
        status = get_soc_status(harness.store.state_directory)
    expected = ["a: the link of its capture interface is down", "b: its sensor sees no packets"]
    assert status["warnings"] == expected
    assert "c: online, model version 1, link up, 12.5 packets/s" in str(format_soc_status(status))
    with StatusOperations.open_as_local_user(harness.store.state_directory) as operations:
        console = build_overview(operations)
    assert [concern.words for concern in console.concerns[:2]] == [f"Gateway {warning}" for warning in expected]
    metrics = get_metrics(harness)
    assert [metrics.get(("gateway_link_up", name)) for name in "abc"] == [0, None, 1]
    assert [metrics["gateway_receiving_packets", name] for name in "abc"] == [0, 0, 1]
