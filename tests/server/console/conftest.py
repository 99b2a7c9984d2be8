import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from common.messaging.credentials import BrokerAddress, Identity
from common.model.artifact import Model
from server.console.app import build_server
from server.console.supervisor import ListenConfig
from server.operations.model_registry import compute_validation_report
from server.store.accounts import AccountStore, CredentialType
from server.store.incidents import IncidentStore
from server.store.soc import IDENTITY_FILE, SocStore
from tests.support.http_client import HttpClient


@contextmanager
def run_console_thread(state_directory):
    server = build_server(state_directory, tls_context=None)
    with ListenConfig(port=0).create_listener() as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield ListenConfig().format_url(listener.getsockname()[1])
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def soc(tmp_path_factory):
    """A console over a SOC's stores, without a broker or coordinator. The tests of one module share it."""
    state_directory = tmp_path_factory.mktemp("soc")
    Identity.generate_for_soc(BrokerAddress(host="127.0.0.1", port=1)).write(state_directory / IDENTITY_FILE)
    with (
        SocStore(state_directory) as store,
        IncidentStore(state_directory) as incidents,
        AccountStore(state_directory) as accounts,
    ):
        model = Model.load()
        store.add_model(model, compute_validation_report(model), "operator")
        accounts.add_initial_user()
        with run_console_thread(state_directory) as url:
            admin_client = HttpClient(url)
            admin_client.get(f"/login?link={accounts.issue_credential(CredentialType.LOGIN_TOKEN, 'admin')}")
            api_client = HttpClient(url, Authorization=f"Bearer {accounts.add_token('script')}")
            yield SimpleNamespace(
                state_directory=state_directory,
                url=url,
                store=store,
                incidents=incidents,
                accounts=accounts,
                admin_client=admin_client,
                api_client=api_client,
            )
