"""A job is a sequence of phases, of which the training rounds are one.

- A phase starts when the previous one finishes. The job finishes with its last phase.
- Events go to the current phase only.
- A phase that fails ends the job, and no later phase starts.

To add a phase, subclass `Phase` and add an instance to the list in `FederatedJob`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from common.errors import InvalidDataError
from common.federation.payloads import ClientUpdate, TrainInstruction


@dataclass(frozen=True)
class RoundOpen:
    """The caller must send `instruction` to `selected_clients`, and pass their updates back."""

    instruction: TrainInstruction
    selected_clients: tuple[str, ...]
    deadline: float  # seconds, on the clock of the `now` arguments


@dataclass(frozen=True)
class PhaseFinished:
    """The next phase can start."""


@dataclass(frozen=True)
class JobFinished:
    """Every phase has finished."""


@dataclass(frozen=True)
class JobFailed:
    reason: str


PhaseState = RoundOpen | PhaseFinished | JobFailed
SequenceState = RoundOpen | JobFinished | JobFailed


class Phase(ABC):
    """One step of a job. A phase that needs nothing from clients implements only `start`.

    Each event handler returns the new state, or None if the state is unchanged.
    """

    @abstractmethod
    def start(self, now: float) -> PhaseState:
        """Begin the phase and return its first state."""

    def receive_update(self, client: str, update: ClientUpdate, now: float) -> PhaseState | None:
        """Handle an update. A rejected update raises InvalidDataError and changes nothing."""
        raise InvalidDataError(f"round {update.round_number} is not open")

    def check_deadline(self, now: float, offline_clients: Collection[str] = ()) -> PhaseState | None:
        """Handle the passage of time. `offline_clients` are not expected to respond."""
        return None


class PhaseSequence:
    """Runs `phases` in order, starting at `now`. Its event handlers return the new `state`, or None if unchanged."""

    def __init__(self, phases: Sequence[Phase], now: float) -> None:
        self._phases, self._index = phases, 0
        self.state: SequenceState
        self._transition(phases[0].start(now), now)

    def receive_update(self, client: str, update: ClientUpdate, now: float) -> SequenceState | None:
        if not isinstance(self.state, RoundOpen):
            raise InvalidDataError(f"round {update.round_number} is not open")
        return self._transition(self._phases[self._index].receive_update(client, update, now), now)

    def check_deadline(self, now: float, offline_clients: Collection[str] = ()) -> SequenceState | None:
        if not isinstance(self.state, RoundOpen):
            return None
        return self._transition(self._phases[self._index].check_deadline(now, offline_clients), now)

    def resume_phase(self, phase: Phase, state: RoundOpen) -> None:
        """Continue from `phase`, which has been restored to `state` from a checkpoint."""
        self._index, self.state = self._phases.index(phase), state

    def _transition(self, state: PhaseState | None, now: float) -> SequenceState | None:
        if state is None:
            return None
        while isinstance(state, PhaseFinished) and self._index + 1 < len(self._phases):
            self._index += 1
            state = self._phases[self._index].start(now)
        self.state = JobFinished() if isinstance(state, PhaseFinished) else state
        return self.state
