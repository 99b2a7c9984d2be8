"""The queues of capture files, on a real directory with inotify."""

import os

import pytest

from agent.capture.file_queue import SinglePathQueue, SpoolQueue
from agent.store.spool_index import SpoolIndex

TIMEOUT_SECONDS = 60


def write_and_rename(path, text, modified_at=None):
    temporary_path = path.with_name(".new")
    temporary_path.write_text(text)
    if modified_at:
        os.utime(temporary_path, (modified_at, modified_at))
    temporary_path.replace(path)


def read_next_file(files):
    file = files.get_next_file(TIMEOUT_SECONDS)
    files.mark_read([file])
    return file.readable_path.read_text()


def test_single_path_queues_each_replacement(tmp_path):
    write_and_rename(path := tmp_path / "capture.pcap", "0")
    with SinglePathQueue(path) as files:
        queued = [files.get_next_file(TIMEOUT_SECONDS)]
        for index in range(1, 5):
            write_and_rename(path, str(index))
            queued.append(files.get_next_file(TIMEOUT_SECONDS))
        assert [file.readable_path.read_text() for file in queued] == list("01234")


def test_single_path_logs_lost_file(tmp_path, caplog, monkeypatch):
    write_and_rename(path := tmp_path / "capture.pcap", "0")
    files = SinglePathQueue(path)
    start_thread = files._thread.start

    def replace_twice_then_start():
        write_and_rename(path, "1")
        write_and_rename(path, "2")
        start_thread()

    monkeypatch.setattr(files._thread, "start", replace_twice_then_start)
    with files:
        assert [read_next_file(files), read_next_file(files)] == ["0", "2"]
    assert caplog.text.count("a file was skipped") == 1


@pytest.mark.parametrize("is_spool", [True, False], ids=["spool", "single path"])
def test_queue_skips_file_that_is_open_for_writing_at_start(tmp_path, is_spool):
    (spool := tmp_path / "spool").mkdir()
    files = SpoolQueue(spool, lambda: SpoolIndex(tmp_path)) if is_spool else SinglePathQueue(spool / "growing")
    with (spool / "growing").open("w") as growing:
        print("first half,", end="", file=growing, flush=True)
        os.utime(spool / "growing", (1000, 1000))
        with files:
            assert files.pending_count == 0
            growing.write("second half")
            growing.close()
            assert read_next_file(files) == "first half,second half"


def test_spool_yields_complete_files_in_order_and_once_across_restarts(tmp_path):
    (spool := tmp_path / "spool").mkdir()
    for name, modified_at in ("cap10", 3000), ("cap2", 2000), ("cap", 1000):
        write_and_rename(spool / name, name, modified_at)
    (spool / "subdirectory").mkdir()
    with SpoolQueue(spool, lambda: SpoolIndex(tmp_path)) as files, (spool / "growing").open("w") as growing:
        print("first half,", end="", file=growing, flush=True)
        (spool / "upload.part").write_text("incomplete")
        for name in "z", os.fsdecode(b"a\xff"):
            write_and_rename(spool / name, ascii(name))
        assert [read_next_file(files) for _ in range(5)] == ["cap", "cap2", "cap10", "'z'", r"'a\udcff'"]
        growing.write("second half")
        growing.close()
        assert read_next_file(files) == "first half,second half"
        write_and_rename(spool / "interrupted", "interrupted", 4000)
        assert files.get_next_file(TIMEOUT_SECONDS).path.name == "interrupted"
    write_and_rename(spool / "cap", "reused name")
    with SpoolQueue(spool, lambda: SpoolIndex(tmp_path)) as files:
        assert [read_next_file(files) for _ in range(files.pending_count)] == ["interrupted", "reused name"]
        write_and_rename(spool / "last", "last")
        assert read_next_file(files) == "last"
