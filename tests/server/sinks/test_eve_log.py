import json

import pytest

from server.sinks.dispatcher import SinkDispatcher
from server.sinks.eve_log import EveLogSink, format_eve_line
from tests.support.incident_factory import make_incident_report


@pytest.mark.parametrize(("kept_bytes", "cursor"), [(None, 3), (None, 0), (-20, 3)])
def test_eve_log_has_each_event_once_after_crash(tmp_path, store, deliver_all_events, kept_bytes, cursor):
    path = tmp_path / "eve.json"
    deliver_all_events(EveLogSink(path, store))
    path.write_bytes(path.read_bytes()[:kept_bytes])
    store.set_cursor(EveLogSink.cursor_key, cursor)
    store.add_report("b", make_incident_report(4))
    deliver_all_events(EveLogSink(path, store))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line["host"], int(line["incident"]["id"], 16)) for line in lines] == [
        *zip("aaab", range(1, 5), strict=True)
    ]
    assert {(line["event_type"], line["src_ip"], line["proto"]) for line in lines} == {("alert", "10.1.2.3", "TCP")}


def test_rotated_eve_log_resumes_from_cursor(tmp_path, store, deliver_all_events):
    path = tmp_path / "eve.json"
    deliver_all_events(EveLogSink(path, store))
    path.rename(tmp_path / "rotated")
    store.add_report("b", make_incident_report(4))
    deliver_all_events(EveLogSink(path, store))
    assert json.loads(path.read_text())["sequence"] == 4


def read_sequences(path):
    return [json.loads(line)["sequence"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("line_count", "cursor"), [(3, 3), (3, 1), (1, 3)])
def test_moved_eve_log_neither_repeats_nor_loses_events_after_crash(tmp_path, store, line_count, cursor):
    old_path, new_path = tmp_path / "eve.json", tmp_path / "moved.json"
    old_path.write_bytes(b"".join(map(format_eve_line, store.read_events(0, line_count))))
    store.set_cursor(EveLogSink.cursor_key, cursor)
    store.add_report("a", make_incident_report(4))
    for path in new_path, old_path, old_path, new_path:
        SinkDispatcher(store, EveLogSink(path, store)).dispatch_pending()
    assert read_sequences(old_path) + read_sequences(new_path) == [1, 2, 3, 4]
