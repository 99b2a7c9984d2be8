import pytest

from common.errors import ConfigError, NotFoundError
from server.store.verdicts import VerdictAction
from tests.support.incident_factory import make_incident_report

INCIDENT_ID = make_incident_report().id


def test_verdicts_stay_pending_in_order_until_their_gateway_acknowledges(store):
    store.add_report("a", make_incident_report())
    store.record_verdict("a", INCIDENT_ID, VerdictAction.RECLASSIFY, "Data Theft", "ana")
    store.record_verdict("a", INCIDENT_ID, VerdictAction.RECLASSIFY, "data theft", "ana")
    store.record_verdict("a", INCIDENT_ID, VerdictAction.RECLASSIFY, "BENIGN", "bo")
    ((gateway, first),) = store.list_pending_verdicts()
    assert (gateway, first.action, first.label, first.actor) == ("a", "rename", "data_theft", "ana")
    assert not store.acknowledge_verdict("b", first.id, "applied")
    assert store.acknowledge_verdict("a", first.id, "applied")
    ((_, second),) = store.list_pending_verdicts()
    assert (second.action, second.id > first.id) == ("dismiss", True)
    assert [(verdict.actor, verdict.outcome) for verdict in store.list_verdicts("a", INCIDENT_ID)] == [
        ("ana", "applied"),
        ("bo", None),
    ]


def test_verdict_that_gateway_rejected_can_be_repeated(store):
    store.add_report("a", make_incident_report())
    store.record_verdict("a", INCIDENT_ID, VerdictAction.CONFIRM, None, "ana")
    store.acknowledge_verdict("a", store.list_pending_verdicts()[0][1].id, "not allowed")
    store.record_verdict("a", INCIDENT_ID, VerdictAction.CONFIRM, None, "ana")
    assert len(store.list_pending_verdicts()) == 1


@pytest.mark.parametrize("name", ["mssql", "LDAP", "udp", "normal"])
def test_class_name_is_not_normalized_as_dataset_label(store, name):
    store.add_report("a", make_incident_report())
    store.record_verdict("a", INCIDENT_ID, VerdictAction.RECLASSIFY, name, "ana")
    ((_, verdict),) = store.list_pending_verdicts()
    assert (verdict.action, verdict.label) == ("rename", name.lower())


def test_verdict_requires_stored_incident_and_label_for_reclassification(store):
    with pytest.raises(NotFoundError):
        store.record_verdict("a", INCIDENT_ID, VerdictAction.CONFIRM, None, "ana")
    store.add_report("a", make_incident_report())
    with pytest.raises(ConfigError):
        store.record_verdict("a", INCIDENT_ID, VerdictAction.RECLASSIFY, None, "ana")
