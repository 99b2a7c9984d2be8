"""A histogram of an incident's connection sizes, which tells password guessing from real logins at any rate."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from common.detection.observations import CLOSED, PROBE
from common.detection.windows import WINDOW_US
from common.packets.records import RecordArray

HISTOGRAM_WINDOW_US = 2 * WINDOW_US
MAX_BIN_COUNT = 512  # the bins with the highest counts are kept
_BINS_PER_DOUBLING = 2
_COORDINATE_SHIFTS = 8 * np.arange(4)


class SizeHistogram(NamedTuple):
    """A bin packs four one-byte coordinates: request bytes, response bytes and exchange count on a logarithmic scale,
    and whether the connection has closed."""

    bins: NDArray[np.int64]
    counts: NDArray[np.float64]  # each bin's highest observation count within HISTOGRAM_WINDOW_US

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros(0))

    def merge_observations(self, observations: RecordArray) -> Self:
        bins, timestamps = _compute_bins(observations)
        window_indices = (timestamps - timestamps[:1]) // HISTOGRAM_WINDOW_US
        window_bins, window_counts = np.unique(window_indices << 32 | bins, return_counts=True)
        bins = np.append(self.bins, window_bins & 0xFFFFFFFF)
        counts = np.append(self.counts, window_counts.astype(float))
        order = np.argsort(-counts, kind="stable")
        _, first_occurrences = np.unique(bins[order], return_index=True)
        kept_indices = order[np.sort(first_occurrences)[:MAX_BIN_COUNT]]
        return type(self)(bins[kept_indices], counts[kept_indices])

    def count_excess(self, observations: RecordArray, tolerance: float) -> float:
        """Count the observations of the latest window that exceed their bin's allowance.

        The allowance is `tolerance` times the highest count among the stored bins within one step in each coordinate.
        """
        bins, timestamps = _compute_bins(observations)
        is_recent = timestamps > timestamps.max(initial=0) - HISTOGRAM_WINDOW_US
        bins, counts = np.unique(bins[is_recent], return_counts=True)
        is_adjacent = (abs(_unpack_coordinates(bins)[:, None] - _unpack_coordinates(self.bins)) <= 1).all(axis=2)
        allowances = tolerance * (is_adjacent * self.counts).max(axis=1, initial=0)
        return float(np.maximum(0, counts - allowances).sum())


def _compute_bins(observations: RecordArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the bin and the time of each observation, skipping probes, which carry no payload."""
    connections = observations.compress(observations["state_flags"] & PROBE == 0)
    sizes = (connections[name] for name in ("request_bytes", "response_bytes", "exchange_count"))
    log_sizes = (_BINS_PER_DOUBLING * np.log2(1.0 + size) for size in sizes)
    closed_coordinate = 2 * (connections["state_flags"] & CLOSED != 0)  # 2, so that open and closed are not adjacent
    coordinates = np.array([*log_sizes, closed_coordinate], np.int64)
    return (coordinates << _COORDINATE_SHIFTS[:, None]).sum(axis=0), connections["clock"]


def _unpack_coordinates(bins: NDArray[np.int64]) -> NDArray[np.int64]:
    return bins[:, None] >> _COORDINATE_SHIFTS & 0xFF
