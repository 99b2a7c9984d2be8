"""Parses the endpoints and start times of a flow table's rows into fingerprints and origins."""

import ipaddress
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from agent.store.fingerprints import FLOW_IDENTITY, TIMESTAMP_BUCKET_US, FeatureFingerprinter, compute_fingerprints
from agent.store.flow_origins import MAX_START_CANDIDATES, Precision, build_origins
from common.packets.addresses import split_address
from common.packets.records import RecordArray
from common.tables.reader import InputChunk
from common.time_parsing import parse_timestamp, to_microseconds

_ENDPOINT_COLUMNS = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol")
IDENTITY_COLUMNS = (*_ENDPOINT_COLUMNS, "timestamp")

_NUMERIC_DATE = re.compile(r"\s*(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)\b(.*)")
_CACHE_SIZE = 1 << 16


class RowIdentities(NamedTuple):
    records: RecordArray  # FLOW_IDENTITY; `timestamp` is 0 unless the row has endpoints and an ISO 8601 time
    fingerprints: NDArray[np.int64]
    origins: RecordArray


class TableIdentityParser:
    """Identifies the rows of one table, chunk by chunk."""

    def __init__(self, source_index: int) -> None:
        self._source_index = source_index
        self._feature_fingerprinter = FeatureFingerprinter()

    def parse_chunk(self, chunk: InputChunk, portable_features: NDArray[np.float32]) -> RowIdentities:
        records, has_endpoints = _parse_endpoints(chunk)
        has_time_column = "timestamp" in chunk.cells and has_endpoints.any()
        raw_times = chunk.cells["timestamp"].to_list() if has_time_column else []
        if raw_times:
            records["timestamp"] = np.where(has_endpoints, [_parse_iso_time(each) for each in raw_times], 0)
        fingerprints = compute_fingerprints(records)

        origins = build_origins(fingerprints, records["timestamp"], self._source_index)
        origins["connection"][~has_endpoints] = 0
        lacks_iso_time = records["timestamp"] == 0
        if raw_times:
            for index in np.flatnonzero(has_endpoints & lacks_iso_time).tolist():
                origins["starts_us"][index] = _parse_start_candidates(str(raw_times[index]))
        starts_us = origins["starts_us"][:, 0]
        origins["precision"] = np.select(
            [~has_endpoints, starts_us == 0], [Precision.NO_ENDPOINTS, Precision.NO_TIME], Precision.TABLE_TIME
        )

        positions = origins["connection"] + starts_us // TIMESTAMP_BUCKET_US
        fingerprints[lacks_iso_time] = self._feature_fingerprinter.compute_fingerprints(
            portable_features[lacks_iso_time], positions[lacks_iso_time]
        )
        return RowIdentities(records, fingerprints, origins)


def _parse_endpoints(chunk: InputChunk) -> tuple[RecordArray, NDArray[np.bool_]]:
    """Return FLOW_IDENTITY records without timestamps, and a mask of the valid ones. The others are zero."""
    records = np.zeros(len(chunk.values), FLOW_IDENTITY)
    if not {*_ENDPOINT_COLUMNS} <= {*chunk.cells.columns}:
        return records, np.zeros(len(records), bool)
    is_valid = np.ones(len(records), bool)
    for name in ("src_port", "dst_port", "protocol"):
        values = chunk.numeric_cells[name].cast(pl.UInt16, strict=False)
        records[name] = values.fill_null(0)
        is_valid &= values.is_not_null().to_numpy()
    for endpoint in ("src", "dst"):
        addresses = np.array([_parse_address(each) for each in chunk.cells[f"{endpoint}_ip"].to_list()], np.uint64)
        records[f"{endpoint}_hi"], records[f"{endpoint}_lo"], is_address = addresses.T
        is_valid &= is_address != 0
    records[~is_valid] = 0
    return records, is_valid


@lru_cache(_CACHE_SIZE)
def _parse_address(raw_value: Any) -> tuple[int, int, bool]:
    """Return the high and low 64 bits, and whether `raw_value` is an IP address."""
    try:
        return *split_address(ipaddress.ip_address(str(raw_value).strip())), True
    except ValueError:
        return 0, 0, False


def _parse_iso_time(raw_value: Any) -> int:
    """Return µs since 1970, or 0 if `raw_value` is neither a datetime nor ISO 8601. The default zone is UTC."""
    try:
        parsed = raw_value if isinstance(raw_value, datetime) else datetime.fromisoformat(raw_value.strip())
        return to_microseconds(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC))
    except (ValueError, AttributeError, OverflowError):
        return 0


@lru_cache(_CACHE_SIZE)
def _parse_start_candidates(raw_value: str) -> tuple[int, ...]:
    """Return MAX_START_CANDIDATES interpretations of a time in µs since 1970, with repeats, or zeros if it has none."""
    spellings = [raw_value]
    if date := _NUMERIC_DATE.fullmatch(raw_value):
        first, second, third, time_of_day = date.groups()
        year = third if len(third) == 4 else f"20{third}"
        spellings = [f"{year}-{first}-{second}{time_of_day}", f"{year}-{second}-{first}{time_of_day}"]
        if len(third) == 2:
            spellings.append(f"20{first:0>2}-{second}-{third}{time_of_day}")
    starts_us = []
    for spelling in spellings:
        with suppress(ValueError, OverflowError):
            starts_us.append(parse_timestamp(spelling))
    return tuple((starts_us or [0]) * MAX_START_CANDIDATES)[:MAX_START_CANDIDATES]
