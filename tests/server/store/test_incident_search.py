import pytest

from common.errors import ConfigError
from server.store.incident_search import IncidentQuery, TriageStatus
from tests.support.incident_factory import make_incident_report

INCIDENT_ID = make_incident_report().id


def search_serials(store, *text, **filters):
    return [
        int(incident.report.id, 16)
        for incident in store.get_incidents(store.search_keys(IncidentQuery(*text, **filters), 100))
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10.1.2.3", [1]),
        (" 10[.]1[.]2[.]3 ", [1]),
        ("10.1.2.3:22", [1]),
        ("10.1.2.3:80", []),
        ("10.1.2.0/24", [2, 1]),
        ("10.1.*", [2, 1]),
        ("10.2", []),
        ("10.0.0.0/8", [2, 1]),
        ("10.*", [2, 1]),
        ("99.0.0.0/8", []),
        ("2001:0db8:0:0:0:0:0:7", [2]),
        ("2001:DB8::7", [2]),
        ("2001:db8", [2]),
        ("[2001:db8::7]:443", [2]),
        ("Brute", [2]),
        ("gate-b", [2]),
        ("north", [1]),
        ("1,000 unanswered tcp", [1]),
        ("1000", [1]),
        ("ÜBER", [2]),
        ('portscan" OR "bruteforce', []),
        (INCIDENT_ID, [1]),
    ],
)
def test_search_matches_addresses_names_and_evidence(store, text, expected):
    store.add_report("apron-north", make_incident_report(1))
    store.add_report(
        "gate-b12",
        make_incident_report(
            2, kind="bruteforce", sources=["10.1.2.30"], targets=["2001:db8::7"], port=443, evidence="über alles"
        ),
    )
    assert search_serials(store, text) == expected


@pytest.mark.parametrize("text", ["10.0.0.0/20", "2001:db8::/32", "***", "a b c d e f g h i"])
def test_search_rejects_unsupported_query(store, text):
    with pytest.raises(ConfigError):
        search_serials(store, text)


def test_report_text_cannot_inject_filter_term(store):
    injected_term = f"verdict={b'dismissed'.hex()}"
    store.add_report("a", make_incident_report(evidence=injected_term, model=injected_term, kind=injected_term))
    assert search_serials(store, verdict=TriageStatus.DISMISSED) == []
