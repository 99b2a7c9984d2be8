"""An incident's signature: its hosts, ports, peak volumes and connection sizes.

A signature selects the incident's flows for labeling, and recognizes a recurrence of a dismissed incident.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agent.suppression.size_histogram import HISTOGRAM_WINDOW_US, SizeHistogram
from common.detection.observations import CLOSED, ESTABLISHED, NEW_FLOW, PROBE
from common.detection.windows import BURST_WINDOW_US, LONG_WINDOW_US, WINDOW_US
from common.packets.records import RecordArray
from common.text import format_count

MAX_VALUE_SET_SIZE = 512  # a larger set of sources, targets or ports becomes a wildcard
VOLUME_TOLERANCE = 4  # traffic above this multiple of a dismissed incident's peak does not match it
MIN_SCAN_PROBE_COUNT = 15  # this many unmatched (target, port) pairs are a new scan
MIN_UNMATCHED_CONNECTION_COUNT = 5  # this many connections of unmatched sizes are a new attack
_WINDOWS_US = np.array([BURST_WINDOW_US, WINDOW_US, LONG_WINDOW_US])
# A floor for each row of `peak_volumes`. That of long-lived connections is higher, because a few occur by chance.
_MIN_PEAK_VOLUMES = np.array([[1], [1], [5]] * 2)
_FIRST_EPHEMERAL_PORT = 32768
_MIN_EPHEMERAL_PORT_COUNT = 3  # a signature with this many ephemeral ports matches all of them
_ADDRESS_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2⁶⁴ / golden ratio; stored signatures depend on it

KeyArray = NDArray[np.uint64]


class FlowMatchKeys(NamedTuple):
    """For flows oriented from client to server, one key for each value set of a signature."""

    sources: KeyArray
    targets: KeyArray
    ports: KeyArray
    protocol_states: KeyArray  # the protocol, and whether the flow is an established connection or a probe

    @classmethod
    def from_flows(cls, flows: RecordArray) -> Self:
        return cls(
            sources=flows["src_hi"] * _ADDRESS_HASH_MULTIPLIER + flows["src_lo"],
            targets=flows["dst_hi"] * _ADDRESS_HASH_MULTIPLIER + flows["dst_lo"],
            ports=flows["dst_port"].astype(np.uint64),
            protocol_states=flows["protocol"].astype(np.uint64) << 16 | flows["state_flags"] & (ESTABLISHED | PROBE),
        )


@dataclass(frozen=True, eq=False)
class IncidentSignature:
    """The signature of an incident without flows has empty value sets, and matches nothing."""

    attack_classes: frozenset[str]
    value_sets: tuple[KeyArray | None, ...]  # sorted keys for each field of FlowMatchKeys; None is a wildcard
    peak_volumes: NDArray[np.float64]  # see `_compute_peak_volumes`
    size_histogram: SizeHistogram

    @classmethod
    def create_empty(cls) -> Self:
        return cls(
            attack_classes=frozenset(),
            value_sets=(np.zeros(0, np.uint64),) * len(FlowMatchKeys._fields),
            peak_volumes=np.zeros((len(_MIN_PEAK_VOLUMES), len(_WINDOWS_US))),
            size_histogram=SizeHistogram.create_empty(),
        )

    def merge_observations(self, attack_classes: Collection[str], observations: RecordArray) -> Self:
        """Return a signature that also covers `attack_classes` and `observations`, which may be empty."""
        signature = replace(self, attack_classes=self.attack_classes.union(attack_classes))
        if not len(observations):
            return signature
        return replace(
            signature,
            value_sets=tuple(map(_merge_value_set, self.value_sets, FlowMatchKeys.from_flows(observations))),
            peak_volumes=np.maximum(self.peak_volumes, _compute_peak_volumes(observations)),
            size_histogram=self.size_histogram.merge_observations(observations),
        )

    def extrapolate_rate(self, duration_us: int) -> Self:
        """Scale the volumes of an ongoing incident, which has lasted `duration_us`, to whole windows at its rate."""
        duration_us = max(duration_us, BURST_WINDOW_US)
        counts = self.size_histogram.counts * max(1, HISTOGRAM_WINDOW_US / duration_us)
        return replace(
            self,
            peak_volumes=self.peak_volumes * np.maximum(1, _WINDOWS_US / duration_us),
            size_histogram=self.size_histogram._replace(counts=counts),
        )

    def find_matching_flows(self, match_keys: FlowMatchKeys) -> NDArray[np.intp]:
        """Return the indices of the flows that match every value set. Volumes are not compared."""
        indices = np.arange(len(match_keys.sources))
        for name, value_set, all_keys in zip(FlowMatchKeys._fields, self.value_sets, match_keys, strict=True):
            if value_set is None or not len(indices):
                continue
            keys = all_keys[indices]
            is_match = np.isin(keys, value_set)
            if name == "ports" and np.count_nonzero(value_set >= _FIRST_EPHEMERAL_PORT) >= _MIN_EPHEMERAL_PORT_COUNT:
                is_match |= keys >= _FIRST_EPHEMERAL_PORT
            indices = indices[is_match]
        return indices

    def matches_alert(self, observations: RecordArray, match_keys: FlowMatchKeys, is_scan: bool) -> bool:
        """Whether an alert about `observations`, whose keys are `match_keys`, is a recurrence of this incident.

        `observations` may include the host's unrelated traffic, so only the majority must match: an attack within the
        rest raises its own alert, by target or by service. A scan would not, so its unmatched probes are counted.
        """
        is_match = np.zeros(len(observations), bool)
        is_match[self.find_matching_flows(match_keys)] = True
        if not is_match.any():
            return False
        if is_scan:
            unmatched_probes = np.unique(match_keys.targets[~is_match] << 16 ^ match_keys.ports[~is_match])
            is_explained = len(unmatched_probes) < MIN_SCAN_PROBE_COUNT
        else:
            is_recent = observations["clock"] > observations["clock"].max() - WINDOW_US
            volumes = _compute_volumes(observations)[:2] * is_recent  # flows and packets
            is_explained = bool((2 * (volumes * is_match).sum(axis=1) >= volumes.sum(axis=1)).all())
        return is_explained and self._is_within_tolerance(observations.compress(is_match))

    def _is_within_tolerance(self, observations: RecordArray) -> bool:
        volume_limits = VOLUME_TOLERANCE * np.maximum(self.peak_volumes, _MIN_PEAK_VOLUMES)
        if (_compute_peak_volumes(observations) > volume_limits).any():
            return False
        return self.size_histogram.count_excess(observations, VOLUME_TOLERANCE) < MIN_UNMATCHED_CONNECTION_COUNT

    def __str__(self) -> str:
        sources, targets, ports = (
            f"any {noun}" if values is None else f"the same {format_count(len(values), noun).removeprefix('1 ')}"
            for noun, values in zip(("source", "target", "port"), self.value_sets, strict=False)
        )
        return f"{' or '.join(sorted(self.attack_classes))} from {sources} to {targets} on {ports}"

    def to_json(self) -> str:
        """Return the stored form, a positional array."""
        value_sets = [None if values is None else values.tolist() for values in self.value_sets]
        histogram = self.size_histogram.bins.tolist(), self.size_histogram.counts.tolist()
        return json.dumps([sorted(self.attack_classes), value_sets, self.peak_volumes.tolist(), *histogram])

    @classmethod
    def from_json(cls, text: str) -> Self:
        attack_classes, value_sets, peak_volumes, bins, counts = json.loads(text)
        return cls(
            attack_classes=frozenset(attack_classes),
            value_sets=tuple(None if values is None else np.array(values, np.uint64) for values in value_sets),
            peak_volumes=np.array(peak_volumes),
            size_histogram=SizeHistogram(np.array(bins, np.int64), np.array(counts)),
        )


def _merge_value_set(value_set: KeyArray | None, keys: KeyArray) -> KeyArray | None:
    if value_set is None:
        return None
    merged = np.union1d(value_set, keys)
    return merged if len(merged) <= MAX_VALUE_SET_SIZE else None


def _compute_volumes(observations: RecordArray) -> NDArray[np.int64]:
    """Return what each observation adds to three rows: new flows, packets, and long-lived open connections."""
    flags = observations["state_flags"]
    is_open = flags & (ESTABLISHED | CLOSED) == ESTABLISHED
    is_long_lived = observations["last_seen"] - observations["first_seen"] > BURST_WINDOW_US
    packet_counts = observations["sent_packets"] + observations["received_packets"]
    return np.array([flags & NEW_FLOW != 0, packet_counts, is_open & is_long_lived], np.int64)


def _compute_peak_volumes(observations: RecordArray) -> NDArray[np.float64]:
    """Return the peak of each volume (rows) in each of _WINDOWS_US (columns): in total, then of the busiest source.

    A source that attacks a busy server can send far more than any client, and still be a small part of the total.
    """
    volumes = _compute_volumes(observations)
    _, source_indices = np.unique(FlowMatchKeys.from_flows(observations).sources, return_inverse=True)
    is_busiest = [source_indices == np.bincount(source_indices, volume, minlength=1).argmax() for volume in volumes]
    return _compute_window_maxima(observations["clock"], np.concatenate([volumes, volumes * is_busiest]))


def _compute_window_maxima(timestamps: NDArray[np.int64], volumes: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the largest sum of each row of `volumes` over a sliding window, for each of _WINDOWS_US."""
    order = np.argsort(timestamps, kind="stable")
    timestamps, prefix_sums = timestamps[order], np.zeros((len(volumes), len(order) + 1))
    prefix_sums[:, 1:] = volumes[:, order].cumsum(axis=1)
    starts = (np.searchsorted(timestamps, timestamps - window_us, "right") for window_us in _WINDOWS_US)
    return np.transpose([(prefix_sums[:, 1:] - prefix_sums[:, start]).max(axis=1, initial=0) for start in starts])
