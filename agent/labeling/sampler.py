"""Stratified sampling of finished flows for the flow buffer.

A flow's stratum is its incident or, if it has none, its client. Its priority is uniform between 0 and the stratum's
flow count in the current hour, and it is kept if its priority is below STRATUM_QUOTA. So a small stratum is kept
entirely, and one of n flows leaves about STRATUM_QUOTA · (1 + ln(n / STRATUM_QUOTA)).
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from agent.store.flow_buffer import BUFFERED_FLOW, SampledBatch, StoredIncident
from agent.suppression.signature import FlowMatchKeys, KeyArray
from common.detection.observations import build_observations
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.records import FLOW_RECORD
from common.packets.records import FLOW_KEY, SECOND_US, RecordArray

STRATUM_QUOTA = 2000  # flows
# Every spoofed client is a stratum of one flow, so each server and the whole link are strata too, with larger quotas.
_SERVER_QUOTA_FACTOR = 8
_LINK_QUOTA_FACTOR = 64
_HOUR_US = 3600 * SECOND_US
_COUNTER_INDEX_BITS = 18
_FEATURE_COLUMNS = slice(-len(FEATURE_NAMES), None)  # of a FLOW_RECORD viewed as 8-byte words


class FlowSampler:
    def __init__(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)
        self._hash_multiplier = self._rng.integers(1 << 64, dtype=np.uint64) | np.uint64(1)
        self._stratum_counts = np.zeros(1 << _COUNTER_INDEX_BITS, np.int64)  # by hash of the stratum's key
        self._current_hour = 0

    def reset_counts(self) -> None:
        """Call this for a new pipeline, whose clock restarts at 0, so that `sample_flows` sees no change of hour."""
        self._stratum_counts[:] = 0

    def sample_flows(self, batches: list[RecordArray], incidents: Collection[StoredIncident]) -> SampledBatch:
        """`batches` hold the final FLOW_RECORD of each flow."""
        if (hour := batches[-1]["clock"][-1] // _HOUR_US) != self._current_hour:
            self._current_hour = hour
            self.reset_counts()
        observations = _concatenate_records(
            [build_observations(batch, np.zeros((len(batch), 1), np.float32)) for batch in batches]
        )
        match_keys = FlowMatchKeys.from_flows(observations)
        incident_keys = _assign_incident_keys(observations["first_seen"].copy(), match_keys, incidents)
        priorities = self._draw_priorities(match_keys, incident_keys)
        is_kept = priorities < STRATUM_QUOTA
        flows = _build_buffered_flows(batches, observations, is_kept)
        return SampledBatch(flows, incident_keys[is_kept] != 0, priorities[is_kept])

    def _draw_priorities(self, match_keys: FlowMatchKeys, incident_keys: KeyArray) -> NDArray[np.float64]:
        """A flow's priority is the highest of its draws. Once rejected, it is not counted in the later strata."""
        in_incident, priorities = incident_keys != 0, np.zeros(len(incident_keys))
        stratifications = (
            (in_incident, incident_keys, 1),
            (~in_incident, ~match_keys.targets, _SERVER_QUOTA_FACTOR),  # inverted, to differ from the host's client key
            (~in_incident, match_keys.sources, 1),
            (~in_incident, incident_keys, _LINK_QUOTA_FACTOR),  # all 0, so one stratum
        )
        for mask, keys, quota_factor in stratifications:
            indices = np.flatnonzero(mask & (priorities < STRATUM_QUOTA))
            draws = self._rng.random(len(indices)) * self._increment_counts(keys[indices]) / quota_factor
            priorities[indices] = np.maximum(priorities[indices], draws)
        return priorities

    def _increment_counts(self, keys: KeyArray) -> NDArray[np.int64]:
        """Count one flow for each of `keys`, and return the new count of each."""
        indices = (keys * self._hash_multiplier >> 64 - _COUNTER_INDEX_BITS).astype(np.intp)
        np.add.at(self._stratum_counts, indices, 1)
        return self._stratum_counts[indices]


def _concatenate_records(arrays: list[RecordArray]) -> RecordArray:
    """Copy bytes, because numpy concatenates structured arrays field by field, which is slower."""
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)


def _assign_incident_keys(
    timestamps: NDArray[np.int64], match_keys: FlowMatchKeys, incidents: Collection[StoredIncident]
) -> KeyArray:
    """Return a key of each flow's incident, or 0. A flow that matches several incidents goes to the smallest."""
    keys, earliest, latest = np.zeros(len(timestamps), np.uint64), int(timestamps.min()), int(timestamps.max())
    overlapping = (
        stored for stored in incidents if stored.time_range[0] <= latest and earliest <= stored.time_range[1]
    )
    for stored in sorted(overlapping, key=lambda stored: -stored.incident.flows):
        keys[stored.find_matching_flows(match_keys, timestamps)] = int(stored.incident.id[:16], 16)
    return keys


def _build_buffered_flows(
    batches: list[RecordArray], observations: RecordArray, is_kept: NDArray[np.bool_]
) -> RecordArray:
    """Keys come from `observations`, which are oriented from client to server, and features from `batches`."""
    observations = observations.compress(is_kept)
    flows = np.zeros(len(observations), BUFFERED_FLOW)
    for name in (*(name for name, _ in FLOW_KEY), "state_flags"):
        flows[name] = observations[name]
    flows["timestamp"] = observations["first_seen"]
    masks = np.split(is_kept, np.cumsum([len(batch) for batch in batches[:-1]], dtype=int))
    words = (batch.view(np.float64).reshape(-1, FLOW_RECORD.itemsize // 8) for batch in batches)
    flows["features"] = np.concatenate([rows[mask, _FEATURE_COLUMNS] for rows, mask in zip(words, masks, strict=True)])
    return flows
