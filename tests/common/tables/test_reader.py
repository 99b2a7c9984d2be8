import csv
import gzip
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from common.errors import InvalidDataError, LimitExceededError
from common.flows.feature_schema import FEATURES
from common.tables.dialects import COMMON_FEATURES, NSL_KDD_DIALECT, detect_dialect
from common.tables.output_schemas import PYPI_SCHEMA
from common.tables.reader import TableReader
from tests.support.labeled_data import build_table_rows, make_labeled_flow, write_csv

FLOWS = [
    make_labeled_flow(flow_duration=1234567, flow_iat_mean=1234.5, flow_byts_s="Infinity"),
    make_labeled_flow("DoS Hulk", flow_duration=1234, flow_iat_mean=0.125, flow_pkts_s="NaN"),
]


def read_inputs(path, columns=("flow_duration", "flow_iat_mean"), dialect="fedids"):
    table = TableReader(path)
    return [
        (*values, label) if is_valid else None
        for chunk in table.iter_input_chunks(dialect, columns, passthrough_columns=["label"])
        for values, is_valid, label in zip(
            chunk.values.tolist(), chunk.is_valid, table.extract_labels(chunk)[1], strict=True
        )
    ]


def map_cells(transform):
    return lambda rows: [rows[0], *([transform(cell) for cell in row] for row in rows[1:])]


def map_header(transform):
    return lambda rows: [[transform(cell) for cell in rows[0]], *rows[1:]]


def add_thousands_separators(cell):
    return f"{float(cell):,}" if cell[0].isdigit() else cell


CSV_VARIANTS = {
    "clean": (list, {}),
    "tabs": (list, {"delimiter": "\t"}),
    "old Mac lines": (list, {"lineterminator": "\r"}),
    "all quoted, with a byte order mark": (list, {"quoting": csv.QUOTE_ALL, "encoding": "utf-8-sig"}),
    "decimal commas": (map_cells(lambda cell: cell.replace(".", ",")), {"delimiter": ";"}),
    "thousands": (map_cells(add_thousands_separators), {}),
    "German thousands": (
        map_cells(lambda cell: add_thousands_separators(cell).translate(str.maketrans(".,", ",."))),
        {"delimiter": ";"},
    ),
    "padded": (map_cells(" {} ".format), {}),
    "upper case": (map_header(str.upper), {}),
    "underscores": (map_header(lambda cell: cell.replace(" ", "_")), {}),
    "a title": (lambda rows: [["Tuesday's flows"], [], *rows], {}),
    "empty rows": (lambda rows: [*rows[:2], [], [""] * 79, *rows[2:], []], {}),
    "a repeated header": (lambda rows: [*rows[:2], rows[0], *rows[2:]], {}),
    "a repeated column": (lambda rows: [[*row, row[0]] for row in rows], {}),
    "columns reversed": (lambda rows: [row[::-1] for row in rows], {}),
    "an index": (lambda rows: [[index or "", *row] for index, row in enumerate(rows)], {}),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_reader_accepts_csv_variants(tmp_path, variant):
    transform, csv_options = CSV_VARIANTS[variant]
    path = write_csv(tmp_path / "t.csv", transform(build_table_rows(FLOWS)), **csv_options)
    assert TableReader(path).dialect.name == "cicids2017"
    assert read_inputs(path) == [(1234567, 1234.5, "benign"), (1234, 0.125, "dos")]


def test_reader_detects_gzip_and_parquet_by_magic_number(tmp_path):
    plain = write_csv(tmp_path / "t.csv", build_table_rows(FLOWS, "fedids"))
    (tmp_path / "a").write_bytes(gzip.compress(plain.read_bytes()))
    pl.read_csv(plain).write_parquet(tmp_path / "b[1]")
    assert read_inputs(tmp_path / "a") == read_inputs(tmp_path / "b[1]") == read_inputs(plain) != []


def test_short_rows_do_not_enlarge_chunks(tmp_path):
    path = write_csv(tmp_path / "t.csv", [*build_table_rows(FLOWS), *[[1], []] * 20_000])
    heights = [rows.cells.height for rows in TableReader(path).iter_chunks()]
    assert (sum(heights), max(heights) < 10_000) == (20_002, True)


def test_invalid_rows_keep_their_index_and_are_flagged(tmp_path):
    header, *rows = build_table_rows(
        [make_labeled_flow(flow_duration=value) for value in (5, "", "#DIV/0!", "inf", 6, 7)]
    )
    rows[4].insert(3, "9")
    path = write_csv(tmp_path / "t.csv", [header, *rows, rows[0][:5]])
    assert read_inputs(path) == [(5, 0, "benign"), None, None, None, None, (7, 0, "benign"), None]


def test_reader_accepts_unicode_minus(tmp_path):
    assert read_inputs(write_csv(tmp_path / "t.csv", build_table_rows([make_labeled_flow(flow_duration="−1")]))) == [
        (0, 0, "benign")
    ]


def test_invalid_first_nsl_kdd_record_is_not_skipped_as_preamble(tmp_path):
    records = [[0, protocol, "http", "SF", *[0] * 37, "normal"] for protocol in ("tpc", "tcp")]
    assert read_inputs(write_csv(tmp_path / "t.csv", records), ["protocol_type_tcp"], "nsl-kdd") == [
        None,
        (1, "benign"),
    ]


def test_reader_rejects_ambiguous_decimal_separator(tmp_path):
    path = write_csv(tmp_path / "t.csv", build_table_rows([make_labeled_flow(flow_duration="1.234")]), delimiter=";")
    with pytest.raises(InvalidDataError, match=r"1\.234 could have decimals or thousands"):
        read_inputs(path)


def test_reader_rejects_second_header_with_other_layout(tmp_path):
    rows = build_table_rows(FLOWS)
    with pytest.raises(InvalidDataError, match="second header"):
        read_inputs(write_csv(tmp_path / "t.csv", rows + [row[1:] + row[:1] for row in rows]))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"name,age\nx,3\n", "not a capture .* or a flow table"),
        (lambda data: data.decode().encode("utf-32"), "UTF-8, UTF-16 or Windows-1252"),
        (lambda data: gzip.compress(data)[:-20], "truncated"),
        (lambda data: b"PAR1" + data, "Parquet file is truncated or corrupt"),
        (lambda data: data + b'1,"2\n', "quotation mark"),
        (lambda data: data + b"1" * 400_000, "a row is over"),
        (lambda data: data.replace(b"BENIGN", b"x" * 201), "a label is over 200"),
        (lambda data: data.replace(b"Flow IAT Mean", b"x"), "lacks columns .* flow_iat_mean"),
    ],
)
def test_corrupt_file_error_names_cause(tmp_path, corrupt, message):
    path = write_csv(tmp_path / "t.csv", build_table_rows(FLOWS))
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(LimitExceededError if " is over" in message else InvalidDataError, match=message):
        read_inputs(path)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 2200), st.sampled_from([b'"', b"\0", b"\xff", b"\n", b",", b"\r", b"e"]))))
def test_inserted_bytes_give_finite_rows_or_user_error(tmp_path, insertions):
    path = write_csv(tmp_path / "t.csv", build_table_rows(FLOWS))
    data = bytearray(path.read_bytes())
    for index, inserted_byte in insertions:
        data[index:index] = inserted_byte
    path.write_bytes(data)
    try:
        chunks = list(
            TableReader(path).iter_input_chunks(
                "fedids", ["flow_duration", "flow_pkts_s"], passthrough_columns=["label"]
            )
        )
    except (InvalidDataError, LimitExceededError):
        return
    assert all(np.isfinite(chunk.values).all() and len(chunk.values) == chunk.cells.height for chunk in chunks)


@pytest.mark.parametrize(
    ("tool", "transform", "dialect"),
    [
        ("fedids", str, "fedids"),
        ("fedids", str.upper, "fedids"),
        ("v4", str, "cicflowmeter-v4"),
        ("v4", lambda cell: cell.replace(" ", "_"), "cicflowmeter-v4"),
        ("corrected", str, "cicflowmeter-corrected"),
        ("corrected", lambda cell: re.sub("RST Flags|ICMP|TCP|Bwd Act|Bwd Seg ", "x", cell), "cicflowmeter-v4"),
    ],
)
def test_dialect_is_detected_from_header(tmp_path, tool, transform, dialect):
    assert (
        TableReader(write_csv(tmp_path / "t.csv", map_header(transform)(build_table_rows(FLOWS, tool)))).dialect.name
        == dialect
    )


def test_cicids2017_padding_is_not_payload(tmp_path):
    padded = make_labeled_flow(totlen_fwd_pkts=12, fwd_pkt_len_max=6, totlen_bwd_pkts=106, bwd_pkt_len_max=100)
    columns = ("totlen_fwd_pkts", "fwd_pkt_len_max", "totlen_bwd_pkts")
    assert read_inputs(write_csv(tmp_path / "old.csv", build_table_rows([padded])), columns) == [(0, 0, 106, "benign")]
    assert read_inputs(write_csv(tmp_path / "new.csv", build_table_rows([padded], "corrected")), columns) == [
        (12, 6, 106, "benign")
    ]


def test_cicids2017_header_lengths_are_repaired(tmp_path):
    udp = make_labeled_flow(
        tot_fwd_pkts=2, tot_bwd_pkts=3, totlen_fwd_pkts=70, fwd_header_len=-999, init_fwd_win_byts=-1
    )
    neither = make_labeled_flow(init_fwd_win_byts=-1, fwd_header_len=0, fwd_seg_size_min=0)
    overflowed = make_labeled_flow(tot_fwd_pkts=2000, fwd_header_len=-25536)
    path = write_csv(tmp_path / "t.csv", build_table_rows([udp, neither, overflowed]))
    rows = read_inputs(path, ("fwd_header_len", "bwd_header_len", "fwd_seg_size_min"))
    assert [row[:3] for row in rows] == [(16, 24, 8), (0, 0, 0), (40000, 0, 20)]


def test_zero_duration_rates_and_negative_durations_become_zero(tmp_path):
    flows = [
        make_labeled_flow(flow_duration=duration, tot_bwd_pkts=2, flow_pkts_s="Infinity")
        for duration in (0, -1, 500_000)
    ]
    rows = read_inputs(write_csv(tmp_path / "t.csv", build_table_rows(flows)), ("flow_duration", "flow_pkts_s"))
    assert [row[:2] for row in rows] == [(0, 0), (0, 0), (500_000, 6)]


def test_reader_rejects_inconvertible_columns(tmp_path):
    path = write_csv(tmp_path / "t.csv", build_table_rows([make_labeled_flow(syn_flag_cnt=1)]))
    assert read_inputs(path, ["syn_flag_cnt"], "cicids2017") == [(1, "benign")]
    with pytest.raises(InvalidDataError, match="syn_flag_cnt cannot be converted"):
        read_inputs(path, ["syn_flag_cnt"])
    with pytest.raises(InvalidDataError, match="no conversion"):
        read_inputs(path, ["flow_duration"], "cicflowmeter-v4")


def test_python_dialect_is_rejected_for_fedids_model(data):
    table = TableReader(data / "flows/as_published/cicflowmeter_pypi_snake_case.csv")
    with pytest.raises(InvalidDataError, match="whole frames"):
        table.iter_input_chunks("fedids", COMMON_FEATURES)


def test_pypi_output_is_rejected_as_python_dialect(tmp_path):
    names = [column.header for column in PYPI_SCHEMA]
    frames, payloads = (write_csv(tmp_path / f"{length}.csv", [names, [length] * len(names)]) for length in (54, 0))
    (chunk,) = TableReader(frames).iter_input_chunks("cicflowmeter-python", ["totlen_fwd_pkts"])
    assert chunk.values.tolist() == [[54]]
    with pytest.raises(InvalidDataError, match="write it again without --dialect"):
        TableReader(payloads).iter_input_chunks("cicflowmeter-python", ["totlen_fwd_pkts"])


@pytest.mark.parametrize(
    ("dataset", "class_counts"),
    [
        ("cicids2017", {"benign": 30802, "portscan": 6142, "dos": 20980, "bruteforce": 9094, "webattack": 2136}),
        ("cicids2017_improved", {"portscan": 14740, "ddos": 7362, "botnet": 736, "infiltration": 36}),
        ("cse_cic_ids2018", {"dos": 18466, "ddos": 11730, "bruteforce": 9206, "webattack": 60, "infiltration": 20}),
        ("cic_ddos2019", {"benign": 5000, "ddos": 60439}),
    ],
)
def test_public_tables_have_only_valid_rows_and_normalized_labels(data, dataset, class_counts):
    table = TableReader(data / "flows" / dataset / "rows.csv.gz")
    chunks = list(table.iter_input_chunks("fedids", COMMON_FEATURES, passthrough_columns=["label"]))
    assert all(chunk.is_valid.all() for chunk in chunks)
    assert (
        class_counts.items()
        <= dict(pl.concat(table.extract_labels(chunk)[1] for chunk in chunks).value_counts().rows()).items()
    )


def test_nsl_kdd_has_five_classes(data):
    table = TableReader(data / "flows/nsl_kdd/KDDTest+.txt.gz")
    chunks = list(
        table.iter_input_chunks("nsl-kdd", list(NSL_KDD_DIALECT.native_columns), passthrough_columns=["label"])
    )
    class_counts = dict(pl.concat(table.extract_labels(chunk)[1] for chunk in chunks).value_counts().rows())
    assert class_counts == {"benign": 9711, "dos": 7458, "probe": 2421, "r2l": 2754, "u2r": 200}
    assert all((chunk.values[:, 38:].sum(axis=1) == 3).all() for chunk in chunks)


def test_headerless_fragments_are_not_treated_as_overflow(tmp_path):
    path = write_csv(tmp_path / "t.csv", build_table_rows([make_labeled_flow(tot_fwd_pkts=50, fwd_header_len=72)]))
    assert read_inputs(path, ("fwd_header_len",))[0][0] == 72


@pytest.mark.parametrize(
    ("first_header", "dialect"), [("SRC_IP", "cicflowmeter-python"), ("flow_id", "cicflowmeter-v4")]
)
def test_snake_case_dialects_are_distinguished_in_upper_case(first_header, dialect):
    names = [
        feature.name.upper() for feature in FEATURES if feature.cicflowmeter_v4 and feature.name != "cwr_flag_count"
    ]
    assert detect_dialect([first_header, *names, "CWE_FLAG_COUNT"]).name == dialect
