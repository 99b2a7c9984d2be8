"""A flow's origin: its connection, its start time, and how precisely the input states them."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from agent.store.fingerprints import TIMESTAMP_BUCKET_US, compute_positions
from common.packets.records import SECOND_US, RecordArray

MAX_START_CANDIDATES = 3  # 01/02/03 can be year-first, day-first or month-first
MAX_ROUNDING_ERROR_US = 60 * SECOND_US

_MAX_UTC_OFFSET_US = 14 * 3600 * SECOND_US
_TIMESTAMP_RESOLUTIONS_US = (MAX_ROUNDING_ERROR_US, SECOND_US, 100_000, 10_000, 1000)


class Precision(IntEnum):
    """How much of a flow's origin is known. The values are stored."""

    NO_ENDPOINTS = 0
    NO_TIME = 1
    TABLE_TIME = 2  # from a table, so it may be rounded or in another time zone, whatever its format
    EXACT = 3  # metered from packets


ORIGIN = np.dtype(
    [
        ("connection", "i8"),  # a hash of the endpoints and the protocol, or 0 with NO_ENDPOINTS
        ("starts_us", "i8", (MAX_START_CANDIDATES,)),  # each interpretation of the date, padded by repeats; 0: unknown
        ("precision", "i8"),
        ("source_index", "i8"),  # distinguishes the files of one import
    ]
)


def build_origins(
    fingerprints: NDArray[np.int64], starts_us: NDArray[np.int64] | int = 0, source_index: int = 0
) -> RecordArray:
    """Return exact origins for flows whose `fingerprints` were computed from the timestamps `starts_us`."""
    origins = np.zeros(len(fingerprints), ORIGIN)
    origins["connection"] = compute_positions(fingerprints) - starts_us // TIMESTAMP_BUCKET_US
    origins["starts_us"] = np.reshape(starts_us, (-1, 1))
    origins["precision"] = Precision.EXACT
    origins["source_index"] = source_index
    return origins


def estimate_rounding_errors_us(origins: RecordArray) -> NDArray[np.int64]:
    """Return the coarsest resolution that each table timestamp is a multiple of, and 0 for other origins."""
    is_table_time = origins["precision"] == Precision.TABLE_TIME
    starts_us = origins["starts_us"][:, 0]
    conditions = [is_table_time & (starts_us % resolution == 0) for resolution in _TIMESTAMP_RESOLUTIONS_US]
    return np.select(conditions, _TIMESTAMP_RESOLUTIONS_US)


def compute_earliest_starts_us(origins: RecordArray, now_us: int) -> NDArray[np.int64]:
    """Return a lower bound on each flow's true start time. It is 0 if the time is unknown or after `now_us`."""
    is_inexact = origins["precision"] != Precision.EXACT
    starts_us = origins["starts_us"].min(axis=1) - is_inexact * (_MAX_UTC_OFFSET_US + MAX_ROUNDING_ERROR_US)
    return np.where(starts_us > now_us, 0, np.maximum(starts_us, 0))
