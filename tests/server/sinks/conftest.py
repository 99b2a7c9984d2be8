import pytest

from common.runtime.polling import wait_until
from server.sinks import dispatcher
from server.sinks.dispatcher import run_dispatcher_thread
from server.store.incidents import IncidentStore
from tests.support.incident_factory import make_incident_report


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "POLL_INTERVAL_SECONDS", 0.002)
    with IncidentStore(tmp_path) as store:
        for serial in (1, 2, 3):
            store.add_report("a", make_incident_report(serial, evidence="two\nlines"))
        yield store


@pytest.fixture
def deliver_all_events(tmp_path, store):
    def deliver_to_sink(sink):
        with run_dispatcher_thread(tmp_path, sink):
            wait_until(lambda: store.get_cursor(sink.cursor_key) == store.get_last_event_sequence())

    return deliver_to_sink
