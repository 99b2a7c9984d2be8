"""Atomic file replacement: after a failure or a crash, a file has either its old or its complete new content."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from common.storage.state_directory import chown_to_state_owner, open_directory

_PROC_FD_DIRECTORY = Path("/proc/self/fd")


def write_atomically(path: Path, content: bytes, sync: bool = True) -> None:
    """Replace the state file `path` with `content`, with mode 0600. A symbolic link is replaced, not followed.

    With `sync`, the content and the directory entry are on disk when this returns.
    """
    with _attribute_errors_to(path, path.parent), _open_replacement(path, is_private=True, sync=sync) as stream:
        stream.write(content)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open an output file that replaces `path` when the `with` block ends without an exception.

    In other respects this acts like `open(path, "wb")`: it follows symbolic links, keeps the mode of an existing file,
    fails on a read-only one, and writes directly to a pipe or a device.
    """
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    with _attribute_errors_to(path, target), _open_replacement(target, is_private=False, sync=False) as stream:
        if target.exists():
            os.close(os.open(target, os.O_WRONLY))  # rename(2) would replace even a read-only file
            os.fchmod(stream.fileno(), stat.S_IMODE(target.stat().st_mode))
        yield stream


@contextmanager
def _open_replacement(target: Path, is_private: bool, sync: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file in the directory of `target`, and rename it to `target` on success."""
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.part")
    mode = 0o600 if is_private else 0o666
    try:
        with _attribute_errors_to(target, temporary_path):
            descriptor, is_anonymous = _create_temporary_file(temporary_path, mode)
            with os.fdopen(descriptor, "wb") as stream:
                yield stream
                stream.flush()
                if is_anonymous:  # `src_dir_fd` makes Python call linkat(2), which follows the link in /proc
                    os.link(_PROC_FD_DIRECTORY / str(descriptor), temporary_path, src_dir_fd=descriptor)
                if is_private:
                    chown_to_state_owner(temporary_path)
                if sync:
                    os.fsync(descriptor)
            temporary_path.replace(target)
    finally:
        with suppress(OSError):  # must not mask the original error
            temporary_path.unlink()
    if sync:
        # A write-only directory cannot be opened.
        with suppress(PermissionError), open_directory(target.parent) as directory_descriptor:
            os.fsync(directory_descriptor)


def _create_temporary_file(path: Path, mode: int) -> tuple[int, bool]:
    """Return a descriptor, and whether the file is anonymous and so has yet to be linked to `path`.

    An anonymous file leaves nothing behind even after SIGKILL, but not every file system supports O_TMPFILE.
    """
    with suppress(OSError):
        if _PROC_FD_DIRECTORY.is_dir():
            return os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, mode), True
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), False


@contextmanager
def _attribute_errors_to(path: Path, alias: Path) -> Iterator[None]:
    """Make an `OSError` that names `alias`, or no file, name `path`. Errors about other files pass unchanged."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or str(alias) in (error.filename, error.filename2)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
