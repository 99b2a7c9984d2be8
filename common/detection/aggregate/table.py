"""The fixed-size, set-associative hash table of aggregates.

A new key evicts the least active aggregate of its set. If that one has not expired, the key is admitted only on its
second attempt, so that spoofed sources, which mostly occur once, evict nothing.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.detection.aggregate.counters import (
    AGGREGATE,
    BURST_PACKETS,
    CLASS_COUNT,
    DECAY_INTERVAL_US,
    OBSERVATIONS,
    RECEIVED_BYTES,
    RECEIVED_PACKETS,
    SCORE_SUMS,
    SENT_BYTES,
    SENT_PACKETS,
    apply_decay,
    approximate_log2,
    count_closed_connection,
    count_flagged_flow,
    count_new_flow,
    count_not_established,
    count_open_connection,
)
from common.detection.aggregate.keys import KEY_TYPES, FlowKeyHashes, compute_aggregate_key
from common.detection.observations import CLOSED, NEW_FLOW, NOT_ESTABLISHED
from common.detection.windows import WINDOW_US
from common.jit.decorators import jit_inline
from common.jit.intrinsics import prefetch, select_branchless, to_int64
from common.packets.records import Record, RecordArray

_SET_COUNT, _WAY_COUNT = 1024, 8
_ADMISSION_FILTER_SIZE = 1 << 16
_ADMIT_PACKET_COUNT = 100  # an observation with this many packets bypasses the admission filter
_AGGREGATE_BYTES = AGGREGATE.itemsize


class AggregateTable(NamedTuple):
    aggregates: RecordArray
    words: NDArray[np.uint64]  # a view of `aggregates`, for zeroing a slot quickly
    keys: NDArray[np.uint64]
    expiry_times: NDArray[np.int64]  # when each aggregate will have decayed to one observation; the earliest is evicted
    admission_filter: NDArray[np.uint32]  # the low bits of keys that were rejected because their set was full


def create_aggregate_table() -> AggregateTable:
    slot_count = len(KEY_TYPES) * _SET_COUNT * _WAY_COUNT
    words = np.zeros((slot_count, AGGREGATE.itemsize // 8), np.uint64)
    aggregates = words.view(AGGREGATE).reshape(slot_count)
    return AggregateTable(
        aggregates,
        words,
        np.zeros(slot_count, np.uint64),
        np.zeros(slot_count, np.int64),
        np.zeros(_ADMISSION_FILTER_SIZE, np.uint32),
    )


@jit_inline
def _clear_slot(table: AggregateTable, slot: int) -> None:
    for word in range(table.words.shape[1]):
        table.words[slot, word] = 0


@jit_inline
def _get_first_slot(key_type: int, key: np.uint64) -> int:
    return (key_type * _SET_COUNT + to_int64(key >> np.uint64(32)) % _SET_COUNT) * _WAY_COUNT


@jit_inline
def _get_admission_index(key_type: int, key: np.uint64) -> int:
    return (to_int64(key >> np.uint64(44)) + key_type) % _ADMISSION_FILTER_SIZE


@jit_inline
def _find_slot(table: AggregateTable, key_type: int, key: np.uint64, observation: Record) -> int:
    """Return the slot that holds `key`, or else the slot that it may evict, or else -1."""
    first_slot, matching_slot = _get_first_slot(key_type, key), -1
    for way in range(_WAY_COUNT):
        matching_slot = select_branchless(table.keys[first_slot + way] == key, first_slot + way, matching_slot)
    if matching_slot >= 0:
        return matching_slot
    eviction_slot, min_expiry_time = first_slot, table.expiry_times[first_slot]
    for way in range(1, _WAY_COUNT):
        eviction_slot = select_branchless(
            table.expiry_times[first_slot + way] < min_expiry_time, first_slot + way, eviction_slot
        )
        min_expiry_time = min(min_expiry_time, table.expiry_times[first_slot + way])
    is_second_attempt = table.admission_filter[_get_admission_index(key_type, key)] == np.uint32(key)
    is_large = observation.sent_packets + observation.received_packets >= _ADMIT_PACKET_COUNT
    return select_branchless((min_expiry_time <= observation.clock) | is_large | is_second_attempt, eviction_slot, -1)


@jit_inline
def prefetch_aggregates(table: AggregateTable, hashes: FlowKeyHashes, observation: Record) -> None:
    """Prefetch the aggregates that an upcoming `observation` will update or evict."""
    for key_type in range(len(KEY_TYPES)):
        slot = _find_slot(table, key_type, compute_aggregate_key(hashes, key_type), observation)
        if slot >= 0:
            for offset in range(0, _AGGREGATE_BYTES, 64):
                prefetch(table.aggregates, slot, offset)


@jit_inline
def find_or_admit_aggregate(table: AggregateTable, key_type: int, key: np.uint64, observation: Record) -> int:
    """Return the slot of the aggregate for `key`, or -1 if the key is not admitted yet."""
    slot = _find_slot(table, key_type, key, observation)
    if slot < 0:
        table.admission_filter[_get_admission_index(key_type, key)] = np.uint32(key)
    elif table.keys[slot] != key:
        _clear_slot(table, slot)
        table.keys[slot], table.expiry_times[slot] = key, observation.clock + WINDOW_US
        table.aggregates[slot].last_decay_time = observation.clock
    return slot


@jit_inline
def update_aggregate(
    table: AggregateTable,
    slot: int,
    key_type: int,
    observation: Record,
    hashes: FlowKeyHashes,
    scores: NDArray[np.float32],
) -> None:
    """Count `observation` in `slot`. `scores` holds the flow model's probability of each of BUILTIN_ATTACK_CLASSES."""
    aggregate = table.aggregates[slot]
    counts, flags = aggregate.counts, to_int64(observation.state_flags)
    if observation.clock - aggregate.last_decay_time >= DECAY_INTERVAL_US:
        apply_decay(aggregate, observation.clock)
    packet_count = np.float32(observation.sent_packets + observation.received_packets)
    counts[OBSERVATIONS] += 1
    counts[SENT_PACKETS] += observation.sent_packets
    counts[RECEIVED_PACKETS] += observation.received_packets
    counts[SENT_BYTES] += observation.sent_bytes
    counts[RECEIVED_BYTES] += observation.received_bytes
    counts[BURST_PACKETS] += packet_count
    if flags & NOT_ESTABLISHED:
        count_not_established(aggregate, observation, packet_count)
    elif flags & CLOSED:
        count_closed_connection(aggregate, observation)
    else:
        count_open_connection(aggregate, observation, hashes)
    if flags & NEW_FLOW:
        count_new_flow(aggregate, observation, hashes, key_type)
    if observation.predicted_class:
        count_flagged_flow(aggregate, observation, hashes)
    for class_index in range(CLASS_COUNT):
        counts[SCORE_SUMS + class_index] += scores[class_index]
    aggregate.change_score += 1 + packet_count / 64
    log_weight = approximate_log2(counts[OBSERVATIONS] + counts[SENT_PACKETS] / 64)
    table.expiry_times[slot] = observation.clock + to_int64(log_weight * WINDOW_US)
