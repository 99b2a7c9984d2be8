"""Polling, for conditions that have no event to wait on."""

import time
from collections.abc import Callable
from typing import TypeVar

from common.errors import OperationFailedError

Result = TypeVar("Result")


def wait_until(
    condition: Callable[[], Result],
    description: str = "a condition",
    timeout_seconds: float = 60,
    interval_seconds: float = 0.01,
) -> Result:
    """Call `condition` until its result is true, and return that result. `description` names it in the error."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise OperationFailedError(f"timed out after {timeout_seconds:g} s waiting for {description}")
        time.sleep(interval_seconds)
    return result
