"""The trainer: a low-priority child process, and the only process on a gateway that imports torch.

For each line on its standard input, it runs the task in the task file and prints one line: an error message, or nothing
on success. No update passes through the pipe; the service sends only what has been committed to the flow store.
"""

import math
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, TypeAdapter

from agent.store.labeled_flows import FlowStore, TrainingRequest
from common.errors import FedidsError, format_error
from common.federation.job_config import JobConfig
from common.model.artifact import Model
from common.runtime.process import set_parent_death_signal
from common.storage.atomic_write import write_atomically

NICENESS = 10
TASK_FILENAME = "task.json"
MIN_PADDED_DURATION_SECONDS = 0.5
DURATION_PADDING_FACTOR = 10  # a multiple of training time; reading and charging a flow take up to 4 times as long


class _Task(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    fleet_id: str
    job: int
    settings: JobConfig
    base_model_path: Path  # the SOC's model that the job started from


class TrainRoundTask(_Task):
    """Saves the round's update in the flow store. Its duration is padded, so as not to reveal which flows it used."""

    round: int
    weights: bytes
    mu_squared_limit: float  # the `privacy` setting, as μ²

    def run(
        self,
        store: FlowStore,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        from common.learning.client_update import measure_seconds_per_row, train_serialized_round

        model, job = Model.load(self.base_model_path), self.settings
        classes, remaining_rounds = job.get_output_classes(model), job.rounds - self.round
        request = TrainingRequest(
            self.fleet_id, self.job, self.round, job.row_mu_squared, remaining_rounds, classes, model.columns
        )
        seconds_per_row = measure_seconds_per_row(model, job, self.weights)
        started_at = clock()
        stored_flow_count = sum(usage.flow_count for usage in store.get_budget_usage(self.mu_squared_limit))
        row_bound = 2 ** stored_flow_count.bit_length()  # the next power of two
        padded_duration = max(DURATION_PADDING_FACTOR * seconds_per_row * row_bound, MIN_PADDED_DURATION_SECONDS)
        train = partial(train_serialized_round, model, job, self.weights)
        store.train_and_charge(request, self.mu_squared_limit, train)
        overrun_ratio = max((clock() - started_at) / padded_duration, 1)  # above 1 only on an overloaded machine
        padded_duration *= 2 ** math.ceil(math.log2(overrun_ratio))
        sleep(max(started_at + padded_duration - clock(), 0))


class PersonalizeTask(_Task):
    """Writes the personalized form of a job's model, if this gateway participated. It never leaves the gateway."""

    global_model_path: Path
    output_path: Path

    def run(self, store: FlowStore) -> None:
        update = store.get_last_update(self.fleet_id)
        if update and update.job == self.job:
            from common.learning.client_update import build_personalized_model

            base_model, global_model = Model.load(self.base_model_path), Model.load(self.global_model_path)
            model = build_personalized_model(base_model, self.settings, global_model, update.client_state)
            write_atomically(self.output_path, model.to_bytes())


TrainerTask = TrainRoundTask | PersonalizeTask


class TaskResult(NamedTuple):
    task: TrainerTask
    error: str | None


class TrainerProcess:
    """The service's handle on the child process, which starts with the first task and is reused for later ones."""

    def __init__(self, state_directory: Path) -> None:
        self.task: TrainerTask | None = None  # in progress
        self._state_directory = state_directory
        self._child: subprocess.Popen[bytes] | None = None

    def start_task(self, task: TrainerTask) -> None:
        """Start `task`, aborting any task in progress."""
        if self.task or (self._child and self._child.poll() is not None):
            self.stop()
        write_atomically(self._state_directory / TASK_FILENAME, task.model_dump_json().encode(), sync=False)
        if self._child is None:
            command = [sys.executable, "-P", "-m", __name__, str(self._state_directory), str(os.getpid())]
            self._child = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
            )
        assert self._child.stdin
        with suppress(BrokenPipeError):  # `poll_result` reports the child's exit
            self._child.stdin.write(b"\n")
        self.task = task

    def poll_result(self) -> TaskResult | None:
        """Return the result of the task in progress, or None if it has not finished."""
        assert self.task
        assert self._child
        assert self._child.stdout
        if not select.select([self._child.stdout], [], [], 0)[0]:
            return None
        task, self.task = self.task, None
        line = self._child.stdout.readline()
        if not line:
            return TaskResult(task, f"the trainer exited with status {self._child.wait()}")
        return TaskResult(task, line.decode().strip() or None)

    def stop(self) -> None:
        """Kill the child. This is safe at any time, because a round is one transaction."""
        if self._child:
            with self._child:
                self._child.kill()
        self._child = self.task = None


def _run_tasks(state_directory: Path, parent_pid: int) -> None:
    set_parent_death_signal(parent_pid)
    os.nice(NICENESS)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    task_adapter: TypeAdapter[TrainerTask] = TypeAdapter(TrainerTask)
    for _ in sys.stdin.buffer:
        try:
            with FlowStore(state_directory) as store:
                task_adapter.validate_json((state_directory / TASK_FILENAME).read_bytes()).run(store)
        except (FedidsError, OSError) as error:
            print(" ".join(format_error(error).split()), flush=True)
        else:
            print(flush=True)


if __name__ == "__main__":
    _run_tasks(Path(sys.argv[1]), int(sys.argv[2]))
