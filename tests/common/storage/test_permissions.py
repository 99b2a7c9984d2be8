"""Ownership and modes, checked with processes that run under unprivileged uids."""

import os
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from common.storage.rotating_file import RotatingFile
from server.operations import enrollment
from server.store.soc import SocStore
from tests.support.requirements import skip_unless

SERVICE_ID, SHIPPER_ID = 61001, 61002


@pytest.fixture
def directory():
    """Not under `tmp_path`, whose parent other users cannot enter."""
    skip_unless(os.geteuid() == 0, "needs root, to switch uids")
    previous_umask = os.umask(0o077)
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, SERVICE_ID, SERVICE_ID)
        Path(name).chmod(0o750)
        yield Path(name)
    os.umask(previous_umask)


def can_read(path, uid):
    return not subprocess.run(
        ["cat", path], user=uid, group=SERVICE_ID, extra_groups=[], capture_output=True
    ).returncode


def test_state_files_written_by_root_are_readable_only_by_directory_owner(directory):
    enrollment.initialize_soc(directory, "127.0.0.1", 8883)
    with SocStore(directory) as store:
        enrollment.renew_certificates(store)
        paths = [path for path in directory.rglob("*") if path.is_file()]
        assert directory / "broker/broker.pem" in paths
        assert [path for path in paths if not can_read(path, SERVICE_ID) or can_read(path, SHIPPER_ID)] == []


def test_bundle_outside_state_directory_stays_owned_by_root(directory, tmp_path):
    directory.chmod(0o700)
    enrollment.initialize_soc(tmp_path, "127.0.0.1", 8883)
    with SocStore(tmp_path) as store:
        enrollment.register_gateway(store, "a", directory / "a.bundle", replace=False)
    assert (directory / "a.bundle").stat().st_uid == 0


def test_log_is_group_readable_before_and_after_rotation(directory):
    os.setegid(SERVICE_ID)
    os.seteuid(SERVICE_ID)
    try:
        log = RotatingFile(directory / "eve.json", max_bytes=1)
        assert log.write([b"a\n"])
        assert log.write([b"b\n"])
    finally:
        os.seteuid(0)
        os.setegid(0)
    assert can_read(directory / "eve.json", SHIPPER_ID)
    assert can_read(directory / "eve.json.1", SHIPPER_ID)


@pytest.mark.parametrize("rotator", ["RotatingFile", "logrotate", "logrotate while stopped"])
def test_rotation_preserves_mode_and_group(directory, rotator):
    path = directory / "eve.json"
    log = RotatingFile(path, max_bytes=1)
    log.write([b"a\n"])
    path.chmod(0o604)
    os.chown(path, -1, SHIPPER_ID)
    if rotator != "RotatingFile":
        path.rename(directory / "eve.json.1")
    if rotator == "logrotate while stopped":
        log = RotatingFile(path)
    log.write([b"b\n"])
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (b"b\n", 0o604, SHIPPER_ID)
