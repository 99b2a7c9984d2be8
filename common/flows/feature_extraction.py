"""Computes a `FLOW_RECORD` from a flow's accumulators. `feature_schema` defines each feature."""

import math

from common.flows.flow_state import copy_flow_key, get_flow_duration, get_packet_count
from common.jit.decorators import jit_function, jit_inline
from common.packets.records import SECOND_US, TCP, UDP, Record

_MAX_RECORD_COUNT = 255  # FLOW_STATE's `record_count` is one byte


@jit_inline
def _divide_or_zero(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor else 0.0


@jit_inline
def _compute_variance(count: int, total: int, sum_of_squares: int) -> float:
    """Return the sample variance. Centering on an integer near the mean keeps the large terms exact."""
    if count < 2:
        return 0.0
    center = int(total / count)
    remainder = total - center * count
    return max(0.0, (sum_of_squares - center * (total + remainder) - remainder * remainder / count) / (count - 1))


@jit_inline
def _compute_statistics(stats: Record) -> tuple[float, float, float, float]:
    """Return the mean, standard deviation, maximum and minimum of `stats`."""
    if stats.count < 2:
        return float(stats.total), 0.0, float(stats.total), float(stats.total)
    standard_deviation = math.sqrt(_compute_variance(stats.count, stats.total, stats.sum_of_squares))
    return stats.total / stats.count, standard_deviation, float(stats.maximum), float(stats.minimum)


@jit_inline
def _compute_bulk_features(direction: Record) -> tuple[float, float, float]:
    """Return the bytes per bulk, the packets per bulk and the bulk rate in bytes per second."""
    rate = _divide_or_zero(float(direction.bulk_bytes) * SECOND_US, direction.bulk_duration)
    return (
        _divide_or_zero(direction.bulk_bytes, direction.bulk_count),
        _divide_or_zero(direction.bulk_packets, direction.bulk_count),
        rate,
    )


@jit_inline
def _write_size_features(flow: Record, record: Record) -> None:
    fwd, bwd = flow.fwd.payload_lengths, flow.bwd.payload_lengths
    count, total = get_packet_count(flow), fwd.total + bwd.total
    record.tot_fwd_pkts, record.tot_bwd_pkts = fwd.count, bwd.count
    record.totlen_fwd_pkts, record.totlen_bwd_pkts = fwd.total, bwd.total
    record.fwd_pkt_len_mean, record.fwd_pkt_len_std, record.fwd_pkt_len_max, record.fwd_pkt_len_min = (
        _compute_statistics(fwd)
    )
    record.bwd_pkt_len_mean, record.bwd_pkt_len_std, record.bwd_pkt_len_max, record.bwd_pkt_len_min = (
        _compute_statistics(bwd)
    )
    record.fwd_seg_size_avg, record.bwd_seg_size_avg = record.fwd_pkt_len_mean, record.bwd_pkt_len_mean
    # A direction without packets has a minimum of 0, so the sum is the other direction's minimum.
    record.pkt_len_min = min(fwd.minimum, bwd.minimum) if fwd.count and bwd.count else fwd.minimum + bwd.minimum
    record.pkt_len_max = max(fwd.maximum, bwd.maximum)
    record.pkt_len_mean = record.pkt_size_avg = total / count
    record.pkt_len_var = _compute_variance(count, total, fwd.sum_of_squares + bwd.sum_of_squares)
    record.pkt_len_std = math.sqrt(record.pkt_len_var)
    record.down_up_ratio = _divide_or_zero(bwd.count, fwd.count)
    subflow_count = flow.subflow_boundary_count + 1
    record.subflow_fwd_pkts, record.subflow_fwd_byts = fwd.count / subflow_count, fwd.total / subflow_count
    record.subflow_bwd_pkts, record.subflow_bwd_byts = bwd.count / subflow_count, bwd.total / subflow_count
    record.fwd_act_data_pkts, record.bwd_act_data_pkts = flow.fwd.data_packets, flow.bwd.data_packets
    record.fwd_byts_b_avg, record.fwd_pkts_b_avg, record.fwd_blk_rate_avg = _compute_bulk_features(flow.fwd)
    record.bwd_byts_b_avg, record.bwd_pkts_b_avg, record.bwd_blk_rate_avg = _compute_bulk_features(flow.bwd)


@jit_inline
def _write_time_features(flow: Record, record: Record) -> None:
    fwd, bwd = flow.fwd, flow.bwd
    record.timestamp, record.flow_duration = flow.start_time, get_flow_duration(flow)
    duration_seconds = get_flow_duration(flow) / SECOND_US
    record.flow_byts_s = _divide_or_zero(fwd.payload_lengths.total + bwd.payload_lengths.total, duration_seconds)
    record.flow_pkts_s = _divide_or_zero(get_packet_count(flow), duration_seconds)
    record.fwd_pkts_s, record.bwd_pkts_s = (
        _divide_or_zero(fwd.payload_lengths.count, duration_seconds),
        _divide_or_zero(bwd.payload_lengths.count, duration_seconds),
    )
    record.flow_iat_mean, record.flow_iat_std, record.flow_iat_max, record.flow_iat_min = _compute_statistics(flow.iat)
    record.fwd_iat_mean, record.fwd_iat_std, record.fwd_iat_max, record.fwd_iat_min = _compute_statistics(fwd.iat)
    record.bwd_iat_mean, record.bwd_iat_std, record.bwd_iat_max, record.bwd_iat_min = _compute_statistics(bwd.iat)
    record.fwd_iat_tot, record.bwd_iat_tot = fwd.iat.total, bwd.iat.total
    record.active_mean, record.active_std, record.active_max, record.active_min = _compute_statistics(flow.active)
    record.idle_mean, record.idle_std, record.idle_max, record.idle_min = _compute_statistics(flow.idle)
    end_time = flow.start_time + get_flow_duration(flow)
    record.connection_time = end_time - flow.connection_start if flow.protocol in (TCP, UDP) else 0
    record.total_tcp_flow_time = record.connection_time if flow.protocol == TCP else 0


@jit_inline
def _write_header_features(flow: Record, record: Record) -> None:
    fwd, bwd = flow.fwd, flow.bwd
    copy_flow_key(flow, record, True)
    record.closed, record.continued = flow.closed, flow.continued
    record.fwd_flags, record.bwd_flags = fwd.flags, bwd.flags
    record.fwd_psh_flags, record.bwd_psh_flags, record.psh_flag_cnt = (
        fwd.psh_count,
        bwd.psh_count,
        fwd.psh_count + bwd.psh_count,
    )
    record.fwd_urg_flags, record.bwd_urg_flags, record.urg_flag_cnt = (
        fwd.urg_count,
        bwd.urg_count,
        fwd.urg_count + bwd.urg_count,
    )
    record.fwd_rst_flags, record.bwd_rst_flags, record.rst_flag_cnt = (
        fwd.rst_count,
        bwd.rst_count,
        fwd.rst_count + bwd.rst_count,
    )
    record.fin_flag_cnt, record.syn_flag_cnt, record.ack_flag_cnt = flow.fin_count, flow.syn_count, flow.ack_count
    record.ece_flag_cnt, record.cwr_flag_count = flow.ece_count, flow.cwr_count
    record.fwd_header_len, record.bwd_header_len = fwd.header_bytes, bwd.header_bytes
    record.fwd_seg_size_min, record.bwd_seg_size_min = fwd.min_header_length, bwd.min_header_length
    record.init_fwd_win_byts, record.init_bwd_win_byts = fwd.initial_window, bwd.initial_window


@jit_inline
def _consume_delta(direction: Record) -> tuple[int, int]:
    """Return the packet and byte counts since the previous record, and mark them as reported."""
    delta = (
        direction.payload_lengths.count - direction.reported_packets,
        direction.payload_lengths.total - direction.reported_bytes,
    )
    direction.reported_packets, direction.reported_bytes = (
        direction.payload_lengths.count,
        direction.payload_lengths.total,
    )
    return delta


@jit_function
def write_flow_record(flow: Record, record: Record, monotonic_time: int, final: bool) -> None:
    """Write the current state of `flow` to `record`, and mark its packets as reported."""
    _write_header_features(flow, record)
    _write_size_features(flow, record)
    _write_time_features(flow, record)
    record.clock, record.final, record.prior_record_count = monotonic_time, final, flow.record_count
    record.new_fwd_pkts, record.new_fwd_byts = _consume_delta(flow.fwd)
    record.new_bwd_pkts, record.new_bwd_byts = _consume_delta(flow.bwd)
    flow.record_count = min(flow.record_count + 1, _MAX_RECORD_COUNT)
