"""Fixtures and settings that all tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.requirements import skip_unless

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def data():
    """The directory of the public datasets, which are not in the repository."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    skip_unless(directory.is_dir(), "needs the public data in ../shared/data")
    return directory


def _create_program_runner(name):
    """Return a function that runs the installed program `name`, and returns its `CompletedProcess`."""

    def run_program(*arguments, timeout=300, text=True, **options):
        command = [Path(sys.executable).with_name(name), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=text, timeout=timeout, **options)

    return run_program


@pytest.fixture(scope="session")
def ids_agent():
    return _create_program_runner("ids-agent")


@pytest.fixture(scope="session")
def ids_server():
    return _create_program_runner("ids-server")
