"""The sequencing of a job's phases."""

import numpy as np
import pytest

from common.errors import InvalidDataError
from common.federation.payloads import ClientUpdate, TrainInstruction
from server.federation.phases import JobFailed, JobFinished, Phase, PhaseFinished, PhaseSequence, RoundOpen

EMPTY = np.zeros(0, np.float32)
UPDATE = ClientUpdate(1, EMPTY, 1.0, EMPTY, 0.0, EMPTY)
ROUND_OPEN = RoundOpen(TrainInstruction(1, EMPTY, 1.0), ("a",), deadline=10)


class LocalPhase(Phase):
    """Returns `initial_state` when started."""

    def __init__(self, initial_state):
        self.initial_state, self.started_at = initial_state, None

    def start(self, now):
        self.started_at = now
        return self.initial_state


class InteractivePhase(LocalPhase):
    """Finishes on its first update, or fails at its deadline."""

    def __init__(self):
        super().__init__(ROUND_OPEN)
        self.responders = []

    def receive_update(self, client, update, now):
        self.responders.append(client)
        return PhaseFinished()

    def check_deadline(self, now, offline_clients=()):
        return JobFailed("timeout") if now >= ROUND_OPEN.deadline else None


def test_phases_start_in_order_and_only_current_phase_receives_updates():
    phases = [LocalPhase(PhaseFinished()), InteractivePhase(), InteractivePhase(), LocalPhase(PhaseFinished())]
    sequence = PhaseSequence(phases, now=0)
    assert [phase.started_at for phase in phases] == [0, 0, None, None]
    assert sequence.check_deadline(1) is None
    assert sequence.receive_update("a", UPDATE, 2) == ROUND_OPEN
    assert sequence.receive_update("b", UPDATE, 3) == sequence.state == JobFinished()
    assert [phase.started_at for phase in phases] == [0, 0, 2, 3]
    assert (phases[1].responders, phases[2].responders) == (["a"], ["b"])


def test_failure_at_start_skips_later_phases():
    later_phase = InteractivePhase()
    assert PhaseSequence([LocalPhase(JobFailed("no data")), later_phase], now=0).state == JobFailed("no data")
    assert later_phase.started_at is None


def test_failed_job_accepts_no_events():
    later_phase = InteractivePhase()
    sequence = PhaseSequence([InteractivePhase(), later_phase], now=0)
    assert sequence.check_deadline(10) == JobFailed("timeout")
    assert sequence.check_deadline(11) is None
    with pytest.raises(InvalidDataError, match="not open"):
        sequence.receive_update("a", UPDATE, 11)
    assert (sequence.state, later_phase.started_at) == (JobFailed("timeout"), None)


def test_resumed_sequence_continues_from_restored_phase():
    first_phase, restored_phase = InteractivePhase(), InteractivePhase()
    sequence = PhaseSequence([first_phase, restored_phase], now=0)
    sequence.resume_phase(restored_phase, ROUND_OPEN)
    assert sequence.receive_update("a", UPDATE, 1) == JobFinished()
    assert (first_phase.responders, restored_phase.responders) == ([], ["a"])
