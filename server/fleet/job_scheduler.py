"""Starts, resumes and ends the open job. It takes ticks and updates from the coordinator, and sends no message."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from common.errors import ConflictError, FedidsError, OperationFailedError, StorageError
from common.federation.budget_check import is_within_privacy_limit
from common.messaging.envelope import MessageRejectedError, RejectionReason
from common.messaging.messages import JobEnd, TrainRequest, TrainResponse
from common.messaging.mqtt_client import ConnectionState, ConnectionStatus
from common.privacy.accounting import compute_epsilon
from server.store.gateways import GatewayRecord
from server.store.jobs import JobRecord, JobState
from server.store.soc import SocStore

if TYPE_CHECKING:
    from server.fleet.job_runner import JobRunner

log = logging.getLogger(__name__)

LIVENESS_INTERVAL_SECONDS = 1  # between checks of the round's deadline and of which gateways are online
RECONNECT_GRACE_SECONDS = 10  # after the SOC connects, a queued job waits this long for offline gateways
_MAX_LISTED_NAMES = 5


class JobScheduler:
    """A job is "loaded" while it has a JobRunner. Unloading loses nothing, since it resumes from its checkpoint."""

    def __init__(self, store: SocStore, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._clock = store, clock
        self._runner: JobRunner | None = None
        self._next_liveness_check_at = 0.0
        self._reconnect_deadline = clock() + RECONNECT_GRACE_SECONDS

    def handle_connect(self) -> None:
        self._reconnect_deadline = self._clock() + RECONNECT_GRACE_SECONDS

    def handle_tick(self, connection: ConnectionStatus) -> bool:
        """Advance the open job. Return True if this loaded it, in which case its round must be published again."""
        job = self._store.get_open_job()
        if self._runner and (not job or job.job_id != self._runner.record.job_id):  # a command cancelled it
            self._finish_job(self._runner.record.job_id)
        is_running = job is not None and job.state is JobState.RUNNING
        if connection.state is ConnectionState.STARTING or (is_running and not connection.is_connected):
            self.unload_job()  # no update can arrive, so the round restarts with a new deadline after reconnecting
        elif self._runner and self._clock() >= self._next_liveness_check_at:
            self._next_liveness_check_at = self._clock() + LIVENESS_INTERVAL_SECONDS
            self._runner.handle_tick(self._store.list_gateways())
        elif job and not self._runner:
            self._start_or_resume_job(job, connection)
            return self._runner is not None
        return False

    def handle_train_response(self, sender: str, response: TrainResponse) -> None:
        if not self._runner:
            raise MessageRejectedError(RejectionReason.STALE, f"an update of {sender} for job {response.job}")
        self._runner.handle_train_response(sender, response)

    def has_pending_job(self) -> bool:
        """Return whether a job is open but not loaded, and so is about to start or resume."""
        return not self._runner and self._store.get_open_job() is not None

    def get_announcement(self) -> TrainRequest | JobEnd | None:
        """Return the message that the broker should retain on the job topic, or None to leave it unchanged."""
        if self._runner:
            return self._runner.train_request
        return None if self.has_pending_job() else JobEnd(job=self._store.get_last_ended_job_id())

    def unload_job(self) -> None:
        self._runner = None

    def unload_ended_job(self) -> bool:
        """Unload the job if it has no open round, and return whether it was unloaded."""
        if not self._runner or self._runner.train_request:
            return False
        self._finish_job(self._runner.record.job_id)
        return True

    def _start_or_resume_job(self, job: JobRecord, connection: ConnectionStatus) -> None:
        try:
            if job.state is JobState.QUEUED:
                job = self._start_job(job, connection)
            if job.state is JobState.RUNNING:
                self._load_job(job)
        except StorageError:
            raise  # the coordinator retries
        except FedidsError as error:
            self._store.end_job(job.job_id, JobState.FAILED, str(error))
            self._finish_job(job.job_id)

    def _start_job(self, job: JobRecord, connection: ConnectionStatus) -> JobRecord:
        """Return the updated record, which is still queued while offline gateways may reconnect."""
        if not connection.is_connected:
            raise OperationFailedError(connection.error)
        gateways = [gateway for gateway in self._store.list_gateways() if not gateway.is_revoked]
        if self._clock() < self._reconnect_deadline and not all(gateway.is_online for gateway in gateways):
            return job
        gateway_names = select_eligible_gateways(job, gateways, self._store.get_active_version())
        with self._store.transaction():
            if not self._store.get_job(job.job_id).has_ended:
                self._store.start_job(job.job_id, self._store.get_active_version(), gateway_names)
        return self._store.get_job(job.job_id)

    def _load_job(self, job: JobRecord) -> None:
        from server.fleet.job_runner import JobRunner  # imports torch, which would slow down the SOC's start

        self._runner = JobRunner(self._store, job, self._clock)
        log.info("job %d runs on %s", job.job_id, _format_names(job.gateway_names))

    def _finish_job(self, job_id: int) -> None:
        """Unload a job that has ended, and log its outcome."""
        job = self._store.get_job(job_id)
        self.unload_job()
        log.info("job %d %s: %s", job_id, job.state, job.outcome)


def select_eligible_gateways(job: JobRecord, gateways: list[GatewayRecord], active_version: int) -> list[str]:
    """Return the names of the `gateways` that can train `job`, or raise ConflictError with the reason that none can."""
    online = {
        gateway.name: gateway.last_heartbeat for gateway in gateways if gateway.is_online and gateway.last_heartbeat
    }
    if not online:
        raise ConflictError("no gateway is online; enroll one with `ids-server enroll NAME` and start it")

    duplicate_names = [gateway.name for gateway in gateways if gateway.has_duplicate]
    unique = {name: heartbeat for name, heartbeat in online.items() if name not in duplicate_names}
    if not unique:
        raise ConflictError(
            f"two gateways are running with one bundle ({_format_names(duplicate_names)}); see `ids-server status`"
        )

    compatible = {
        name: heartbeat
        for name, heartbeat in unique.items()
        if heartbeat.version <= active_version and heartbeat.job < job.job_id
    }
    if not compatible:
        raise ConflictError("every online gateway has seen later models or jobs than this SOC; see `ids-server status`")

    enabled = {name: heartbeat for name, heartbeat in compatible.items() if heartbeat.training_enabled}
    if not enabled:
        raise ConflictError("every online gateway has `train: false` in its settings")

    eligible_names = [
        name
        for name, heartbeat in enabled.items()
        if is_within_privacy_limit(job.settings, heartbeat.epsilon, heartbeat.delta)
    ]
    if not eligible_names:
        highest_limit = max(enabled.values(), key=lambda heartbeat: heartbeat.epsilon)
        job_epsilon = compute_epsilon(job.settings.row_mu_squared * job.settings.rounds, highest_limit.delta)
        raise ConflictError(
            f"it would cost a flow ε = {job_epsilon:.3g}, which no online gateway's administrator allows; "
            f"the highest limit is ε = {highest_limit.epsilon:g} at δ = {highest_limit.delta:g}"
        )
    return eligible_names


def _format_names(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_LISTED_NAMES else f"{len(names):,} gateways"
