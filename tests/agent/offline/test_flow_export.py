import csv
import gzip
import os
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scapy.layers.l2 import ARP

from agent.offline.flow_export import export_flows
from common.errors import ConfigError, InvalidDataError
from common.flows.feature_schema import FEATURE_NAMES
from common.model.artifact import DEFAULT_MODEL_PATH, Model
from common.model.inference import Predictor
from tests.support.capture_builders import (
    CLIENT_IP,
    SERVER_IP,
    add_timestamps,
    build_ethernet_header,
    build_pcap,
    build_tcp_frame,
    build_udp_frame,
)

ARP_REQUEST = build_ethernet_header() / ARP(hwsrc="02:00:00:00:00:01", psrc=CLIENT_IP, pdst=SERVER_IP)
PCAP_BYTES = build_pcap(
    add_timestamps(build_tcp_frame("S"), build_tcp_frame("SA", from_server=True), ARP_REQUEST, build_udp_frame(40))
)
# Exceeds the pipe buffer, so a write returns only after the child process has started reading.
LARGE_PCAP_BYTES = build_pcap(add_timestamps(*[bytes(build_udp_frame(1400))] * 1000))
EXPECTED_HEADER = ["src_ip", "src_port", "dst_ip", "dst_port", "protocol", "timestamp", "community_id", *FEATURE_NAMES]


@pytest.fixture
def capture(tmp_path):
    (tmp_path / "in.pcap").write_bytes(PCAP_BYTES)
    return tmp_path / "in.pcap"


def test_flows_writes_rows_to_stdout_and_stats_to_stderr(ids_agent, capture):
    result = ids_agent("flows", capture, env=os.environ | {"TZ": "Asia/Tokyo"})
    header, first_row, _ = csv.reader(result.stdout.splitlines())
    assert header == EXPECTED_HEADER
    assert first_row[:6] == [CLIENT_IP, "40000", SERVER_IP, "80", "6", "2023-11-14T22:13:20.000000Z"]
    assert (result.returncode, result.stderr) == (0, f"{capture}: 4 packets: 3 metered, 1 skipped (not IP); 2 flows\n")


def test_flows_reads_gzip_from_stdin_and_writes_requested_dialect(ids_agent):
    result = ids_agent("flows", "-", "--dialect", "corrected", input=gzip.compress(PCAP_BYTES), text=False)
    assert pl.read_csv(result.stdout)["Total Fwd Packet"].to_list() == [1, 1]


def test_flows_reports_invalid_input_without_writing_output(ids_agent, capture):
    capture.write_bytes(build_pcap(add_timestamps(build_udp_frame()), link_type=253))
    result = ids_agent("flows", capture)
    assert (result.returncode, result.stdout, result.stderr) == (
        1,
        "",
        f"ids-agent: {capture}: unsupported link type 253\n",
    )


def test_flows_exits_cleanly_on_broken_pipe(capture):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "agent", "flows", capture], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(("content", "flow_count"), [(PCAP_BYTES, 2), (build_pcap([]), 0)], ids=["flows", "no flows"])
@pytest.mark.parametrize(
    ("name", "magic", "read_table"),
    [("a.csv", b"src_", pl.read_csv), ("a.csv.gz", b"\x1f\x8b", pl.read_csv), ("a.Parquet", b"PAR1", pl.read_parquet)],
)
def test_output_suffix_selects_format(capture, content, flow_count, name, magic, read_table):
    capture.write_bytes(content)
    export_flows(capture, output := capture.with_name(name), None, None)
    assert output.read_bytes().startswith(magic)
    assert (read_table(output).columns, len(read_table(output))) == (EXPECTED_HEADER, flow_count)


@pytest.mark.parametrize("name", ["old.csv", "old.parquet"])
@pytest.mark.parametrize("content", [b"", build_pcap([], link_type=253), PCAP_BYTES + b"\xff" * 20], ids=range(3))
def test_failed_export_preserves_existing_output(capture, content, name):
    capture.write_bytes(content)
    (output := capture.with_name(name)).write_text("old content")
    with pytest.raises(InvalidDataError):
        export_flows(capture, output, None, None)
    assert output.read_text() == "old content"
    assert set(capture.parent.iterdir()) == {capture, output}


def test_export_writes_flows_before_corruption_to_new_file(capture):
    capture.write_bytes(PCAP_BYTES + b"\xff" * 20)
    with pytest.raises(InvalidDataError, match="after packet 4"):
        export_flows(capture, output := capture.with_name("new.csv"), None, None)
    assert len(pl.read_csv(output)) == 2


def test_export_preserves_output_mode_and_symlink(capture):
    (target := capture.with_name("target.csv")).touch(0o600)
    (link := capture.with_name("link.csv")).symlink_to(target)
    export_flows(capture, link, None, None)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, len(pl.read_csv(target))) == (True, 0o600, 2)


def test_export_rejects_output_that_is_input_or_capture(capture):
    (alias := capture.with_name("alias.csv")).symlink_to(capture)
    (other := capture.with_name("other.pcap")).write_bytes(PCAP_BYTES)
    for output, message in ((capture, "also an input"), (alias, "also an input"), (other, "is a capture")):
        with pytest.raises(ConfigError, match=message):
            export_flows(capture, output, None, None)
        assert output.read_bytes() == PCAP_BYTES


def test_export_error_names_unwritable_output(capture):
    with pytest.raises(FileNotFoundError, match=r"nowhere/a\.csv"):
        export_flows(capture, capture.parent / "nowhere/a.csv", None, None)


@pytest.mark.parametrize("name", ["scored.csv", "scored.parquet"])
def test_predictions_match_between_capture_and_its_table(capture, name):
    export_flows(capture, table := capture.with_name("flows.csv"), None, None)
    model = Model.load()
    expected = Predictor(model).predict_probabilities(
        pl.read_csv(table)[list(model.columns)].to_numpy().astype(np.float32)
    )
    for source in (capture, table):
        export_flows(source, output := capture.with_name(name), DEFAULT_MODEL_PATH, None)
        scored = pl.read_csv(output) if name.endswith("csv") else pl.read_parquet(output)
        assert scored.columns == [*EXPECTED_HEADER, "prediction", "confidence"]
        assert scored["prediction"].to_list() == [model.classes[index] for index in expected.argmax(axis=1)]
        assert scored["confidence"].to_numpy() == pytest.approx(expected.max(axis=1), abs=1e-5)


def test_export_rejects_dialect_for_table(capture):
    export_flows(capture, table := capture.with_name("flows.csv"), None, None)
    with pytest.raises(ConfigError, match="--dialect is for captures"):
        export_flows(table, None, None, "pypi")


@pytest.mark.parametrize(("name", "read_table"), [("a.csv", pl.read_csv), ("a.parquet", pl.read_parquet)])
def test_flows_writes_piped_flows_after_sigint(tmp_path, name, read_table):
    command = [sys.executable, "-m", "agent", "flows", "-", "-o", tmp_path / name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdin.write(LARGE_PCAP_BYTES)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
    assert (process.returncode, read_table(tmp_path / name)["tot_fwd_pkts"].to_list()) == (0, [1000])


def test_flows_leaves_no_file_after_sigterm(tmp_path):
    command = [sys.executable, "-m", "agent", "flows", "-", "-o", tmp_path / "a.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(LARGE_PCAP_BYTES)
        process.stdin.flush()
        process.terminate()
    assert (process.returncode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [])


def test_export_works_without_o_tmpfile(capture, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # how a kernel without O_TMPFILE interprets it
    export_flows(capture, capture.with_name("a.csv"), None, None)
    assert sorted(path.name for path in capture.parent.iterdir()) == ["a.csv", "in.pcap"]
    assert len(pl.read_csv(capture.with_name("a.csv"))) == 2


@pytest.fixture
def input_directory(tmp_path):
    for name, content in {
        "a.pcap": PCAP_BYTES,
        "sub/b": build_pcap(add_timestamps(build_udp_frame(7))),
        ".git/c": PCAP_BYTES,
        "notes": b"hi",
    }.items():
        (path := tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "in"


def test_export_meters_each_capture_in_directory_separately(input_directory, capsys):
    for _ in range(2):  # the second run finds the output of the first
        export_flows(input_directory, input_directory / "all.csv", None, None)
    assert pl.read_csv(input_directory / "all.csv")["totlen_fwd_pkts"].to_list() == [0, 40, 7]
    assert "notes is skipped" in capsys.readouterr().err
    with pytest.raises(InvalidDataError, match="both captures and flow tables"):
        export_flows(input_directory, input_directory / "other.csv", None, None)


def test_export_continues_after_invalid_capture(input_directory):
    (input_directory / "a.pcap").write_bytes(build_pcap([], link_type=253))
    with pytest.raises(InvalidDataError, match=r"a\.pcap: unsupported link type"):
        export_flows(input_directory, output := input_directory.with_name("all.csv"), None, None)
    assert pl.read_csv(output)["totlen_fwd_pkts"].to_list() == [7]


@pytest.mark.parametrize(
    ("source", "name", "dialect", "column"),
    [("labels.csv", "a.csv", None, "label"), (".", "a.parquet", None, "label"), (".", "a.csv", "corrected", "Label")],
)
def test_export_applies_manifest_labels(input_directory, source, name, dialect, column):
    text = f"path,label,attacker_ips,victim_ips,port\na.pcap,portscan,{CLIENT_IP},*,80\nsub/b,benign,,,\n"
    (input_directory / "labels.csv").write_text(text)
    export_flows(input_directory / source, output := input_directory.with_name(name), None, dialect)
    table = pl.read_csv(output) if name.endswith("csv") else pl.read_parquet(output)
    assert table[column].fill_null("").to_list() == ["portscan", "", "benign"]
    with pytest.raises(ConfigError, match="is a label file"):
        export_flows(input_directory, input_directory / "labels.csv", None, None)


@pytest.mark.parametrize(("name", "read_table"), [("all.csv", pl.read_csv), ("all.parquet", pl.read_parquet)])
def test_export_concatenates_tables_with_equal_headers(capture, name, read_table):
    (tables := capture.with_name("tables")).mkdir()
    for table in ("a.csv", "b.csv.gz"):
        export_flows(capture, tables / table, None, None)
    export_flows(tables, output := capture.with_name(name), None, None)
    assert read_table(output)["totlen_fwd_pkts"].to_list() == [0, 40, 0, 40]
    with pytest.raises(ConfigError, match="also an input"):
        export_flows(tables, tables / "a.csv", None, None)
    export_flows(capture, tables / "c.csv", None, "pypi")
    with pytest.raises(InvalidDataError, match="different columns"):
        export_flows(tables, output, None, None)
