from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from server.store.incident_records import GatewayIncidentCounts
from server.store.incident_search import IncidentQuery, TriageStatus
from server.store.incidents import IncidentStore
from server.store.verdicts import VerdictAction
from tests.support.incident_factory import make_incident_report

INCIDENT_ID = make_incident_report().id


def search_serials(store, *text, **filters):
    return [
        int(incident.report.id, 16)
        for incident in store.get_incidents(store.search_keys(IncidentQuery(*text, **filters), 100))
    ]


def test_incident_opens_once_and_closes_once_per_gateway(store):
    opened, closed = make_incident_report(state="open", flows=5), make_incident_report()
    assert [store.add_report("a", report) for report in (opened, opened, closed, closed, opened)] == [1, 0, 1, 0, 0]
    assert store.add_report("b", closed)
    assert not store.add_report("b", opened)
    assert store.count_incidents() == 2
    assert store.get_incident("a", INCIDENT_ID).report == closed
    assert [(event.gateway, event.report) for event in store.read_events(0, 10)] == [
        ("a", opened),
        ("a", closed),
        ("b", closed),
    ]


def test_failed_transaction_stores_nothing(store):
    with pytest.raises(ZeroDivisionError), store.transaction():
        _ = store.add_report("a", make_incident_report()) / 0
    assert (store.count_incidents(), search_serials(store, "portscan"), store.read_events(0, 10)) == (0, [], [])


def test_eviction_removes_oldest_incident_of_largest_gateway(tmp_path):
    with IncidentStore(tmp_path, capacity=5) as store:
        store.add_report("quiet", make_incident_report(100))
        for serial in range(10):
            store.add_report("noisy", make_incident_report(serial))
        assert search_serials(store) == search_serials(store, "portscan") == [9, 8, 7, 6, 100]


STEPS = st.tuples(
    st.sampled_from("ab"), st.integers(0, 3), st.sampled_from(["open", "closed", "confirm", "dismiss", "undo"])
)


@settings(max_examples=25)
@given(st.lists(STEPS, max_size=25))
def test_aggregates_and_index_match_incidents(tmp_path_factory, steps):
    with IncidentStore(tmp_path_factory.mktemp("store"), capacity=5) as store, store.transaction():
        for gateway, serial, step in steps:
            if step in ("open", "closed"):
                store.add_report(
                    gateway,
                    make_incident_report(serial, state=step, kind={"open": "dos", "closed": "ddos"}[step]),
                    now=7200,
                )
            elif store.get_incident(gateway, make_incident_report(serial).id):
                store.record_verdict(gateway, make_incident_report(serial).id, VerdictAction(step), None, "ana")
        incidents = store.get_incidents(store.search_keys(IncidentQuery(), 100))
        kinds = Counter(incident.report.kind for incident in incidents)
        assert store.count_incidents() == len(incidents) <= 5
        assert store.get_counts_by_kind(9) == kinds
        assert sorted(store.get_hourly_counts(0)) == sorted((7200, kind, count) for kind, count in kinds.items())
        for gateway in "ab":
            stored = [incident for incident in incidents if incident.gateway == gateway]
            untriaged = [incident for incident in stored if incident.verdict is TriageStatus.UNTRIAGED]
            open_untriaged_keys = [incident.key for incident in untriaged if incident.report.state == "open"]
            assert store.get_counts_by_gateway().get(gateway, GatewayIncidentCounts()) == (
                len(stored),
                len(untriaged),
                len(open_untriaged_keys),
            )
            assert (
                store.search_keys(IncidentQuery(gateway=gateway, verdict=TriageStatus.UNTRIAGED, state="open"), 100)
                == open_untriaged_keys
            )


def test_closing_report_with_more_packets_replaces_stored_report_and_keeps_verdict(store):
    first, larger = make_incident_report(packets=2000), make_incident_report(packets=2001, evidence="revised")
    store.add_report("a", first)
    store.record_verdict("a", INCIDENT_ID, VerdictAction.RECLASSIFY, "exfiltration", "ana")
    triaged_incident, verdicts = store.get_incident("a", INCIDENT_ID), store.list_verdicts("a", INCIDENT_ID)

    assert store.add_report("a", larger)
    assert store.get_incident("a", INCIDENT_ID) == triaged_incident._replace(report=larger)
    assert store.list_verdicts("a", INCIDENT_ID) == verdicts
    assert (store.count_incidents(), store.get_counts_by_gateway()) == (1, {"a": GatewayIncidentCounts(1, 0, 0)})
    assert (search_serials(store, "revised exfiltration"), search_serials(store, "unanswered")) == ([1], [])
    assert store.read_events(0, 10) == [(1, "a", first, False), (2, "a", larger, True)]


@pytest.mark.parametrize(("state", "packet_count"), [("closed", 2000), ("closed", 1999), ("open", 2001)])
def test_other_report_of_closed_incident_is_duplicate(store, state, packet_count):
    first = make_incident_report(packets=2000)
    store.add_report("a", first)
    assert not store.add_report("a", make_incident_report(state=state, packets=packet_count, evidence="revised"))
    assert (store.get_incident("a", INCIDENT_ID).report, store.get_last_event_sequence()) == (first, 1)
