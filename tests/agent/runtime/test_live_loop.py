"""The service on a live interface, between network namespaces that have no route out."""

import json
import os
import shutil
import signal
import socket
import subprocess

import polars as pl
import pytest

from agent.runtime.live_loop import get_default_interface
from benchmarks.live import run_gateway
from benchmarks.namespaces import GATEWAY_IP, SENDER_IP, create_isolated_link
from common.errors import ConfigError
from common.runtime.process_group import ProcessGroup
from tests.support.requirements import skip_unless


@pytest.fixture
def link():
    skip_unless(
        os.geteuid() == 0 and all(map(shutil.which, ("ip", "nmap", "tcpdump"))), "needs root, ip, nmap and tcpdump"
    )
    with create_isolated_link() as link:
        yield link


def exchange_traffic(link):
    """TCP with large segments, UDP in fragments, and the ICMP response of a closed port."""
    with link.gateway.enter_namespace():
        server = socket.create_server((GATEWAY_IP, 80))
    with server, link.sender.enter_namespace():
        for size in (1, 3000, 50_000):
            with socket.create_connection((GATEWAY_IP, 80), 5) as client, server.accept()[0] as accepted:
                client.sendall(bytes(size))
                accepted.sendall(accepted.recv(size, socket.MSG_WAITALL))
                while size:
                    size -= len(client.recv(size))
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for size in (10, 4000):
                sender.sendto(bytes(size), (GATEWAY_IP, 9))


def test_live_flows_equal_flows_from_tcpdump_file(link, tmp_path, ids_agent):
    (config := tmp_path / "agent.yaml").write_text("flow_log: live.csv")
    command = ["tcpdump", "-i", "eth0", "--immediate-mode", "-B", "32768", "-w", "-"]
    with run_gateway(link, "--config", config) as gateway, (tmp_path / "dump").open("wb") as dump:
        with link.gateway.enter_namespace():
            tcpdump = subprocess.Popen(command, stdout=dump, stderr=subprocess.PIPE)
        with tcpdump:
            try:
                assert b"listening" in tcpdump.stderr.readline()
                exchange_traffic(link)
                status = gateway.stop()
            finally:
                tcpdump.send_signal(signal.SIGINT)
    assert (gateway.process.returncode, status["drops"]) == (0, 0)

    live = pl.read_csv(tmp_path / "live.csv", try_parse_dates=True)
    from_file = pl.read_csv(ids_agent("flows", tmp_path / "dump", text=False).stdout, try_parse_dates=True)
    assert live["protocol"].to_list() == [6, 6, 6, 17, 1]
    # The kernel may timestamp a packet separately for incident socket.
    time_columns = pl.selectors.matches("time|duration|iat|_s$|rate")
    assert live.drop(time_columns).equals(from_file.drop(time_columns))
    assert (live["timestamp"] - from_file["timestamp"]).dt.total_seconds().abs().max() == 0


def test_scan_after_link_flap_opens_one_incident_without_further_packets(link):
    with run_gateway(link) as gateway:
        link.gateway.run_commands("ip link set eth0 down", "ip link set eth0 up")
        link.sender.run_commands(f"nmap -n -Pn -sS -p1-1000 {GATEWAY_IP}")
        opened = gateway.read_next_incident(30)
        gateway.stop()
        closed, extra_incident = gateway.read_next_incident(0), gateway.read_next_incident(0)
    assert [opened[name] for name in ("state", "kind", "sources", "targets")] == [
        "open",
        "portscan",
        [SENDER_IP],
        [GATEWAY_IP],
    ]
    assert (closed["id"], closed["state"], extra_incident) == (opened["id"], "closed", None)


def test_status_shows_down_link_until_packets_arrive(link, tmp_path, ids_agent):
    def get_status():
        return json.loads(ids_agent("status", "--state-dir", tmp_path, "--json").stdout)

    link.gateway.run_commands("ip link set eth0 down")
    with ProcessGroup(tmp_path) as processes:
        with link.gateway.enter_namespace():
            processes.start_service("gateway", "ids-agent start -i eth0 --state-dir .")
        processes.wait_until(lambda: "eth0 is down" in processes.read_log("gateway"), "the warning")
        processes.wait_until(lambda: get_status()["link_up"] is False, "the status file")
        assert "eth0 is down" in ids_agent("status", "--state-dir", tmp_path).stdout
        link.gateway.run_commands("ip link set eth0 up")
        processes.wait_until(lambda: get_status()["link_up"], "the link")
        exchange_traffic(link)
        processes.wait_until(lambda: get_status()["receiving_packets"], "packets")
        status = get_status()
    assert (status["warnings"], status["packet_rate"] > 0) == ([], True)


def test_incident_opened_before_kill_is_listed_and_closed(link, tmp_path, ids_agent):
    with ProcessGroup(tmp_path) as processes:
        with link.gateway.enter_namespace():
            processes.start_service("gateway", "ids-agent start -i eth0 --state-dir .")
        processes.wait_until(lambda: "watching" in processes.read_log("gateway"), "the capture")
        link.sender.run_commands(f"nmap -n -Pn -sS -p1-1000 {GATEWAY_IP}")
        processes.wait_until(lambda: '"state": "open"' in processes.read_log("gateway"), "the opening")
        processes.stop_service("gateway", signal.SIGKILL)
    (listed,) = json.loads(ids_agent("label", "--state-dir", tmp_path, "--json").stdout)["incidents"]
    ids_agent("start", "-i", "absent0", "--state-dir", tmp_path)
    logged = [json.loads(line)["incident"] for line in (tmp_path / "eve.json").read_text().splitlines()]
    assert [(incident["id"], incident["state"]) for incident in logged] == [
        (listed["id"], "open"),
        (listed["id"], "closed"),
    ]


def test_default_interface_is_that_of_lowest_metric_default_route(tmp_path):
    lines = [
        "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU",
        "lan 0000000A 00000000 0001 0 0 0 00FFFFFF 0",
    ]
    (tmp_path / "route").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match="name one with -i"):
        get_default_interface(tmp_path / "route")
    lines += ["wlan 00000000 0100000A 0003 0 0 600 00000000 0", "wan 00000000 0100000B 0003 0 0 90 00000000 0"]
    (tmp_path / "route").write_text("\n".join(lines))
    assert get_default_interface(tmp_path / "route") == "wan"
