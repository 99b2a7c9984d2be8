"""An observation is a flow record as the detectors see it: oriented from client to server, with state flags."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from common.detection.allowlist import AllowRule
from common.flows.flow_state import copy_flow_key
from common.jit.decorators import jit_inline, jit_kernel
from common.jit.intrinsics import to_int64
from common.packets.addresses import IPV4_MAPPED_PREFIX, match_network
from common.packets.records import ACK, FIN, FLOW_KEY, ICMP, ICMP6, RST, SYN, TCP, UDP, Record, RecordArray

# The bits of `state_flags`. Their values are stored in the gateway's database.
(
    NEW_FLOW,  # the first record of a connection
    ESTABLISHED,  # TCP that completed its handshake
    NOT_ESTABLISHED,  # anything else
    PROBE,  # NOT_ESTABLISHED, and not an answered UDP exchange
    NO_RESPONSE,  # the server sent nothing
    REJECTED,  # the server sent RST, or an ICMP error
    REPLY_ONLY,  # the client sent nothing, or only RST
    ICMP_ERROR,
    NO_SYN,  # TCP whose handshake was not captured
    MOSTLY_SYN,
    SINGLE_FLOW_FLOOD,  # many SYNs, or much unanswered UDP to a well-known port, in one flow
    CLOSED,
    MULTICAST,
    ALLOWED,  # matches an allow rule, so detectors ignore it
) = (1 << bit for bit in range(14))

MIN_FLAG_PROBABILITY = 0.6  # the flow model flags a flow as a class at this probability or more

OBSERVATION = np.dtype(
    [
        *FLOW_KEY,  # `src` is the client
        ("state_flags", "u2"),
        ("src_hash", "u8"),  # the XOR of the address's halves, until `hash_addresses` sets a keyed hash
        ("dst_hash", "u8"),
        ("subnet_hash", "u8"),  # of `dst`; 0 until `hash_addresses` sets it
        ("first_seen", "i8"),  # packet times
        ("last_seen", "i8"),
        ("clock", "i8"),  # monotonic time
        ("sent_packets", "u4"),  # packets since the flow's previous observation
        ("received_packets", "u4"),
        ("sent_bytes", "f4"),  # their payload
        ("received_bytes", "f4"),
        ("incident_serial", "i4"),  # of the incident that it is attributed to, or 0
        ("predicted_class", "i2"),  # the index of the class that the flow is flagged as, or 0
        ("icmp_type", "i2"),
        ("icmp_code", "i2"),
        # The remaining fields describe the whole flow so far.
        ("exchange_count", "u2"),  # packets with payload, in the direction that has fewer
        ("max_iat", "f4"),  # the longest inter-arrival time, in µs
        ("request_bytes", "f4"),
        ("response_bytes", "f4"),
    ],
    align=True,
)

_ICMP_TIME_EXCEEDED, _ICMP6_TIME_EXCEEDED = 11, 3
_ICMP_UNREACHABLE, _ICMP6_UNREACHABLE = 3, 1
_ICMP_ERRORS, _ICMP6_ERRORS = (_ICMP_UNREACHABLE, _ICMP_TIME_EXCEEDED), (_ICMP6_UNREACHABLE, _ICMP6_TIME_EXCEEDED)
_ICMP_ECHO_REPLY, _ICMP6_ECHO_REPLY = 0, 129
_MIN_SINGLE_FLOW_FLOOD_PACKETS = 100
_ONE_WAY_UDP_PORTS = (69, 161, 162, 319, 320, 443, 500, 514, 554)  # TFTP, SNMP, PTP, QUIC, IKE, syslog and RTSP
_FIRST_USER_PORT, _FIRST_EPHEMERAL_PORT = 1024, 32768


@jit_inline
def _is_icmp_error(record: Record) -> bool:
    return (record.protocol == ICMP and record.icmp_type in _ICMP_ERRORS) or (
        record.protocol == ICMP6 and record.icmp_type in _ICMP6_ERRORS
    )


@jit_inline
def _is_first_sender_server(record: Record) -> bool:
    """Return whether the server sent the first packet, as when a capture starts late or has only one direction."""
    if record.protocol in (ICMP, ICMP6):
        return _is_icmp_error(record) or record.icmp_type == (
            _ICMP_ECHO_REPLY if record.protocol == ICMP else _ICMP6_ECHO_REPLY
        )
    if (record.fwd_flags | record.bwd_flags) & SYN:
        return False
    has_only_resets = record.tot_fwd_pkts == record.fwd_rst_flags and not record.tot_bwd_pkts
    if has_only_resets and (record.dst_port >= (_FIRST_USER_PORT if record.fwd_flags & ACK else _FIRST_EPHEMERAL_PORT)):
        return True
    if record.src_port < _FIRST_USER_PORT <= record.dst_port:
        return True
    is_stream = record.protocol == TCP and record.pkt_len_max > 0
    return is_stream and record.src_port < _FIRST_EPHEMERAL_PORT <= record.dst_port


@jit_inline
def _is_established(record: Record, client_flags: int, server_flags: int, response_bytes: float) -> bool:
    """`client_flags` and `server_flags` are the union of the TCP flags that each side has sent."""
    if client_flags & SYN and client_flags & ACK and not (server_flags & RST and not server_flags & SYN):
        return record.tot_fwd_pkts > 1
    if server_flags & SYN and server_flags & FIN:
        return True
    if client_flags & SYN or not (client_flags | server_flags) & ACK or (server_flags & RST and not response_bytes):
        return False
    return record.pkt_len_max > 0 and (record.tot_fwd_pkts + record.tot_bwd_pkts > 1 or record.continued)


@jit_inline
def _is_multicast(hi: np.uint64, lo: np.uint64) -> bool:
    if hi:
        return hi >> np.uint64(56) == 0xFF
    return to_int64(lo) >> 28 == IPV4_MAPPED_PREFIX >> 28 | 0xE or to_int64(lo) == IPV4_MAPPED_PREFIX | 0xFFFFFFFF


@jit_inline
def _compute_state_flags(record: Record, observation: Record, is_reversed: bool) -> int:
    forward, backward = (record.fwd_flags, record.tot_fwd_pkts), (record.bwd_flags, record.tot_bwd_pkts)
    client_flags, client_packets = backward if is_reversed else forward
    server_flags, server_packets = forward if is_reversed else backward
    is_established = record.protocol == TCP and _is_established(
        record, to_int64(client_flags), to_int64(server_flags), observation.response_bytes
    )
    has_syn = (client_flags | server_flags) & SYN
    # The meter treats any TCP packet between the same endpoints as a continuation, even a second scan's probe.
    is_continuation = record.continued and (record.protocol != TCP or (is_established and not has_syn))
    flags = NEW_FLOW * (not record.prior_record_count and not is_continuation) | CLOSED * record.closed
    client_resets = record.bwd_rst_flags if is_reversed else record.fwd_rst_flags
    flags |= NO_RESPONSE * (not server_packets) | REPLY_ONLY * (server_packets > 0 and client_packets == client_resets)
    flags |= MULTICAST * _is_multicast(observation.dst_hi, observation.dst_lo) | ICMP_ERROR * _is_icmp_error(record)
    if record.protocol == TCP:
        flags |= NO_SYN * (not has_syn)
        if is_established:
            return flags | ESTABLISHED
        if 4 * record.syn_flag_cnt >= client_packets + server_packets:
            flags |= MOSTLY_SYN | SINGLE_FLOW_FLOOD * (record.syn_flag_cnt >= _MIN_SINGLE_FLOW_FLOOD_PACKETS)
        return flags | NOT_ESTABLISHED | PROBE | REJECTED * (server_flags & RST != 0)
    if record.icmp_type == (_ICMP_TIME_EXCEEDED if record.protocol == ICMP else _ICMP6_TIME_EXCEEDED):  # from a router
        return flags | NOT_ESTABLISHED
    if record.protocol == UDP and client_packets >= _MIN_SINGLE_FLOW_FLOOD_PACKETS and not server_packets:
        port = observation.dst_port
        flags |= SINGLE_FLOW_FLOOD * (0 < port < _FIRST_USER_PORT and port not in _ONE_WAY_UDP_PORTS)
    is_exchange = client_packets and server_packets and record.icmp_type < 0
    return flags | NOT_ESTABLISHED | PROBE * (not is_exchange) | REJECTED * _is_icmp_error(record)


@jit_inline
def _orient_flow(record: Record, observation: Record, is_reversed: bool) -> None:
    copy_flow_key(record, observation, not is_reversed)
    observation.src_hash = observation.src_hi ^ observation.src_lo
    observation.dst_hash = observation.dst_hi ^ observation.dst_lo
    observation.subnet_hash = 0
    forward = record.new_fwd_pkts, record.new_fwd_byts, record.totlen_fwd_pkts
    backward = record.new_bwd_pkts, record.new_bwd_byts, record.totlen_bwd_pkts
    observation.sent_packets, observation.sent_bytes, observation.request_bytes = backward if is_reversed else forward
    observation.received_packets, observation.received_bytes, observation.response_bytes = (
        forward if is_reversed else backward
    )


@jit_kernel
def _fill_observations(records: RecordArray, probabilities: NDArray[np.float32], observations: RecordArray) -> None:
    for index in range(len(records)):
        record, observation = records[index], observations[index]
        is_reversed = _is_first_sender_server(record)
        _orient_flow(record, observation, is_reversed)
        observation.first_seen, observation.clock = record.timestamp, record.clock
        observation.last_seen = record.timestamp + to_int64(record.flow_duration)
        observation.max_iat = record.flow_iat_max
        observation.exchange_count = min(record.fwd_act_data_pkts, record.bwd_act_data_pkts, 0xFFFF)
        observation.state_flags = _compute_state_flags(record, observation, is_reversed)
        observation.incident_serial = observation.predicted_class = 0
        for class_index in range(1, probabilities.shape[1]):
            if probabilities[index, class_index] >= MIN_FLAG_PROBABILITY:
                observation.predicted_class = class_index


def build_observations(records: RecordArray, probabilities: NDArray[np.float32]) -> RecordArray:
    """Return an OBSERVATION for each FLOW_RECORD. `probabilities` has a column for each of the model's classes."""
    observations = np.empty(len(records), OBSERVATION)
    _fill_observations(records, probabilities, observations)
    return observations


def is_icmp_response(observation: np.void) -> bool:
    """Return whether the flow's first packet was an ICMP error or echo reply, and so was sent by its `dst`."""
    echo_reply_type = {ICMP: _ICMP_ECHO_REPLY, ICMP6: _ICMP6_ECHO_REPLY}.get(int(observation["protocol"]))
    return bool(observation["state_flags"] & ICMP_ERROR) or int(observation["icmp_type"]) == echo_reply_type


def mark_allowed(observations: RecordArray, rules: Sequence[AllowRule]) -> None:
    """Set the ALLOWED flag of the `observations` that match one of `rules`."""
    if not rules:
        return
    # The client of an unsolicited reply is the victim of a reflection attack, which no rule allows.
    flags = observations["state_flags"]
    is_unsolicited = flags & (NOT_ESTABLISHED | REPLY_ONLY | REJECTED) == NOT_ESTABLISHED | REPLY_ONLY
    for rule in rules:
        is_allowed = match_network(observations, "src", rule.source) & ~is_unsolicited
        if rule.target:
            is_allowed &= match_network(observations, "dst", rule.target)
        if rule.port is not None:
            is_allowed &= observations["dst_port"] == rule.port
        observations["state_flags"][is_allowed] |= ALLOWED
