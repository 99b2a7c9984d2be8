import csv
import io
from datetime import UTC, datetime, timedelta
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from common.errors import InvalidDataError, OperationFailedError
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.records import FLOW_RECORD
from common.packets.addresses import split_address
from common.tables.csv_writer import write_csv
from common.tables.output_schemas import CORRECTED_SCHEMA, FEDIDS_SCHEMA, OUTPUT_SCHEMAS, PYPI_SCHEMA, Predictor
from common.tables.parquet_writer import write_parquet
from tests.support.capture_builders import MeteredCapture, add_timestamp, build_pcap, build_tcp_frame


def round_trip_rows(rows, schema=FEDIDS_SCHEMA, predictor=None):
    stream = io.BytesIO()
    write_csv([rows], stream, schema, predictor)
    return list(csv.DictReader(io.StringIO(stream.getvalue().decode(), newline="")))


def round_trip_fields(**fields):
    rows = np.zeros(1, FLOW_RECORD)
    for name, value in fields.items():
        rows[name] = value
    return round_trip_rows(rows)[0]


@given(st.floats(1e-15, 1e18) | st.floats(0.001, 1000))
@example(0.9999999999999999)
@example(99999999999999.99)
def test_csv_float_round_trips_to_fourteen_digits(value):
    assert float(round_trip_fields(flow_iat_std=value)["flow_iat_std"]) == pytest.approx(value, rel=1e-14, abs=0)


@given(st.integers(-1, 2**53))
def test_csv_integer_is_exact(value):
    assert round_trip_fields(totlen_fwd_pkts=value)["totlen_fwd_pkts"] == str(value)


@pytest.mark.parametrize("text", ["0.0", "3.0", "0.1", "1234.5678", "0.000001"])
def test_csv_float_is_shortest_form_with_decimal_point(text):
    assert round_trip_fields(flow_iat_std=float(text))["flow_iat_std"] == text


IPV6_GROUPS = st.lists(st.sampled_from(["0", "0", "1", "a0", "b00", "f00d"]), min_size=8, max_size=8)


@given(st.ip_addresses(v=4) | IPV6_GROUPS.map(":".join).map(IPv6Address))
@example(ip_address("::"))
@example(ip_address(":".join(["ffff"] * 8)))
def test_csv_address_matches_ipaddress_module(address):
    high_bits, low_bits = split_address(address)
    assert round_trip_fields(dst_hi=high_bits, dst_lo=low_bits, ip_version=address.version)["dst_ip"] == str(address)


@given(st.datetimes(datetime(1970, 1, 1)))
@example(datetime(2000, 2, 29, 23, 59, 59, 999999))
@example(datetime(2100, 3, 1))
def test_csv_timestamp_is_utc_with_microseconds(time):
    microseconds = (time - datetime(1970, 1, 1)) // timedelta(microseconds=1)
    assert round_trip_fields(timestamp=microseconds)["timestamp"] == f"{time:%Y-%m-%dT%H:%M:%S.%f}Z"


@pytest.fixture
def rows(tmp_path):
    frames = [
        add_timestamp(0.25, build_tcp_frame("S")),
        add_timestamp(1.75, build_tcp_frame("PA", 30, from_server=True)),
    ]
    (tmp_path / "capture").write_bytes(build_pcap(frames))
    return MeteredCapture(tmp_path / "capture").flow_records


def test_corrected_schema_has_its_headers_and_microseconds(rows):
    (record,) = round_trip_rows(rows, CORRECTED_SCHEMA)
    assert [record[name] for name in ("Flow ID", "Timestamp", "Flow Duration", "Total Bwd packets", "Label")] == [
        "192.0.2.1-198.51.100.2-40000-80-6",
        "2023-11-14 22:13:20.250000",
        "1500000",
        "1",
        "NeedManualLabel",
    ]


def test_pypi_schema_uses_seconds(rows):
    (record,) = round_trip_rows(rows, PYPI_SCHEMA)
    expected = {
        "timestamp": "2023-11-14 22:13:20",
        "flow_duration": "1.5",
        "flow_iat_max": "1.5",
        "flow_byts_s": "20.0",
    }
    assert {name: record[name] for name in expected} == expected


def test_pypi_schema_matches_header_of_tool(rows, data):
    with (data / "flows/as_published/cicflowmeter_pypi_snake_case.csv").open() as file:
        assert list(round_trip_rows(rows, PYPI_SCHEMA)[0]) == next(csv.reader(file))


@pytest.mark.parametrize("class_name", ['=SUM(1,"é")\n', " =1", "＝1"])
def test_csv_escapes_formula_in_class_name(rows, class_name):
    predictor = Predictor(("benign", class_name), lambda rows: np.float32([[0.1, 0.9]]))
    (record,) = round_trip_rows(rows, predictor=predictor)
    assert (record["prediction"], record["confidence"]) == (f"'{class_name}", "0.9")


@pytest.mark.parametrize("dialect", OUTPUT_SCHEMAS)
def test_parquet_and_csv_hold_same_values(rows, dialect):
    repeated_rows = np.repeat(rows, 5000)
    for index, name in enumerate(FEATURE_NAMES):
        repeated_rows[name] = np.arange(len(repeated_rows)) + index
    predictor = Predictor(("benign", "dos"), lambda rows: np.eye(2, dtype=np.float32)[rows["idle_max"].astype(int) % 2])
    csv_stream, parquet_stream = io.BytesIO(), io.BytesIO()
    for write, stream in ((write_csv, csv_stream), (write_parquet, parquet_stream)):
        assert write(
            [repeated_rows[:1], repeated_rows[:0], repeated_rows[1:]], stream, OUTPUT_SCHEMAS[dialect], predictor
        ) == len(repeated_rows)
    table = pl.read_parquet(parquet_stream.getvalue())
    time_column = "Timestamp" if dialect == "corrected" else "timestamp"
    assert table.drop(time_column).equals(pl.read_csv(csv_stream.getvalue()).drop(time_column))
    assert table[time_column][0] == datetime(2023, 11, 14, 22, 13, 20, 250000, UTC)


@pytest.mark.parametrize("write", [write_csv, write_parquet])
def test_writer_propagates_input_error(rows, write):
    def iter_batches():
        yield rows
        raise InvalidDataError("bad input")

    with pytest.raises(InvalidDataError, match=r"^bad input$"):
        write(iter_batches(), io.BytesIO(), FEDIDS_SCHEMA)


@pytest.mark.parametrize("write", [write_csv, write_parquet])
def test_writer_reports_full_disk(rows, write):
    with (
        pytest.raises((OSError, OperationFailedError), match=r"space|disk full"),
        Path("/dev/full").open("wb") as full_device,
    ):
        write([rows], full_device, FEDIDS_SCHEMA)
