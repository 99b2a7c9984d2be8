"""The service on capture files, with real processes and signals."""

import json
import signal
import socket
import sqlite3
from contextlib import closing

import pytest

from agent.fleet.enrollment import enroll_gateway
from agent.store.flow_buffer import FlowBuffer
from agent.store.outbox import Outbox
from agent.store.status_file import ServiceStatus
from benchmarks.flood_capture import write_flood
from common.messaging.credentials import BrokerAddress, Identity
from common.runtime.process_group import ProcessGroup
from tests.support.scapy_captures import write_datagrams, write_scan

FLOOD_PACKET_COUNT = 1_500_000


@pytest.fixture
def processes(tmp_path):
    (tmp_path / "spool").mkdir()
    (tmp_path / "agent.yaml").write_text("capture: spool\nstate_dir: state\nmetrics: off\n")
    with ProcessGroup(tmp_path) as processes:
        yield processes


@pytest.fixture
def enrolled_gateway(tmp_path):
    """The broker's port is bound but not listening, so incidents stay in the outbox."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        soc = Identity.generate_for_soc(BrokerAddress(host="127.0.0.1", port=reserved.getsockname()[1]))
        soc.generate_for_gateway("a").write(tmp_path / "a.bundle")
        enroll_gateway(tmp_path / "state", tmp_path / "a.bundle")
        yield


def start_gateway(processes, file_count=0):
    (processes.directory / "state/health.json").unlink(missing_ok=True)
    processes.start_service("gateway", "ids-agent start --config agent.yaml")
    wait_for_files(processes, file_count)


def wait_for_files(processes, file_count):
    def has_read_files():
        status = ServiceStatus.read(processes.directory / "state")
        return status and status.captures_read >= file_count

    processes.wait_until(has_read_files, f"{file_count} files")


def read_eve_log(directory):
    return [json.loads(line)["incident"] for line in (directory / "state/eve.json").read_text().splitlines()]


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_stop_within_spool_file_yields_one_incident_with_full_counts(processes, tmp_path, stop_signal):
    write_flood(tmp_path / "spool/flood.pcap", FLOOD_PACKET_COUNT)
    start_gateway(processes)
    processes.wait_until(lambda: '"state": "open"' in processes.read_log("gateway"), "the opening")
    processes.stop_service("gateway", stop_signal)
    write_scan(tmp_path / "spool/scan.pcap", "10.0.0.77")
    start_gateway(processes)
    processes.wait_until(lambda: "scan.pcap: " in processes.read_log("gateway"), "the second file")
    processes.stop_service("gateway", signal.SIGTERM)
    logged = read_eve_log(tmp_path)
    assert [incident["state"] for incident in logged] == ["open", "closed"] * 2
    assert [incident["packets"] for incident in logged[1::2]] == [FLOOD_PACKET_COUNT, 1000]
    with FlowBuffer(tmp_path / "state") as buffer:
        assert [incident.to_eve()["incident"] for incident in buffer.list_incidents()] == logged[1::2]


def assert_recorded_everywhere(directory, closing_packet_counts):
    """One incident has opened once and closed with these counts, in the EVE log, the outbox and the flow buffer."""
    logged = read_eve_log(directory)
    queued = [incident for _, incident in Outbox(directory / "state").get_oldest_pending(9)]
    for incidents in logged, queued:
        assert {incident["id"] for incident in incidents} == {logged[0]["id"]}
        assert [incident["state"] for incident in incidents] == ["open"] + ["closed"] * len(closing_packet_counts)
        assert [incident["packets"] for incident in incidents[1:]] == closing_packet_counts
    with FlowBuffer(directory / "state") as buffer:
        assert [incident.to_eve()["incident"] for incident in buffer.list_incidents()] == logged[-1:]


@pytest.mark.usefixtures("enrolled_gateway")
def test_kill_within_single_capture_path_yields_one_incident_with_full_counts(processes, tmp_path):
    (tmp_path / "agent.yaml").write_text("capture: flood.pcap\nstate_dir: state\nmetrics: off\n")
    write_flood(tmp_path / "flood.pcap", FLOOD_PACKET_COUNT)
    start_gateway(processes)
    processes.wait_until(lambda: '"state": "open"' in processes.read_log("gateway"), "the opening")
    processes.stop_service("gateway", signal.SIGKILL)
    start_gateway(processes, file_count=1)
    assert processes.stop_service("gateway", signal.SIGTERM) == 0
    assert_recorded_everywhere(tmp_path, [FLOOD_PACKET_COUNT])


@pytest.mark.usefixtures("enrolled_gateway")
def test_spool_file_that_grows_after_being_read_gets_superseding_closing(processes, tmp_path):
    write_flood(tmp_path / "complete.pcap", 30_000)
    write_flood(path := tmp_path / "spool/flood.pcap", 10_000)
    start_gateway(processes, file_count=1)
    remainder = (tmp_path / "complete.pcap").read_bytes()[path.stat().st_size :]
    with path.open("ab") as file:
        file.write(remainder)
    wait_for_files(processes, 2)
    assert processes.stop_service("gateway", signal.SIGTERM) == 0
    assert_recorded_everywhere(tmp_path, [10_000, 30_000])


def test_spool_files_are_sampled_alike_and_read_once(processes, tmp_path):
    write_datagrams(tmp_path / "one.pcap", [("10.0.0.5", 10_000 + index, "10.0.0.9", 53) for index in range(1000)])
    start_gateway(processes)
    (tmp_path / "spool/notes.txt").write_text("not a capture")
    for index in range(6):
        (tmp_path / f"spool/{index}.pcap").write_bytes((tmp_path / "one.pcap").read_bytes())
    wait_for_files(processes, 6)
    assert processes.stop_service("gateway", signal.SIGTERM) == 0
    assert "notes.txt is not a capture" in processes.read_log("gateway")
    with FlowBuffer(tmp_path / "state") as buffer:
        assert buffer.get_flow_extent()[0] == 6000
    with closing(sqlite3.connect(tmp_path / "state/spool.db")) as index:
        assert index.execute("SELECT count(*) FROM files").fetchone() == (6,)
