"""Measures the CPU time, wall time and peak memory of subprocesses."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

IDS_AGENT = Path(sys.executable).with_name("ids-agent")
OUTPUT_TAIL_BYTES = 20_000

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Measurement:
    cpu_seconds: float  # user and system, including child processes
    wall_seconds: float
    peak_memory_mb: float  # peak resident set size of the largest process
    output: str  # the last OUTPUT_TAIL_BYTES of stdout and stderr


def list_child_pids(pid: int) -> list[int]:
    child_pids: list[int] = []
    for task_directory in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # the thread has exited
            child_pids += map(int, (task_directory / "children").read_text().split())
    return child_pids


def get_cpu_seconds(pid: int) -> float:
    """Return the CPU time of all threads of the running process `pid`."""
    return time.clock_gettime(~pid << 3 | 2)  # the clock id that clock_getcpuclockid(3) returns


def measure_command(command: Command) -> Measurement:
    """Run `command` in a temporary working directory, which is then deleted. Exit if the command fails."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        start_time = time.perf_counter()
        with subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            _, wait_status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
        log.seek(max(0, log.seek(0, os.SEEK_END) - OUTPUT_TAIL_BYTES))
        output = log.read().decode(errors="replace")
    if wait_status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-2000:]}")
    return Measurement(usage.ru_utime + usage.ru_stime, wall_seconds, usage.ru_maxrss * 1024 / 1e6, output)


def compare_commands(commands: dict[str, Command], run_count: int) -> dict[str, Measurement]:
    """Return each command's median times and maximum memory. Runs are interleaved, so drift affects all equally."""
    runs_by_name: dict[str, list[Measurement]] = {name: [] for name in commands}
    for _ in range(run_count):
        for name, command in commands.items():
            measurement = measure_command(command)
            runs_by_name[name].append(measurement)
            print(f"  {name}: {measurement.cpu_seconds:.2f} s", file=sys.stderr)
    return {
        name: Measurement(
            statistics.median(run.cpu_seconds for run in runs),
            statistics.median(run.wall_seconds for run in runs),
            max(run.peak_memory_mb for run in runs),
            runs[-1].output,
        )
        for name, runs in runs_by_name.items()
    }
