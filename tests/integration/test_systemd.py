"""The systemd units, the example settings beside them, and the services' notifications to systemd."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from agent.config import GatewayConfig, load_config
from common.config.loader import read_settings
from common.federation.job_config import JobConfig
from common.messaging.credentials import BrokerAddress, Identity
from tests.support.requirements import skip_unless
from tests.support.scapy_captures import write_datagrams

SYSTEMD_DIRECTORY = Path(__file__).parents[2] / "systemd"


@pytest.mark.parametrize("name", ["fedids-agent.service", "fedids-server.service", "fedids-broker.service"])
def test_unit_is_valid_and_has_low_exposure_score(tmp_path, name):
    skip_unless(shutil.which("systemd-analyze") and shutil.which("mosquitto"), "needs systemd and mosquitto")
    unit = tmp_path / name
    unit.write_text((SYSTEMD_DIRECTORY / name).read_text().replace("/opt/fedids/bin", str(Path(sys.executable).parent)))
    verification = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verification.returncode, verification.stderr) == (0, "")
    report = subprocess.run(["systemd-analyze", "security", "--offline=true", unit], capture_output=True, text=True)
    assert float(re.search(r"Overall exposure level for \S+ (\S+)", report.stdout)[1]) <= 3.0


def test_example_settings_are_valid_and_show_actual_defaults(tmp_path):
    for name in "agent.yaml", "job.yaml":
        (tmp_path / name).write_text(re.sub(r"(?m)^#(?=\w|  )", "", (SYSTEMD_DIRECTORY / name).read_text()))
    example_keys = {"interface", "filter", "allow", "flow_log", "state_dir"}
    assert load_config(SYSTEMD_DIRECTORY / "agent.yaml").interface is None
    assert load_config(tmp_path / "agent.yaml").model_dump(exclude=example_keys) == GatewayConfig().model_dump(
        exclude=example_keys
    )
    assert read_settings(tmp_path / "job.yaml", JobConfig) == JobConfig(add_classes=["exfiltration"])


@pytest.mark.parametrize("command", ["server serve --state-dir soc", "agent start --config agent.yaml"])
def test_service_notifies_ready_watchdog_and_stopping(tmp_path, command):
    write_datagrams(tmp_path / "a.pcap", [("10.0.0.1", 1, "10.0.0.2", 2)])
    (tmp_path / "agent.yaml").write_text("capture: a.pcap\nstate_dir: .")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        soc = Identity.generate_for_soc(BrokerAddress(host="127.0.0.1", port=closed_port.getsockname()[1]))
        soc.generate_for_gateway("a").write(tmp_path / "identity.json")
        notify_socket.bind("")  # an abstract address that the kernel picks
        notify_socket.settimeout(300)
        systemd_environment = {
            "NOTIFY_SOCKET": "@" + notify_socket.getsockname()[1:].decode(),
            "WATCHDOG_USEC": "400000",
        }
        with subprocess.Popen(
            [sys.executable, "-m", *command.split()], cwd=tmp_path, env=os.environ | systemd_environment
        ) as service:
            try:
                assert [notify_socket.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
            finally:
                service.send_signal(signal.SIGTERM)
            assert b"STOPPING=1" in iter(lambda: notify_socket.recv(99), None)
    assert service.returncode == 0


@pytest.mark.parametrize("name", ["fedids-agent", "fedids-server"])
def test_unit_has_group_readable_logs_and_private_state(name):
    settings = set((SYSTEMD_DIRECTORY / f"{name}.service").read_text().splitlines())
    assert {f"LogsDirectory={name}", "LogsDirectoryMode=0750", "StateDirectoryMode=0700"} <= settings
