import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from agent.labeling.cli import LabelRequest, parse_flow_filter
from common.errors import ConfigError
from tests.support.scapy_captures import write_scan


def test_label_command_dismisses_after_confirmation_lists_and_undoes(tmp_path, ids_agent):
    write_scan(tmp_path / "scan.pcap")
    (config := tmp_path / "agent.yaml").write_text("capture: scan.pcap\nstate_dir: state\n")

    def run_agent(*arguments):
        result = ids_agent(*arguments, "--config", config, stdin=subprocess.DEVNULL)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run_label_on_terminal(answer, *arguments):
        master_fd, slave_fd = pty.openpty()
        os.write(master_fd, answer)
        command = [Path(sys.executable).with_name("ids-agent"), "label", *arguments, "--config", config]
        exit_status = subprocess.run(command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, timeout=120).returncode
        os.close(slave_fd)
        output = b""
        with os.fdopen(master_fd, "rb", buffering=0) as terminal, suppress(OSError):  # a closed pty raises EIO
            while chunk := terminal.read(1 << 16):
                output += chunk
        return exit_status, output.decode()

    incident_id = json.loads(run_agent("start").splitlines()[0])["incident"]["id"][:8]
    exit_status, output = run_label_on_terminal(b"n\n", "--dismiss", incident_id)
    assert (exit_status, "500 new flows: 500 benign" in output) == (1, True)
    assert "portscan from the same source to the same target on the same 500 ports" in output
    exit_status, output = run_label_on_terminal(b"y\n", "--dismiss", incident_id)
    assert (exit_status, "Recorded as verdict 1" in output) == (0, True)
    assert run_agent("start") == ""
    listing = run_agent("label")
    assert all(part in listing for part in (incident_id, "dismissed by verdict 1", "suppresses repeats: 1 so far"))
    assert f"repeats of incident {incident_id}, portscan from 10.0.0.5 to 10.0.0.9 (verdict 1)" in run_agent("status")
    assert json.loads(run_agent("label", "--undo", "1", "--json")) == {"undone": 1, "unlabelled": 500, "left_as": {}}
    assert "portscan" in run_agent("start")


def test_label_command_uses_the_services_max_flows_without_a_config_file(tmp_path, ids_agent):
    write_scan(tmp_path / "scan.pcap")
    (tmp_path / "agent.yaml").write_text("capture: scan.pcap\nstate_dir: state\nstore: {max_flows: 100}\n")
    assert ids_agent("start", "--config", "agent.yaml", cwd=tmp_path).returncode == 0
    result = ids_agent("label", "--as", "worm", "scan.pcap", "--state-dir", "state", "--yes", cwd=tmp_path)
    assert (result.returncode, "the store holds 100 flows" in result.stderr) == (1, True)


def test_parse_flow_filter_accepts_lists_of_hosts_and_ports():
    flow_filter = parse_flow_filter(["10.0.0.5, 10.1.2.3/16", "[fd00::1]"], [], ["22,443"], None, None)
    assert str(flow_filter) == "flows of 10.0.0.5, 10.1.0.0/16, fd00::1 on port 22, 443"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"hosts": [""], "label": "worm"}, "--host is empty"),
        ({"hosts": ["printer"], "label": "worm"}, "give an address or a network"),
        ({"ports": ["70000"], "label": "worm"}, "from 0 to 65535"),
        ({"hosts": ["10.0.0.5"]}, "name the class with --as"),
        ({"rename": "ab"}, "name the class with --as"),
        ({"label": "benign"}, "--as requires"),
        ({"confirm": "ab", "label": "worm"}, "--as requires"),
        ({"confirm": "ab", "dismiss": "ab"}, "no other verdict"),
        ({"dismiss": "ab", "ports": ["22"]}, "no other verdict"),
    ],
)
def test_label_request_rejects_invalid_or_ambiguous_options(options, expected_message):
    values = (options.get(name) for name in ("confirm", "dismiss", "rename", "undo", "label"))
    with pytest.raises(ConfigError, match=expected_message):
        LabelRequest([], *values, parse_flow_filter(options.get("hosts", []), [], options.get("ports", []), None, None))
