import pytest

from common.messaging.credentials import BrokerAddress, Identity
from server.operations.context import SocStores
from server.store.soc import IDENTITY_FILE


@pytest.fixture
def stores(tmp_path):
    Identity.generate_for_soc(BrokerAddress(host="127.0.0.1", port=1)).write(tmp_path / IDENTITY_FILE)
    with SocStores(tmp_path) as soc_stores:
        yield soc_stores
