"""The round state machine: which clients are selected, which have responded, deadlines and quorum.

It performs no I/O, reads no clock and does not import torch. A `Strategy` interprets the updates.

- A round closes when every selected client has responded, or at its deadline if a quorum has.
- A round with a quorum does not wait for clients that are offline.
- A round without a quorum at its deadline fails the job.
- An update counts once, and only for the open round. A client that missed a round is eligible for later ones.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np

from common.errors import InvalidDataError, OperationFailedError
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate, StateDict, TrainInstruction
from server.federation.phases import JobFailed, Phase, PhaseFinished, PhaseState, RoundOpen


class Strategy(Protocol):
    """The learning algorithm, as the state machine sees it (compare Flower's `Strategy`)."""

    def get_initial_instruction(self) -> TrainInstruction:
        """Return the instruction for round 1."""

    def select_clients(self, round_number: int) -> tuple[str, ...]:
        """Return the clients that train in a round."""

    def validate_update(self, update: ClientUpdate) -> None:
        """Raise InvalidDataError if `update` cannot be aggregated."""

    def aggregate_round(self, instruction: TrainInstruction, updates: Mapping[str, ClientUpdate]) -> TrainInstruction:
        """Apply a round's `updates` and return the next instruction. OperationFailedError fails the job."""


def compute_quorum_size(quorum: float, selected_count: int) -> int:
    """Return the number of updates that a round needs. Rounding discards floating-point error in the product."""
    return max(math.ceil(round(quorum * selected_count, 9)), 1)


class RoundStateMachine(Phase):
    """The training phase of a job."""

    def __init__(self, strategy: Strategy, job: JobConfig, clients: Sequence[str]) -> None:
        self._strategy, self._job, self._clients = strategy, job, clients
        self._round: RoundOpen | None = None
        self.received_updates: dict[str, ClientUpdate] = {}  # of the open round, by client

    def start(self, now: float) -> PhaseState:
        if not self._clients:
            return JobFailed("no gateway trains")
        instruction = self._strategy.get_initial_instruction()
        return self._open_round(instruction, self._strategy.select_clients(1), now)

    def receive_update(self, client: str, update: ClientUpdate, now: float) -> PhaseState | None:
        current = self._round
        if current is None or update.round_number != current.instruction.round_number:
            raise InvalidDataError(f"round {update.round_number} is not open")
        if client not in current.selected_clients:
            raise InvalidDataError(f"{client} is not selected for round {update.round_number}")
        if client in self.received_updates:
            raise InvalidDataError(f"{client} has already responded in round {update.round_number}")
        self._strategy.validate_update(update)
        self.received_updates[client] = update
        if len(self.received_updates) < len(current.selected_clients):
            return None
        return self._close_round(current.instruction, now)

    def check_deadline(self, now: float, offline_clients: Collection[str] = ()) -> PhaseState | None:
        if (current := self._round) is None:
            return None
        quorum_size = compute_quorum_size(self._job.quorum, len(current.selected_clients))
        is_expired = now >= current.deadline
        pending_clients = {*current.selected_clients} - {*self.received_updates, *offline_clients}
        if len(self.received_updates) >= quorum_size and (is_expired or not pending_clients):
            return self._close_round(current.instruction, now)
        if not is_expired:
            return None
        self._round = None
        return JobFailed(
            f"round {current.instruction.round_number} needs {quorum_size} of {len(current.selected_clients)} "
            f"gateways, and {len(self.received_updates)} answered within {self._job.round_timeout_seconds:g} s"
        )

    def state_dict(self) -> StateDict:
        """Return the state at the start of the open round, without the updates received since."""
        assert self._round is not None
        return self._round.instruction.to_arrays() | {"invited": np.isin(self._clients, self._round.selected_clients)}

    def load_state_dict(self, state: StateDict, now: float) -> RoundOpen:
        """Reopen the saved round, with a new deadline."""
        selected_clients = tuple(self._clients[index] for index in np.flatnonzero(state["invited"]).tolist())
        return self._open_round(TrainInstruction.from_arrays(state), selected_clients, now)

    def _open_round(self, instruction: TrainInstruction, selected_clients: tuple[str, ...], now: float) -> RoundOpen:
        self._round = RoundOpen(instruction, selected_clients, now + self._job.round_timeout_seconds)
        self.received_updates = {}
        return self._round

    def _close_round(self, instruction: TrainInstruction, now: float) -> PhaseState:
        updates, self.received_updates, self._round = self.received_updates, {}, None
        try:
            next_instruction = self._strategy.aggregate_round(instruction, updates)
        except OperationFailedError as error:
            return JobFailed(str(error))
        if instruction.round_number == self._job.rounds:
            return PhaseFinished()
        return self._open_round(next_instruction, self._strategy.select_clients(next_instruction.round_number), now)
