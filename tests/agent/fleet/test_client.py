"""The fleet client with a soc_identity broker and trainer process, against a scripted SOC that may misbehave."""

import dataclasses

import numpy as np
import pytest

from agent.capture.sensor import SensorStatus
from agent.config import GatewayConfig
from agent.fleet.client import FleetClient
from agent.fleet.heartbeat import ACK_TIMEOUT_SECONDS
from agent.store.incident_journal import IncidentJournal, Transition
from agent.store.labeled_flows import FlowStore, LabeledBatch, TrainingRequest
from agent.store.model_store import ModelStore
from agent.store.outbox import Outbox
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate, TrainInstruction
from common.flows.feature_schema import FEATURE_NAMES
from common.learning.adapter import Adapter
from common.learning.onnx_export import load_network, replace_weights
from common.messaging.credentials import BrokerAddress, Identity
from common.messaging.messages import (
    Heartbeat,
    HeartbeatAck,
    IncidentBatch,
    IncidentBatchAck,
    JobEnd,
    ModelLineage,
    ModelRelease,
    StateResync,
    TrainRequest,
    TrainResponse,
    UpdateAck,
    VerdictAck,
    VerdictMessage,
)
from common.messaging.mqtt_client import RESEND_INTERVAL_SECONDS, MqttClient
from common.model.artifact import Model
from common.runtime.polling import wait_until
from server.broker.embedded import LOOPBACK_HOST, find_free_port, run_embedded_broker
from tests.support.incident_factory import make_incident

JOB = JobConfig(rounds=2)


class FleetHarness:
    def __init__(self, state_directory, settings):
        self.state_directory = state_directory
        self.received_messages, self.model_versions, self.verdict_ids = [], [], []
        self.is_soc_connected = False
        self._now = 0
        self.identity = Identity.generate_for_soc(BrokerAddress(host=LOOPBACK_HOST, port=find_free_port()))
        self.gateway_identity = self.identity.generate_for_gateway("a")
        self.soc = MqttClient(self.identity, {"a": self.gateway_identity.public_key}.get)
        self.model_store = ModelStore(state_directory, self.gateway_identity)
        self.gateway = FleetClient(
            GatewayConfig(state_dir=state_directory, **settings),
            self.gateway_identity,
            self.model_store,
            on_model=lambda _, version: self.model_versions.append(version),
            on_verdict=lambda verdict: self.verdict_ids.append(verdict.id) or "applied",
            clock=lambda: self._now,
        )

    def advance_clock(self, seconds):
        """The gateway's clock moves only here, so no resend or periodic heartbeat happens by itself."""
        self._now += seconds

    def wait_until(self, condition):
        """Receive the gateway's messages until `condition` holds."""

        def poll_and_check():
            self.soc.poll(0.02, self._handle_connect, lambda _, message: self.received_messages.append(message))
            return condition()

        wait_until(poll_and_check, timeout_seconds=120, interval_seconds=0)

    def _handle_connect(self):
        self.is_soc_connected = True

    def get_received(self, message_type):
        return [message for message in self.received_messages if isinstance(message, message_type)]

    def send_model(self, version, model_bytes, base_version=None):
        lineage = base_version and ModelLineage(job=1, version=base_version, settings=JOB)
        self.soc.send(ModelRelease(version=version, origin=lineage, body=model_bytes))

    def send_train_request(self, job, round_number, settings=JOB, weight=0.0):
        weights = np.full(Adapter.from_model(Model.load(), JOB).parameter_count, weight, np.float32)
        body = TrainInstruction(1, weights, 1.0).to_bytes()
        self.soc.send(
            TrainRequest(job=job, round=round_number, version=1, settings=settings, gateways=("a",), body=body)
        )

    def receive_next(self, message_type):
        previous_count = len(self.get_received(message_type))
        self.wait_until(lambda: len(self.get_received(message_type)) > previous_count)
        return self.get_received(message_type)[-1]

    def send_verdicts(self, *verdict_ids):
        """Return the acknowledged statuses."""
        for verdict_id in verdict_ids:
            verdict = VerdictMessage(id=verdict_id, incident="ab" * 8, action="confirm", actor="ann")
            self.soc.send(verdict, recipient="a")
        self.wait_until(lambda: len(self.get_received(VerdictAck)) == len(verdict_ids))
        return [ack.outcome for ack in self.get_received(VerdictAck)]

    def get_mu_squared_spent(self):
        with FlowStore(self.state_directory) as store:
            return store.get_budget_usage(1)[0].max_mu_squared_spent


@pytest.fixture
def harness(tmp_path, request):
    harness = FleetHarness(tmp_path, getattr(request, "param", {}))
    with run_embedded_broker(harness.identity.broker.port, lambda *_: True), harness.soc:
        harness.wait_until(lambda: harness.is_soc_connected)
        with harness.gateway:
            harness.receive_next(Heartbeat)
            harness.send_model(1, Model.load().to_bytes())
            harness.wait_until(lambda: harness.model_versions)
            yield harness


def serialize_with_bias(model, label, bias):
    student = load_network(model)
    student.head.get_parameter("bias").data[label] = bias
    return replace_weights(model, student).to_bytes()


def test_client_rejects_invalid_stale_and_forged_models(harness):
    valid_model = Model.load()
    invalid_models = [
        (b"not a model", None),
        (dataclasses.replace(valid_model, graph=b"not a graph").to_bytes(), None),
        (dataclasses.replace(valid_model, dialect="nsl-kdd").to_bytes(), None),
        (dataclasses.replace(valid_model, aggregate_detector={"format": 99}).to_bytes(), None),
        (serialize_with_bias(valid_model, 0, float("nan")), None),
        (serialize_with_bias(valid_model, 1, 1e4), None),  # classifies everything as an attack
        (serialize_with_bias(valid_model, 0, 1e4), None),  # classifies everything as benign
        (serialize_with_bias(valid_model, 1, -1e4), 1),  # regresses on one class
    ]
    for model_bytes, base_version in invalid_models:
        harness.send_model(2, model_bytes, base_version)
    harness.send_model(0, valid_model.to_bytes())
    soc_identity, harness.soc.identity = harness.soc.identity, Identity.generate_for_soc(harness.identity.broker)
    harness.send_model(3, valid_model.to_bytes())
    harness.soc.identity = soc_identity
    harness.send_model(2, valid_model.to_bytes())
    harness.wait_until(lambda: len(harness.model_versions) > 1)
    assert harness.model_versions == [1, 2]
    assert harness.gateway.mqtt_client.rejection_counts == {"failed gate": len(invalid_models), "stale": 1, "forged": 1}
    assert ModelStore(harness.state_directory, harness.gateway_identity).version == 2
    harness.model_store.get_model_path(2).write_bytes(b"corrupt on disk")
    assert ModelStore(harness.state_directory, harness.gateway_identity).model is None


def test_no_request_redraws_noise_or_exceeds_privacy_limit(harness):
    with FlowStore(harness.state_directory) as store:
        store.add_flows(
            [LabeledBatch(np.arange(50), np.ones((50, len(FEATURE_NAMES)), np.float32), np.full(50, "benign"))], 99
        )
    for job, privacy in enumerate(({"epsilon": 1.01}, {"epsilon": "none"}, {"delta": 1e-3}, {"unit": "gateway"}), 1):
        harness.send_train_request(job, 1, JobConfig(rounds=2, privacy=privacy))
    harness.send_train_request(5, 1)
    first = harness.receive_next(TrainResponse)
    harness.advance_clock(RESEND_INTERVAL_SECONDS)  # without an ack
    assert harness.receive_next(TrainResponse) == first
    harness.soc.send(UpdateAck(job=5, round=1), recipient="a")
    harness.send_train_request(5, 1, weight=0.5)
    assert harness.receive_next(TrainResponse) == first
    assert {(response.job, response.round) for response in harness.get_received(TrainResponse)} == {(5, 1)}
    assert harness.get_mu_squared_spent() == JOB.row_mu_squared

    for round_number in range(2, 5):  # more rounds than the job has
        harness.send_train_request(5, round_number)
        harness.wait_until(
            lambda round_number=round_number: harness.get_received(TrainResponse)[-1].round == round_number
        )
    assert harness.get_mu_squared_spent() == 2 * JOB.row_mu_squared
    last_update = ClientUpdate.from_bytes(harness.get_received(TrainResponse)[-1].body)
    assert last_update.model_delta.std() > 0  # with no budget left, it sends noise

    harness.soc.send(JobEnd(job=5))
    harness.send_train_request(5, 9)
    harness.wait_until(lambda: harness.gateway.mqtt_client.rejection_counts == {"stale": 1})


def test_resync_restores_sequence_and_lost_ledger(harness):
    with FlowStore(harness.state_directory) as store:
        store.add_flows(
            [LabeledBatch(np.arange(50), np.ones((50, len(FEATURE_NAMES)), np.float32), np.full(50, "benign"))], 99
        )
        harness.soc.send(StateResync(sequence=1 << 62, mu_squared_spent=0.25), recipient="a")
        harness.wait_until(lambda: harness.get_received(Heartbeat)[-1].sequence > 1 << 62)
        assert harness.get_received(Heartbeat)[-1].mu_squared_spent == 0.25
        assert [store.get_budget_usage(limit)[0].eligible_count for limit in (0.25, 0.26)] == [0, 50]


def test_heartbeats_and_verdict_acks_do_not_reveal_round_progress(harness, monkeypatch):
    def get_reported_spending():
        harness.soc.send(
            StateResync(
                sequence=(sequence := harness.get_received(Heartbeat)[-1].sequence + 10**12), mu_squared_spent=0
            ),
            recipient="a",
        )
        harness.wait_until(lambda: harness.get_received(Heartbeat)[-1].sequence > sequence)
        return harness.get_received(Heartbeat)[-1].mu_squared_spent

    with monkeypatch.context() as patch, FlowStore(harness.state_directory) as store:
        patch.setattr("agent.training.round_client.RoundClient.is_training_round", True)
        get_reported_spending()  # any heartbeat that was in progress has been sent
        store.train_and_charge(
            TrainingRequest(harness.identity.soc_key, 1, 1, 0.01, 0, ("benign",), ()), 1, lambda *_: (b"", b"")
        )
        harness.soc.send(VerdictMessage(id=1, incident="ab" * 8, action="undo", actor="ann"), recipient="a")
        assert (get_reported_spending(), harness.verdict_ids) == (0, [])
    harness.wait_until(lambda: harness.get_received(VerdictAck))
    assert (get_reported_spending(), harness.verdict_ids) == (0.01, [1])


def test_incident_batch_stays_pending_until_its_own_ack(harness):
    outbox = Outbox(harness.state_directory)
    transitions = (Transition(make_incident(id=f"{index:016}", flows=index)) for index in range(130))
    IncidentJournal(harness.state_directory).append_transitions(transitions, report_to_soc=True)
    harness.gateway.incident_publisher.notify_pending()
    harness.wait_until(lambda: harness.get_received(IncidentBatch))
    first = harness.get_received(IncidentBatch)[0]
    harness.soc.send(IncidentBatchAck(batch=first.batch ^ 1), recipient="a")
    for _ in range(2):
        harness.advance_clock(RESEND_INTERVAL_SECONDS)
        harness.receive_next(IncidentBatch)
    assert (harness.get_received(IncidentBatch)[2], outbox.count_pending()) == (first, 130)
    harness.soc.send(IncidentBatchAck(batch=first.batch), recipient="a")
    harness.wait_until(lambda: harness.get_received(IncidentBatch)[-1] != first)
    sent = first.summaries + harness.get_received(IncidentBatch)[-1].summaries
    assert ([report.flows for report in sent], outbox.count_pending()) == (list(range(130)), 30)


def test_verdict_is_applied_once_and_stale_verdict_never(harness):
    assert harness.send_verdicts(4, 4, 3, 5) == ["applied", "applied", "failed", "applied"]
    assert harness.verdict_ids == [4, 5]


@pytest.mark.parametrize(
    "harness",
    [{"training_enabled": False, "accept_soc_verdicts": False, "incident_reporting": "nothing"}],
    indirect=True,
)
def test_gateway_can_opt_out_of_everything_but_models(harness):
    IncidentJournal(harness.state_directory).append_transitions([Transition(make_incident())], report_to_soc=True)
    harness.send_train_request(1, 1)
    assert (harness.send_verdicts(1), harness.verdict_ids) == (["not allowed"], [])
    assert not harness.gateway.is_training
    assert not harness.get_received(Heartbeat)[0].training_enabled
    harness.send_model(2, Model.load().to_bytes())
    harness.wait_until(lambda: harness.get_received(Heartbeat)[-1].version == 2)
    assert {type(message) for message in harness.received_messages} == {Heartbeat, VerdictAck}


def test_job_with_unknown_settings_is_declined_and_its_model_accepted(harness, caplog):
    class LaterJob(JobConfig):
        secure_aggregation: bool = True

    class LaterTrainRequest(TrainRequest):
        settings: LaterJob

    class LaterRelease(ModelRelease):
        origin: dict

    harness.soc.send(LaterTrainRequest(job=1, round=1, version=1, settings=LaterJob(), gateways=("a",)))
    harness.wait_until(lambda: harness.gateway.warnings)
    assert "declining job 1: cannot read its settings (secure_aggregation is not" in harness.gateway.warnings[0]
    assert harness.gateway.warnings[0] in caplog.text
    assert not harness.gateway.is_training
    origin = {"job": 1, "version": 1, "settings": LaterJob().model_dump()}
    harness.soc.send(LaterRelease(version=2, origin=origin, body=Model.load().to_bytes()))
    harness.wait_until(lambda: harness.model_versions == [1, 2])
    assert not harness.gateway.mqtt_client.rejection_counts


def test_missing_heartbeat_ack_warns_until_ack_arrives(harness):
    harness.soc.send(JobEnd(job=1))  # triggers a heartbeat, by which time the first one has set the ack deadline
    harness.wait_until(lambda: harness.get_received(Heartbeat)[-1].job == 1)
    harness.advance_clock(ACK_TIMEOUT_SECONDS)
    harness.wait_until(lambda: harness.gateway.warnings)
    assert "upgrade the SOC first" in harness.gateway.warnings[0]
    harness.soc.send(HeartbeatAck(instance=harness.get_received(Heartbeat)[0].instance), recipient="a")
    harness.wait_until(lambda: not harness.gateway.warnings)


def test_wire_version_mismatch_warns_until_valid_message_arrives(harness):
    harness.soc._client.publish("fedids/to/a/receipt", b"\x02any text")
    expected = "the SOC uses wire version 2 and gateway a uses wire version 1; upgrade gateway a"
    harness.wait_until(lambda: expected in harness.gateway.warnings)
    harness.soc.send(JobEnd(job=1))
    harness.wait_until(lambda: expected not in harness.gateway.warnings)
    assert harness.gateway.mqtt_client.rejection_counts == {"other wire version": 1}


@pytest.mark.parametrize(
    ("harness", "expected"),
    [({}, (False, False, 0)), ({"incident_reporting": "nothing"}, (False, None, None))],
    indirect=["harness"],
)
def test_sensor_change_is_sent_immediately_as_far_as_reportable(harness, expected):
    harness.soc.send(JobEnd(job=1))
    harness.wait_until(lambda: harness.get_received(Heartbeat)[-1].job == 1)
    harness.gateway.heartbeat_builder.sensor_status = SensorStatus(
        receiving_packets=False, link_up=False, packet_rate=0
    )
    harness.wait_until(lambda: harness.get_received(Heartbeat)[-1].receiving_packets is not None)
    heartbeat = harness.get_received(Heartbeat)[-1]
    assert (heartbeat.receiving_packets, heartbeat.link_up, heartbeat.packet_rate) == expected


def test_client_pauses_rounds_while_identity_is_duplicated(harness):
    instance = harness.get_received(Heartbeat)[0].instance
    harness.soc.send(HeartbeatAck(instance=instance, duplicate=True), recipient="a")
    harness.send_train_request(1, 1)
    harness.send_verdicts(1)  # its ack follows the handling of the request
    assert "same bundle" in harness.gateway.warnings[0]
    assert (harness.gateway.round_client.active_request.job, harness.gateway.round_client.trainer.task) == (1, None)
    harness.soc.send(HeartbeatAck(instance=instance), recipient="a")
    harness.wait_until(lambda: harness.gateway.round_client.trainer.task)
