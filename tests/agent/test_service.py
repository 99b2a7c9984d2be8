"""`ids-agent start` as a process, on one capture file."""

import json
import os

import pytest

from agent.store.incident_journal import IncidentJournal, Transition
from common.storage.lock import lock_state_directory
from tests.support.incident_factory import make_incident
from tests.support.scapy_captures import write_scan


@pytest.fixture(scope="module")
def scan_path(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.pcap")


@pytest.fixture
def start_gateway(tmp_path, ids_agent):
    def run(settings, **options):
        (tmp_path / "agent.yaml").write_text(f"state_dir: state\n{settings}")
        return ids_agent("start", "--config", tmp_path / "agent.yaml", **options)

    return run


def test_standalone_gateway_logs_incidents_and_flows_without_torch(tmp_path, start_gateway, scan_path, ids_agent):
    result = start_gateway(
        f"capture: {scan_path}\nflow_log: flows.csv", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert result.returncode == 0
    incidents = [json.loads(line)["incident"] for line in result.stdout.splitlines()]
    assert [(incident["state"], incident["kind"], incident["sources"]) for incident in incidents] == [
        ("open", "portscan", ["10.0.0.5"]),
        ("closed", "portscan", ["10.0.0.5"]),
    ]
    assert (tmp_path / "state/eve.json").read_text() == result.stdout
    assert (tmp_path / "flows.csv").read_text() == ids_agent("flows", scan_path).stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert "torch" not in imported
    status = ids_agent("status", "--config", tmp_path / "agent.yaml").stdout
    assert "1,000 packets, 0 dropped by the kernel, 1 incident" in status


def test_orphan_is_closed_once_even_if_start_fails(tmp_path, start_gateway):
    (tmp_path / "state").mkdir()
    IncidentJournal(tmp_path / "state").append_transitions(
        [Transition(make_incident(state="open"), is_logged=True)], False
    )
    for _ in range(2):
        assert start_gateway("interface: absent0").returncode == 1
        (line,) = (tmp_path / "state/eve.json").read_text().splitlines()
        assert json.loads(line)["incident"]["state"] == "closed"


def test_allowed_scanner_produces_no_incident(start_gateway, scan_path):
    result = start_gateway(f"capture: {scan_path}\nallow:\n  - source: 10.0.0.0/29\n")
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("capture: absent.pcap", "absent.pcap: No such file or directory"),
        ("capture: agent.yaml", "agent.yaml is not a capture"),
        ("capture: agent.yaml\nmodel: agent.yaml", "agent.yaml: not a fedids model file"),
        ("privacy:\n  epsilon: -1", "agent.yaml: privacy.epsilon must be greater than 0"),
    ],
)
def test_invalid_input_exits_with_one_message(start_gateway, settings, message):
    result = start_gateway(settings)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_second_service_in_state_directory_is_rejected(tmp_path, start_gateway, scan_path):
    with lock_state_directory(tmp_path / "state"):
        assert "a running service uses this state directory" in start_gateway(f"capture: {scan_path}").stderr
