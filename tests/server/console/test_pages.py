import csv
import dataclasses
import io
import re

import pytest

from common.federation.job_config import JobConfig
from common.messaging.messages import Heartbeat
from common.model.artifact import Model
from server.store.jobs import JobState, RoundRecord
from server.store.verdicts import VerdictAction
from tests.support.incident_factory import make_incident_report

MARKUP = "\"'><script>alert(1)</script>"


@pytest.mark.parametrize(
    ("path", "expected_hint"),
    [
        ("/", "ids-server enroll"),
        ("/incidents", "Check that a gateway is online"),
        ("/gateways", "ids-server enroll"),
        ("/jobs", "First give verdicts"),
        ("/models", "Start a job"),
    ],
)
def test_empty_page_shows_hint_and_links_only_to_local_resources(soc, path, expected_hint):
    response = soc.admin_client.get(path)
    assert expected_hint in response.text
    assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    for url in re.findall(r'(?:href|src)="([^#"]+)"', response.text):
        assert soc.admin_client.get(url.replace("&amp;", "&")).status == 200


def test_pages_escape_text_from_gateways_and_users(soc):
    extremes = {"first_seen": 253_402_300_799_999_999, "last_seen": 0, "flows": (1 << 63) - 1}
    soc.incidents.add_report(
        "a", markup_report := make_incident_report(1, kind=MARKUP, evidence=MARKUP, model=MARKUP, **extremes)
    )
    soc.incidents.add_report(
        "a", redacted_report := make_incident_report(2, addresses="hidden", sources=[], targets=[])
    )
    soc.incidents.record_verdict("a", redacted_report.id, VerdictAction.CONFIRM, None, MARKUP)
    soc.store.end_job(soc.store.add_job(JobConfig(), MARKUP), JobState.FAILED, MARKUP)
    paths = (
        "/",
        "/incidents",
        f"/incidents/a/{markup_report.id}",
        f"/incidents/a/{redacted_report.id}",
        "/jobs",
        "/jobs/1",
    )
    responses = [
        *map(soc.admin_client.get, paths),
        soc.admin_client.get(f"/incidents?q={MARKUP}"),
        soc.admin_client.get(f"/jobs?{MARKUP}=1"),
    ]
    for response in [*responses, soc.admin_client.submit_form("/jobs", {"rounds": MARKUP})]:
        assert "&lt;script&gt;alert" in response.text
        assert "<script>alert" not in response.text


def test_incident_page_links_related_incidents_from_unspecified_address(soc):
    first, second = (make_incident_report(number, sources=["::"]) for number in (3, 4))
    for item in (first, second):
        soc.incidents.add_report("a", item)
    assert f"/incidents/a/{second.id}" in soc.admin_client.get(f"/incidents/a/{first.id}").text


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r\n=1"])
def test_csv_export_escapes_formulas(soc, formula):
    name = f"g{formula.encode().hex()}"
    soc.incidents.add_report(name, make_incident_report(kind=formula, evidence='a;=1,"b"\n=2'))
    text = soc.admin_client.get(f"/api/incidents.csv?gateway={name}").text
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["kind"][0], row["kind"][1:].strip()) == ("'", formula.strip())
    assert (row["evidence"], len(text.splitlines())) == ('a;=1,"b" =2', 2)


def test_job_form_keeps_invalid_input_then_submits_and_cancels(soc):
    response = soc.admin_client.submit_form("/jobs", {"add_classes": "worm", "epsilon": "500", "rounds": "5"})
    assert (response.status, 'value="worm"' in response.text) == (422, True)
    assert "must be a number from 0.001 to 100" in response.text
    path = soc.admin_client.submit_form(
        "/jobs", {"add_classes": " Worm, data theft,", "epsilon": "0.5", "rounds": "1"}
    ).headers["location"]
    record = soc.store.get_open_job()
    assert (record.settings.add_classes, record.settings.privacy.epsilon) == (("worm", "data_theft"), 0.5)
    assert "Waiting for the first round" in soc.admin_client.get(path).text
    soc.store.add_round(record.job_id, RoundRecord(1, 0, 0.25, None, ["a"]))
    assert "25.0%" in soc.admin_client.get(path).text
    assert f'action="{path}/cancel"' in soc.admin_client.get(path).text
    soc.admin_client.submit_form(f"{path}/cancel")
    assert "Admin ended it. It released no model." in soc.admin_client.get(path).text


def test_job_form_rejects_python_field_names(soc):
    response = soc.admin_client.submit_form("/jobs", {"server_optimizer": "adam"})
    assert (response.status, soc.store.get_open_job()) == (422, None)
    assert "Server_optimizer is not a setting" in response.text


def test_job_form_preselects_defaults(soc):
    selected_values = re.findall(r'<option value="([^"]+)" selected>', soc.admin_client.get("/jobs").text)
    assert selected_values == ["flow", "fedavg+", "denoised-adam"]


def test_pages_render_gateways_trained_models_and_rollbacks(soc):
    soc.store.add_gateway("apron", "0" * 64)
    soc.store.record_heartbeat("apron", Heartbeat(sequence=1, version=1, epsilon=2, delta=1e-5))
    model, report = Model.load(), soc.store.list_model_versions()[0].validation_report
    trained_model = dataclasses.replace(model, aggregate_detector=model.aggregate_detector | {"variant": 1})
    job_id = soc.store.add_job(JobConfig(), "ann")
    soc.store.add_model(trained_model, report, "ann", job_id)
    soc.store.end_job(job_id, JobState.DONE, "released model version 2", report)
    assert "Version 1" in soc.admin_client.get("/gateways?status=warning").text
    assert "Right before" in soc.admin_client.get(f"/jobs/{job_id}").text
    assert "Roll back to version 1?" in soc.admin_client.get("/models").text
    assert soc.admin_client.submit_form("/models/1/rollback").status == 303
    assert "Rollback to version 1" in soc.admin_client.get("/models").text
