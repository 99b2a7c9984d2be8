"""A SOC and two gateways as real processes, driven by the command line. The tests share one fleet, in order."""

import csv
import json
import os
import signal
import socket
import stat
from collections import defaultdict
from pathlib import Path

import pytest

from agent.store.labeled_flows import FlowStore
from benchmarks.processes import list_child_pids
from common.errors import OperationFailedError
from common.messaging.credentials import Identity
from common.messaging.messages import Heartbeat, TrainResponse
from common.messaging.mqtt_client import MqttClient
from common.messaging.mqtt_recorder import MqttRecorder
from common.runtime.process_group import ProcessGroup
from server.store.soc import SocStore
from tests.support.requirements import skip_unless
from tests.support.scapy_captures import write_datagrams, write_scan

SERVE_COMMAND = "ids-server serve --state-dir soc"


def start_gateway(fleet, name):
    fleet.start_service(name, f"ids-agent start --config {name}.yaml")


def read_status(fleet, name):
    path = fleet.directory / name / "health.json"
    return json.loads(path.read_text()) if path.exists() else {}


def list_trainer_pids(fleet, name):
    return list_child_pids(fleet.services[name].pid)


def has_loaded_torch(pid):
    """Return False also for a process that has exited."""
    try:
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def recreate_with_same_inode(path):
    """Delete `path`, and return a new file that has its inode number if the file system reuses that."""
    inode = path.stat().st_ino
    path.unlink()
    for index in range(1000):
        (new_path := path.with_suffix(f".{index}")).touch()
        if new_path.stat().st_ino == inode:
            break
    return new_path


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ProcessGroup(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start_service("soc", SERVE_COMMAND)
        fleet.wait_until(lambda: "connected" in fleet.read_log("soc"), "the SOC")
        write_datagrams(
            fleet.directory / "traffic.pcap", [("10.0.0.1", 5000 + index, "10.0.0.2", 53) for index in range(40)]
        )
        (fleet.directory / "labels.csv").write_text("path,label\ntraffic.pcap,benign\n")
        for name in "ab":
            (fleet.directory / f"{name}.yaml").write_text(f"capture: traffic.pcap\nstate_dir: {name}\n")
            fleet.run_command(f"ids-server enroll {name} --state-dir soc")
            fleet.run_command(f"ids-agent enroll {name}.bundle --config {name}.yaml")
            start_gateway(fleet, name)
        fleet.run_command("ids-agent label traffic.pcap --config a.yaml")
        with SocStore(fleet.directory / "soc") as fleet.store:
            fleet.wait_until(
                lambda: (
                    [
                        gateway.last_heartbeat and gateway.last_heartbeat.version
                        for gateway in fleet.store.list_gateways()
                    ]
                    == [1, 1]
                ),
                "the gateways",
            )
            yield fleet


def test_secret_files_are_readable_only_by_owner(fleet):
    def get_mode(name):
        return stat.S_IMODE((fleet.directory / name).stat().st_mode)

    assert {*map(get_mode, ("a.bundle", "a/identity.json", "a/flows.db", "soc/identity.json", "soc/soc.db"))} == {0o600}
    assert {get_mode("a"), get_mode("soc")} == {0o700}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ids-server enroll a --state-dir soc", "a is enrolled already"),
        ("ids-server enroll a/+ --state-dir soc", "cannot name a gateway"),
        ("ids-server enroll c -o a.bundle --state-dir soc", "a.bundle exists"),
        ("ids-server status --state-dir elsewhere", "there is no SOC here"),
        ("ids-agent enroll soc/identity.json --state-dir c", "the SOC's own key"),
        ("ids-agent enroll a.bundle --state-dir soc", "soc is the SOC's state directory"),
        ("ids-server status --state-dir a", "a is a gateway's state directory"),
        ("ids-agent enroll traffic.pcap --state-dir c", "not a bundle"),
    ],
)
def test_invalid_command_reports_cause(fleet, command, message):
    with pytest.raises(OperationFailedError, match=message):
        fleet.run_command(command)


def test_job_above_every_privacy_limit_fails_immediately(fleet):
    (fleet.directory / "over_budget.yaml").write_text("privacy: {epsilon: 3}")
    with pytest.raises(OperationFailedError, match="the highest limit is ε = 1 "):
        fleet.run_command("ids-server train over_budget.yaml --state-dir soc")


def test_soc_counts_rejected_messages(fleet):
    identity = Identity.read(fleet.directory / "b.bundle")
    with MqttClient(identity) as client:
        fleet.wait_until(lambda: client.connection_error is None, "the broker")
        client.send(TrainResponse(job=99, round=1))
        client.send(Heartbeat(sequence=1, version=7, epsilon=1, delta=1e-5))
        client.identity = identity.generate_for_gateway("b")
        client.send(TrainResponse(job=99, round=1))
        fleet.wait_until(lambda: fleet.store.get_rejection_counts() == {"forged": 1, "stale": 2}, "the counts")
    assert "1 forged, 2 stale" in fleet.run_command("ids-server status --state-dir soc")


def test_job_survives_killed_processes_without_duplicate_charges_or_updates(fleet):
    """One gateway is suspended during each fault, so the round stays open and the other must resend its update."""
    (fleet.directory / "job.yaml").write_text(
        "rounds: 4\nquorum: 1\nprivacy: {epsilon: 0.5}\ntuning: {server_rate: 1e-5, public_steps: 0}"
    )
    store, gateways = fleet.store, fleet.services

    def list_updates(sender):
        return [
            record
            for record in recorder.decode_messages(store.get_public_key)
            if record.sender == sender and record.message.kind == "update"
        ]

    with MqttRecorder(store.identity) as recorder:
        fleet.wait_until(lambda: recorder.is_subscribed, "the broker")
        gateways["b"].send_signal(signal.SIGSTOP)
        with FlowStore(fleet.directory / "a") as flow_store, flow_store.transaction():  # blocks the trainer
            fleet.start_service("train", "ids-server train job.yaml --state-dir soc")
            fleet.wait_until(lambda: any(map(has_loaded_torch, list_trainer_pids(fleet, "a"))), "a trainer")
            (first_trainer_pid,) = list_trainer_pids(fleet, "a")
            os.kill(first_trainer_pid, signal.SIGKILL)
            fleet.wait_until(lambda: {*list_trainer_pids(fleet, "a")} - {first_trainer_pid}, "another trainer")
        job_id = store.get_open_job().job_id
        fleet.stop_service("train", signal.SIGINT)
        fleet.wait_until(lambda: list_updates("a"), "the first update")

        (trainer_pid,) = list_trainer_pids(fleet, "a")
        assert os.getpriority(os.PRIO_PROCESS, trainer_pid) > os.getpriority(os.PRIO_PROCESS, gateways["a"].pid)
        assert (has_loaded_torch(trainer_pid), has_loaded_torch(gateways["a"].pid)) == (True, False)
        fleet.stop_service("a", signal.SIGKILL)
        fleet.wait_until(lambda: not has_loaded_torch(trainer_pid), "the trainer to exit with its parent")
        update_count = len(list_updates("a"))
        start_gateway(fleet, "a")
        fleet.wait_until(lambda: len(list_updates("a")) > update_count, "a resend")

        gateways["a"].send_signal(signal.SIGSTOP)
        gateways["b"].send_signal(signal.SIGCONT)
        fleet.wait_until(lambda: 2 in {record.message.round for record in list_updates("b")}, "the second round")
        fleet.stop_service("soc", signal.SIGKILL)
        gateways["a"].send_signal(signal.SIGCONT)
        assert store.get_job(job_id).state == "running"
        fleet.start_service("soc", SERVE_COMMAND)
        fleet.wait_until(lambda: store.get_job(job_id).state != "running", "the job")
        assert store.get_job(job_id).outcome == "released model version 2"
        assert [round_record.gateway_names for round_record in store.list_rounds(job_id)] == [["a", "b"]] * 4
        payloads_by_round = defaultdict(set)
        for record in list_updates("a") + list_updates("b"):
            payloads_by_round[record.sender, record.message.round].add(record.payload)
    assert {len(payloads) for payloads in payloads_by_round.values()} == {1}
    status = json.loads(fleet.run_command("ids-agent status --config a.yaml --json"))
    assert status["epsilon_spent"] == pytest.approx(0.5, abs=1e-6)
    fleet.wait_until(lambda: [read_status(fleet, name)["model_version"] for name in "ab"] == [2, 2], "the new model")
    assert [read_status(fleet, name)["refused"] for name in "ab"] == [{}, {}]
    fleet.wait_until(
        lambda: not list_trainer_pids(fleet, "a") and not list_trainer_pids(fleet, "b"), "the trainers to exit"
    )


def test_duplicate_identity_is_reported_until_one_gateway_stops(fleet):
    def get_warnings(command):
        return " ".join(json.loads(fleet.run_command(f"{command} --json"))["warnings"])

    assert "bundle" not in fleet.read_log("soc")  # gateway a has been killed and restarted
    (fleet.directory / "duplicate.yaml").write_text("capture: traffic.pcap\nstate_dir: duplicate\n")
    fleet.run_command("ids-agent enroll b.bundle --config duplicate.yaml")
    start_gateway(fleet, "duplicate")
    fleet.wait_until(lambda: all("same bundle" in fleet.read_log(name) for name in ("b", "duplicate")), "both warnings")
    fleet.wait_until(lambda: read_status(fleet, "b")["link_warnings"], "the status file")
    assert "b: two gateways are running with its bundle" in get_warnings("ids-server status --state-dir soc")
    assert "same bundle" in get_warnings("ids-agent status --config b.yaml")
    assert "the ledger lacks" not in fleet.read_log("b")
    assert fleet.stop_service("duplicate", signal.SIGTERM) == 0
    fleet.wait_until(lambda: not fleet.store.get_gateway("b").has_duplicate, "the warning to clear")


def test_live_gateway_swaps_model_during_capture_and_ignores_own_connection(fleet):
    skip_unless(os.geteuid() == 0, "capturing needs root")
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.bind(("127.0.0.1", 0))
        capture_filter = f"tcp port {fleet.store.identity.broker.port} or udp port {udp_socket.getsockname()[1]}"
        (fleet.directory / "c.yaml").write_text(
            f"interface: lo\nfilter: {capture_filter}\nstate_dir: c\nflow_log: c.csv"
        )
        fleet.run_command("ids-server enroll c --state-dir soc")
        fleet.run_command("ids-agent enroll c.bundle --config c.yaml")
        fleet.services["soc"].send_signal(signal.SIGSTOP)
        start_gateway(fleet, "c")
        fleet.wait_until(lambda: "watching" in fleet.read_log("c"), "the capture")
        udp_socket.sendto(b"before the swap", udp_socket.getsockname())
        fleet.services["soc"].send_signal(signal.SIGCONT)
        fleet.wait_until(lambda: read_status(fleet, "c").get("model_version"), "the fleet's model")
        udp_socket.sendto(b"after it", udp_socket.getsockname())
    assert fleet.stop_service("c", signal.SIGTERM) == 0
    assert read_status(fleet, "c")["packets"] > 10
    flows = csv.DictReader((fleet.directory / "c.csv").read_text().splitlines())
    assert [flow["protocol"] for flow in flows for _ in range(int(flow["tot_fwd_pkts"]))] == ["17", "17"]


def test_gateway_detects_while_soc_is_down_and_services_exit_cleanly(fleet):
    assert fleet.stop_service("b", signal.SIGINT) == 0
    fleet.wait_until(
        lambda: [gateway.name for gateway in fleet.store.list_gateways() if gateway.is_online] == ["a"],
        "b to go offline",
    )
    assert fleet.stop_service("soc", signal.SIGTERM) == 0
    with pytest.raises(OperationFailedError, match="the SOC is not running"):
        fleet.run_command("ids-server train --state-dir soc")
    write_scan(recreate_with_same_inode(fleet.directory / "traffic.pcap")).replace(fleet.directory / "traffic.pcap")
    fleet.wait_until(lambda: read_status(fleet, "a")["captures_read"] == 2, "the new file")
    assert fleet.stop_service("a", signal.SIGTERM) == 0
    assert '"portscan"' in (fleet.directory / "a/eve.json").read_text()
    assert not any("Traceback" in fleet.read_log(name) for name in ("a", "b", "soc"))
