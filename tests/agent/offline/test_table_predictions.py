import polars as pl
import pytest

from agent.offline.flow_export import export_flows
from tests.support.capture_builders import add_timestamps, build_pcap, build_udp_frame


@pytest.mark.parametrize(
    ("cell", "expected"), [("=1+1", "'=1+1"), ("＝1+1", "'＝1+1"), ("@SUM(A1)", "'@SUM(A1)"), ("-1", "-1"), ("a", "a")]
)
def test_csv_output_escapes_formulas_but_not_numbers(tmp_path, cell, expected):
    capture_path, table_path, output_path = (tmp_path / name for name in ("in.pcap", "table.csv", "out.csv"))
    capture_path.write_bytes(build_pcap(add_timestamps(build_udp_frame())))
    export_flows(capture_path, table_path, None, None)
    pl.read_csv(table_path).with_columns(note=pl.lit(cell)).write_csv(table_path)
    export_flows(table_path, output_path, None, None)
    assert pl.read_csv(output_path, infer_schema=False)["note"].to_list() == [expected]
