"""Runs one job at the SOC: connects a `FederatedJob` to the store and to messages. This module imports torch.

Each state is committed to the store before it is published. The result is validated and released in the transaction
that records the last round, so neither a crash nor a cancellation can separate them.
"""

import time
from collections.abc import Callable

from common.errors import FedidsError
from common.federation.payloads import ClientUpdate
from common.learning.adapter import Adapter
from common.messaging.envelope import MessageRejectedError, RejectionReason
from common.messaging.messages import TrainRequest, TrainResponse
from common.model.artifact import Model
from server.federation.job import FederatedJob
from server.federation.phases import JobFailed, RoundOpen, SequenceState
from server.federation.round_state import compute_quorum_size
from server.operations.model_registry import compute_validation_report, validate_release
from server.store.gateways import GatewayRecord
from server.store.jobs import JobRecord, JobState, RoundRecord
from server.store.soc import SocStore

_MAX_LISTED_GATEWAYS = 10


class JobRunner:
    """Starts the job in `record`, or resumes it from its checkpoint.

    `train_request` is the message for the open round, or None once the job has ended.
    """

    def __init__(self, store: SocStore, record: JobRecord, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self.record, self._clock = store, record, clock
        model_bytes = store.read_model_file(record.base_version)
        self._initial_model = Model.from_bytes(model_bytes, f"model version {record.base_version}")
        adapter = Adapter.from_model(self._initial_model, record.settings)
        self._job = FederatedJob(adapter, record.settings, record.gateway_names, clock())
        if checkpoint := store.load_checkpoint(record.job_id):
            self._job.restore_checkpoint(checkpoint, clock())
        self.train_request: TrainRequest | None = None
        self._responders: set[str] = set()  # gateways whose update for the open round was accepted
        self._commit_state(self._job.state)

    def handle_train_response(self, sender: str, response: TrainResponse) -> None:
        """Pass an update to the job. Raises MessageRejectedError if it is stale, a duplicate or malformed."""
        description = f"an update of {sender} for job {response.job}, round {response.round}"
        request = self.train_request
        if not request or (response.job, response.round) != (request.job, request.round):
            raise MessageRejectedError(RejectionReason.STALE, description)
        if sender in self._job.rounds.received_updates:
            raise MessageRejectedError(RejectionReason.DUPLICATE, description)
        try:
            state = self._job.receive_update(sender, ClientUpdate.from_bytes(response.body), self._clock())
        except FedidsError as error:
            raise MessageRejectedError(RejectionReason.MALFORMED, f"{description}: {error}") from None
        self._responders.add(sender)
        self._commit_state(state)

    def handle_tick(self, gateways: list[GatewayRecord]) -> None:
        """Check the round's deadline. The round does not wait for `gateways` that are offline or revoked."""
        state = self._job.state
        assert isinstance(state, RoundOpen)
        revoked = {gateway.name for gateway in gateways if gateway.is_revoked} - self._responders
        quorum_size = compute_quorum_size(self.record.settings.quorum, len(state.selected_clients))
        if len({*state.selected_clients} - revoked) < quorum_size:
            self._commit_state(JobFailed("so many of its gateways were revoked that it has no quorum"))
        else:
            offline = {gateway.name for gateway in gateways if not gateway.is_online or gateway.has_duplicate}
            self._commit_state(self._job.check_deadline(self._clock(), offline))

    def _commit_state(self, state: SequenceState | None) -> None:
        if state is None:
            return
        store, job_id, train_request = self._store, self.record.job_id, None
        with store.transaction():
            if store.get_job(job_id).state != JobState.RUNNING:  # canceled by another process
                pass
            elif isinstance(state, JobFailed):
                store.end_job(job_id, JobState.FAILED, state.reason)
            else:
                self._record_closed_round()
                if isinstance(state, RoundOpen):
                    store.save_checkpoint(job_id, self._job.serialize_checkpoint())
                    store.record_announcement(job_id, state.instruction.round_number, state.selected_clients)
                    train_request = self._build_train_request(state)
                else:
                    self._release_model()
        self.train_request, self._responders = train_request, set()

    def _build_train_request(self, state: RoundOpen) -> TrainRequest:
        return TrainRequest(
            job=self.record.job_id,
            round=state.instruction.round_number,
            version=self.record.base_version,
            settings=self.record.settings,
            gateways=state.selected_clients,
            body=state.instruction.to_bytes(),
        )

    def _record_closed_round(self) -> None:
        """Store the responders of the round that has just closed, if any, and the accuracy on public rows."""
        if not self.train_request:
            return
        adapter = self._job.adapter
        labels = adapter.public_batch.labels
        predictions = adapter.compute_logits(self._job.strategy.averaged_weights, adapter.public_batch).argmax(1)
        is_correct = (predictions == labels).float()
        benign_accuracy, attack_accuracy = (
            is_correct[mask].mean().item() if mask.any() else None for mask in (labels == 0, labels > 0)
        )
        self._store.add_round(
            self.record.job_id,
            RoundRecord(
                self.train_request.round, time.time(), benign_accuracy, attack_accuracy, sorted(self._responders)
            ),
        )

    def _release_model(self) -> None:
        """End the job: release its model if that passes validation, and fail otherwise."""
        store, record = self._store, self.record
        model = self._job.build_result_model(self._initial_model)
        validation_report = compute_validation_report(model, self._initial_model)
        try:
            validate_release(store, model, "its model", self._initial_model)
        except FedidsError as error:
            store.end_job(record.job_id, JobState.FAILED, str(error), validation_report)
            return
        version = store.add_model(model, validation_report, record.created_by, job_id=record.job_id)
        message = f"released model version {version}"
        if excluded := self._job.strategy.excluded_clients[:_MAX_LISTED_GATEWAYS]:
            message += f", ignoring updates that failed screening from {', '.join(excluded)}"
        store.end_job(record.job_id, JobState.DONE, message, validation_report)
