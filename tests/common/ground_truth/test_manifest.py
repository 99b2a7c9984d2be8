import ipaddress

import numpy as np
import pytest

from common.errors import InvalidDataError, LimitExceededError
from common.flows.records import FLOW_RECORD
from common.ground_truth.manifest import RuleCoverage, load_labeled_captures
from common.packets.addresses import split_address

HEADER = "path,label,attacker_ips,victim_ips,label_confidence,start,end,port\n"
NOON = 1_735_732_800  # 2025-01-01 12:00 UTC


def build_flow_records(*flows):
    """Each flow is (source, destination, source port, destination port, seconds after NOON). Omitted values are 0."""
    records = np.zeros(len(flows), FLOW_RECORD)
    for record, flow in zip(records, flows, strict=True):
        source, destination, record["src_port"], record["dst_port"], seconds = flow + (0,) * (5 - len(flow))
        record["src_hi"], record["src_lo"] = split_address(ipaddress.ip_address(source))
        record["dst_hi"], record["dst_lo"] = split_address(ipaddress.ip_address(destination))
        record["timestamp"] = (NOON + seconds) * 10**6
    return records


@pytest.fixture
def label_flows(tmp_path):
    def apply_rules(lines, *flows):
        (tmp_path / "labels.csv").write_text(HEADER + lines)
        (capture,) = load_labeled_captures(tmp_path)
        return capture.label_flows(build_flow_records(*flows)).tolist()

    return apply_rules


def test_rule_labels_only_flows_between_attacker_and_victim(label_flows):
    flows = [("10.0.0.5", "10.1.0.7"), ("10.1.0.7", "10.0.0.5"), ("10.0.0.5", "10.2.0.7"), ("10.0.0.6", "10.1.0.7")]
    assert label_flows("x.pcap,PortScan,10.0.0.5,10.1.0.0/16", *flows) == ["portscan", "portscan", "", ""]


def test_wildcard_matches_any_address(label_flows):
    flows = [("fd00::1", "fd00::9"), ("fd00::1", "fd00::8"), ("1.2.3.4", "10.0.0.9")]
    assert label_flows("x.pcap,ddos,*,fd00::9 10.0.0.9", *flows) == ["ddos", "", "ddos"]


def test_attack_rule_overrides_benign_and_weak_rule_leaves_flow_unlabeled(label_flows):
    lines = "x.pcap,benign\nx.pcap,dos,10.0.0.1,*,weak\nx.pcap,ddos,10.0.0.2,*"
    assert label_flows(lines, *((f"10.0.0.{host}", "10.0.0.9") for host in (1, 2, 3))) == ["", "ddos", "benign"]


def test_benign_rule_excludes_its_attackers(label_flows):
    flows = [("10.0.0.1", "10.0.0.2"), ("10.0.0.3", "10.0.0.2")]
    assert label_flows("x.pcap,benign,10.0.0.1,10.0.0.2,weak", *flows) == ["", "benign"]


def test_rule_port_matches_victim_port(label_flows):
    attacker, victim = "10.0.0.1", "10.0.0.2"
    flows = [(attacker, victim, 999, 22), (victim, attacker, 22, 999), (attacker, victim, 22, 80)]
    assert label_flows(f"x.pcap,bruteforce,{attacker},{victim},,,,22", *flows) == ["bruteforce", "bruteforce", ""]


@pytest.mark.parametrize(
    "start", [NOON, "2025-01-01 12:00", "2025-01-01T13:00:00+01:00", "1/1/2025 12:00:00 PM", "1 Jan 25 11:59:59.5 UTC"]
)
def test_time_bounds_apply_to_first_packet(label_flows, start):
    flows = [("10.0.0.1", "10.0.0.2", 1, 2, seconds) for seconds in (-1, 0, 60, 61)]
    assert label_flows(f"x.pcap,dos,*,*,,{start},{NOON + 60}", *flows) == ["", "dos", "dos", ""]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x.pcap,dos,,10.0.0.1", "attacker_ips is missing"),
        ("x.pcap,dos,10.0.0.256,*", "10.0.0.256"),
        ("x.pcap,dos,*,*,sure", "strong or weak"),
        ("x.pcap,dos,*,*,,01/02/2025 09:00", "day or its month first"),
        ("x.pcap,dos,*,*,,45688.58", "not a date and a time"),
        ("x.pcap,dos,*,*,,,2025-01-01", "not a date and a time"),
        (f"x.pcap,dos,*,*,,{NOON},{NOON - 1}", "end is before start"),
        ("x.pcap,dos,*,*,,,,ssh", "port must be a number"),
        ("x.pcap,dos,*,*\n" * 1001, "over 1,000 lines"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_rule_error_names_capture(label_flows, line, message):
    with pytest.raises(LimitExceededError if "1,000" in message else InvalidDataError, match=rf"'x\.pcap'.*{message}"):
        label_flows(line)


def test_header_aliases_keep_rule_bounds(tmp_path):
    (tmp_path / "labels.csv").write_text(f"Path,Label,Attacker,Victim IP,Start time,Dst Port\nx.pcap,dos,*,*,{NOON},22")
    ((rule,),) = (capture.rules for capture in load_labeled_captures(tmp_path))
    assert (rule.start, rule.port) == (NOON * 10**6, 22)


def test_manifest_is_found_in_ancestor_and_sources_are_inferred(tmp_path):
    paths = ["attack/office/a.pcap", "attack/plant/b.pcap", "lab\\c.pcap", "d.pcap"]
    (tmp_path / "manifest.csv").write_text("Path;Label\n" + "".join(f"{path};Benign\n" for path in paths) + "e.pcap;\n")
    (tmp_path / "attack/office").mkdir(parents=True)
    (tmp_path / "attack/office/a.pcap").touch()

    def load_sources(path):
        return [capture.source for capture in load_labeled_captures(tmp_path / path)]

    assert load_sources(".") == load_sources("manifest.csv") == ["office", "plant", "lab", "d.pcap"]
    assert load_sources("attack") == ["office", "plant"]
    assert load_sources("attack/office/a.pcap") == ["office"]


def test_public_manifest_loads(data):
    captures = load_labeled_captures(data / "captures")
    assert sum(capture.is_benign for capture in captures) == 305
    assert sum(bool(capture.attack_rules) for capture in captures) == 20


@pytest.mark.parametrize(("column", "encoding"), [("path", "utf-32"), ("recording", "utf-8")])
def test_unreadable_nearer_manifest_is_rejected(tmp_path, column, encoding):
    (tmp_path / "day").mkdir()
    nearer_manifest = f"{column},label,attacker_ips,victim_ips\na.pcap,portscan,*,*\n"
    (tmp_path / "day/labels.csv").write_text(nearer_manifest, encoding)
    (tmp_path / "labels.csv").write_text("path,label\nb.pcap,benign\n")
    assert len(load_labeled_captures(tmp_path)) == 1  # it cannot override any label
    (tmp_path / "labels.csv").write_text("path,label\nday/a.pcap,benign\n")
    with pytest.raises(
        InvalidDataError, match=r"day/labels.csv: not a label file \(CSV in UTF-8, .* with the columns path"
    ):
        load_labeled_captures(tmp_path)


def load_single_capture(directory, text, encoding="utf-8"):
    (directory / "labels.csv").write_text(text, encoding)
    (capture,) = load_labeled_captures(directory)
    return capture


@pytest.mark.parametrize(
    ("header", "cells", "attribute", "expected"),
    [
        *((header, NOON, "start", NOON * 10**6) for header in ("Start Date", "first_seen", "time_start", "stime")),
        *((header, NOON * 1000, "end", NOON * 10**6) for header in ("End Date", "last_seen", "Finished at (UTC)")),
        ("Start Date,Start Time", "2025-01-01,12:00", "start", NOON * 10**6),
        ("date,from,to", "2025-01-01,11:00,12:00", "end", NOON * 10**6),
        *((header, 22, "port", 22) for header in ("dport", "id.resp_p", "Server Port")),
        ("sport", 22, "attacker_port", 22),
        ("Proto", "UDP", "protocol", 17),
        ("notes,sha256,# VLAN,attack_type", "a,b,7,c", "label", "dos"),
        ("vlan", "", "label", "dos"),
    ],
)
def test_header_aliases_resolve_to_rule_attributes(tmp_path, header, cells, attribute, expected):
    (rule,) = load_single_capture(tmp_path, f"path,label,Source IP,Target,{header}\nx.pcap,dos,*,*,{cells}").rules
    assert getattr(rule, attribute) == expected


@pytest.mark.parametrize("header", ["vlan", "timezone", "start_local", "Uhrzeit", "порт", "date", "duration"])
def test_unknown_column_is_rejected_by_name(tmp_path, header):
    with pytest.raises(InvalidDataError, match=f"line 2: .*'{header}'"):
        load_single_capture(
            tmp_path,
            f"path,label,attacker,victim,{header},start\nx.pcap,dos,*,*,2025-01-01,"
            + ("12:00" if header == "date" else str(NOON)),
        )


@pytest.mark.parametrize("header", ["src_ip", "source"])
def test_benign_rule_rejects_source_address(tmp_path, header):
    with pytest.raises(InvalidDataError, match=r"line 2: .*attacker_ips"):
        load_single_capture(tmp_path, f"path,label,{header}\nx.pcap,benign,10.0.0.1")


def test_protocol_and_attacker_port_narrow_rule(tmp_path):
    capture = load_single_capture(tmp_path, "file,class,attacker,victim,proto,sport\nx.pcap,dos,10.0.0.1,*,udp,53")
    flows = build_flow_records(*(("10.0.0.1", "10.0.0.2", port, 9) for port in (53, 53, 54)))
    flows["protocol"] = 17, 6, 17
    assert capture.label_flows(flows).tolist() == ["dos", "", ""]


@pytest.mark.parametrize(
    "line",
    ["dos,10.0.0.7,*", "dos,10.0.0.7,*,weak", "benign,10.0.0.7", "benign,,10.0.0.7", f"benign,10.0.0.1,,,{NOON + 1}"],
)
def test_coverage_reports_line_number_of_unmatched_rule(tmp_path, line):
    coverage = RuleCoverage(load_single_capture(tmp_path, f'title\n{HEADER}\nx.pcap,"benign\n"\nx.pcap,{line}'))
    coverage.update(build_flow_records(("10.0.0.1", "10.0.0.2")))
    with pytest.raises(InvalidDataError, match=r"labels\.csv, line 6: .* matches no flow of x\.pcap"):
        coverage.check_matches()


def test_coverage_counts_overridden_rules_and_all_batches(tmp_path):
    lines = "x.pcap,dos,*,*\nx.pcap,ddos,10.0.0.1,*\nx.pcap,benign\nx.pcap,benign,10.0.0.3"
    coverage = RuleCoverage(load_single_capture(tmp_path, HEADER + lines))
    for batch in (
        build_flow_records(("10.0.0.1", "10.0.0.2")),
        build_flow_records(),
        build_flow_records(("10.0.0.3", "10.0.0.2")),
    ):
        coverage.update(batch)
    assert coverage.check_matches() == []


def test_coverage_warns_for_capture_without_flows(tmp_path):
    (warning,) = RuleCoverage(load_single_capture(tmp_path, HEADER + "x.pcap,dos,*,*")).check_matches()
    assert warning.endswith("line 2: x.pcap has no flows to label")
