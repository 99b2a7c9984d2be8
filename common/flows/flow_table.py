"""The flow table: lookup, slot allocation, growth and eviction.

Slots are allocated one at a time and reclaimed only in batches, after which the hash index is rebuilt. The index
therefore needs no deletion, and no output depends on the hash seed.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.flows.flow_state import FLOW_STATE, is_forward
from common.jit.decorators import jit_inline, jit_kernel
from common.jit.hashing import mix_hash
from common.jit.intrinsics import prefetch
from common.packets.records import Record, RecordArray

SlotArray = NDArray[np.int32]
HashArray = NDArray[np.uint32]

NO_SLOT = -1
PREFETCH_DISTANCE = 8  # loop iterations between the prefetch of a flow and its use
_FLOW_STATE_BYTES = FLOW_STATE.itemsize
_CACHE_LINE_BYTES = 64


class SlotState(IntEnum):
    """The state of a slot, in eviction order. States above `EXPIRED` are active: they await a final record."""

    FREE = 0
    EXPIRED = 1  # timed out and exported; retained so that the connection's next flow inherits its direction
    CLOSED = 2
    EMBRYONIC = 3  # a single packet or a half-open TCP handshake, as in floods and scans
    ONE_WAY = 4  # several packets and no reply, as in a media stream
    OPEN = 5


class FlowTable(NamedTuple):
    flows: RecordArray
    flow_words: NDArray[np.uint64]  # a view of `flows`, for fast zeroing
    slot_states: NDArray[np.uint8]
    hashes: HashArray
    buckets: SlotArray  # the hash index: linear probing, with a load factor of at most 0.5
    slots_by_age: SlotArray  # all slots: the allocated ones, oldest first, then the unallocated ones


def create_flow_table(capacity: int) -> FlowTable:
    words = np.zeros((capacity, FLOW_STATE.itemsize // 8), np.uint64)
    return FlowTable(
        flows=words.view(FLOW_STATE).reshape(capacity),
        flow_words=words,
        slot_states=np.zeros(capacity, np.uint8),
        hashes=np.zeros(capacity, np.uint32),
        buckets=np.full(1 << (2 * capacity - 1).bit_length(), NO_SLOT, np.int32),
        slots_by_age=np.arange(capacity, dtype=np.int32),
    )


@jit_kernel
def hash_flows(packets: RecordArray, seed: np.uint64, hashes: HashArray) -> None:
    """Write the flow hash of each packet to `hashes`. Both directions of a flow have the same hash.

    Each field is mixed in separately, so that a difference in one field cannot cancel a difference in another.
    """
    for packet_index in range(len(packets)):
        packet = packets[packet_index]
        source = mix_hash(mix_hash(mix_hash(seed, packet.src_port), packet.src_hi), packet.src_lo)
        destination = mix_hash(mix_hash(mix_hash(seed, packet.dst_port), packet.dst_hi), packet.dst_lo)
        hashes[packet_index] = mix_hash(source + destination, packet.protocol) >> np.uint64(32)


@jit_inline
def _wrap_bucket_index(table: FlowTable, flow_hash: int) -> int:
    return flow_hash & (len(table.buckets) - 1)


@jit_inline
def prefetch_flow(table: FlowTable, slot: int) -> None:
    for offset in range(0, _FLOW_STATE_BYTES + _CACHE_LINE_BYTES - 8, _CACHE_LINE_BYTES):
        prefetch(table.flows, slot, offset)


@jit_inline
def prefetch_lookups(table: FlowTable, hashes: HashArray, packet_index: int) -> None:
    """Prefetch for the packets after `packet_index`, in two stages: first the bucket, then its flow."""
    if packet_index + 2 * PREFETCH_DISTANCE < len(hashes):
        prefetch(table.buckets, _wrap_bucket_index(table, hashes[packet_index + 2 * PREFETCH_DISTANCE]), 0)
        slot = table.buckets[_wrap_bucket_index(table, hashes[packet_index + PREFETCH_DISTANCE])]
        prefetch(table.hashes, slot, 0)
        prefetch(table.slot_states, slot, 0)
        prefetch_flow(table, slot)


@jit_inline
def _matches_flow(flow: Record, packet: Record) -> bool:
    to_server = (flow.dst_lo == packet.dst_lo) & (flow.dst_port == packet.dst_port) & (flow.dst_hi == packet.dst_hi)
    from_server = (flow.dst_lo == packet.src_lo) & (flow.dst_port == packet.src_port) & (flow.dst_hi == packet.src_hi)
    to_client = (flow.src_lo == packet.dst_lo) & (flow.src_port == packet.dst_port) & (flow.src_hi == packet.dst_hi)
    is_same_protocol = (flow.protocol == packet.protocol) & (flow.ip_version == packet.ip_version)
    return is_same_protocol & (is_forward(flow, packet) & to_server | from_server & to_client)


@jit_inline
def find_bucket(table: FlowTable, packet: Record, flow_hash: int) -> int:
    """Return the bucket of the latest flow with the key of `packet`, or the empty bucket that ends the probe."""
    bucket = _wrap_bucket_index(table, flow_hash)
    while True:
        slot = table.buckets[bucket]
        if slot == NO_SLOT or (table.hashes[slot] == flow_hash and _matches_flow(table.flows[slot], packet)):
            return bucket
        bucket = _wrap_bucket_index(table, bucket + 1)


@jit_inline
def _insert_at_home_bucket(table: FlowTable, slot: int, bucket: int) -> None:
    """Insert `slot` at the start of its probe sequence, and move the displaced entry to `bucket`.

    Most packets belong to recent flows, which are then found at the first probe.
    """
    home_bucket = _wrap_bucket_index(table, table.hashes[slot])
    table.buckets[bucket] = table.buckets[home_bucket]
    table.buckets[home_bucket] = slot


@jit_inline
def allocate_slot(table: FlowTable, slot: int, bucket: int, flow_hash: int) -> Record:
    """Zero `slot`, add it to the index and return its flow. `bucket` is the result of `find_bucket`."""
    for word in range(table.flow_words.shape[1]):
        table.flow_words[slot, word] = 0
    table.hashes[slot] = flow_hash
    _insert_at_home_bucket(table, slot, bucket)
    return table.flows[slot]


@jit_kernel
def _index_slots(table: FlowTable, slots: SlotArray) -> None:
    for slot in slots:
        bucket = _wrap_bucket_index(table, table.hashes[slot])
        while table.buckets[bucket] != NO_SLOT:
            bucket = _wrap_bucket_index(table, bucket + 1)
        _insert_at_home_bucket(table, slot, bucket)


def should_grow(table: FlowTable) -> bool:
    """Return whether non-embryonic active flows fill over two thirds of `table`, so that a flood causes no growth."""
    flow_count = int(np.isin(table.slot_states, (SlotState.CLOSED, SlotState.ONE_WAY, SlotState.OPEN)).sum())
    return 3 * flow_count > 2 * len(table.slot_states)


def grow_table(table: FlowTable) -> FlowTable:
    """Return a table of twice the capacity, with the flows of the full `table` in the same slots."""
    capacity = len(table.flows)
    grown = create_flow_table(2 * capacity)
    grown.flow_words[:capacity], grown.slot_states[:capacity] = table.flow_words, table.slot_states
    grown.hashes[:capacity], grown.slots_by_age[:capacity] = table.hashes, table.slots_by_age
    # A free slot keeps its key, so indexing it would shadow a later flow with the same key.
    used_slots = table.slots_by_age[table.slot_states[table.slots_by_age] != SlotState.FREE]
    _index_slots(grown, used_slots)
    return grown


def select_evictions(table: FlowTable) -> NDArray[np.bool_]:
    """Return a mask over `slots_by_age` of the slots to reclaim from a full `table`.

    Slots are selected in `SlotState` order, oldest first, up to 1/4 of the capacity so that evictions are rare. The
    next state is considered only while less than 1/16 is selected. Open flows are selected by idle time, and only up
    to that 1/16. The newest 1/64 of the flows are exempt, because their replies may still be in flight.
    """
    states = table.slot_states[table.slots_by_age]
    capacity = len(states)
    target_count, min_count = max(1, capacity // 4), max(1, capacity // 16)
    eviction_mask = states == SlotState.FREE.value
    candidate_states = states[: capacity - capacity // 64]
    for state in (SlotState.EXPIRED, SlotState.CLOSED, SlotState.EMBRYONIC, SlotState.ONE_WAY, SlotState.OPEN):
        selected_count = np.count_nonzero(eviction_mask)
        if selected_count >= min_count:
            break
        indices, limit = np.flatnonzero(candidate_states == state.value), target_count
        if state is SlotState.OPEN:
            last_packet_times = table.flows["start_time"] + table.flows["iat"]["total"]
            indices = indices[np.argsort(last_packet_times[table.slots_by_age[indices]], kind="stable")]
            limit = min_count
        eviction_mask[indices[: limit - selected_count]] = True
    return eviction_mask


def free_slots(table: FlowTable, eviction_mask: NDArray[np.bool_]) -> int:
    """Free the slots in `eviction_mask`, rebuild the index, and return the number of slots still allocated."""
    retained_slots, freed_slots = table.slots_by_age[~eviction_mask], table.slots_by_age[eviction_mask]
    table.slot_states[freed_slots] = SlotState.FREE
    table.slots_by_age[: len(retained_slots)], table.slots_by_age[len(retained_slots) :] = retained_slots, freed_slots
    table.buckets.fill(NO_SLOT)
    _index_slots(table, retained_slots)
    return len(retained_slots)
