"""Per-flow accumulators, and their update for each packet.

All sums are integers, so the state is exact. Times are in microseconds and relative to the flow's `start_time`,
except `start_time` and `connection_start`, which are timestamps. IAT is inter-arrival time. docs/features.md
defines bulks, subflows, and active and idle periods.

`&`, `|` and `select_branchless` replace branches that the CPU would often mispredict.
"""

import numpy as np

from common.jit.decorators import jit_inline
from common.jit.intrinsics import select_branchless, to_int64
from common.packets.records import ACK, CWR, ECE, FIN, FLOW_KEY, PSH, RST, SECOND_US, SYN, URG, Record

FLOW_ACTIVE_TIMEOUT_US = 120 * SECOND_US  # from the first packet; there is no idle timeout
IDLE_THRESHOLD_US = 5 * SECOND_US
SUBFLOW_THRESHOLD_US = SECOND_US
BULK_TIMEOUT_US = SECOND_US
MIN_BULK_PACKETS = 4


def _make_stats_dtype(total_type: str) -> np.dtype[np.void]:
    """Return the dtype of running statistics whose `total` field has the type `total_type`."""
    return np.dtype(
        [("sum_of_squares", "i8"), ("total", total_type), ("count", "i4"), ("minimum", "i4"), ("maximum", "i4")]
    )


_LENGTH_STATS = _make_stats_dtype("i8")
_TIME_STATS = _make_stats_dtype("i4")  # a flow's intervals sum to at most FLOW_ACTIVE_TIMEOUT_US

_DIRECTION_STATE = np.dtype(
    [
        ("payload_lengths", _LENGTH_STATS),
        ("last_time", "i4"),
        ("iat", _TIME_STATS),
        ("header_bytes", "i8"),
        ("bulk_bytes", "i8"),
        ("bulk_packets", "i4"),
        ("bulk_duration", "i4"),
        ("bulk_count", "i4"),
        ("data_packets", "i4"),
        ("psh_count", "i4"),
        ("urg_count", "i4"),
        ("rst_count", "i4"),
        ("initial_window", "u2"),
        ("flags", "u1"),
        ("min_header_length", "u1"),
        ("reported_bytes", "i8"),  # reported_*: the totals in the flow's previous record
        ("reported_packets", "i4"),
    ]
)

FLOW_STATE = np.dtype(
    [
        *FLOW_KEY,
        ("closed", "?"),
        ("pending_timers", "u1"),  # bit mask, with one bit for each timer queue
        ("start_time", "i8"),
        ("connection_start", "i8"),
        ("iat", _TIME_STATS),
        ("fin_count", "i4"),
        ("syn_count", "i4"),
        ("ack_count", "i4"),
        ("ece_count", "i4"),
        ("cwr_count", "i4"),
        # The current run of payload packets in one direction. It becomes a bulk at MIN_BULK_PACKETS.
        ("run_packets", "i4"),
        ("run_bytes", "i4"),
        ("run_start_time", "i4"),
        ("run_last_time", "i4"),
        ("run_is_forward", "?"),
        ("continued", "?"),
        ("subflow_boundary_count", "u1"),
        ("record_count", "u1"),
        ("fwd", _DIRECTION_STATE),
        ("bwd", _DIRECTION_STATE),
        ("icmp_type", "i2"),
        ("icmp_code", "i2"),
        ("active_start", "i4"),
        ("active", _TIME_STATS),
        ("idle", _TIME_STATS),
    ]
)


@jit_inline
def get_packet_count(flow: Record) -> int:
    return flow.fwd.payload_lengths.count + flow.bwd.payload_lengths.count


@jit_inline
def count_unreported_packets(flow: Record) -> int:
    return get_packet_count(flow) - flow.fwd.reported_packets - flow.bwd.reported_packets


@jit_inline
def get_flow_duration(flow: Record) -> int:
    return flow.iat.total


@jit_inline
def is_forward(flow: Record, packet: Record) -> bool:
    return (flow.src_lo == packet.src_lo) & (flow.src_port == packet.src_port) & (flow.src_hi == packet.src_hi)


@jit_inline
def copy_flow_key(source: Record, destination: Record, forward: bool) -> None:
    """Copy the flow key and the ICMP type and code. If `forward` is false, swap the two endpoints."""
    if forward:
        destination.src_hi, destination.src_lo, destination.src_port = source.src_hi, source.src_lo, source.src_port
        destination.dst_hi, destination.dst_lo, destination.dst_port = source.dst_hi, source.dst_lo, source.dst_port
    else:
        destination.src_hi, destination.src_lo, destination.src_port = source.dst_hi, source.dst_lo, source.dst_port
        destination.dst_hi, destination.dst_lo, destination.dst_port = source.src_hi, source.src_lo, source.src_port
    destination.protocol, destination.ip_version = source.protocol, source.ip_version
    destination.icmp_type, destination.icmp_code = source.icmp_type, source.icmp_code


@jit_inline
def init_flow(flow: Record, packet: Record, forward: bool) -> None:
    """Initialize a zeroed `flow` from its first packet, whose direction is given by `forward`."""
    copy_flow_key(packet, flow, forward)
    if forward:
        flow.fwd.initial_window, flow.fwd.min_header_length = packet.window, packet.header
    else:
        flow.bwd.min_header_length = packet.header
    flow.start_time = flow.connection_start = packet.time


@jit_inline
def _add_sample(stats: Record, value: int) -> None:
    stats.minimum = select_branchless(stats.count, min(stats.minimum, value), value)
    stats.maximum = max(stats.maximum, value)
    stats.count += 1
    stats.total += value
    stats.sum_of_squares += value * value


@jit_inline
def _update_flow_iat(flow: Record, time: int) -> None:
    """Update the IAT, subflow, active and idle statistics for a packet at the relative time `time`."""
    last_time = get_flow_duration(flow)
    iat = time - last_time
    _add_sample(flow.iat, iat)
    if iat > SUBFLOW_THRESHOLD_US:
        flow.subflow_boundary_count += 1
        if iat > IDLE_THRESHOLD_US:
            _add_sample(flow.idle, iat)
            if last_time > flow.active_start:
                _add_sample(flow.active, last_time - flow.active_start)
            flow.active_start = time


@jit_inline
def _update_bulk_state(flow: Record, direction: Record, forward: bool, payload: int, time: int) -> None:
    has_payload = payload > 0
    direction.data_packets += has_payload
    starts_run = has_payload & (
        (flow.run_packets == 0) | (flow.run_is_forward != forward) | (time - flow.run_last_time > BULK_TIMEOUT_US)
    )
    flow.run_is_forward = select_branchless(starts_run, forward, flow.run_is_forward)
    flow.run_packets = select_branchless(starts_run, 0, flow.run_packets) + has_payload
    flow.run_bytes = select_branchless(starts_run, 0, flow.run_bytes) + payload
    flow.run_start_time = select_branchless(starts_run, time, flow.run_start_time)
    flow.run_last_time = select_branchless(has_payload, time, flow.run_last_time)
    if select_branchless(has_payload, flow.run_packets, 0) >= MIN_BULK_PACKETS:
        # The run is a bulk: move its accumulated bytes and duration into the direction's totals.
        starts_bulk = flow.run_packets == MIN_BULK_PACKETS
        direction.bulk_count += starts_bulk
        direction.bulk_packets += MIN_BULK_PACKETS if starts_bulk else 1
        direction.bulk_bytes += flow.run_bytes
        direction.bulk_duration += time - flow.run_start_time
        flow.run_bytes, flow.run_start_time = 0, time


@jit_inline
def _update_flags(flow: Record, direction: Record, flags: int) -> None:
    """Count the TCP `flags`. An RST closes the flow, as does an ACK after a FIN in each direction."""
    fin_in_both_directions = flow.fwd.flags & flow.bwd.flags & FIN
    flow.closed |= (flags & RST != 0) | ((fin_in_both_directions != 0) & (flags & (ACK | FIN) == ACK))
    direction.flags |= flags
    direction.psh_count += flags & PSH != 0
    direction.urg_count += flags & URG != 0
    direction.rst_count += flags & RST != 0
    flow.fin_count += flags & FIN != 0
    flow.syn_count += flags & SYN != 0
    flow.ack_count += flags & ACK != 0
    flow.ece_count += flags & ECE != 0
    flow.cwr_count += flags & CWR != 0


@jit_inline
def update_flow(flow: Record, packet: Record) -> bool:
    """Add `packet` to `flow`, and return whether it is out of order.

    An out-of-order packet is counted at the time of the flow's latest packet, so no IAT is negative.
    """
    forward = is_forward(flow, packet)
    direction = flow.fwd if forward else flow.bwd
    offset = packet.time - flow.start_time
    time = max(offset, get_flow_duration(flow))
    if get_packet_count(flow):
        _update_flow_iat(flow, time)
    if direction.payload_lengths.count:
        _add_sample(direction.iat, time - direction.last_time)
    direction.last_time = time
    payload = to_int64(packet.payload)
    _add_sample(direction.payload_lengths, payload)
    _update_bulk_state(flow, direction, forward, payload, time)
    direction.header_bytes += packet.header
    direction.min_header_length = select_branchless(
        packet.header, min(direction.min_header_length, packet.header), direction.min_header_length
    )
    direction.initial_window = select_branchless(
        forward | (direction.initial_window != 0), direction.initial_window, packet.window
    )
    _update_flags(flow, direction, to_int64(packet.flags))
    return offset < time
