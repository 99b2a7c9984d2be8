"""A service's private state directory: its default location, creation and file ownership."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

EVE_FILE = "eve.json"
MIN_FREE_BYTES = 1 << 20

# The directories in which this process has opened, or is about to open, a store or a lock.
_state_directories: set[Path] = set()


def get_default_state_directory(program: str) -> Path:
    """Return the systemd unit's `StateDirectory=` if it exists, or else the user's XDG state directory."""
    system_directory = Path(f"/var/lib/fedids-{program}")
    if system_directory.is_dir():
        return system_directory
    home = Path("/nonexistent")  # Debian's convention for a user without a home directory
    with suppress(RuntimeError):
        home = Path.home()
    return Path(os.environ.get("XDG_STATE_HOME") or home / ".local/state") / "fedids" / program


def get_default_eve_path(state_directory: Path) -> Path:
    """Return a path in the systemd unit's `LogsDirectory=`, which a log shipper can read, or in `state_directory`."""
    logs_directory = os.environ.get("LOGS_DIRECTORY", "").partition(":")[0]
    return Path(logs_directory or state_directory) / EVE_FILE


def create_state_directory(directory: Path) -> None:
    """Create `directory` with mode 0700 unless it exists, and register it for `chown_to_state_owner`."""
    if not directory.is_dir():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        chown_to_state_owner(directory)
    _state_directories.add(directory.resolve())


def is_disk_full(directory: Path) -> bool:
    return shutil.disk_usage(directory).free < MIN_FREE_BYTES


def chown_to_state_owner(path: Path) -> None:
    """When running as root, give `path` the owner of the enclosing state directory, so that commands work under sudo.

    A state directory is one that was passed to `create_state_directory` or contains an open `Database`. Its mode is
    irrelevant.
    """
    if os.geteuid() != 0:
        return
    parent = path.parent.resolve()
    for directory in parent, *parent.parents:
        if directory in _state_directories and (directory_stat := directory.stat()).st_uid:
            os.lchown(path, directory_stat.st_uid, directory_stat.st_gid)
            return


def create_private_file(path: Path) -> None:
    """Create `path` with mode 0600 unless it exists, and register its parent for `chown_to_state_owner`."""
    _state_directories.add(path.parent.resolve())
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
        chown_to_state_owner(path)


@contextmanager
def open_directory(directory: Path) -> Iterator[int]:
    """Yield a file descriptor of `directory`, for `fsync` or `flock`."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
