"""What an incident report discloses in each address mode."""

import dataclasses

import pytest

from agent.fleet.redaction import build_incident_report
from common.detection.incidents.description import coarsen_evidence
from tests.support.incident_factory import make_incident


def build_report(address_mode, hmac_key=b"one", **changes):
    return build_incident_report(dataclasses.asdict(make_incident(**changes)), address_mode, hmac_key)


def test_pseudonym_is_stable_for_one_key_and_differs_between_keys():
    hosts = {"sources": ("10.0.0.5", "2001:db8::1"), "targets": ("10.0.0.5",)}
    first, other = build_report("pseudonyms", **hosts), build_report("pseudonyms", b"two", **hosts)
    assert first.sources[0] == first.targets[0] != first.sources[1]
    assert not {*first.sources} & {*other.sources}


@pytest.mark.parametrize(("address_mode", "is_disclosed"), [("plain", True), ("pseudonyms", False), ("hidden", False)])
def test_report_contains_addresses_only_in_plain_mode(address_mode, is_disclosed):
    payload = build_report(address_mode).model_dump_json()
    assert ("10.0.0.5" in payload, "10.0.0.9" in payload) == (is_disclosed, is_disclosed)
    assert ("1:community" in payload, "40404" in payload) == (is_disclosed, is_disclosed)
    assert bool(build_report(address_mode).sources) == (address_mode != "hidden")


def test_soc_event_equals_gateway_event_in_plain_mode():
    gateway_event, soc_event = make_incident().to_eve(), build_report("plain").to_eve()
    assert soc_event["incident"].pop("addresses") == "plain"
    assert soc_event == gateway_event


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        ("TCP port 23 on about 257 hosts in 3 s", "TCP port 23 on more than 8 hosts in 3 s"),
        ("from about 20,100 sources to about 9 hosts", "from more than 8 sources to more than 8 hosts"),
        ("1,000 ports on 3 hosts in 2 s", "1,000 ports on 3 hosts in 2 s"),
    ],
)
def test_coarsen_evidence_removes_only_address_estimates(evidence, expected):
    coarsened = coarsen_evidence(dataclasses.asdict(make_incident(evidence=evidence)))
    assert coarsened == dataclasses.asdict(make_incident(evidence=expected)) == coarsen_evidence(coarsened)
