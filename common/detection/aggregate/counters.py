"""The aggregate: sliding statistics of the flows that share a key.

Counters decay exponentially. Distinct values are estimated by linear counting (Whang et al. 1990) in two generations
of a small bitmap, of which the older is discarded at each rotation.
"""

import math

import numpy as np

from common.class_labels import BUILTIN_ATTACK_CLASSES
from common.detection.aggregate.keys import BY_DST, BY_SRC_SERVICE, FlowKeyHashes
from common.detection.observations import (
    ESTABLISHED,
    MOSTLY_SYN,
    MULTICAST,
    NO_RESPONSE,
    NO_SYN,
    PROBE,
    REJECTED,
    REPLY_ONLY,
    SINGLE_FLOW_FLOOD,
)
from common.detection.windows import BURST_WINDOW_US, LONG_WINDOW_US, WINDOW_US
from common.jit.decorators import jit_function, jit_inline
from common.jit.intrinsics import popcount, to_int64
from common.packets.records import ICMP, ICMP6, SECOND_US, TCP, Record

CLASS_COUNT = len(BUILTIN_ATTACK_CLASSES)
PORTSCAN, DDOS, DOS, BRUTEFORCE = range(CLASS_COUNT)
DECAY_INTERVAL_US = SECOND_US // 4

# Indices into `counts`. Those before OBSERVATIONS decay with the time constant BURST_WINDOW_US, the rest WINDOW_US.
(
    BURST_FLOWS,
    BURST_NOT_ESTABLISHED_PACKETS,
    BURST_TCP_PACKETS,  # this and the next four count only NOT_ESTABLISHED packets
    BURST_SYN_PACKETS,
    BURST_SINGLE_FLOW_FLOOD_PACKETS,
    BURST_ICMP_PACKETS,
    BURST_FAILED_PACKETS,  # of flows that are one-sided or rejected
    BURST_PACKETS,
    OBSERVATIONS,
    FLOWS,
    PROBES,
    CONNECTIONS,
    NO_RESPONSE_FLOWS,
    REJECTED_FLOWS,
    REPLY_ONLY_FLOWS,
    NO_SYN_FLOWS,
    MULTICAST_FLOWS,
    TCP_FLOWS,
    ICMP_FLOWS,
    SHELL_FLOWS,
    LOGIN_FLOWS,
    WEB_FLOWS,
    SENT_PACKETS,
    RECEIVED_PACKETS,
    SENT_BYTES,
    RECEIVED_BYTES,
    NOT_ESTABLISHED_PACKETS,
    NOT_ESTABLISHED_BYTES,
    LONG_LIVED,  # observations of connections that are still open after _LONG_LIVED_US
    OPEN_OBSERVATIONS,  # of open connections; the next three are sums of logarithms over them
    OPEN_REQUEST,
    OPEN_RESPONSE,
    OPEN_EXCHANGES,
    SESSIONS,  # closed connections; the next six are sums of logarithms over them
    SESSION_REQUEST,
    SESSION_RESPONSE,
    SESSION_DURATION,
    SESSION_EXCHANGES,
    SESSION_MAX_IAT,
    SESSION_SIZE_CHANGE,  # between consecutive sessions
    FLOW_IAT_CHANGE,  # between consecutive inter-arrival times of new flows, as logarithms
    FLAGGED_OBSERVATIONS,
    SCORE_SUMS,  # the flow model's summed probabilities: one counter for each of BUILTIN_ATTACK_CLASSES
) = range(43)
_COUNTER_COUNT = SCORE_SUMS + CLASS_COUNT

# Indices into `bitmaps`. The first four rotate every WINDOW_US, the rest every LONG_WINDOW_US.
PEERS, PORTS, CLIENT_PORTS, OPEN_CONNECTIONS, PROBED_PEERS, PROBED_PORTS, PROBED_SUBNETS, FLAGGED_FLOWS = range(8)
_BITMAP_COUNT, _WORDS_PER_BITMAP = 8, 4
_BITS_PER_BITMAP = 64 * _WORDS_PER_BITMAP
_CARDINALITY_BY_POPCOUNT = -_BITS_PER_BITMAP * np.log(
    1 - np.minimum(np.arange(_BITS_PER_BITMAP + 1), _BITS_PER_BITMAP - 1) / _BITS_PER_BITMAP
)

_LONG_LIVED_US = 5 * SECOND_US
# Interactive logins: FTP, SSH, Telnet, RDP and VNC.
_SHELL_PORTS = (21, 2121, 22, 2222, 23, 2323, 3389, 5900, 5901)
# Automated logins, which are far more frequent: mail, LDAP, SMB, RTSP, MQTT, databases and WinRM.
_LOGIN_PORTS = (25, 110, 143, 465, 587, 993, 995, 389, 139, 445, 554, 1883, 8883, 1433, 1521, 3306, 5432, 6379, 5985)
_WEB_PORTS = (80, 81, 443, 3000, 5000, 8000, 8008, 8080, 8081, 8443, 8888)
_COUNTER_BY_PORT = np.zeros(1 << 16, np.uint8)  # the counter that a flow to each TCP port increments, or 0
for _counter, _ports in ((SHELL_FLOWS, _SHELL_PORTS), (LOGIN_FLOWS, _LOGIN_PORTS), (WEB_FLOWS, _WEB_PORTS)):
    _COUNTER_BY_PORT[list(_ports)] = _counter

ANY_PROTOCOL = -1

# Binds an aggregate to an incident, and selects which of the aggregate's observations the incident receives.
INCIDENT_BINDING = np.dtype(
    [
        ("serial", "i4"),  # of the incident
        ("state_flags", "u2"),  # an observation must have one of these flags
        ("protocol", "i2"),
        ("expires_at", "i8"),
        ("created_at", "i8"),
        ("peer_hash", "u8"),  # `src_hash` or `dst_hash` of the endpoint that is not the key; 0 for any
        ("predicted_class", "i2"),  # 0 for any
        ("attack_class", "i1"),  # the index into BUILTIN_ATTACK_CLASSES, for an alert of the aggregate model
        ("is_reflected", "?"),  # the victim is the flows' client, and receives unsolicited replies
    ],
    align=True,
)

AGGREGATE = np.dtype(
    [
        ("last_decay_time", "i8"),  # monotonic time
        ("last_evaluation_time", "i8"),
        ("burst_start", "i8"),
        ("last_flow_start", "i8"),
        ("last_log_iat", "f4"),
        ("last_log_size", "f4"),
        ("target_flow_count", "f4"),  # recent flows from any source to the target of the last observation
        ("change_score", "f4"),  # accumulated since the last evaluation
        ("bindings", INCIDENT_BINDING, 2),  # indexed by BY_AGGREGATE_MODEL and BY_FLOW_MODEL
        ("predicted_class", "i2"),  # the majority class of the flagged flows
        ("is_scheduled", "?"),  # an evaluation timer is pending
        ("counts", "f4", _COUNTER_COUNT),
        ("bitmaps", "u8", (_BITMAP_COUNT, 2, _WORDS_PER_BITMAP)),
    ],
    align=True,
)


@jit_function
def apply_decay(aggregate: Record, clock: int) -> None:
    """Decay the counters and rotate the bitmaps, from `last_decay_time` to `clock`."""
    burst_factor = math.exp((aggregate.last_decay_time - clock) / BURST_WINDOW_US)
    window_factor = math.exp((aggregate.last_decay_time - clock) / WINDOW_US)
    counts = aggregate.counts
    for counter in range(_COUNTER_COUNT):
        decayed = counts[counter] * (np.float32(burst_factor) if counter < OBSERVATIONS else np.float32(window_factor))
        counts[counter] = decayed if decayed > np.float32(1e-6) else np.float32(0)
    for first, last, period_us in ((0, PROBED_PEERS, WINDOW_US), (PROBED_PEERS, _BITMAP_COUNT, LONG_WINDOW_US)):
        for rotation in range(min(clock // period_us - aggregate.last_decay_time // period_us, 2)):
            for bitmap in range(first, last):
                for word in range(_WORDS_PER_BITMAP):
                    aggregate.bitmaps[bitmap, 1, word] = 0 if rotation else aggregate.bitmaps[bitmap, 0, word]
                    aggregate.bitmaps[bitmap, 0, word] = 0
    aggregate.last_decay_time = clock


@jit_inline
def _set_bit(aggregate: Record, bitmap: int, value_hash: np.uint64) -> None:
    bit = value_hash % np.uint64(_BITS_PER_BITMAP)
    aggregate.bitmaps[bitmap, 0, bit >> np.uint64(6)] |= np.uint64(1) << (bit & np.uint64(63))


@jit_function
def estimate_distinct_count(aggregate: Record, bitmap: int) -> float:
    """Estimate the number of distinct values in both generations of `bitmap`. It saturates near 1,400."""
    set_bit_count = 0
    for word in range(_WORDS_PER_BITMAP):
        set_bit_count += popcount(aggregate.bitmaps[bitmap, 0, word] | aggregate.bitmaps[bitmap, 1, word])
    return _CARDINALITY_BY_POPCOUNT[set_bit_count]


@jit_inline
def count_new_flow(aggregate: Record, observation: Record, hashes: FlowKeyHashes, key_type: int) -> None:
    counts, flags = aggregate.counts, to_int64(observation.state_flags)
    if counts[BURST_FLOWS] < 0.5:
        aggregate.burst_start = observation.clock
    counts[FLOWS] += 1
    counts[BURST_FLOWS] += 1
    counts[PROBES] += flags & PROBE != 0
    counts[CONNECTIONS] += flags & ESTABLISHED != 0
    counts[NO_RESPONSE_FLOWS] += flags & NO_RESPONSE != 0
    counts[REJECTED_FLOWS] += flags & REJECTED != 0
    counts[REPLY_ONLY_FLOWS] += flags & REPLY_ONLY != 0
    counts[NO_SYN_FLOWS] += flags & NO_SYN != 0
    counts[MULTICAST_FLOWS] += flags & MULTICAST != 0
    counts[TCP_FLOWS] += observation.protocol == TCP
    counts[ICMP_FLOWS] += observation.protocol in (ICMP, ICMP6)
    if observation.protocol == TCP and _COUNTER_BY_PORT[observation.dst_port]:
        counts[_COUNTER_BY_PORT[observation.dst_port]] += 1
    if key_type == BY_SRC_SERVICE and aggregate.last_flow_start:
        log_iat = math.log1p(abs(observation.first_seen - aggregate.last_flow_start) / 1000)
        counts[FLOW_IAT_CHANGE] += abs(log_iat - aggregate.last_log_iat) if aggregate.last_log_iat else 0
        aggregate.last_log_iat = log_iat
    aggregate.last_flow_start = observation.first_seen
    peer = hashes.client if key_type == BY_DST else hashes.server
    _set_bit(aggregate, PEERS, peer)
    _set_bit(aggregate, PORTS, hashes.port)
    _set_bit(aggregate, CLIENT_PORTS, hashes.client_port)
    if flags & (PROBE | MULTICAST) == PROBE:
        _set_bit(aggregate, PROBED_PEERS, peer)
        _set_bit(aggregate, PROBED_PORTS, hashes.port)
        _set_bit(aggregate, PROBED_SUBNETS, hashes.subnet)


@jit_inline
def approximate_log2(value: float) -> float:
    """Return log₂(1 + value) to within 0.09, from the bit pattern of a float32."""
    return np.float32(1 + value).view(np.int32) / (1 << 23) - 127


@jit_inline
def count_closed_connection(aggregate: Record, observation: Record) -> None:
    counts, log_size = aggregate.counts, approximate_log2(observation.request_bytes + observation.response_bytes)
    counts[SESSIONS] += 1
    counts[SESSION_REQUEST] += approximate_log2(observation.request_bytes)
    counts[SESSION_RESPONSE] += approximate_log2(observation.response_bytes)
    counts[SESSION_DURATION] += approximate_log2((observation.last_seen - observation.first_seen) / 1000)
    counts[SESSION_EXCHANGES] += approximate_log2(observation.exchange_count)
    counts[SESSION_MAX_IAT] += approximate_log2(observation.max_iat / 1000)
    counts[SESSION_SIZE_CHANGE] += abs(log_size - aggregate.last_log_size) if aggregate.last_log_size else 0
    aggregate.last_log_size = log_size


@jit_inline
def count_open_connection(aggregate: Record, observation: Record, hashes: FlowKeyHashes) -> None:
    counts = aggregate.counts
    _set_bit(aggregate, OPEN_CONNECTIONS, hashes.flow)
    counts[LONG_LIVED] += observation.last_seen - observation.first_seen > _LONG_LIVED_US
    counts[OPEN_OBSERVATIONS] += 1
    counts[OPEN_REQUEST] += approximate_log2(observation.request_bytes)
    counts[OPEN_RESPONSE] += approximate_log2(observation.response_bytes)
    counts[OPEN_EXCHANGES] += approximate_log2(observation.exchange_count)


@jit_inline
def count_not_established(aggregate: Record, observation: Record, packet_count: np.float32) -> None:
    counts = aggregate.counts
    counts[NOT_ESTABLISHED_PACKETS] += packet_count
    counts[NOT_ESTABLISHED_BYTES] += observation.sent_bytes + observation.received_bytes
    counts[BURST_NOT_ESTABLISHED_PACKETS] += packet_count
    counts[BURST_TCP_PACKETS] += packet_count * (observation.protocol == TCP)
    counts[BURST_SYN_PACKETS] += packet_count * (observation.state_flags & MOSTLY_SYN != 0)
    counts[BURST_SINGLE_FLOW_FLOOD_PACKETS] += packet_count * (observation.state_flags & SINGLE_FLOW_FLOOD != 0)
    counts[BURST_ICMP_PACKETS] += packet_count * (observation.protocol in (ICMP, ICMP6))
    counts[BURST_FAILED_PACKETS] += packet_count * (
        observation.state_flags & (NO_RESPONSE | REJECTED | REPLY_ONLY) != 0
    )


@jit_inline
def count_flagged_flow(aggregate: Record, observation: Record, hashes: FlowKeyHashes) -> None:
    """Track the most frequent predicted class by Boyer-Moore majority vote, and count its distinct flows."""
    if observation.predicted_class != aggregate.predicted_class:
        if aggregate.counts[FLAGGED_OBSERVATIONS] >= 1:
            aggregate.counts[FLAGGED_OBSERVATIONS] -= 1
            return
        aggregate.predicted_class = observation.predicted_class
        for word in range(_WORDS_PER_BITMAP):
            aggregate.bitmaps[FLAGGED_FLOWS, 0, word] = aggregate.bitmaps[FLAGGED_FLOWS, 1, word] = 0
    aggregate.counts[FLAGGED_OBSERVATIONS] += 1
    _set_bit(aggregate, FLAGGED_FLOWS, hashes.flow)
