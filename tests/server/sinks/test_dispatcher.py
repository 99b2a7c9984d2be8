from unittest.mock import Mock

from server.sinks import dispatcher
from server.sinks.dispatcher import SinkDispatcher
from server.sinks.eve_log import EveLogSink
from server.sinks.webhook import WebhookSink
from server.store.cursors import CursorKey


def test_one_dispatch_delivers_whole_backlog(tmp_path, store, monkeypatch):
    monkeypatch.setattr(EveLogSink, "batch_size", 1)
    SinkDispatcher(store, EveLogSink(tmp_path / "eve.json", store)).dispatch_if_scheduled()
    assert len((tmp_path / "eve.json").read_text().splitlines()) == store.get_cursor(EveLogSink.cursor_key) == 3


def create_mock_sink():
    sink = Mock(display_name="test sink", batch_size=10, max_backoff_seconds=4)
    sink.cursor_key = CursorKey.WEBHOOK
    return sink


def test_cursor_is_stored_under_key_and_not_display_name(store):
    assert (EveLogSink.cursor_key, WebhookSink.cursor_key) == ("EVE log", "webhook")  # as stored by 0.1.0
    sink = create_mock_sink()
    SinkDispatcher(store, sink).dispatch_pending()
    assert (store.get_cursor("webhook"), store.get_cursor("test sink")) == (3, None)


def test_dispatcher_doubles_delay_up_to_max_backoff(store, monkeypatch):
    monkeypatch.setattr(dispatcher, "POLL_INTERVAL_SECONDS", 0.5)
    sink, clock, attempt_times = create_mock_sink(), Mock(), []
    sink.deliver_events = lambda _: attempt_times.append(clock())  # returns None, a failure
    sink_dispatcher = SinkDispatcher(store, sink, clock)
    for now in range(12):
        clock.return_value = now
        sink_dispatcher.dispatch_if_scheduled()
    assert attempt_times == [0, 1, 3, 7, 11]
    assert store.get_cursor(sink.cursor_key) is None
