import pytest

from agent.store.labeled_flows import FlowStore


@pytest.fixture
def flow_store(tmp_path):
    with FlowStore(tmp_path) as store:
        yield store
