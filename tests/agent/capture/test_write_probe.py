"""The lease probe for files that are open for writing."""

import fcntl
import os
import signal
from contextlib import suppress

import pytest

from agent.capture.write_probe import is_open_for_writing


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "capture.pcap").touch()
    return path


def test_probe_detects_writer_but_not_reader(path):
    with path.open("a"):
        assert is_open_for_writing(path)
    with path.open():
        assert not is_open_for_writing(path)
    assert not is_open_for_writing(path.with_name("absent"))


def test_writer_that_breaks_lease_raises_no_sigio(path, monkeypatch):
    call_fcntl, received_signals = fcntl.fcntl, []

    def open_during_lease(descriptor, command, argument):
        call_fcntl(descriptor, command, argument)
        if (command, argument) == (fcntl.F_SETLEASE, fcntl.F_RDLCK):
            with suppress(BlockingIOError):
                os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))

    monkeypatch.setattr(fcntl, "fcntl", open_during_lease)
    previous_handler = signal.signal(signal.SIGIO, lambda number, _: received_signals.append(number))
    try:
        is_open_for_writing(path)
    finally:
        signal.signal(signal.SIGIO, previous_handler)
    assert received_signals == []


def test_refused_lease_on_nfs_is_not_taken_for_writer(path, monkeypatch):
    device, mount_table = path.stat().st_dev, path.with_name("mountinfo")
    mount_table.write_text(f"36 25 {os.major(device)}:{os.minor(device)} / /spool rw shared:1 - nfs4 host:/spool rw\n")
    monkeypatch.setattr("agent.capture.write_probe._MOUNT_TABLE_PATH", mount_table)
    with path.open("a"):
        assert not is_open_for_writing(path)
