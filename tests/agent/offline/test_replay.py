import csv
import dataclasses
import json
import signal
import subprocess
import sys
from datetime import datetime

import pytest
from scapy.all import IP, TCP, Ether, wrpcap

from agent.offline.replay import replay_captures
from common.detection.pipeline import DetectionPipeline
from common.model.artifact import DEFAULT_MODEL_PATH
from tests.support.capture_builders import add_timestamps, build_pcap, build_udp_frame

PCAP_HEADER_BYTES = 24


@pytest.fixture(scope="module")
def scan_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "scan [bold].pcap"
    headers = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP(src="10.0.0.5", dst="10.0.0.9")
    packets = [headers / TCP(sport=50123, dport=port) for port in range(1, 301)]
    for index, packet in enumerate(packets):
        packet.time = 1_700_000_000 + index / 100
    wrpcap(str(path), packets)
    return path


def parse_alerts(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_replay_table_describes_incident(ids_agent, scan_path):
    result = ids_agent("replay", scan_path)
    assert result.returncode == 0
    assert f"{scan_path}: 1 incident" in result.stdout
    for cell in ("2023-11-14 22:13:20", "portscan", "10.0.0.5", "10.0.0.9", "300 ports on 1 host in 3 s"):
        assert cell in result.stdout
    assert "300 packets: 300 metered" in result.stderr


def test_replay_prints_incident_without_sample_flow(scan_path, monkeypatch, capsys):
    replay_capture = DetectionPipeline.replay_capture

    def replay_without_sample_flows(pipeline, capture):
        return (dataclasses.replace(incident, example=None) for incident in replay_capture(pipeline, capture))

    monkeypatch.setattr(DetectionPipeline, "replay_capture", replay_without_sample_flows)
    for as_json in (False, True):
        assert replay_captures([scan_path], None, [], as_json)
        assert "300 ports on 1 host in 3 s" in capsys.readouterr().out


def test_replay_json_emits_eve_alert_on_open_and_close(ids_agent, scan_path):
    opened, closed = parse_alerts(ids_agent("replay", scan_path, "--json"))
    assert (opened["incident"]["state"], closed["incident"]["state"]) == ("open", "closed")
    assert opened["incident"]["id"] == closed["incident"]["id"]
    assert datetime.strptime(closed["timestamp"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp() == 1_700_000_002.99
    assert (closed["event_type"], closed["proto"], closed["pcap_filename"]) == ("alert", "TCP", str(scan_path))
    assert (closed["src_ip"], closed["src_port"], closed["dest_ip"]) == ("10.0.0.5", 50123, "10.0.0.9")
    assert set(closed["alert"]) == {"action", "gid", "signature_id", "rev", "signature", "category", "severity"}
    flows = csv.DictReader(ids_agent("flows", scan_path).stdout.splitlines())
    assert [int(row["dst_port"]) for row in flows if row["community_id"] == closed["community_id"]] == [
        closed["dest_port"]
    ]


def test_replay_gives_same_incidents_from_stdin(ids_agent, scan_path):
    piped = ids_agent("replay", "-", "--json", input=scan_path.read_bytes(), text=False)
    from_file = ids_agent("replay", scan_path, "--json")
    assert (
        [alert["incident"] for alert in parse_alerts(piped)]
        == [alert["incident"] for alert in parse_alerts(from_file)]
        != []
    )


def test_replay_prints_piped_incidents_after_sigint(scan_path):
    # Exceeds the pipe buffer, so the write returns only after the child process has started reading.
    padding = build_pcap(add_timestamps(*[bytes(build_udp_frame(1400))] * 100))[PCAP_HEADER_BYTES:]
    command = [sys.executable, "-m", "agent", "replay", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(scan_path.read_bytes() + padding)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        table, _ = process.communicate()
    assert (process.returncode, b"portscan" in table) == (0, True)


def test_replay_ignores_allowed_source(ids_agent, scan_path):
    assert ids_agent("replay", scan_path, "--allow", "10.0.0.0/29").stdout == f"{scan_path}: no incidents\n"


def test_replay_reports_each_invalid_capture_and_continues(ids_agent, scan_path, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "notes").write_text("not packets at all")
    result = ids_agent("replay", "missing", "empty", "notes", scan_path, "--json", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.splitlines()[:3] == [
        "ids-agent: missing: No such file or directory",
        "ids-agent: empty is empty",
        "ids-agent: notes is not a capture: expected pcap or pcapng, plain or gzipped",
    ]
    assert len(parse_alerts(result)) == 2


def test_replay_reads_truncated_capture_with_warning(ids_agent, scan_path, tmp_path):
    (tmp_path / "short.pcap").write_bytes(scan_path.read_bytes()[:-10])
    result = ids_agent("replay", tmp_path / "short.pcap", "--json")
    assert (result.returncode, parse_alerts(result)[-1]["incident"]["flows"]) == (0, 299)
    assert "truncated" in result.stderr


def test_replay_reports_corrupt_model_in_one_line(ids_agent, scan_path, tmp_path):
    (tmp_path / "model").write_bytes(DEFAULT_MODEL_PATH.read_bytes()[:-100])
    result = ids_agent("replay", scan_path, "--model", tmp_path / "model")
    assert (result.returncode, result.stdout) == (1, "")
    (message,) = result.stderr.splitlines()
    assert "corrupt" in message


def test_replay_imports_no_heavy_library(scan_path):
    program = (
        "import sys, pathlib, agent.offline.replay;"
        "agent.offline.replay.replay_captures([pathlib.Path(sys.argv[1])], None, [], True);"
        "sys.exit(' '.join({'torch', 'polars', 'pydantic', 'onnx', 'scapy'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", program, scan_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_replay_reports_one_incident_per_scan_in_public_captures(ids_agent, data):
    """A regression test, not a measurement: the default model was trained on these captures."""
    with (data / "captures" / "manifest.csv").open() as file:
        manifest_rows = [row for row in csv.DictReader(file) if row["path"].startswith(("attack/", "benign/"))]
    result = ids_agent("replay", "--json", *(row["path"] for row in manifest_rows), cwd=data / "captures")
    assert result.returncode == 0, result.stderr
    incidents_by_path = {row["path"]: [] for row in manifest_rows}
    for alert in parse_alerts(result):
        if alert["incident"]["state"] == "closed":
            incidents_by_path[alert["pcap_filename"]].append((alert["incident"]["kind"], alert["incident"]["sources"]))
    scan_rows = [
        row for row in manifest_rows if row["label"] == "portscan" and "mixed capture" not in row["description"]
    ]
    assert len(scan_rows) == 10
    for row in scan_rows:
        assert incidents_by_path[row["path"]] == [("portscan", [row["attacker_ips"]])], row["path"]
    assert sum(bool(incidents_by_path[row["path"]]) for row in manifest_rows if row["label"] == "benign") <= 3
