"""The round state machine, with a stub strategy."""

import subprocess
import sys

import numpy as np
import pytest

from common.errors import InvalidDataError, OperationFailedError
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate, TrainInstruction
from server.federation.phases import JobFailed, PhaseFinished, RoundOpen
from server.federation.round_state import RoundStateMachine

EMPTY = np.zeros(0, np.float32)


class StubStrategy:
    def __init__(self, clients):
        self.clients, self.aggregated_clients, self.error = tuple(clients), [], None

    def get_initial_instruction(self):
        return TrainInstruction(1, EMPTY, 1.0)

    def select_clients(self, round_number):
        return self.clients

    def validate_update(self, update):
        pass

    def aggregate_round(self, instruction, updates):
        if self.error:
            raise self.error
        self.aggregated_clients.append("".join(updates))
        return TrainInstruction(instruction.round_number + 1, EMPTY, 1.0)


def start_rounds(clients):
    strategy = StubStrategy(clients)
    machine = RoundStateMachine(strategy, JobConfig(rounds=2, round_timeout_seconds=10), list(clients))
    machine.start(0)
    return machine, strategy


def make_update(round_number):
    return ClientUpdate(round_number, EMPTY, 1.0, EMPTY, 0.0, EMPTY)


def test_round_closes_when_all_clients_respond():
    machine, strategy = start_rounds("ab")
    assert machine.receive_update("a", make_update(1), 1) is None
    state = machine.receive_update("b", make_update(1), 2)
    assert (state.instruction.round_number, state.deadline) == (2, 12)
    assert strategy.aggregated_clients == ["ab"]


@pytest.mark.parametrize(
    ("now", "offline_clients", "expected_closed"), [(9, "", False), (9, "c", False), (9, "cd", True), (10, "", True)]
)
def test_quorum_waits_for_deadline_unless_other_clients_are_offline(now, offline_clients, expected_closed):
    machine, _ = start_rounds("abcd")
    for client in "ab":
        machine.receive_update(client, make_update(1), 0)
    assert isinstance(machine.check_deadline(now, offline_clients), RoundOpen) == expected_closed


def test_round_without_quorum_fails_at_deadline():
    machine, _ = start_rounds("abcd")
    machine.receive_update("a", make_update(1), 0)
    assert machine.check_deadline(9, "bcd") is None
    assert machine.check_deadline(10) == JobFailed("round 1 needs 2 of 4 gateways, and 1 answered within 10 s")


def test_last_round_finishes_phase():
    machine, _ = start_rounds("a")
    machine.receive_update("a", make_update(1), 0)
    assert machine.receive_update("a", make_update(2), 0) == PhaseFinished()
    with pytest.raises(InvalidDataError, match="not open"):
        machine.receive_update("a", make_update(2), 0)


def test_aggregation_failure_fails_job():
    machine, strategy = start_rounds("a")
    strategy.error = OperationFailedError("diverged")
    assert machine.receive_update("a", make_update(1), 0) == JobFailed("diverged")


def test_job_without_clients_fails_at_start():
    assert RoundStateMachine(StubStrategy(""), JobConfig(), []).start(0) == JobFailed("no gateway trains")


def test_state_machine_does_not_import_torch():
    script = "import sys, server.federation.round_state; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
