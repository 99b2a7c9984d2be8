import errno

from common.storage.rotating_file import RotatingFile


def test_rotation_keeps_one_backup_and_repeats_header(tmp_path):
    log = RotatingFile(tmp_path / "log", b"H", max_bytes=3)
    for line in b"abcde":
        log.write([bytes([line])])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"log.1": b"Hcd", "log": b"He"}


def test_write_recreates_externally_rotated_file(tmp_path):
    log = RotatingFile(tmp_path / "log")
    log.write([b"one"])
    log.path.rename(tmp_path / "rotated")
    log.write([b"two"])
    assert ((tmp_path / "rotated").read_bytes(), log.path.read_bytes()) == (b"one", b"two")


def test_failed_write_is_rolled_back_and_logged_once(tmp_path, caplog):
    def fill_disk():
        yield bytes(100_000)
        raise OSError(errno.ENOSPC, "No space left on device")

    log = RotatingFile(tmp_path / "log")
    assert [log.write(chunks) for chunks in ([b"one"], fill_disk(), fill_disk(), [b"two"])] == [
        True,
        False,
        False,
        True,
    ]
    assert log.path.read_bytes() == b"onetwo"
    assert caplog.messages == [f"cannot write to {log.path}: No space left on device"]
