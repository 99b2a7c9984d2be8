import pytest

from common.errors import OperationFailedError
from common.runtime.process_group import ProcessGroup


def test_wait_until_returns_while_service_runs(tmp_path):
    with ProcessGroup(tmp_path) as processes:
        processes.start_service("idle", "sleep 60")
        processes.wait_until(iter([False, True]).__next__, "the second poll")
    assert processes.services["idle"].returncode is not None


def test_wait_until_reports_log_of_exited_service(tmp_path):
    with ProcessGroup(tmp_path) as processes:
        processes.start_service("reader", "cat missing.txt")
        with pytest.raises(OperationFailedError, match=r"reader exited with status 1:\n.*missing\.txt"):
            processes.wait_until(lambda: False, "the reader")
