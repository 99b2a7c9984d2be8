import errno
import os
import stat
from pathlib import Path

import pytest

from common.storage import atomic_write
from common.storage.atomic_write import open_atomic, write_atomically


@pytest.fixture(params=["anonymous temporary file", "named temporary file"])
def path(request, tmp_path, monkeypatch):
    """An existing file with mode 0640, with and without support for O_TMPFILE."""
    if request.param == "named temporary file":
        monkeypatch.setattr(atomic_write, "_PROC_FD_DIRECTORY", tmp_path / "missing")
    (tmp_path / "file").write_bytes(b"old")
    (tmp_path / "file").chmod(0o640)
    return tmp_path / "file"


def read_directory(directory):
    return {path.name: (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) for path in directory.iterdir()}


def write_with_open_atomic(path, content):
    with open_atomic(path) as stream:
        stream.write(content)


def test_write_atomically_replaces_file_with_private_one(path):
    write_atomically(path, b"new")
    assert read_directory(path.parent) == {"file": (b"new", 0o600)}


def test_write_atomically_does_not_follow_symlink(path):
    path.with_name("link").symlink_to(path)
    write_atomically(path.with_name("link"), b"new")
    assert read_directory(path.parent) == {"file": (b"old", 0o640), "link": (b"new", 0o600)}


@pytest.mark.parametrize(("sync", "expected"), [(True, [("file", b"old"), ("directory", b"new")]), (False, [])])
def test_write_atomically_syncs_file_before_rename_and_directory_after(path, monkeypatch, sync, expected):
    calls = []

    def record_fsync(descriptor):
        calls.append(("directory" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file", path.read_bytes()))

    monkeypatch.setattr(os, "fsync", record_fsync)
    write_atomically(path, b"new", sync)
    assert calls == expected


def test_open_atomic_follows_symlink_and_keeps_mode(path):
    path.with_name("link").symlink_to(path)
    with open_atomic(path.with_name("link")) as stream:
        stream.write(b"new")
        stream.flush()
        assert path.read_bytes() == b"old"
    assert read_directory(path.parent) == {"file": (b"new", 0o640), "link": (b"new", 0o640)}


@pytest.mark.parametrize("filename", [None, "input.pcap"])
def test_open_atomic_keeps_old_file_on_error_and_names_failed_file(path, filename):
    with pytest.raises(OSError, match="I/O error") as exception_info, open_atomic(path):
        raise OSError(errno.EIO, "I/O error", filename)
    assert exception_info.value.filename == (filename or str(path))
    assert read_directory(path.parent) == {"file": (b"old", 0o640)}


def test_open_atomic_writes_directly_to_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as reader, os.fdopen(write_descriptor, "wb"):
        write_with_open_atomic(Path(f"/proc/self/fd/{write_descriptor}"), b"new")
        assert reader.read(3) == b"new"


@pytest.mark.parametrize("write", [write_atomically, write_with_open_atomic])
def test_error_names_destination_instead_of_temporary_file(tmp_path, write):
    with pytest.raises(FileNotFoundError) as exception_info:
        write(tmp_path / "missing/file", b"new")
    assert exception_info.value.filename == str(tmp_path / "missing/file")
