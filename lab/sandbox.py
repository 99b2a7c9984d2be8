"""Runs one live scenario as process 1 of new process, mount and network namespaces.

When this process ends, however it ends, the kernel removes every program, mount and interface that it made.
"""

import asyncio
import ctypes
import json
import os
import platform
import resource
import signal
import struct
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from lab.network import require_isolation, run_command
from lab.scenario import LabError, Scenario, ScenarioRandom
from lab.scenarios import SCENARIOS
from lab.testbed import LOG_PATH, Testbed

TIMEOUT_SECONDS = 420
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # system call numbers
SLICE_NANOSECONDS = 100_000


def build_command(scenario: Scenario, seed: int, capture: Path) -> list[str]:
    """Return the command that runs `scenario` in a sandbox, which is killed when its parent exits."""
    unshare = "setpriv --pdeathsig KILL unshare --net --mount-proc --pid --fork --kill-child"
    return [*unshare.split(), sys.executable, "-P", "-m", __name__, scenario.name, str(seed), str(capture.resolve())]


async def _run_scenario(scenario: Scenario, seed: int, capture: Path) -> NoReturn:
    try:
        spec = await scenario.script(Testbed(ScenarioRandom(scenario, seed), capture))
    except LabError as error:
        _exit_with_error(str(error))
    print(json.dumps(asdict(spec)), flush=True)
    os._exit(0)


def _request_short_time_slices() -> None:
    """Reduce wake-up latency under load. The CPU share is unchanged, and child processes inherit the setting.

    Linux honors this from 6.12. Without it, a tool that sleeps between packets sends a few hundred per second.
    """
    if syscall_number := SCHED_SETATTR.get(platform.machine()):
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, SLICE_NANOSECONDS, 0, 0)
        ctypes.CDLL(None).syscall(syscall_number, 0, attributes, 0)


def _exit_with_error(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)


def main(name: str, seed: str, capture: str) -> None:
    if os.getpid() != 1:
        _exit_with_error("not in a sandbox: run `python -m lab`")
    require_isolation(links=set())
    signal.signal(signal.SIGALRM, lambda *_: _exit_with_error(f"timed out after {TIMEOUT_SECONDS} s"))
    signal.alarm(TIMEOUT_SECONDS)
    _request_short_time_slices()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for directory in "/run", "/var/log":
        run_command("mount", "--types", "tmpfs", "--options", "mode=755", "lab", directory)
    LOG_PATH.parent.mkdir()
    os.chdir(LOG_PATH.parent)
    asyncio.run(_run_scenario(SCENARIOS[name], int(seed), Path(capture)))


if __name__ == "__main__":
    main(*sys.argv[1:])
