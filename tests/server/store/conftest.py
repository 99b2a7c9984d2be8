import pytest

from server.store.incidents import IncidentStore


@pytest.fixture
def store(tmp_path):
    with IncidentStore(tmp_path) as store:
        yield store
