import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from common.errors import ConfigError
from server.sinks.webhook import WebhookSink
from tests.support.incident_factory import make_incident_report


@pytest.fixture
def receiver(monkeypatch):
    """An HTTP server that responds with each of its `statuses`, and then with 200. None closes the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append((json.loads(self.rfile.read(int(self.headers["content-length"]))), self.headers))
            if status := server.statuses.pop(0) if server.statuses else 200:
                self.send_response_only(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.statuses = [], []
        server.url = f"http://ana:pass%20word@127.0.0.1:{server.server_port}/secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_webhook_retries_in_order_and_does_not_log_url(store, deliver_all_events, receiver, caplog):
    receiver.statuses = [503, None, 302, 401, 200, 429]
    deliver_all_events(WebhookSink(receiver.url))
    store.add_report("b", make_incident_report(4))
    deliver_all_events(WebhookSink(receiver.url))
    assert [line["sequence"] for line, _ in receiver.requests] == [1, 1, 1, 1, 1, 2, 2, 3, 4]
    _, headers = receiver.requests[0]
    assert headers["authorization"] == "Basic YW5hOnBhc3Mgd29yZA=="
    assert headers["idempotency-key"] == "a/0000000000000001/closed"
    assert "status 503" in caplog.text
    assert not [text for text in ("secret", "ana") if text in caplog.text]


def test_webhook_skips_event_that_receiver_rejects(deliver_all_events, receiver, caplog):
    receiver.statuses = [400] * 3
    deliver_all_events(WebhookSink(receiver.url))
    assert [line["sequence"] for line, _ in receiver.requests] == [1, 1, 1, 2, 3]
    assert "rejected event 1 with 400; skipped" in caplog.text


@pytest.mark.parametrize(
    "url", ["example.test/hook", "ftp://example.test", "http://", "http://a:port/", "http://a/b c"]
)
def test_webhook_rejects_invalid_url(url):
    with pytest.raises(ConfigError, match="must be an http"):
        WebhookSink(url)


def test_revised_closing_report_has_its_own_idempotency_key(store, deliver_all_events, receiver):
    store.add_report("a", make_incident_report(3, packets=5000))
    deliver_all_events(WebhookSink(receiver.url))
    keys = [headers["idempotency-key"] for _, headers in receiver.requests[2:]]
    assert keys == ["a/0000000000000003/closed", "a/0000000000000003/closed/5000"]
