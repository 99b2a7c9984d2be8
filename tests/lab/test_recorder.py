import asyncio
import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.utils import PcapReader, checksum

from lab.recorder import record_scenarios
from lab.scenario import Scenario
from lab.scenarios import SCENARIOS
from tests.support.requirements import skip_unless

ROOT = Path(__file__).parents[2]


def require_namespaces(*programs):
    skip_unless(
        os.geteuid() == 0 and all(map(shutil.which, ("ip", "unshare", *programs))), f"needs root, ip and {programs}"
    )


def read_manifest(directory):
    return list(csv.DictReader((directory / "manifest.csv").read_text().splitlines()))


def read_packets(path, count):
    with PcapReader(str(path)) as reader:
        return reader.read_all(count)


def test_lab_records_live_scan_with_label(tmp_path):
    require_namespaces("nmap", "tcpdump", "nft", "ethtool")
    subprocess.run([sys.executable, "-m", "lab", tmp_path, "--only", "nmap-syn-1"], cwd=ROOT, check=True, timeout=120)

    [row] = read_manifest(tmp_path)
    assert (row["path"], row["label"], row["source"]) == ("portscan/nmap-syn-1.pcap", "portscan", "lab")
    probes = [
        packet for packet in read_packets(tmp_path / row["path"], 600) if TCP in packet and packet[TCP].flags == "S"
    ]
    assert {(packet[IP].src, packet[IP].dst) for packet in probes} == {(row["attacker_ips"], row["victim_ips"])}
    assert len({packet[TCP].dport for packet in probes}) > 200


@pytest.mark.parametrize(
    ("setup", "expected_error"),
    [
        ("ip link add stray type veth peer name other", "unexpected interface"),
        ("ip link set lo up && ip route add default dev lo", "there is a route to default"),
        ("ip link set lo up && ip route add 198.0.0.0/8 dev lo", "there is a route to 198.0.0.0/8"),
    ],
)
def test_require_isolation_rejects_external_link_or_route(setup, expected_error):
    require_namespaces()
    check = f"{sys.executable} -c 'import lab.network; lab.network.require_isolation(set())'"
    result = subprocess.run(
        ["unshare", "--net", "sh", "-c", f"{setup} && {check}"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode
    assert expected_error in result.stderr


def test_synthetic_amplification_is_well_formed_and_deterministic(tmp_path):
    for directory in "one", "two":
        assert asyncio.run(record_scenarios([SCENARIOS["amplification-1"]], tmp_path / directory, seed=0)) == []

    [row] = read_manifest(tmp_path / "one")
    assert (row["label"], row["attacker_ips"]) == ("ddos", "*")
    assert (tmp_path / "one" / row["path"]).read_bytes() == (tmp_path / "two" / row["path"]).read_bytes()
    packets = [
        packet for packet in read_packets(tmp_path / "one" / row["path"], 300) if packet[IP].dst == row["victim_ips"]
    ]
    assert all(
        checksum(packet.original[14:34]) == 0 and packet.wirelen == max(14 + packet[IP].len, 60) for packet in packets
    )
    responses = [packet for packet in packets if UDP in packet][:50]
    assert len(responses) == 50
    for response in responses:
        fragments = [
            packet[IP] for packet in packets if (packet[IP].src, packet[IP].id) == (response[IP].src, response[IP].id)
        ]
        assert sum(fragment.len - 20 for fragment in fragments) == response[UDP].len > 1500
        assert 8 * fragments[-1].frag + fragments[-1].len - 20 == response[UDP].len


def test_recorder_discards_capture_that_fails_verification(tmp_path, capsys):
    def write_single_source_flood(flood):
        [source] = flood.generate_sources(1)
        for timestamp in flood.generate_arrival_times():
            flood.add_udp(timestamp, source, flood.victim, (1024, 80), 0)
        return flood.build_spec("a distributed flood", sources=10)

    assert asyncio.run(
        record_scenarios([Scenario("ddos", "single-source", 1, write_single_source_flood)], tmp_path, seed=0)
    ) == ["single-source-1"]
    assert "1 sources, expected at least 10" in capsys.readouterr().err
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
