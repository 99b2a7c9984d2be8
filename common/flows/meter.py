"""The flow meter: converts packets to flow records, in bounded memory and using only packet timestamps.

A flow consists of the packets of one protocol between two (address, port) endpoints. It ends when:

- a packet arrives more than 120 s after its first packet;
- a SYN arrives after it has closed;
- an ICMP packet differs from its first packet in both type and code; or
- it is evicted from a full table.

Its final record is written at that point, or when network time shows that it has timed out. For detection, the meter
also writes interim records: 1 s after a flow starts, closes or receives a burst of packets, and 10 s after any other
packet. Timeouts and timers are processed at the next clock tick, at most 16 ms later.

The compiled kernels cannot allocate or yield. They return when the record batch or the flow table is full, and
`FlowMeter` drains the batch, or grows or evicts from the table, and calls them again.
"""

import secrets
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from common.capture.reader import CaptureReader
from common.flows.feature_extraction import write_flow_record
from common.flows.flow_state import (
    FLOW_ACTIVE_TIMEOUT_US,
    count_unreported_packets,
    get_flow_duration,
    get_packet_count,
    init_flow,
    is_forward,
    update_flow,
)
from common.flows.flow_table import (
    NO_SLOT,
    PREFETCH_DISTANCE,
    FlowTable,
    HashArray,
    SlotArray,
    SlotState,
    allocate_slot,
    create_flow_table,
    find_bucket,
    free_slots,
    grow_table,
    hash_flows,
    prefetch_flow,
    prefetch_lookups,
    select_evictions,
    should_grow,
)
from common.flows.network_time import CLOCK_FIELDS, MAX_REORDER_US, advance_clock, is_time_jump
from common.flows.records import FLOW_RECORD
from common.flows.timer_queue import (
    LONG_DELAY,
    SHORT_DELAY,
    TIMER_DELAYS_US,
    TimerQueues,
    create_timer_queues,
    get_next_deadline,
    grow_timer_queues,
    pop_timer,
    push_timer,
    remove_stale_timers,
)
from common.jit.decorators import jit_inline, jit_kernel
from common.packets.records import ACK, PACKET_RECORD, SYN, TCP, UDP, Record, RecordArray

DEFAULT_FLOW_CAPACITY = 100_000  # 45 MB; holds 800 new flows per second for FLOW_ACTIVE_TIMEOUT_US each
MAX_FLOW_CAPACITY = 16 * DEFAULT_FLOW_CAPACITY  # for exports, where complete flows matter more than memory
RECORD_BATCH_SIZE = 1024

_TICK_US = 1 << 14  # deadlines are rounded up to a tick, so packets between ticks skip the deadline checks
_UNKNOWN_TIME = -(1 << 62)  # the timestamp of a packet that has not arrived yet
_BURST_PACKET_COUNT = 64  # this many unreported packets select the short timer delay
_NO_PACKETS = np.zeros(0, PACKET_RECORD)

_SCALARS = np.dtype(
    [
        *CLOCK_FIELDS,
        ("next_tick", "i8"),
        ("allocated_count", "i8"),  # of slots; also the index in `slots_by_age` of the next slot to allocate
        ("expiry_cursor", "i8"),  # no flow before this index in `slots_by_age` is active
        ("record_count", "i8"),  # in the current batch
        ("flow_count", "i8"),
        ("out_of_order_count", "i8"),  # of packets
        ("clock_advanced", "?"),  # the clock has already been advanced for the next unprocessed packet
        ("emit_interim", "?"),
        ("emit_final", "?"),
    ],
    align=True,
)


class _MeterState(NamedTuple):
    """All mutable state of a meter, in a form that compiled code accepts."""

    scalars: RecordArray  # one element of `_SCALARS`
    table: FlowTable
    timer_queues: TimerQueues
    records: RecordArray  # the output batch


@jit_inline
def _is_batch_full(meter: _MeterState) -> bool:
    return meter.scalars[0].record_count == len(meter.records)


@jit_inline
def _emit_record(meter: _MeterState, flow: Record, monotonic_time: int, final: bool) -> None:
    """Append a record of `flow` to the batch if it has unreported packets, or if a final record is required."""
    scalars = meter.scalars[0]
    if (final and scalars.emit_final) or count_unreported_packets(flow):
        write_flow_record(flow, meter.records[scalars.record_count], monotonic_time, final)
        scalars.record_count += 1


@jit_inline
def _get_next_tick(monotonic_time: int) -> int:
    return (monotonic_time | (_TICK_US - 1)) + 1


@jit_inline
def _schedule_timer(meter: _MeterState, slot: int, queue_index: int) -> None:
    """Schedule an interim record for `slot`, unless a timer with the same or a shorter delay is pending."""
    flow = meter.table.flows[slot]
    if flow.pending_timers & (1 << SHORT_DELAY | 1 << queue_index):
        return
    flow.pending_timers |= 1 << queue_index
    deadline = _get_next_tick(meter.scalars[0].monotonic_time + TIMER_DELAYS_US[queue_index])
    push_timer(meter.timer_queues, queue_index, slot, deadline)


@jit_inline
def _fire_timers(meter: _MeterState) -> None:
    """Emit an interim record for each elapsed timer, in deadline order, until the batch is full."""
    queues = meter.timer_queues
    while not _is_batch_full(meter):
        short_deadline, long_deadline = get_next_deadline(queues, SHORT_DELAY), get_next_deadline(queues, LONG_DELAY)
        deadline = min(short_deadline, long_deadline)
        if deadline > meter.scalars[0].monotonic_time:
            return
        queue_index = SHORT_DELAY if short_deadline <= long_deadline else LONG_DELAY
        flow = meter.table.flows[pop_timer(queues, queue_index, meter.table)]
        flow.pending_timers &= ~(1 << queue_index)
        _emit_record(meter, flow, deadline, False)


@jit_inline
def _expire_flows(meter: _MeterState) -> None:
    """Emit the final records of timed-out flows, oldest first, until the batch is full."""
    scalars, table = meter.scalars[0], meter.table
    while scalars.expiry_cursor < scalars.allocated_count and not _is_batch_full(meter):
        slot = table.slots_by_age[scalars.expiry_cursor]
        if table.slot_states[slot] > SlotState.EXPIRED:
            flow = table.flows[slot]
            if abs(scalars.packet_time - flow.start_time) <= FLOW_ACTIVE_TIMEOUT_US + MAX_REORDER_US:
                return
            _emit_record(meter, flow, scalars.monotonic_time, True)
            table.slot_states[slot] = SlotState.EXPIRED if flow.protocol in (TCP, UDP) else SlotState.FREE
        scalars.expiry_cursor += 1
        if scalars.expiry_cursor + PREFETCH_DISTANCE < scalars.allocated_count:
            prefetch_flow(table, table.slots_by_age[scalars.expiry_cursor + PREFETCH_DISTANCE])


@jit_inline
def _starts_new_flow(flow: Record, packet: Record, network_time: int) -> bool:
    """Return whether `packet`, which has the key of `flow`, starts a new flow."""
    if packet.time - flow.start_time > FLOW_ACTIVE_TIMEOUT_US:
        return True
    if flow.start_time - max(network_time, packet.time) > FLOW_ACTIVE_TIMEOUT_US:  # after a backward time jump
        return True
    if flow.closed and packet.flags & SYN:
        return True
    has_icmp = packet.icmp_type >= 0 and flow.icmp_type >= 0
    return has_icmp and packet.icmp_type != flow.icmp_type and packet.icmp_code != flow.icmp_code


@jit_inline
def _continues_connection(previous_flow: Record, packet: Record) -> bool:
    """Return whether the flow that `packet` starts continues the connection of `previous_flow`."""
    if packet.protocol == TCP:
        return not (previous_flow.closed and packet.flags & SYN)
    idle_time = packet.time - previous_flow.start_time - get_flow_duration(previous_flow)
    return packet.protocol == UDP and idle_time <= FLOW_ACTIVE_TIMEOUT_US


@jit_inline
def _create_flow(meter: _MeterState, packet: Record, bucket: int, flow_hash: int) -> int:
    """Start a flow in the next unallocated slot and return the slot. End any previous flow with the same key."""
    scalars, table = meter.scalars[0], meter.table
    slot, previous_slot = table.slots_by_age[scalars.allocated_count], table.buckets[bucket]
    scalars.allocated_count += 1
    scalars.flow_count += 1
    if scalars.allocated_count + PREFETCH_DISTANCE < len(table.slots_by_age):
        prefetch_flow(table, table.slots_by_age[scalars.allocated_count + PREFETCH_DISTANCE])
    flow = allocate_slot(table, slot, bucket, flow_hash)
    has_previous = previous_slot != NO_SLOT and table.slot_states[previous_slot] != SlotState.FREE
    if has_previous and _continues_connection(table.flows[previous_slot], packet):
        previous_flow = table.flows[previous_slot]
        init_flow(flow, packet, is_forward(previous_flow, packet))
        flow.continued, flow.connection_start = True, min(previous_flow.connection_start, packet.time)
    else:
        # A SYN-ACK comes from the server, so it is a backward packet even if it is the first.
        init_flow(flow, packet, packet.flags & (SYN | ACK) != SYN | ACK)
    if has_previous:
        if table.slot_states[previous_slot] > SlotState.EXPIRED:
            _emit_record(meter, table.flows[previous_slot], scalars.monotonic_time, True)
        table.slot_states[previous_slot] = SlotState.FREE
    return slot


@jit_inline
def _classify_flow(flow: Record) -> SlotState:
    is_half_open = flow.fwd.flags & (SYN | ACK) == SYN  # as in a SYN flood, even if the server replies
    is_bidirectional = (flow.fwd.payload_lengths.count > 0) & (flow.bwd.payload_lengths.count > 0)
    slot_state = SlotState.OPEN if is_bidirectional else SlotState.ONE_WAY
    slot_state = SlotState.EMBRYONIC if is_half_open | (get_packet_count(flow) == 1) else slot_state
    return SlotState.CLOSED if flow.closed else slot_state


@jit_inline
def _process_packet(meter: _MeterState, packet: Record, flow_hash: int) -> bool:
    """Add `packet` to its flow. Return False, with no change, if it needs a slot and the table is full."""
    scalars, table = meter.scalars[0], meter.table
    bucket = find_bucket(table, packet, flow_hash)
    slot = table.buckets[bucket]
    is_new_flow = (
        slot == NO_SLOT
        or table.slot_states[slot] <= SlotState.EXPIRED
        or _starts_new_flow(table.flows[slot], packet, scalars.packet_time)
    )
    if is_new_flow:
        if scalars.allocated_count == len(table.flows):
            return False
        slot = _create_flow(meter, packet, bucket, flow_hash)
    flow = table.flows[slot]
    was_closed = flow.closed
    scalars.out_of_order_count += update_flow(flow, packet)
    table.slot_states[slot] = _classify_flow(flow)
    if scalars.emit_interim:
        is_urgent = is_new_flow | (flow.closed != was_closed) | (count_unreported_packets(flow) >= _BURST_PACKET_COUNT)
        _schedule_timer(meter, slot, SHORT_DELAY if is_urgent else LONG_DELAY)
    return True


@jit_kernel
def _process_batch(meter: _MeterState, packets: RecordArray, hashes: HashArray, next_batch_time: int) -> int:
    """Process `packets`, handling timers and timeouts before each one, and return the number processed.

    If `packets` is empty, handle only timers and timeouts. `next_batch_time` is the timestamp of the packet after the
    last one, or `_UNKNOWN_TIME`. Processing stops early when the record batch or the table is full, and before a time
    jump whose next timestamp is unknown.
    """
    scalars, index = meter.scalars[0], 0
    while True:
        if len(packets) and not scalars.clock_advanced:
            next_time = packets[index + 1].time if index + 1 < len(packets) else next_batch_time
            if next_time == _UNKNOWN_TIME and is_time_jump(scalars, packets[index].time):
                return index
            advance_clock(scalars, packets[index].time, next_time)
            scalars.clock_advanced = True
        if scalars.monotonic_time >= scalars.next_tick:
            _fire_timers(meter)
            _expire_flows(meter)
            if not _is_batch_full(meter):
                scalars.next_tick = _get_next_tick(scalars.monotonic_time)
        if not len(packets) or _is_batch_full(meter) or not _process_packet(meter, packets[index], hashes[index]):
            return index
        prefetch_lookups(meter.table, hashes, index)
        scalars.clock_advanced = False
        index += 1
        if index == len(packets):
            return index


@jit_kernel
def _advance_idle_clock(scalars: RecordArray, time: int) -> None:
    advance_clock(scalars[0], time, time)


@jit_kernel
def _emit_final_records(meter: _MeterState, slots: SlotArray) -> int:
    """Emit the final records of `slots` until the batch is full, and return the number of slots processed."""
    for index in range(len(slots)):
        if _is_batch_full(meter):
            return index
        _emit_record(meter, meter.table.flows[slots[index]], meter.scalars[0].monotonic_time, True)
    return len(slots)


class FlowMeter:
    """Converts batches of `PACKET_RECORD` to batches of `FLOW_RECORD`.

    The caller must exhaust each iterator that a method returns. A yielded batch is a view of a reused buffer, and is
    valid only until the next batch is requested.
    """

    def __init__(
        self,
        emit_interim: bool = False,
        emit_final: bool = True,
        capacity: int = DEFAULT_FLOW_CAPACITY,
        seed: int | None = None,
        max_capacity: int = 0,
    ) -> None:
        """Create a meter whose table holds `capacity` flows.

        `emit_interim` enables interim records. If `emit_final` is false, a flow that ends produces a record only if it
        has unreported packets. `seed` seeds the flow hash, and is random by default. A table that fills with
        non-embryonic flows doubles, as long as its capacity stays within `max_capacity`.
        """
        scalars = np.zeros(1, _SCALARS)
        scalars["emit_interim"], scalars["emit_final"] = emit_interim, emit_final
        self._meter = _MeterState(
            scalars=scalars,
            table=create_flow_table(capacity),
            timer_queues=create_timer_queues(capacity),
            records=np.zeros(RECORD_BATCH_SIZE, FLOW_RECORD),
        )
        self._scalars = scalars[0]
        self._seed = np.uint64(secrets.randbits(64) if seed is None else seed)
        self._max_capacity = max_capacity
        self._evicted_count = 0
        self._deferred_packets = _NO_PACKETS  # a packet with a time jump, until the next one confirms or refutes it

    @property
    def counters(self) -> dict[str, int]:
        """The flow, eviction and reordering counts, keyed by their text in the capture summary."""
        return {
            "flows": int(self._scalars["flow_count"]),
            "exported early from a full table": self._evicted_count,
            "packets out of time order": int(self._scalars["out_of_order_count"]),
        }

    @property
    def monotonic_time(self) -> int:
        """The monotonic network time in microseconds: a lower bound on the `clock` of later records."""
        return int(self._scalars["monotonic_time"])

    def process_packets(self, packets: RecordArray, buffered: bool = False) -> Iterator[RecordArray]:
        """Meter `packets`. If `buffered` is true, yield only full batches, which is faster for files."""
        if len(packets):
            if len(self._deferred_packets):
                yield from self._run_kernel(self._deferred_packets, packets["time"][0])
            yield from self._run_kernel(packets, _UNKNOWN_TIME)
        if not buffered:
            yield from self._drain_records()

    def advance_time(self, time: int) -> Iterator[RecordArray]:
        """Advance network time to the timestamp `time` without a packet, as on an idle link."""
        yield from self._process_deferred_packets()
        _advance_idle_clock(self._meter.scalars, time)
        yield from self._run_kernel(_NO_PACKETS, time)
        yield from self._drain_records()

    def flush(self) -> Iterator[RecordArray]:
        """Fire all pending timers and end all flows."""
        yield from self._process_deferred_packets()
        self._scalars["monotonic_time"] += max(TIMER_DELAYS_US) + _TICK_US
        yield from self._run_kernel(_NO_PACKETS, 0)
        table = self._meter.table
        slots = table.slots_by_age[: self._scalars["allocated_count"]]
        yield from self._export_flows(slots[table.slot_states[slots] > SlotState.EXPIRED])
        table.slot_states.fill(SlotState.FREE)
        yield from self._drain_records()

    def _process_deferred_packets(self) -> Iterator[RecordArray]:
        if len(self._deferred_packets):
            yield from self._run_kernel(self._deferred_packets, self._deferred_packets["time"][0])

    def _run_kernel(self, packets: RecordArray, next_batch_time: int) -> Iterator[RecordArray]:
        """Call `_process_batch` until all `packets` are processed or deferred, handling each early return."""
        self._deferred_packets, hashes = _NO_PACKETS, np.empty(len(packets), np.uint32)
        hash_flows(packets, self._seed, hashes)
        while True:
            processed_count = _process_batch(self._meter, packets, hashes, next_batch_time)
            if 0 < processed_count == len(packets):
                return
            packets, hashes = packets[processed_count:], hashes[processed_count:]
            if self._scalars["record_count"] == RECORD_BATCH_SIZE:
                yield from self._drain_records()
            elif self._scalars["clock_advanced"]:
                yield from self._grow_or_evict()
            else:
                self._deferred_packets = packets.copy()
                return

    def _drain_records(self) -> Iterator[RecordArray]:
        record_count, self._scalars["record_count"] = self._scalars["record_count"], 0
        if record_count:
            yield self._meter.records[:record_count]

    def _export_flows(self, slots: SlotArray) -> Iterator[RecordArray]:
        while len(slots := slots[_emit_final_records(self._meter, slots) :]):
            yield from self._drain_records()

    def _grow_or_evict(self) -> Iterator[RecordArray]:
        """Make slots available in a full table, and yield any batches that the evicted flows fill."""
        table = self._meter.table
        if 2 * len(table.flows) <= self._max_capacity and should_grow(table):
            self._meter = self._meter._replace(
                table=grow_table(table), timer_queues=grow_timer_queues(self._meter.timer_queues)
            )
            return
        eviction_mask = select_evictions(table)
        slots = table.slots_by_age[eviction_mask]
        active_slots = slots[table.slot_states[slots] > SlotState.EXPIRED]
        self._evicted_count += len(active_slots)
        yield from self._export_flows(active_slots)
        self._scalars["expiry_cursor"] -= np.count_nonzero(eviction_mask[: self._scalars["expiry_cursor"]])
        self._scalars["allocated_count"] = free_slots(table, eviction_mask)
        remove_stale_timers(self._meter.timer_queues, table)


def extract_flows(capture: CaptureReader, meter: FlowMeter) -> Iterator[RecordArray]:
    """Yield the record batches of all packets in `capture`, then flush `meter`."""
    for packets in capture:
        yield from meter.process_packets(packets, buffered=capture.is_file)
    yield from meter.flush()
