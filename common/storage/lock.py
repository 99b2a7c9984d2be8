"""The lock that restricts a state directory to one running service."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.errors import ConflictError
from common.storage.state_directory import create_private_file, create_state_directory

_LOCK_FILENAME = "lock"
_FLOCK_STRUCT = struct.Struct("hhqqi0q")  # struct flock
_EXCLUSIVE_LOCK = _FLOCK_STRUCT.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)  # over the entire file


@contextmanager
def lock_state_directory(state_directory: Path) -> Iterator[None]:
    """Create and lock `state_directory`. The kernel releases the lock when the process exits, even on SIGKILL."""
    create_state_directory(state_directory)
    create_private_file(state_directory / _LOCK_FILENAME)
    with (state_directory / _LOCK_FILENAME).open("r+") as lock_file:
        try:
            fcntl.fcntl(lock_file, fcntl.F_OFD_SETLK, _EXCLUSIVE_LOCK)
        except (BlockingIOError, PermissionError):
            raise ConflictError(
                f"{state_directory}: a running service uses this state directory; stop it, or pass --state-dir"
            ) from None
        yield


def is_service_running(state_directory: Path) -> bool:
    """Return whether `state_directory` is locked, without acquiring the lock."""
    try:
        with (state_directory / _LOCK_FILENAME).open() as lock_file:
            return _FLOCK_STRUCT.unpack(fcntl.fcntl(lock_file, fcntl.F_OFD_GETLK, _EXCLUSIVE_LOCK))[0] != fcntl.F_UNLCK
    except FileNotFoundError:
        return False
