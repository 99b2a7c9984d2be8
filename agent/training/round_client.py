"""The gateway's side of a job's rounds. Three invariants keep its behavior from leaking anything about its flows:

- Whether it responds to a round depends only on the job and the gateway's settings.
- Training time depends on the flows, so the trainer pads it, and nothing shortens the padding.
- An update is resent, byte for byte, until the SOC acknowledges it, and whenever the SOC repeats the request.
"""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from agent.config import GatewayConfig
from agent.store import labeled_flows
from agent.store.model_store import ModelStore
from agent.store.privacy_ledger import SavedUpdate
from agent.training.trainer_process import PersonalizeTask, TrainerProcess, TrainRoundTask
from common.federation.budget_check import is_within_privacy_limit
from common.federation.job_config import JobConfig
from common.messaging.envelope import MessageRejectedError, RejectionReason
from common.messaging.messages import JobEnd, ModelLineage, TrainRequest, TrainResponse, UnreadableSettings, UpdateAck
from common.messaging.mqtt_client import RESEND_INTERVAL_SECONDS, MqttClient
from common.privacy.accounting import compute_mu_squared

log = logging.getLogger(__name__)

MAX_RETRY_DELAY_SECONDS = 30  # after a failed task; the delay starts at 1 s and doubles up to this
TRAINER_IDLE_TIMEOUT_SECONDS = 900


class AcceptedTrainRequest(NamedTuple):
    job: int
    round: int
    version: int  # of the model that the job started from
    settings: JobConfig
    weights: bytes


class RoundClient:
    def __init__(
        self,
        config: GatewayConfig,
        mqtt_client: MqttClient,
        model_store: ModelStore,
        on_personalized: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        """`on_personalized` is called when the trainer has finished a PersonalizeTask."""
        self.active_request: AcceptedTrainRequest | None = None  # the open round, if this gateway participates
        self.decline_warning: str | None = None  # why it declined the open job
        self.is_paused = False  # no round gets a response while this is set
        self.trainer = TrainerProcess(config.state_dir)
        self._config = config
        self._mqtt_client = mqtt_client
        self._model_store = model_store
        self._on_personalized = on_personalized
        self._clock = clock
        self._fleet_id = mqtt_client.identity.soc_key
        self._latest_round: tuple[int, float] = (0, 0)  # job and round; the round is infinite once the job has ended
        self._retry_delay_seconds = 1
        self._next_response_at = math.inf
        self._stop_trainer_at = math.inf

    @property
    def is_training_round(self) -> bool:
        """While this is true, no outgoing message may reveal whether the round's update has been saved yet."""
        return isinstance(self.trainer.task, TrainRoundTask)

    def handle_message(self, message: TrainRequest | JobEnd | UpdateAck) -> None:
        if isinstance(message, UpdateAck):
            if (message.job, message.round) == self._latest_round:
                self._next_response_at = math.inf
            return
        message_round = message.job, message.round if isinstance(message, TrainRequest) else math.inf
        if message_round < self._latest_round:
            raise MessageRejectedError(RejectionReason.STALE, f"job {message.job}")
        self._latest_round = message_round
        self.active_request = self.decline_warning = None
        self._next_response_at, self._retry_delay_seconds = math.inf, 1
        if isinstance(message, JobEnd):
            self._stop_trainer_at = -math.inf
        elif self._config.training_enabled and self._mqtt_client.identity.name in message.gateways:
            self._handle_train_request(message)

    def handle_new_model(self, lineage: ModelLineage | None) -> None:
        """Personalize a newly installed model, if this gateway participated in its job.

        `lineage` is None unless that job started from the gateway's previous model.
        """
        if self.active_request:  # the request arrived before its base model
            self._next_response_at = -math.inf
        if (
            lineage
            and isinstance(lineage.settings, JobConfig)
            and self._config.training_enabled
            and not self.is_training_round
            and (update := self._load_last_update())
            and update.job == lineage.job
        ):
            self._stop_trainer_at = -math.inf
            self.trainer.start_task(
                PersonalizeTask(
                    fleet_id=self._fleet_id,
                    job=lineage.job,
                    settings=lineage.settings,
                    base_model_path=self._model_store.get_model_path(lineage.version),
                    global_model_path=self._model_store.get_model_path(self._model_store.version),
                    output_path=self._model_store.personalized_model_path,
                )
            )

    def run_periodic_tasks(self) -> None:
        now = self._clock()
        if self.trainer.task:
            self._poll_trainer(now)
        elif self.active_request and now >= self._next_response_at and not self.is_paused:
            self._respond_to_request(self.active_request, now)
        elif now >= self._stop_trainer_at:
            self.trainer.stop()

    def _handle_train_request(self, request: TrainRequest) -> None:
        settings, limit = request.settings, self._config.privacy
        prefix = f"declining job {request.job}"
        if isinstance(settings, UnreadableSettings):
            self.decline_warning = f"{prefix}: cannot read its settings ({settings.reason}); upgrade this gateway"
        elif not is_within_privacy_limit(settings, limit.epsilon, limit.delta):
            self.decline_warning = f"{prefix}: it asks for more than privacy.epsilon allows"
        else:
            self.active_request = AcceptedTrainRequest(
                request.job, request.round, request.version, settings, request.body
            )
            self._next_response_at = -math.inf

    def _load_last_update(self) -> SavedUpdate | None:
        if not (self._config.state_dir / labeled_flows.FLOW_STORE_FILENAME).exists():
            return None
        with labeled_flows.FlowStore(self._config.state_dir) as store:
            return store.get_last_update(self._fleet_id)

    def _respond_to_request(self, request: AcceptedTrainRequest, now: float) -> None:
        """Send the round's update if it has been saved. Otherwise start the trainer, once the base model is here."""
        self._next_response_at = now + RESEND_INTERVAL_SECONDS
        self._stop_trainer_at = now + TRAINER_IDLE_TIMEOUT_SECONDS
        update, limit = self._load_last_update(), self._config.privacy
        if update and (update.job, update.round) == (request.job, request.round):
            self._mqtt_client.send(TrainResponse(job=update.job, round=update.round, body=update.payload))
        elif update and (update.job, update.round) > (request.job, request.round):
            self.active_request = None
            rejection = MessageRejectedError(RejectionReason.STALE, f"job {request.job}, round {request.round}")
            self._mqtt_client.record_rejection(rejection)
        elif request.version == self._model_store.version:
            self.trainer.start_task(
                TrainRoundTask(
                    fleet_id=self._fleet_id,
                    job=request.job,
                    round=request.round,
                    settings=request.settings,
                    weights=request.weights,
                    base_model_path=self._model_store.get_model_path(request.version),
                    mu_squared_limit=compute_mu_squared(limit.epsilon, limit.delta),
                )
            )

    def _poll_trainer(self, now: float) -> None:
        if not (result := self.trainer.poll_result()):
            return
        if result.error:
            log.error("training failed: %s", result.error)
            self._next_response_at = now + self._retry_delay_seconds
            self._retry_delay_seconds = min(2 * self._retry_delay_seconds, MAX_RETRY_DELAY_SECONDS)
        elif isinstance(result.task, PersonalizeTask):
            self._on_personalized()
        else:
            self._next_response_at = -math.inf
