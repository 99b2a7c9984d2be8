"""The SOC's message loop: it dispatches received messages, and publishes models, rounds and verdicts.

State is committed before it is published or acknowledged. So recovery from a crash or a failed write only discards
what is in memory: the job resumes from its checkpoint, and gateways resend whatever is unacknowledged.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from common.errors import FedidsError, StorageError
from common.messaging.envelope import MessageRejectedError, RejectionReason
from common.messaging.messages import (
    CertificateRenewal,
    Heartbeat,
    HeartbeatAck,
    IncidentBatch,
    IncidentBatchAck,
    JobEnd,
    Message,
    ModelLineage,
    ModelRelease,
    StateResync,
    TrainRequest,
    TrainResponse,
    UpdateAck,
    VerdictAck,
)
from common.messaging.mqtt_client import RESEND_INTERVAL_SECONDS, MqttClient
from server.fleet.duplicate_detector import DuplicateDetector
from server.fleet.job_scheduler import JobScheduler
from server.store.incidents import IncidentStore
from server.store.jobs import JobState
from server.store.soc import SocStore, read_soc_identity

log = logging.getLogger(__name__)

TICK_INTERVAL_SECONDS = 0.2
STORE_RETRY_DELAY_SECONDS = 2  # after a StorageError


class _SentVerdict(NamedTuple):
    verdict_id: int
    resend_at: float


class Coordinator:
    """Runs on one thread. `clock` returns monotonic seconds."""

    def __init__(
        self,
        store: SocStore,
        incident_store: IncidentStore,
        mqtt_client: MqttClient,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._incident_store, self._mqtt_client, self._clock = store, incident_store, mqtt_client, clock
        self._scheduler = JobScheduler(store, clock)
        self._duplicate_detector = DuplicateDetector()
        self._next_tick_at = 0.0
        # Received since the last tick, which commits them in one transaction for each database.
        self._pending_batches: list[tuple[str, IncidentBatch]] = []
        self._pending_heartbeats: dict[str, Heartbeat] = {}
        self._heartbeat_senders: set[str] = set()  # includes the senders of stale heartbeats
        # Sent on the current connection.
        self._published_version = 0
        self._published_announcement: TrainRequest | JobEnd | None = None
        self._sent_verdicts: dict[str, _SentVerdict] = {}  # by gateway

    def run_iteration(self) -> None:
        """Handle at most one event, waiting until the next tick, and then run the tick if it is due."""
        try:
            self._poll_and_tick()
        except StorageError as error:
            log.error("%s; retrying", error)
            self._scheduler.unload_job()
            self._pending_batches = []
            self._next_tick_at = self._clock() + STORE_RETRY_DELAY_SECONDS

    def _poll_and_tick(self) -> None:
        try:
            timeout_seconds = max(self._next_tick_at - self._clock(), 0)
            self._mqtt_client.poll(timeout_seconds, self._handle_connect, self._dispatch_message)
            if self._clock() >= self._next_tick_at:
                self._run_tick()
                self._next_tick_at = self._clock() + TICK_INTERVAL_SECONDS
        except StorageError:
            raise
        except (ArithmeticError, FedidsError, LookupError, RuntimeError, ValueError) as error:
            # Fail the open job. Otherwise it would resume, and crash the SOC again, at every start.
            if not (job := self._store.get_open_job()):
                raise
            log.exception("internal error in job %d", job.job_id)
            self._store.end_job(job.job_id, JobState.FAILED, f"internal error in the SOC: {error}")

    def _handle_connect(self) -> None:
        """Publish everything again, because a restarted broker has lost its retained messages."""
        self._published_version, self._published_announcement, self._sent_verdicts = 0, None, {}
        self._scheduler.handle_connect()

    def _dispatch_message(self, sender: str, message: Message) -> None:
        match message:
            case Heartbeat():
                self._handle_heartbeat(sender, message)
            case IncidentBatch():
                self._pending_batches.append((sender, message))
            case VerdictAck():
                self._incident_store.acknowledge_verdict(sender, message.id, message.outcome)
            case TrainResponse():
                self._handle_train_response(sender, message)

    def _handle_heartbeat(self, sender: str, heartbeat: Heartbeat) -> None:
        self._duplicate_detector.record_heartbeat(sender, heartbeat)
        self._heartbeat_senders.add(sender)
        has_duplicate = sender in self._duplicate_detector.detected_at
        if heartbeat.instance is not None and not heartbeat.is_stopping:
            self._mqtt_client.send(HeartbeatAck(instance=heartbeat.instance, duplicate=has_duplicate), recipient=sender)

        gateway = self._store.get_gateway(sender)
        previous = self._pending_heartbeats.get(sender) or (gateway and gateway.last_heartbeat)
        if previous and (
            heartbeat.sequence <= previous.sequence or heartbeat.mu_squared_spent < previous.mu_squared_spent
        ):
            # Duplicates would each charge their ledger for the other's rounds, and trigger the next resync.
            if not has_duplicate:
                resync = StateResync(sequence=previous.sequence, mu_squared_spent=previous.mu_squared_spent)
                self._mqtt_client.send(resync, recipient=sender)
            raise MessageRejectedError(RejectionReason.STALE, f"a heartbeat of {sender}")
        self._pending_heartbeats[sender] = heartbeat

        certificate = self._store.get_latest_certificate(sender)
        if certificate and heartbeat.certificate_expires and certificate.expires_at > heartbeat.certificate_expires:
            self._mqtt_client.send(CertificateRenewal(body=certificate.pem.encode()), recipient=sender)

    def _handle_train_response(self, sender: str, response: TrainResponse) -> None:
        if self._scheduler.has_pending_job():
            return  # unacknowledged, so the gateway resends it after the job resumes
        self._mqtt_client.send(UpdateAck(job=response.job, round=response.round), recipient=sender)
        self._scheduler.handle_train_response(sender, response)
        self._publish_job_announcement()

    def _run_tick(self) -> None:
        self._commit_incident_batches()
        self._commit_gateway_status()
        if self._scheduler.handle_tick(self._mqtt_client.connection_status):
            self._published_announcement = None
        self._publish_active_model()
        self._publish_job_announcement()
        self._send_pending_verdicts()
        if (connection_error := self._mqtt_client.connection_error) != self._store.get_connection_error():
            self._store.set_connection_error(connection_error)
        if not self._mqtt_client.connection_status.is_connected:  # a command may have renewed the SOC's certificate
            self._mqtt_client.identity = read_soc_identity(self._store.state_directory)

    def _commit_incident_batches(self) -> None:
        if not self._pending_batches:
            return
        with self._incident_store.transaction():
            added_counts = [
                sum(self._incident_store.add_report(sender, report) for report in batch.summaries)
                for sender, batch in self._pending_batches
            ]
        for (sender, batch), added_count in zip(self._pending_batches, added_counts, strict=True):
            self._mqtt_client.send(IncidentBatchAck(batch=batch.batch), recipient=sender)
            if not added_count:
                rejection = MessageRejectedError(RejectionReason.DUPLICATE, f"incident reports of {sender}")
                self._mqtt_client.record_rejection(rejection)
        self._pending_batches = []

    def _commit_gateway_status(self) -> None:
        rejection_counts = self._mqtt_client.rejection_counts.copy()  # the network thread also increments them
        if not (self._pending_heartbeats or self._heartbeat_senders or rejection_counts):
            return
        with self._store.transaction():
            for name, heartbeat in self._pending_heartbeats.items():
                self._store.record_heartbeat(name, heartbeat)
            for name in self._heartbeat_senders:
                self._store.set_duplicate_detected_at(name, self._duplicate_detector.detected_at.get(name))
            for name, version in self._mqtt_client.wire_versions.items():
                self._store.set_wire_version(name, version)
            self._store.add_rejection_counts(rejection_counts)
        self._pending_heartbeats, self._heartbeat_senders = {}, set()
        self._mqtt_client.rejection_counts -= rejection_counts

    def _publish_active_model(self) -> None:
        is_connected = self._mqtt_client.connection_status.is_connected
        if not is_connected or self._store.get_active_version() == self._published_version:
            return
        active = self._store.list_model_versions()[-1]
        job = self._store.get_job(active.job_id) if active.job_id else None
        origin = ModelLineage(job=job.job_id, version=job.base_version, settings=job.settings) if job else None
        release = ModelRelease(version=active.version, origin=origin, body=self._store.read_model_file(active.version))
        if self._mqtt_client.send(release):
            self._published_version = active.version

    def _publish_job_announcement(self) -> None:
        if self._scheduler.unload_ended_job():
            self._publish_active_model()  # the job's model precedes its JobEnd
        announcement = self._scheduler.get_announcement()
        if announcement and announcement != self._published_announcement and self._mqtt_client.send(announcement):
            self._published_announcement = announcement

    def _send_pending_verdicts(self) -> None:
        for name, verdict in self._incident_store.list_pending_verdicts():
            sent = self._sent_verdicts.get(name)
            if sent is None or sent.verdict_id != verdict.id or self._clock() >= sent.resend_at:
                self._sent_verdicts[name] = _SentVerdict(verdict.id, self._clock() + RESEND_INTERVAL_SECONDS)
                self._mqtt_client.send(verdict, recipient=name)
