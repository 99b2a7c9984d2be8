"""Skip conditions for tests that need data, privileges or external programs."""

import os

import pytest


def skip_unless(condition, reason):
    """Skip the test if `condition` is false. In CI, which must meet every requirement, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
