"""Commands and services as child processes, none of which outlives this process, even after SIGKILL."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

from common.errors import OperationFailedError
from common.runtime.polling import wait_until
from common.runtime.process import set_parent_death_signal

PROGRAM_PACKAGES = {"ids-server": "server", "ids-agent": "agent"}
PROCESS_TIMEOUT_SECONDS = 300
_TERMINATION_GRACE_SECONDS = 3
_POLL_INTERVAL_SECONDS = 0.05
_LOG_TAIL_LENGTH = 2000


class ProcessGroup:
    """Child processes that run in `directory`. A `command` is one string, which is split at whitespace."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.services: dict[str, subprocess.Popen[str]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        children = list(self.services.values())
        try:
            for child in children:
                child.terminate()
            for child in children:
                child.wait(timeout=_TERMINATION_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            pass  # a child that is JIT-compiling does not handle SIGTERM in time
        finally:
            for child in children:
                child.kill()
                child.wait()

    def run_command(self, command: str, show_progress: bool = False) -> str:
        """Run `command` and return its standard output. With `show_progress`, its standard error is inherited."""
        stderr = None if show_progress else subprocess.PIPE
        with self._spawn_process(command, stdout=subprocess.PIPE, stderr=stderr) as child:
            try:
                output, error_output = child.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                raise OperationFailedError(f"`{command}` timed out after {PROCESS_TIMEOUT_SECONDS} s") from None
            finally:
                child.kill()
        if child.returncode:
            raise OperationFailedError(f"`{command}` failed" + (f": {error_output.strip()}" if error_output else ""))
        return output

    def start_service(self, name: str, command: str, **environment: str) -> None:
        """Start `command` in the background, with its output appended to NAME.log."""
        with (self.directory / f"{name}.log").open("a") as log_file:
            self.services[name] = self._spawn_process(
                command, stdout=log_file, stderr=log_file, env=os.environ | environment
            )

    def stop_service(self, name: str, signal_number: int) -> int:
        """Send `signal_number` to the service, wait for it to exit, and return its exit status."""
        self.services[name].send_signal(signal_number)
        self.services[name].wait(PROCESS_TIMEOUT_SECONDS)
        return self.services.pop(name).returncode

    def read_log(self, name: str) -> str:
        return (self.directory / f"{name}.log").read_text()

    def wait_until(self, condition: Callable[[], object], description: str) -> None:
        """Poll `condition` until it is true. Fail early if a service exits."""

        def check_condition() -> bool:
            if condition():
                return True
            self._check_services()
            return False

        wait_until(check_condition, description, PROCESS_TIMEOUT_SECONDS, _POLL_INTERVAL_SECONDS)

    def _check_services(self) -> None:
        for name, service in self.services.items():
            if service.poll() is not None:
                log_tail = self.read_log(name)[-_LOG_TAIL_LENGTH:]
                raise OperationFailedError(f"{name} exited with status {service.returncode}:\n{log_tail}")

    def _spawn_process(self, command: str, **options: Any) -> subprocess.Popen[str]:
        program, *arguments = command.split()
        package = PROGRAM_PACKAGES.get(program)
        executable = [sys.executable, "-P", "-m", package] if package else [program]
        return subprocess.Popen(
            [*executable, *arguments],
            cwd=self.directory,
            text=True,
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C signals only this process, which then stops its children
            preexec_fn=partial(set_parent_death_signal, os.getpid()),
            **options,
        )
