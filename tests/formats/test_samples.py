"""The state that each release wrote is still usable, and files from a later release are rejected.

The expected values follow from what write_sample.py does. Nothing here depends on today's date.
"""

import dataclasses
import json
import re
import shutil
import socket
import sqlite3
import time
import tomllib
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cryptography import x509

from agent.fleet.enrollment import load_or_create_hmac_key
from agent.fleet.redaction import build_incident_report
from agent.store.flow_buffer import MAX_TIMESTAMP_US, FlowBuffer
from agent.store.flow_buffer import MIGRATIONS as FLOW_BUFFER_MIGRATIONS
from agent.store.flow_store_migrations import MIGRATIONS as FLOW_STORE_MIGRATIONS
from agent.store.incident_journal import MIGRATIONS as JOURNAL_MIGRATIONS
from agent.store.labeled_flows import FlowStore, TrainingRequest
from agent.store.model_store import ModelStore
from agent.store.outbox import Outbox
from agent.store.status_file import ServiceStatus
from agent.training.trainer_process import TrainRoundTask
from common.errors import UnsupportedVersionError
from common.messaging import tls
from common.messaging.credentials import Identity
from common.messaging.envelope import MessageRejectedError
from common.messaging.messages import TrainResponse
from common.model.artifact import Model
from common.storage.database import Database
from server.auth.passwords import verify_password
from server.fleet.job_runner import JobRunner
from server.pki.certificate_authority import CertificateAuthority
from server.store.accounts import MIGRATIONS as ACCOUNT_MIGRATIONS
from server.store.accounts import AccountStore, CredentialType
from server.store.cursors import CursorKey
from server.store.incident_migrations import MIGRATIONS as INCIDENT_MIGRATIONS
from server.store.incident_search import IncidentQuery
from server.store.incidents import IncidentStore
from server.store.soc import SocStore
from server.store.soc_migrations import MIGRATIONS as SOC_MIGRATIONS
from tests.formats.write_sample import SAMPLES_DIRECTORY, write_lookups
from tests.support.scapy_captures import START_SECONDS, write_scan

JOB_MU_SQUARED = 1 / 3.73063**2  # μ² at ε = 1 and δ = 1e-5
GATEWAY_DIRECTORY, SOC_DIRECTORY = Path("gateway"), Path("soc")
CLASSES = ("benign", "bruteforce", "ddos", "dos", "portscan")
DATABASE_MIGRATIONS = {
    "gateway/flows.db": FLOW_STORE_MIGRATIONS,
    "gateway/outbox.db": JOURNAL_MIGRATIONS,
    "gateway/recent.db": FLOW_BUFFER_MIGRATIONS,
    "soc/accounts.db": ACCOUNT_MIGRATIONS,
    "soc/incidents.db": INCIDENT_MIGRATIONS,
    "soc/soc.db": SOC_MIGRATIONS,
}


@pytest.fixture(
    scope="module", params=sorted(SAMPLES_DIRECTORY.glob("*.tar.xz")), ids=lambda path: path.name[: -len(".tar.xz")]
)
def sample_directory(request, tmp_path_factory):
    """An unpacked sample, with its broker port replaced by one that is bound here but not listening."""
    shutil.unpack_archive(request.param, directory := tmp_path_factory.mktemp("sample"))
    write_scan(directory / "scan.pcap", "10.0.0.5")
    (directory / "agent.yaml").write_text("capture: scan.pcap\nstate_dir: gateway\nmetrics: off\n")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        for path in directory.glob("*/identity.json"):
            update_json(path, broker={"host": "127.0.0.1", "port": closed_port.getsockname()[1]})
        yield directory


@pytest.fixture(autouse=True)
def _chdir_to_sample_copy(sample_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sample_directory, tmp_path / "copy"))


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_eve_log(directory):
    return [json.loads(line) for line in (directory / "eve.json").read_text().splitlines()]


def test_current_version_has_sample():
    version = tomllib.loads((SAMPLES_DIRECTORY.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    assert (SAMPLES_DIRECTORY / f"{version}.tar.xz").exists(), "run: python -m tests.formats.write_sample"


def read_schema(path):
    """Return the schema version and the definition of every table, index and trigger."""
    with closing(sqlite3.connect(path)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        return version, connection.execute("SELECT type, name, sql FROM sqlite_master ORDER BY type, name").fetchall()


def test_every_sample_database_has_listed_migrations():
    assert {str(path) for path in Path().rglob("*.db")} <= DATABASE_MIGRATIONS.keys()


@pytest.mark.parametrize("file", DATABASE_MIGRATIONS)
def test_database_migrates_to_current_version_with_schema_of_new_database(tmp_path, file):
    migrations, migrated_path, new_path = DATABASE_MIGRATIONS[file], Path(file), tmp_path / "new.db"
    assert migrated_path.exists()
    for path in migrated_path, new_path:
        Database(path, migrations).close()
    version, definitions = read_schema(migrated_path)
    assert version == len(migrations)
    assert (version, definitions) == read_schema(new_path)


def test_model_file_detects_port_scan(ids_agent):
    model = Model.load(Path("site.model"))
    assert (model.classes, model.public_rows.shape) == (CLASSES, (400, 31))
    incident = json.loads(ids_agent("replay", "scan.pcap", "--model", "site.model", "--json").stdout.splitlines()[-1])
    assert [incident["incident"][key] for key in ("kind", "flows", "model")] == ["portscan", 500, model.id]


def test_flow_store_keeps_rows_and_privacy_spending():
    with FlowStore(GATEWAY_DIRECTORY) as store:
        # 30 flows were in the whole first job. All were in three rounds of the second job's ten.
        assert store.get_budget_usage(0.301 * JOB_MU_SQUARED) == [
            ("benign", 550, 520, pytest.approx(1.3 * JOB_MU_SQUARED, rel=1e-4))
        ]
        assert store.get_budget_usage(0.299 * JOB_MU_SQUARED)[0].eligible_count == 0
        assert store.get_budget_usage(1.299 * JOB_MU_SQUARED)[0].eligible_count == 520
        row_counts = Counter()

        def count_rows(features, labels, client_state):
            row_counts.update(map(tuple, features.tolist()))
            return b"", b""

        columns = ("tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts")
        store.train_and_charge(TrainingRequest("another fleet", 1, 1, 0.001, 0, CLASSES, columns), 1, count_rows)
    assert row_counts == {(1, 0, 30): 50, (1, 1, 0): 500}


def test_stored_and_evicted_flows_get_no_new_budget(ids_agent):
    write_lookups(Path("clean.pcap"), "10.0.1.1", 40)
    insert_stats = json.loads(ids_agent("label", "--as", "benign", "clean.pcap", "-c", "agent.yaml", "--json").stdout)
    assert (insert_stats["new"], insert_stats["known"], insert_stats["spent"]) == ({}, 30, 10)


def test_verdicts_can_be_listed_and_undone():
    with FlowStore(GATEWAY_DIRECTORY) as store:
        assert [
            (verdict.action, verdict.flow_count, verdict.is_from_soc, verdict.undone_by)
            for verdict in store.verdict_log.list_verdicts()
        ] == [
            ("import", 40, False, None),
            ("dismiss", 500, True, None),
            ("import", 20, False, None),
            ("import", 20, False, "owner"),
        ]
        assert store.undo_verdicts([2], "owner") == {"": 500}
        assert store.verdict_log.list_active_dismissals() == []


def test_stored_dismissal_suppresses_repeated_scan(ids_agent):
    (GATEWAY_DIRECTORY / "identity.json").unlink()  # so that the service ends with the capture
    result = ids_agent("start", "-c", "agent.yaml")
    assert (result.returncode, result.stdout) == (0, "")
    with FlowBuffer(GATEWAY_DIRECTORY) as flow_buffer:
        assert list(flow_buffer.get_suppression_stats()) == [2]


def test_flow_buffer_keeps_flows_and_incidents():
    with FlowBuffer(GATEWAY_DIRECTORY) as flow_buffer:
        flows = np.concatenate(list(flow_buffer.iter_flows(0, MAX_TIMESTAMP_US)))
        assert [incident.to_eve() for incident in flow_buffer.list_incidents()] == read_eve_log(GATEWAY_DIRECTORY)[1::2]
        assert [incident.sources for incident in flow_buffer.list_incidents()] == [("10.0.0.5",), ("10.0.0.6",)]
    assert Counter(flows["dst_port"].tolist()) == Counter([*range(1, 501)] * 2 + [53] * 5)
    assert flows["timestamp"].min() == START_SECONDS * 10**6


def test_outbox_keeps_pending_reports_and_hmac_key_gives_same_pseudonyms():
    outbox, fleet_id = Outbox(GATEWAY_DIRECTORY), Identity.read(GATEWAY_DIRECTORY / "identity.json").soc_key
    pending_reports = [
        build_incident_report(incident, "pseudonyms", load_or_create_hmac_key(GATEWAY_DIRECTORY))
        for _, incident in outbox.get_oldest_pending(10)
    ]
    assert [(report.id, report.state) for report in pending_reports] == [
        (line["incident"]["id"], line["incident"]["state"]) for line in read_eve_log(GATEWAY_DIRECTORY)[2:]
    ]
    assert (pending_reports[-1].flows, pending_reports[-1].packets) == (500, 1000)
    # Both scans had one target.
    assert pending_reports[-1].to_eve()["dest_ip"] == read_eve_log(SOC_DIRECTORY)[0]["dest_ip"]
    assert outbox.get_last_verdict(fleet_id)[1] == "applied"


def test_status_file_keeps_counters():
    status = ServiceStatus.read(GATEWAY_DIRECTORY)
    assert (status.packets, status.incidents, status.model_version, status.epsilon_limit) == (2005, 2, 2, 2)


@pytest.mark.parametrize("file", ["baggage.bundle", "gateway/identity.json"])
def test_gateway_key_matches_soc_and_certificate_authority(file):
    identity = Identity.read(Path(file))
    tls.create_client_context(identity)
    with SocStore(SOC_DIRECTORY) as soc:
        assert soc.identity.verify_signature(soc.get_public_key("baggage"), identity.sign("a test"), "a test")
    ca_certificate, authority = (
        x509.load_pem_x509_certificate(identity.ca_certificate.encode()),
        CertificateAuthority(SOC_DIRECTORY),
    )
    for pem in identity.certificate, authority.issue_client_certificate("baggage", identity.public_key).pem:
        x509.load_pem_x509_certificate(pem.encode()).verify_directly_issued_by(ca_certificate)


def test_revoked_gateway_stays_revoked():
    revoked = x509.load_pem_x509_crl((SOC_DIRECTORY / "broker/revoked.pem").read_bytes())
    with SocStore(SOC_DIRECTORY) as soc:
        assert [(gateway.name, gateway.is_revoked) for gateway in soc.list_gateways()] == [
            ("baggage", False),
            ("stolen", True),
        ]
        assert soc.get_public_key("stolen") is None
        assert soc.list_revoked_serials() == [f"{entry.serial_number:x}" for entry in revoked] != []


def test_model_stores_keep_released_and_personalized_models():
    model_store = ModelStore(GATEWAY_DIRECTORY, Identity.read(GATEWAY_DIRECTORY / "identity.json"))
    with SocStore(SOC_DIRECTORY) as soc:
        assert [(record.version, record.job_id, record.created_by) for record in soc.list_model_versions()] == [
            (1, None, "owner"),
            (2, 1, "owner"),
        ]
        assert [soc.read_model_file(version) for version in (1, 2)] == [
            model_store.get_model_path(version).read_bytes() for version in (1, 2)
        ]
        assert (model_store.version, model_store.model.id) == (2, soc.list_model_versions()[-1].id)
    assert model_store.load_personalized_model().provenance["personal"] == model_store.model.id


def resume_job():
    """Pass the gateway's saved update to the SOC, train the next round, and return the new saved update."""
    with SocStore(SOC_DIRECTORY) as soc, FlowStore(GATEWAY_DIRECTORY) as flows:
        runner, fleet_id = JobRunner(soc, soc.get_open_job()), soc.identity.soc_key
        saved = flows.get_last_update(fleet_id)
        runner.handle_train_response("baggage", TrainResponse(job=saved.job, round=saved.round, body=saved.payload))
        request, base_model_path = runner.train_request, ModelStore(GATEWAY_DIRECTORY, soc.identity).get_model_path(2)
        task = request.model_dump(include={"job", "round", "settings"})
        TrainRoundTask(
            fleet_id=fleet_id, base_model_path=base_model_path, weights=request.body, mu_squared_limit=1, **task
        ).run(flows)
        return flows.get_last_update(fleet_id)


def test_open_job_resumes_from_checkpoint():
    update = resume_job()
    assert (update.job, update.round, update.total_mu_squared) == (2, 4, pytest.approx(1.4 * JOB_MU_SQUARED, rel=1e-4))
    with SocStore(SOC_DIRECTORY) as soc:
        jobs = [(job.state, job.settings.rounds, len(soc.list_rounds(job.job_id))) for job in soc.list_recent_jobs(9)]
    assert jobs == [("done", 20, 20), ("running", 10, 3)]


def test_incident_store_keeps_incident_verdicts_and_index():
    lines = read_eve_log(SOC_DIRECTORY)
    with IncidentStore(SOC_DIRECTORY) as store:
        (record,) = store.get_incidents(store.search_keys(IncidentQuery(text="worm"), 10))
        assert record.report.to_eve() | {"host": record.gateway, "sequence": 2} == lines[-1]
        assert (record.report.kind, record.report.flows, record.label) == ("portscan", 500, "worm")
        verdicts = [
            (verdict.action, verdict.actor, verdict.outcome)
            for verdict in store.list_verdicts("baggage", record.report.id)
        ]
        assert verdicts == [("dismiss", "ana", "applied"), ("rename", "ana", None)]
        assert [(gateway, verdict.label) for gateway, verdict in store.list_pending_verdicts()] == [("baggage", "worm")]
        assert (store.count_incidents(), store.get_counts_by_kind(9), store.get_cursor(CursorKey.EVE_LOG)) == (
            1,
            {"portscan": 1},
            len(lines),
        )


def test_passwords_tokens_and_sessions_still_authenticate(monkeypatch):
    logins, written_at = json.loads(Path("logins.json").read_text()), Path("logins.json").stat().st_mtime
    monkeypatch.setattr(time, "time", lambda: written_at)
    with AccountStore(SOC_DIRECTORY) as accounts:
        assert accounts.list_users() == ["admin", "ana"]
        assert verify_password(logins["user"], accounts.get_password_hash("ana"))
        assert verify_password(accounts.initial_password_path.read_text().strip(), accounts.get_password_hash("admin"))
        assert [
            accounts.resolve_principal(credential_type, logins[credential_type])
            for credential_type in (CredentialType.API_TOKEN, CredentialType.SESSION)
        ] == ["siem", "ana"]


def set_future_version(path):
    if path.suffix == ".db":
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 99")
    elif path.suffix in (".json", ".bundle"):
        update_json(path, format=99)
    else:
        path.write_bytes(re.sub(rb"\A(fedids \w+) \d+", rb"\1 99", path.read_bytes()))


SERVE_COMMAND, START_COMMAND = (
    "ids-server serve --state-dir soc --port 0 --metrics off",
    "ids-agent start -c agent.yaml",
)


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("site.model", "ids-agent replay scan.pcap --model site.model"),
        ("baggage.bundle", "ids-agent enroll baggage.bundle -c agent.yaml"),
        ("gateway/identity.json", "ids-agent enroll baggage.bundle -c agent.yaml"),
        ("gateway/identity.json", START_COMMAND),
        ("gateway/secret", START_COMMAND),
        ("gateway/flows.db", START_COMMAND),
        ("gateway/recent.db", START_COMMAND),
        ("gateway/outbox.db", START_COMMAND),
        ("gateway/health.json", "ids-agent status -c agent.yaml"),
        ("soc/identity.json", "ids-server renew --state-dir soc"),
        ("soc/authority.pem", "ids-server renew --state-dir soc"),
        ("soc/soc.db", SERVE_COMMAND),
        ("soc/incidents.db", SERVE_COMMAND),
        ("soc/accounts.db", SERVE_COMMAND),
    ],
)
def test_newer_file_is_rejected_and_unchanged(ids_agent, ids_server, file, command):
    set_future_version(path := Path(file))
    before, (program, *arguments) = path.read_bytes(), command.split()
    result = {"ids-agent": ids_agent, "ids-server": ids_server}[program](*arguments, timeout=120)
    message = result.stderr.splitlines()[-1] if result.stderr else ""
    assert result.returncode == 1
    assert message.startswith(f"{program}: {file}: ")
    assert "newer" in message
    assert "upgrade fedids" in message
    assert path.read_bytes() == before


def test_model_store_ignores_newer_model(caplog):
    identity = Identity.read(GATEWAY_DIRECTORY / "identity.json")
    set_future_version(ModelStore(GATEWAY_DIRECTORY, identity).get_model_path(2))
    assert ModelStore(GATEWAY_DIRECTORY, identity).model is None
    assert "upgrade fedids" in caplog.text


def test_newer_aggregate_detector_is_rejected(ids_agent):
    model = Model.load(Path("site.model"))
    dataclasses.replace(model, aggregate_detector=model.aggregate_detector | {"format": 99}).save(Path("site.model"))
    result = ids_agent("replay", "scan.pcap", "--model", "site.model")
    assert result.returncode == 1
    assert "aggregate detector: format 99 is newer" in result.stderr


@pytest.mark.parametrize(
    ("file", "table", "column"),
    [("soc/soc.db", "jobs", "checkpoint"), *(("gateway/flows.db", "answers", part) for part in ("upload", "memory"))],
)
def test_newer_job_state_is_rejected(file, table, column):
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        (serialized,) = database.execute(f"SELECT {column} FROM {table} WHERE {column} NOTNULL").fetchone()
        newer = safetensors.numpy.save(safetensors.numpy.load(serialized) | {"format": np.array(99)})
        database.execute(f"UPDATE {table} SET {column} = ? WHERE {column} NOTNULL", (newer,))
    with pytest.raises((UnsupportedVersionError, MessageRejectedError), match=r"format 99 is newer .* upgrade"):
        resume_job()
