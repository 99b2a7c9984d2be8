import pytest

from common.errors import OperationFailedError
from common.runtime.polling import wait_until


def test_wait_until_returns_first_true_result():
    assert wait_until(iter([None, 0, "ready"]).__next__, interval_seconds=0) == "ready"


def test_wait_until_names_condition_on_timeout():
    with pytest.raises(OperationFailedError, match="timed out after 0 s waiting for the broker"):
        wait_until(lambda: False, "the broker", timeout_seconds=0)
