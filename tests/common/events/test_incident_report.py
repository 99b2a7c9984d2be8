"""Validation of an incident report, and its EVE form."""

import pytest
from pydantic import ValidationError

from server.store.incident_search import build_index_terms
from tests.support.incident_factory import make_incident_report

EXAMPLE = {"src_ip": "10.7.7.7", "dest_ip": "192.0.2.77"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"src_ip": "10.1.2.3", "dest_ip": "192.0.2.9"}),
        ({"targets": ["192.0.2.9", "192.0.2.10"]}, {"src_ip": "10.1.2.3"}),
        ({"sources": ["10.1.2.3", "10.1.2.4"]}, {"dest_ip": "192.0.2.9"}),
        ({"evidence": "101 ports on about 255 hosts in 4 s, 100% unanswered"}, {"src_ip": "10.1.2.3"}),
        ({"evidence": "9,000 packets from 3 sources in 2 s (TCP port 22), 0% unanswered"}, {"dest_ip": "192.0.2.9"}),
        ({"addresses": "hidden", "sources": [], "targets": []}, {}),
    ],
)
def test_event_without_example_names_only_endpoints_that_all_flows_share(changes, expected):
    event = make_incident_report(**changes).to_eve()
    assert {name: event[name] for name in event.keys() & {"src_ip", "src_port", "dest_ip", "community_id"}} == expected
    assert (event["dest_port"], event["proto"]) == (22, "TCP")


def test_has_flow_is_serialized_only_if_false():
    assert "has_flow" not in make_incident_report().model_dump()
    assert make_incident_report(has_flow=False).model_dump()["has_flow"] is False


def test_report_ignores_unknown_fields_at_every_level():
    assert make_incident_report(vlan=7, example=EXAMPLE | {"vlan": 7}) == make_incident_report(example=EXAMPLE)


@pytest.mark.parametrize("changes", [{"src_ip": "fe80::1%<b>"}, {"src_port": 1 << 16}, {"community_id": "x" * 65}])
def test_report_rejects_an_invalid_example(changes):
    with pytest.raises(ValidationError, match=next(iter(changes))):
        make_incident_report(example=EXAMPLE | changes)


def test_example_addresses_are_search_terms():
    assert {*EXAMPLE.values()} <= {
        *build_index_terms("gateway", make_incident_report(example=EXAMPLE), "none", None).split()
    }
