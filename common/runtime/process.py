"""The current process: shutdown signals, the invoking user and the parent-death signal."""

import ctypes
import getpass
import os
import signal

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class ShutdownFlag:
    """Becomes true on SIGTERM or SIGINT. Not a `threading.Event`, because a signal handler must not block on a lock."""

    def __init__(self) -> None:
        self._is_requested = False
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self.request_shutdown)

    def request_shutdown(self, *_: object) -> None:
        self._is_requested = True

    def __bool__(self) -> bool:
        return self._is_requested


def get_username() -> str:
    """Return the name of the invoking user, also under sudo, for audit records."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


def set_parent_death_signal(parent_pid: int) -> None:
    """Have the kernel kill this process when the parent thread exits, for whatever reason."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # the parent exited before the prctl call
        os._exit(1)
