from datetime import datetime

import numpy as np
import polars as pl
import pytest

from agent.labeling.table_identities import TableIdentityParser
from agent.store.flow_origins import Precision
from common.tables.reader import InputChunk


def parse_rows(timestamps, sources):
    numeric_cells = pl.DataFrame({name: [17.0] * len(sources) for name in ("src_port", "dst_port", "protocol")})
    cells = numeric_cells.with_columns(src_ip=pl.Series(sources), dst_ip=pl.lit("::1"), timestamp=pl.Series(timestamps))
    features = np.zeros((len(sources), 1), np.float32)
    chunk = InputChunk(cells, numeric_cells, features, np.ones(len(sources), bool))
    return TableIdentityParser(source_index=1).parse_chunk(chunk, features)


@pytest.mark.parametrize(
    ("raw_value", "expected"),
    [
        ("2023-11-14T22:13:20.5+01:00", ["2023-11-14T21:13:20.5Z"]),
        ("11/14/2023 22:13", ["2023-11-14T22:13Z"]),
        ("3/7/2017 8:55:58 PM", ["2017-03-07T20:55:58Z", "2017-07-03T20:55:58Z"]),
        ("01-02-03 04:05", ["2003-01-02T04:05Z", "2003-02-01T04:05Z", "2001-02-03T04:05Z"]),
        ("14 Nov 2023 22:13", ["2023-11-14T22:13Z"]),
        ("1700000000", ["2023-11-14T22:13:20Z"]),
    ],
)
def test_parser_returns_every_interpretation_of_a_date(raw_value, expected):
    [origin] = parse_rows([raw_value], ["10.0.0.5"]).origins
    assert {*origin["starts_us"]} == {datetime.fromisoformat(each).timestamp() * 1e6 for each in expected}
    assert origin["precision"] == Precision.TABLE_TIME


def test_equal_rows_without_a_time_are_fingerprinted_by_connection():
    identities = parse_rows(["13:20.5", None, "2023-11-14 22:13"], ["10.0.0.5", "10.0.0.6", "printer"])
    assert identities.origins["precision"].tolist() == [Precision.NO_TIME, Precision.NO_TIME, Precision.NO_ENDPOINTS]
    assert parse_rows([""], ["10.0.0.6"]).fingerprints[0] == identities.fingerprints[1] != identities.fingerprints[0]
