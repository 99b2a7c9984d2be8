import csv
import io
import re
from datetime import UTC, datetime, timedelta

import pytest

from common.errors import StorageError
from common.messaging.messages import Heartbeat
from server.operations.jobs import JobOperations
from server.pki.certificate_authority import CertificateAuthority
from server.store.soc import IDENTITY_FILE
from tests.support.incident_factory import make_incident_report

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC).timestamp()


@pytest.fixture(scope="module", autouse=True)
def _populate_stores(soc):
    """Incident n is reported n minutes after noon."""
    with soc.incidents.transaction():
        for n in range(600):
            soc.incidents.add_report(
                "ab"[n % 2], make_incident_report(n, kind="dos" if n % 3 else "ddos"), now=NOON + 60 * n
            )
    for name, heartbeat_fields in {
        "a": {},
        "b": {"disk_full": True},
        "c": {"is_stopping": True},
        "d": None,
        "e": {},
    }.items():
        soc.store.add_gateway(name, "0" * 64)
        if heartbeat_fields is not None:
            soc.store.record_heartbeat(
                name, Heartbeat(sequence=1, version=1, epsilon=2, delta=1e-5, **heartbeat_fields)
            )
    soc.store.mark_revoked("e")


def iterate_items(soc, path):
    while path:
        page = soc.api_client.get(path).json
        yield from page["items"]
        path = page["next"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("limit=200", range(600)),
        ("gateway=A&kind=ddos&limit=7", range(0, 600, 6)),
        ("since=2024-03-01T12:10:00Z&until=2024-03-01T12:20&limit=3&q=", range(10, 20)),
        ("until=2024-03-01T13:05:00%2B01:00&q=10.1.2.3&limit=5", range(5)),
        ("until=2024-03-01T13:05:00+01:00", range(5)),
        ("until=2024-03-01+12:05", range(5)),
        ("since=20240302", []),
        ("last=30d", []),
    ],
)
def test_pagination_and_export_return_each_match_once_newest_first(soc, query, expected):
    exported = csv.DictReader(io.StringIO(soc.api_client.get(f"/api/incidents.csv?{query}").text))
    for items in (iterate_items(soc, f"/api/incidents?{query}"), exported):
        assert [int(item["id"], 16) for item in items] == [*reversed(expected)]


@pytest.mark.parametrize(
    ("path", "status", "expected_detail"),
    [
        ("incidents?gatway=a", 422, "gatway"),
        ("incidents?limit=5000", 422, "1000"),
        ("incidents?since=yesterday", 422, "since"),
        ("incidents?since=2024", 422, "since: give an ISO 8601 time"),
        ("incidents?since=0001-01-01", 422, "1970"),
        (f"incidents?before={1 << 70}", 422, "before"),
        ("incidents.csv?q=10.0.0.0/20", 422, "/24"),
        ("incidents/a/ffff", 404, "no such incident"),
        (f"jobs/{1 << 70}", 404, "no such job"),
    ],
)
def test_error_response_names_invalid_input(soc, path, status, expected_detail):
    response = soc.api_client.get(f"/api/{path}")
    assert response.status == status
    assert expected_detail in response.json["detail"]


def test_overview_and_gateway_list_report_gateway_states(soc):
    statuses = {
        item["name"]: (item["status"], item["problems"]) for item in iterate_items(soc, "/api/gateways?limit=2")
    }
    assert statuses == {
        "a": ("online", []),
        "b": ("warning", ["its disk is full"]),
        "c": ("offline", []),
        "d": ("never seen", []),
        "e": ("revoked", []),
    }
    assert [item["words"] for item in soc.api_client.get("/api/overview").json["concerns"]] == [
        "1 gateway is offline",
        "600 incidents await a verdict",
        "1 gateway has warnings",
        "1 gateway has never connected",
    ]


def test_overview_reports_connection_disk_and_certificate_errors(soc, monkeypatch):
    def get_messages():
        return [item["words"] for item in soc.api_client.get("/api/overview").json["concerns"]]

    baseline_messages = get_messages()
    monkeypatch.setattr("server.pki.certificate_authority.CERTIFICATE_LIFETIME", timedelta(days=45))
    identity = soc.store.identity
    certificate = CertificateAuthority.create(soc.state_directory).issue_client_certificate(
        identity.name, identity.public_key
    )
    identity.model_copy(update={"certificate": certificate.pem}).write(soc.state_directory / IDENTITY_FILE)
    soc.store.set_connection_error("lost the broker")
    monkeypatch.setattr("common.storage.state_directory.MIN_FREE_BYTES", 1 << 62)
    messages = get_messages()
    soc.store.set_connection_error(None)
    identity.write(soc.state_directory / IDENTITY_FILE)
    assert messages == [
        "The SOC cannot reach its gateways: lost the broker",
        "The SOC's disk is full, so it cannot store incidents",
        *baseline_messages,
        "The SOC's certificate expires in 45 days; run ids-server renew",
    ]


def test_overview_lists_open_incident_until_dismissed(soc):
    def get_top_message():
        return soc.api_client.get("/api/overview").json["concerns"][0]["words"]

    soc.incidents.add_report("a", report := make_incident_report(1000, state="open"))
    path = f"/api/incidents/a/{report.id}/verdict"
    assert get_top_message() == "1 attack is in progress"
    assert soc.api_client.post(path, {"action": "rename"}).status == 422
    soc.api_client.post(path, {"action": "Confirm"})
    assert get_top_message() == "1 confirmed attack has not ended"
    incident = soc.admin_client.post(path, {"action": "dismiss"}, Origin=soc.url).json
    assert get_top_message() == "1 gateway is offline"
    assert [(item["action"], item["by"]) for item in incident["verdicts"]] == [
        ("confirm", "token:script"),
        ("dismiss", "admin"),
    ]


def test_job_api_validates_records_actor_and_allows_one_open_job(soc):
    assert soc.api_client.post("/api/jobs", {"privacy": {"epsilon": "none"}}).status == 422
    assert "rounds" in soc.api_client.post("/api/jobs", {"rounds": 0}).json["detail"]
    job = soc.api_client.post("/api/jobs", {"add_classes": ["Worm"]}).json
    assert (job["state"], job["by"], job["settings"]["add_classes"]) == ("queued", "token:script", ["worm"])
    assert "job 1 has not ended" in soc.api_client.post("/api/jobs", {}).json["detail"]
    assert [item["number"] for item in iterate_items(soc, "/api/jobs")] == [1]
    assert soc.api_client.post("/api/jobs/2/cancel").json == {"detail": "job 2 is not running"}
    assert soc.api_client.post("/api/jobs/1/cancel").json["outcome"] == "token:script ended it"


def test_openapi_schema_describes_only_the_api(soc):
    schema = soc.api_client.get("/api/openapi.json").json
    assert {"q", "gateway", "before"} < {
        item["name"] for item in schema["paths"]["/api/incidents"]["get"]["parameters"]
    }
    assert all(path.startswith("/api/") for path in schema["paths"])


def test_openapi_schema_keeps_published_component_names(soc):
    response = soc.api_client.get("/api/openapi.json")
    components = response.json["components"]["schemas"]
    expected_names = """
        Concern GateResult GatewayView HTTPValidationError IncidentInFull IncidentView Job JobInFull JobView ModelView
        NewVerdict Overview Page_GatewayView_ Page_IncidentView_ Page_JobView_ Page_ModelView_ Privacy RoundView
        Selection Tuning ValidationError VerdictView
    """
    assert list(components) == expected_names.split()
    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) == set(components)
    assert components["Concern"]["properties"]["level"] == {"type": "string", "enum": ["bad", "warn"], "title": "Level"}


@pytest.mark.parametrize(
    ("body", "location"),
    [
        ({"server_optimizer": "adam"}, "server_optimizer"),
        ({"round_timeout_seconds": 5}, "round_timeout_seconds"),
        ({"hyperparameters": {}}, "hyperparameters"),
        ({"selection": {"fraction": 0.5}}, "selection.fraction"),
        ({"tuning": {"max_grad_norm": 1}}, "tuning.max_grad_norm"),
    ],
)
def test_job_body_rejects_python_field_names(soc, body, location):
    response = soc.api_client.post("/api/jobs", body)
    assert (response.status, response.json["detail"].partition(":")[0]) == (422, location)


def test_job_body_accepts_external_names(soc):
    body = {"server_rule": "adam", "round_seconds": 5, "selection": {"share": 0.5}, "tuning": {"row_clip": 2}}
    job = soc.api_client.post("/api/jobs", body).json
    soc.api_client.post(f"/api/jobs/{job['number']}/cancel")
    settings = job["settings"]
    assert (settings["server_rule"], settings["round_seconds"]) == ("adam", 5)
    assert (settings["selection"]["share"], settings["tuning"]["row_clip"]) == (0.5, 2)


def test_http_status_follows_error_class(soc, monkeypatch):
    def raise_storage_error(*_):
        raise StorageError("database or disk is full")

    assert soc.api_client.post("/api/models/99/rollback").status == 422
    assert soc.api_client.post("/api/incidents/a/ffff/verdict", {"action": "confirm"}).status == 404
    monkeypatch.setattr(JobOperations, "list_jobs", raise_storage_error)
    assert [soc.admin_client.get(path).status for path in ("/api/jobs", "/jobs")] == [503, 503]
