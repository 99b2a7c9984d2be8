"""Factories for incidents and incident reports. Keyword arguments override the fields of a port scan."""

import dataclasses

from common.events.incident import Incident, SampleFlow
from common.events.incident_report import IncidentReport


def make_incident_report(serial=1, **changes):
    fields = {
        "id": f"{serial:016x}",
        "state": "closed",
        "kind": "portscan",
        "addresses": "plain",
        "sources": ["10.1.2.3"],
        "targets": ["192.0.2.9"],
        "port": 22,
        "protocol": 6,
        "first_seen": 1_700_000_000_000_000,
        "last_seen": 1_700_000_002_000_000,
        "flows": 1000,
        "packets": 2000,
        "confidence": 0.99,
        "evidence": "1,000 ports on 1 host in 2 s, 99% unanswered",
        "model": "0123456789ab",
    }
    return IncidentReport(**fields | changes)


_SAMPLE_FLOW = SampleFlow("10.0.0.5", 40404, "10.0.0.9", 22, 6, "1:community")
_SCAN_INCIDENT = Incident(
    "ab" * 8, "open", "portscan", ("10.0.0.5",), ("10.0.0.9",), 1, 2, 9, 18, 0.9, "9 ports", "m", _SAMPLE_FLOW
)


def make_incident(**changes):
    return dataclasses.replace(_SCAN_INCIDENT, **changes)
