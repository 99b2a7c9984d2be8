"""Detects whether any process has a file open for writing. See "Leases" in fcntl(2)."""

import fcntl
import os
import signal
from pathlib import Path

# These also refuse a lease whenever the server has not delegated the file to this client, so a refusal proves nothing.
_NETWORK_FILE_SYSTEMS = frozenset({"nfs", "nfs4", "cifs", "smb3"})
_MOUNT_TABLE_PATH = Path("/proc/self/mountinfo")


def is_open_for_writing(path: Path) -> bool:
    """Return True if the kernel refuses a read lease on `path` because the file has a writer.

    Return False if that cannot be determined: a lease requires a local file system, and ownership of the file or
    CAP_LEASE.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # A writer that opens the file during the lease raises SIGIO here, which would terminate the process.
        # SIGURG is ignored by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return not _is_network_file_system(os.fstat(descriptor).st_dev)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return False


def _is_network_file_system(device: int) -> bool:
    device_number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split(" ") for line in _MOUNT_TABLE_PATH.read_text(errors="replace").split("\n") if line)
    return any(
        fields[2] == device_number and fields[fields.index("-") + 1] in _NETWORK_FILE_SYSTEMS for fields in mounts
    )
