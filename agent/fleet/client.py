"""The thread that exchanges messages with the SOC. No error on it stops detection."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from agent.capture.self_traffic_filter import SelfTrafficFilter
from agent.config import GatewayConfig
from agent.fleet.enrollment import install_renewed_certificate, load_or_create_hmac_key
from agent.fleet.heartbeat import AckTracker, HeartbeatBuilder
from agent.fleet.incident_publisher import IncidentPublisher
from agent.store.labeled_flows import FlowStore
from agent.store.model_store import ModelStore
from agent.store.outbox import Outbox
from agent.training.round_client import RoundClient
from common.errors import FedidsError, StorageError, format_error
from common.messaging import messages, topics
from common.messaging.credentials import Identity
from common.messaging.envelope import MessageRejectedError, RejectionReason, format_version_mismatch
from common.messaging.mqtt_client import RESEND_INTERVAL_SECONDS, MqttClient
from common.model.artifact import Model
from common.storage.state_directory import is_disk_full

log = logging.getLogger(__name__)

ERROR_LOG_INTERVAL_SECONDS = 60  # before the same error is logged again
_IDLE_POLL_TIMEOUT_SECONDS = 0.25
_TRAINING_POLL_TIMEOUT_SECONDS = 0.02  # shorter, because the same loop polls the trainer process
_STOP_TIMEOUT_SECONDS = 10


class FleetClient:
    """The thread runs within a `with` block."""

    def __init__(
        self,
        config: GatewayConfig,
        identity: Identity,
        model_store: ModelStore,
        on_model: Callable[[Model, int], None],
        on_verdict: Callable[[messages.VerdictMessage], messages.VerdictStatus],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`on_model` receives each validated model and its version. Both callbacks run on this client's thread."""
        self._config = config
        self._fleet_id = identity.soc_key
        self._model_store = model_store
        self._on_model = on_model
        self._on_verdict = on_verdict
        self._clock = clock
        self._outbox = Outbox(config.state_dir)
        self._outbox.check_format()

        self.warnings: tuple[str, ...] = ()  # about the connection to the SOC, for `ids-agent status`
        self.mqtt_client = MqttClient(identity)
        self.self_traffic_filter = SelfTrafficFilter(identity.broker)
        self.heartbeat_builder = HeartbeatBuilder(config)
        self.round_client = RoundClient(config, self.mqtt_client, model_store, self._activate_personalized_model, clock)
        self.incident_publisher: IncidentPublisher | None = None
        if config.incident_reporting != "nothing":
            hmac_key = load_or_create_hmac_key(config.state_dir)
            self.incident_publisher = IncidentPublisher(
                self._outbox, self.mqtt_client, config.incident_reporting, hmac_key, clock
            )

        self._ack_tracker = AckTracker(clock)
        self._next_heartbeat_at = math.inf  # until the first connection
        self._pending_release: messages.ModelRelease | None = None  # could not be written to disk yet
        self._next_install_at = 0.0
        self._pending_verdict: messages.VerdictMessage | None = None  # the SOC sends the next one only after the ack
        self._last_error = ""
        self._next_error_log_at = 0.0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    @property
    def is_training(self) -> bool:
        return self.round_client.active_request is not None or self.round_client.trainer.task is not None

    def _run_loop(self) -> None:
        steps = [
            self._poll_messages,
            self._update_warnings,
            self._run_periodic_tasks,
            self.round_client.run_periodic_tasks,
            self._publish_incidents,
        ]
        with self.mqtt_client:
            while not self._stop_event.is_set():
                for step in steps:
                    self._run_logging_errors(step)
            self.round_client.trainer.stop()
            # Incidents that closed at shutdown. They get no ack now, so the next start resends them.
            self._run_logging_errors(self._publish_incidents)
            self._run_logging_errors(lambda: self._send_heartbeat(is_stopping=True))

    def _run_logging_errors(self, step: Callable[[], None]) -> None:
        try:
            step()
        except (FedidsError, OSError) as error:
            message, now = format_error(error), self._clock()
            if message != self._last_error or now >= self._next_error_log_at:
                self._last_error, self._next_error_log_at = message, now + ERROR_LOG_INTERVAL_SECONDS
                log.error("%s", message)
        except Exception:
            log.exception("unexpected error in the fleet client thread")

    def _poll_messages(self) -> None:
        timeout = _TRAINING_POLL_TIMEOUT_SECONDS if self.round_client.trainer.task else _IDLE_POLL_TIMEOUT_SECONDS
        self.mqtt_client.poll(timeout, self._handle_connect, self._handle_message)

    def _publish_incidents(self) -> None:
        if self.incident_publisher:
            self.incident_publisher.publish_pending()

    def _update_warnings(self) -> None:
        # Two ledgers under one name would each be charged once for a round, though a flow in both is used twice.
        self.mqtt_client.has_duplicate = self.round_client.is_paused = self._ack_tracker.has_duplicate
        if self.mqtt_client.connection_error:
            self._ack_tracker.reset_deadline()
        warnings = self._collect_warnings()
        for warning in warnings:
            if warning not in self.warnings:
                log.warning("%s", warning)
        for warning in self.warnings:
            if warning not in warnings:
                log.info("cleared: %s", warning)
        self.warnings = warnings

    def _collect_warnings(self) -> tuple[str, ...]:
        name, warnings = self.mqtt_client.identity.name, []
        if (version := self.mqtt_client.wire_versions.get(topics.SOC_NAME)) is not None:
            warnings.append(format_version_mismatch("the SOC", version, f"gateway {name}"))
        elif self._ack_tracker.is_overdue:
            warnings.append(
                "the SOC acknowledges no heartbeat: it is down, or older than this gateway (upgrade the SOC first)"
            )
        if self._ack_tracker.has_duplicate:
            warnings.append(
                f"another gateway is running with the same bundle, as {name}; "
                "neither trains until one is stopped or enrolled under another name"
            )
        if self.round_client.decline_warning:
            warnings.append(self.round_client.decline_warning)
        return tuple(warnings)

    def _run_periodic_tasks(self) -> None:
        if self._clock() >= self._next_heartbeat_at or self.heartbeat_builder.has_sensor_changed:
            self._send_heartbeat()
        if self._pending_release and self._clock() >= self._next_install_at:
            with suppress(MessageRejectedError):
                self._handle_model_release(self._pending_release)
        # A verdict would wait for the trainer's lock on the flow store, so its ack would leak the training time.
        if self._pending_verdict and not self.round_client.is_training_round:
            verdict, self._pending_verdict = self._pending_verdict, None
            self.mqtt_client.send(messages.VerdictAck(id=verdict.id, outcome=self._apply_verdict_once(verdict)))

    def _handle_connect(self) -> None:
        self._schedule_heartbeat()
        self.self_traffic_filter.resolve_addresses()

    def _handle_message(self, _sender: str, message: messages.Message) -> None:
        match message:
            case messages.ModelRelease():
                self._handle_model_release(message)
            case messages.TrainRequest() | messages.JobEnd():
                self.heartbeat_builder.record_job(message.job)
                self.round_client.handle_message(message)
                if isinstance(message, messages.JobEnd):  # so that the SOC has a record of the job's total spending
                    self._schedule_heartbeat()
            case messages.UpdateAck():
                self.round_client.handle_message(message)
                self._reconcile_ledger()
            case messages.HeartbeatAck() if message.instance == self.heartbeat_builder.instance_id:
                self._ack_tracker.record_ack(message)
            case messages.HeartbeatAck() if not self._ack_tracker.has_duplicate:
                self._schedule_heartbeat()  # the ack is another instance's; let the SOC see both at once
            case messages.StateResync():
                if self.heartbeat_builder.apply_resync(message):
                    self._send_heartbeat()
            case messages.IncidentBatchAck() if self.incident_publisher:
                self.incident_publisher.handle_ack(message)
            case messages.VerdictMessage():
                self._pending_verdict = message
            case messages.CertificateRenewal():
                self.mqtt_client.identity = install_renewed_certificate(
                    self._config.state_dir, self.mqtt_client.identity, message.body
                )
                self._schedule_heartbeat()

    def _schedule_heartbeat(self) -> None:
        self._next_heartbeat_at = -math.inf

    def _send_heartbeat(self, is_stopping: bool = False) -> None:
        """A gateway whose stores fail still sends heartbeats."""
        self._next_heartbeat_at = self._clock() + messages.HEARTBEAT_INTERVAL_SECONDS
        outbox_size = 0
        with suppress(StorageError, OSError):
            self._reconcile_ledger()
        with suppress(StorageError, OSError):
            outbox_size = self._outbox.count_pending()
        heartbeat = self.heartbeat_builder.build_heartbeat(
            model_version=self._model_store.version,
            outbox_size=outbox_size,
            disk_full=is_disk_full(self._config.state_dir),
            certificate=self.mqtt_client.identity.certificate,
            is_stopping=is_stopping,
        )
        if self.mqtt_client.send(heartbeat):
            self._ack_tracker.record_heartbeat()

    def _reconcile_ledger(self) -> None:
        """Raise the ledger's spending and the reported spending to the higher of the two.

        During a round, neither the content nor the timing of a heartbeat may reveal the trainer's progress. So this
        then neither reports the ledger's values nor waits for its lock.
        """
        is_training_round = self.round_client.is_training_round
        reported_mu_squared = self.heartbeat_builder.mu_squared_spent
        with FlowStore(self._config.state_dir) as store:
            update = store.get_last_update(self._fleet_id)
            if (update.total_mu_squared if update else 0) < reported_mu_squared:
                store.reconcile_spending(self._fleet_id, reported_mu_squared, wait_for_lock=not is_training_round)
                log.warning(
                    "the ledger lacks completed rounds; all flows stored by the next round are charged for them"
                )
        if update and not is_training_round:
            self.heartbeat_builder.record_job(update.job)
            self.heartbeat_builder.record_spending(update.total_mu_squared)

    def _handle_model_release(self, release: messages.ModelRelease) -> None:
        # The SOC sends its model whenever it connects, and has then missed earlier messages.
        self._schedule_heartbeat()
        if self.incident_publisher:
            self.incident_publisher.schedule_resend()
        current_version = self._model_store.version
        if release.version < max(current_version, self._pending_release.version if self._pending_release else 0):
            raise MessageRejectedError(RejectionReason.STALE, f"model version {release.version}")
        if release.version == current_version:
            return
        lineage = release.origin if release.origin and release.origin.version == current_version else None
        # An OSError leaves the release pending, for a retry.
        self._pending_release, self._next_install_at = release, self._clock() + RESEND_INTERVAL_SECONDS
        try:
            model = self._model_store.install_model(release.version, release.body, is_successor=lineage is not None)
        except FedidsError as error:
            self._pending_release = None
            raise MessageRejectedError(RejectionReason.FAILED_VALIDATION, str(error)) from None
        self._pending_release = None
        try:
            self.round_client.handle_new_model(lineage)
        finally:
            self._on_model(model, release.version)

    def _activate_personalized_model(self) -> None:
        if model := self._model_store.load_personalized_model():
            self._on_model(model, self._model_store.version)

    def _apply_verdict_once(self, verdict: messages.VerdictMessage) -> messages.VerdictStatus:
        """A duplicate of the last verdict gets the recorded status, and an older verdict fails."""
        last_id, last_status = self._outbox.get_last_verdict(self._fleet_id) or (-1, "failed")
        if verdict.id <= last_id:
            reason = RejectionReason.DUPLICATE if verdict.id == last_id else RejectionReason.STALE
            self.mqtt_client.record_rejection(MessageRejectedError(reason, f"verdict {verdict.id}"))
            return last_status if verdict.id == last_id else "failed"
        status = self._on_verdict(verdict) if self._config.accept_soc_verdicts else "not allowed"
        self._outbox.record_verdict_status(self._fleet_id, verdict.id, status)
        return status
