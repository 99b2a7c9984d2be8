"""The journal and its three consumers: the EVE log, the outbox and the flow buffer."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from agent.sinks.incident_recorder import IncidentRecorder
from agent.store import flow_buffer
from agent.store.flow_buffer import FlowBuffer, StoredIncident
from agent.store.incident_journal import MIGRATIONS, IncidentJournal, Transition
from agent.store.outbox import Outbox
from agent.suppression.signature import IncidentSignature
from common.errors import StorageError
from common.storage.database import Database
from tests.support.incident_factory import make_incident

OPENING, CLOSING = make_incident(), make_incident(state="closed", packets=40)


class SimulatedCrash(BaseException):
    pass


def create_recorder(directory):
    return IncidentRecorder(directory, directory / "eve.json", on_queued=lambda: None)


def read_views(directory):
    """The (state, packets) pairs in the EVE log, the outbox and the flow buffer."""
    logged = [json.loads(line)["incident"] for line in (directory / "eve.json").read_text().splitlines()]
    queued = [incident for _, incident in Outbox(directory).get_oldest_pending(100)]
    with FlowBuffer(directory) as buffer:
        stored = [vars(incident) for incident in buffer.list_incidents()]
    return [[(incident["state"], incident["packets"]) for incident in view] for view in (logged, queued, stored)]


@pytest.mark.parametrize(
    "crash_point",
    [
        "agent.sinks.incident_recorder.IncidentRecorder._count_and_print_incidents",
        "common.storage.rotating_file.RotatingFile.write",
        "agent.store.incident_journal.IncidentJournal.mark_logged",
        "agent.store.incident_journal.IncidentJournal.mark_stored",
    ],
)
@pytest.mark.parametrize(("transition", "final_packet_count"), [(OPENING, 18), (CLOSING, 40)], ids=["open", "closed"])
def test_crash_after_commit_loses_and_duplicates_nothing(tmp_path, crash_point, transition, final_packet_count):
    def crash(*_, **__):
        raise SimulatedCrash

    recorder = create_recorder(tmp_path)
    if transition is CLOSING:
        recorder.record_transitions([Transition(OPENING)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crash_point, crash)
        with pytest.raises(SimulatedCrash):  # noqa: PT012
            recorder.record_transitions([Transition(transition)])
            FlowBuffer(tmp_path)
    with (tmp_path / "eve.json").open("a") as log:
        log.write('{"timestamp": "a partial li')
    for _ in range(2):
        create_recorder(tmp_path).close_orphans()
        expected = [("open", 18), ("closed", final_packet_count)]
        assert read_views(tmp_path) == [expected, expected, expected[1:]]


def test_duplicate_transition_is_ignored(tmp_path, capsys):
    for _ in range(2):
        create_recorder(tmp_path).record_transitions([Transition(OPENING), Transition(CLOSING)])
    expected = [("open", 18), ("closed", 40)]
    assert read_views(tmp_path) == [expected, expected, expected[1:]]
    assert capsys.readouterr().out == (tmp_path / "eve.json").read_text()


def test_closing_with_more_packets_supersedes_recorded_closing(tmp_path):
    for packet_count in 40, 90, 90, 60:
        transitions = [replace(OPENING, packets=packet_count // 2), replace(CLOSING, packets=packet_count)]
        create_recorder(tmp_path).record_transitions([*map(Transition, transitions)])
    expected = [("open", 20), ("closed", 40), ("closed", 90)]
    assert read_views(tmp_path) == [expected, expected, expected[2:]]


def test_superseding_closing_is_logged_after_crash(tmp_path):
    create_recorder(tmp_path).record_transitions([Transition(OPENING), Transition(CLOSING)])
    IncidentJournal(tmp_path).append_transitions([Transition(replace(CLOSING, packets=90))], report_to_soc=True)
    for _ in range(2):
        create_recorder(tmp_path).flush()
        assert read_views(tmp_path)[0] == [("open", 18), ("closed", 40), ("closed", 90)]


def test_orphan_closes_with_latest_counts_and_current_incident_stays_open(tmp_path):
    create_recorder(tmp_path).record_transitions([Transition(OPENING)])
    with FlowBuffer(tmp_path) as buffer:
        buffer.update_open_incidents([StoredIncident(make_incident(packets=30), IncidentSignature.create_empty())])
    recorder = create_recorder(tmp_path)
    recorder.record_transitions([Transition(make_incident(id="cd" * 8, packets=7))])
    recorder.close_orphans()
    assert read_views(tmp_path)[0] == [("open", 18), ("open", 7), ("closed", 30)]


def test_recorder_queues_nothing_without_soc(tmp_path):
    IncidentRecorder(tmp_path, tmp_path / "eve.json", on_queued=None).record_transitions([Transition(OPENING)])
    assert read_views(tmp_path) == [[("open", 18)], [], [("open", 18)]]


@pytest.mark.parametrize("is_disk_full", [True, False])
def test_eve_log_waits_for_journal_only_on_full_disk(tmp_path, capsys, is_disk_full):
    def fail(*_):
        raise StorageError("no")

    recorder = create_recorder(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(IncidentJournal, "append_transitions", fail)
        patch.setattr("agent.sinks.incident_recorder.is_disk_full", lambda _: is_disk_full)
        recorder.record_transitions([Transition(OPENING)])
    assert json.loads(capsys.readouterr().out) == OPENING.to_eve()
    assert bool((tmp_path / "eve.json").read_text()) != is_disk_full
    assert not recorder.is_committed
    recorder.flush()
    assert read_views(tmp_path) == [[("open", 18)]] * 3


def test_full_journal_drops_oldest_closed_incidents(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("agent.store.incident_journal.MAX_TRANSITIONS", 3)
    journal = IncidentJournal(tmp_path)
    journal.append_transitions([Transition(make_incident(flows=100))], report_to_soc=True)
    for index in range(5):
        journal.append_transitions(
            [Transition(make_incident(id=f"{index:016}", state="closed", flows=index))], report_to_soc=True
        )
    assert [queued["flows"] for _, queued in Outbox(tmp_path).get_oldest_pending(9)] == [100, 2, 3, 4]
    assert "the oldest are being dropped" in caplog.text


def test_migration_keeps_later_duplicate_and_coarsens_evidence(tmp_path):
    with closing(Database(tmp_path / "outbox.db", MIGRATIONS[:1])) as database:
        for incident in (
            OPENING,
            make_incident(state="closed", packets=25),
            OPENING,
            replace(CLOSING, evidence="about 257 hosts"),
        ):
            database.execute("INSERT INTO incidents VALUES (NULL, ?)", (json.dumps(vars(incident), default=vars),))
    create_recorder(tmp_path).flush()
    assert read_views(tmp_path)[:2] == [[], [("open", 18), ("closed", 40)]]
    assert Outbox(tmp_path).get_oldest_pending(2)[1][1]["evidence"] == "more than 8 hosts"
    with closing(sqlite3.connect(tmp_path / "outbox.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS),)


def test_orphan_from_version_1_is_closed_with_coarsened_evidence(tmp_path):
    stored = json.dumps(vars(make_incident(evidence="about 257 hosts")), default=vars)
    with closing(Database(tmp_path / "recent.db", flow_buffer.MIGRATIONS[:1])) as database:
        database.execute("INSERT INTO incidents VALUES (1, ?, 1, 2, ?, '', 0)", (OPENING.id, stored))
    create_recorder(tmp_path).close_orphans()
    ((_, queued),) = Outbox(tmp_path).get_oldest_pending(9)
    assert (queued["state"], queued["evidence"]) == ("closed", "more than 8 hosts")
