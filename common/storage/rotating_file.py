"""A line-oriented log file with size-based rotation."""

import logging
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from common.storage.state_directory import chown_to_state_owner

log = logging.getLogger(__name__)

MAX_LOG_FILE_BYTES = 100_000_000
_DEFAULT_MODE = 0o640
_TAIL_SIZE_BYTES = 1 << 16  # several times the maximum line length


def read_last_line(path: Path) -> bytes:
    """Return the last complete line, or b"" if there is none. The file is not modified."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return _read_tail(file)[0]


def _read_tail(file: BinaryIO) -> tuple[bytes, bytes]:
    """Return the last complete line and the unterminated line after it. Each is b"" if there is none."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_SIZE_BYTES))
    lines = file.readlines()
    incomplete_line = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
    return (lines[-1] if lines else b""), incomplete_line


class RotatingFile:
    """An append-only file that is renamed to NAME.1 at `max_bytes`, replacing the previous NAME.1.

    It is reopened for each write, so logrotate may also rename it at any time. Each new file starts with `header`, and
    inherits the mode and group of its predecessor. The first file is group-readable regardless of the umask.
    """

    def __init__(self, path: Path, header: bytes = b"", max_bytes: int = MAX_LOG_FILE_BYTES) -> None:
        self.path, self._header, self._max_bytes = path, header, max_bytes
        self.is_failing = False
        self._previous_stat: os.stat_result | None = None
        with suppress(OSError):
            self._previous_stat = Path(f"{path}.1").stat()
        # Raise for an invalid path now, instead of logging an error at the first write.
        os.close(self._open_for_append())
        self.write([])

    def write(self, chunks: Iterable[bytes | memoryview], sync: bool = False) -> bool:
        """Append all of `chunks` or, as on a full disk, nothing. Return whether the write succeeded.

        Only the first of consecutive failures is logged. With `sync`, the data is on disk when this returns.
        """
        try:
            self._append_chunks(chunks, sync)
        except OSError as error:
            if not self.is_failing:
                log.error("cannot write to %s: %s", self.path, error.strerror)
            self.is_failing = True
        else:
            self.is_failing = False
        return not self.is_failing

    def recover_last_line(self) -> bytes:
        """Remove a final line that a crash left incomplete, and return the last complete line, or b"" if none."""
        if not self.path.is_file():
            return b""
        with self.path.open("r+b") as file:
            last_line, incomplete_line = _read_tail(file)
            if incomplete_line:
                file.truncate(file.tell() - len(incomplete_line))
        return last_line

    def _open_for_append(self) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            descriptor = os.open(self.path, flags | os.O_EXCL, 0o600)
        except FileExistsError:
            descriptor = os.open(self.path, flags, _DEFAULT_MODE)
        else:
            self._inherit_permissions(descriptor)
        self._previous_stat = os.fstat(descriptor)
        return descriptor

    def _inherit_permissions(self, descriptor: int) -> None:
        previous_stat = self._previous_stat
        with suppress(FileNotFoundError):  # a chmod or chgrp since the last write is visible only on the rotated file
            rotated_stat = Path(f"{self.path}.1").stat()
            if previous_stat and os.path.samestat(previous_stat, rotated_stat):
                previous_stat = rotated_stat
        try:
            chown_to_state_owner(self.path)
            os.fchmod(descriptor, stat.S_IMODE(previous_stat.st_mode) if previous_stat else _DEFAULT_MODE)
            if previous_stat and os.geteuid() == 0:
                os.fchown(descriptor, previous_stat.st_uid, previous_stat.st_gid)
            elif previous_stat and previous_stat.st_gid != os.fstat(descriptor).st_gid:
                os.fchown(descriptor, -1, previous_stat.st_gid)
        except OSError as error:
            log.warning("cannot set the mode and group of %s: %s", self.path, error.strerror)

    def _append_chunks(self, chunks: Iterable[bytes | memoryview], sync: bool) -> None:
        if self.path.is_file() and self.path.stat().st_size >= self._max_bytes:
            self._previous_stat = self.path.stat()
            self.path.replace(f"{self.path}.1")
        descriptor = self._open_for_append()
        original_size = os.fstat(descriptor).st_size
        try:
            with os.fdopen(descriptor, "ab", closefd=False) as file:
                file.write(b"" if original_size else self._header)
                file.writelines(chunks)
            if sync and stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.fdatasync(descriptor)
        except OSError:
            if os.fstat(descriptor).st_size > original_size:
                os.ftruncate(descriptor, original_size)
            raise
        finally:
            os.close(descriptor)
