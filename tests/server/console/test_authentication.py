import re
import sqlite3
import stat
from contextlib import closing

import pytest

from server.auth.passwords import verify_password
from server.console import api, pages
from server.store import accounts
from server.store.accounts import CredentialType
from tests.support.http_client import HttpClient
from tests.support.incident_factory import make_incident_report

VERDICT_PATH = f"/incidents/a/{make_incident_report().id}/verdict"


def log_in(soc, name, password, **fields):
    client = HttpClient(soc.url)
    return client, client.submit_form("/login", {"username": name, "password": password, **fields})


def test_every_route_requires_authentication(soc):
    routes = [(*route.methods, re.sub("{.*?}", "1", route.path)) for route in api.router.routes + pages.router.routes]
    assert {("GET", "/"), ("GET", "/api/incidents"), ("GET", "/api/gateways")} < {*routes}
    for method, path in [*routes, ("HEAD", "/"), ("GET", "/account"), ("POST", "/account")]:
        for credentials in ({}, {"Authorization": "Bearer wrong"}):
            response = HttpClient(soc.url).send_request(method, path, Origin=soc.url, **credentials)
            expected = (401, "") if path.startswith("/api") else (303, "/login")
            assert (response.status, response.headers.get("location", "").partition("?")[0]) == expected, path


def test_password_change_invalidates_initial_password_and_other_sessions(soc):
    password_path = soc.state_directory / "admin-password"
    initial_password, new = password_path.read_text().strip(), "a longer password"
    assert {stat.S_IMODE(item.stat().st_mode) for item in (password_path, soc.state_directory / "accounts.db")} == {
        0o600
    }
    client, response = log_in(soc, " Admin ", initial_password, next="/jobs")
    assert response.headers["location"] == "/jobs"
    assert {"httponly", "samesite=lax"} <= {*response.headers["set-cookie"].lower().split("; ")}
    assert client.submit_form("/account", {"old": initial_password, "new": "short", "again": "short"}).status == 422
    assert client.submit_form("/account", {"old": "wrong", "new": new, "again": new}).status == 401
    assert client.submit_form("/account", {"old": initial_password, "new": new, "again": new}).status == 303
    assert (client.get("/").status, soc.admin_client.get("/").status, password_path.exists()) == (200, 303, False)
    assert log_in(soc, "admin", initial_password)[1].status == 401
    assert soc.admin_client.submit_form("/login", {"username": "admin", "password": new}).status == 303
    with closing(sqlite3.connect(soc.state_directory / "accounts.db")) as db:
        stored = repr([*db.execute("SELECT * FROM users, secrets")])
    assert "admin" in stored
    assert not [secret for secret in (initial_password, new, client.headers["Cookie"][-40:]) if secret in stored]


def test_session_ends_on_logout_and_on_expiry(soc, monkeypatch):
    client = HttpClient(soc.url)
    client.get(f"/login?link={soc.accounts.issue_credential(CredentialType.LOGIN_TOKEN, 'admin')}")
    cookie = client.headers["Cookie"]
    assert client.get("/api/gateways").status == 200
    client.submit_form("/logout")
    assert client.get("/api/gateways", Cookie=cookie).status == 401
    monkeypatch.setattr(accounts, "SESSION_TTL_SECONDS", 0)
    assert soc.admin_client.get("/api/gateways").status == 401


@pytest.mark.parametrize("external_url", ["//example.test", "/\\example.test", "https://example.test", "/a\r\nX: y"])
def test_form_redirect_ignores_external_target(soc, external_url):
    soc.incidents.add_report("a", make_incident_report())
    assert (
        soc.admin_client.submit_form(VERDICT_PATH, {"action": "undo", "next": external_url}).headers["location"] == "/"
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": None},
        {"Sec_Fetch_Site": "same-site"},
    ],
)
def test_cross_site_request_cannot_use_session(soc, headers):
    soc.incidents.add_report("a", make_incident_report())
    assert soc.admin_client.submit_form(VERDICT_PATH, {"action": "dismiss"}, **headers).status == 403
    assert soc.admin_client.post(f"/api{VERDICT_PATH}", {"action": "dismiss"}, **headers).status == 403
    assert soc.incidents.list_verdicts("a", make_incident_report().id) == []


def test_console_rejects_foreign_host_cross_site_login_and_oversized_body(soc):
    expected_statuses = {"example.test": 400, "a{b.example.test": 400, "LocalHost:1": 200, "[::1]:1": 200}
    assert {
        name: soc.admin_client.get("/api/incidents", Host=name).status for name in expected_statuses
    } == expected_statuses
    assert HttpClient(soc.url).submit_form("/login", Origin="http://example.test").status == 403
    assert HttpClient(soc.url).submit_form("/login", {"password": "x" * 70_000}).status == 413


def test_rate_limited_login_rejects_correct_password(soc, caplog):
    password = soc.accounts.add_user("ana")
    assert [log_in(soc, "ana", "guess")[1].status for _ in range(5)] == [401] * 5
    _, response = log_in(soc, "ana", password)
    assert (response.status, response.headers["set-cookie"]) == (429, None)
    assert 0 < int(response.headers["retry-after"]) <= 300
    assert caplog.text.count("a wrong password for ana from 127.0.0.1") == 5


def test_user_and_token_commands_grant_and_revoke_access(soc, ids_server):
    def run_command(*arguments):
        return ids_server(*arguments, "--state-dir", soc.state_directory)

    client, _ = log_in(soc, "bo", run_command("user", "Bo").stdout.strip())
    api_client = HttpClient(soc.url, Authorization=f"Bearer {run_command('token', 'siem').stdout.strip()}")
    assert [item.get("/api/incidents").status for item in (client, api_client)] == [200, 200]
    assert api_client.get("/").status == 303
    assert "bo is a user already" in run_command("user", "bo").stderr
    assert soc.accounts.get_password_hash("bo") is not None
    assert verify_password(run_command("user", "bo", "--reset").stdout.strip(), soc.accounts.get_password_hash("bo"))
    run_command("token", "siem", "--revoke")
    assert [item.get("/api/incidents").status for item in (client, api_client)] == [401, 401]
    run_command("user", "bo", "--remove")
    assert "bo" not in soc.accounts.list_users()
