"""The feature vector of an aggregate, which is the input of the aggregate classifier."""

import math

import numpy as np

from common.class_labels import BUILTIN_ATTACK_CLASSES
from common.detection.aggregate import counters as c
from common.detection.aggregate.counters import CLASS_COUNT, estimate_distinct_count
from common.detection.windows import BURST_WINDOW_US
from common.jit.decorators import jit_function, jit_inline
from common.packets.records import Record

# Each field of AGGREGATE_FEATURES, and its name in the model file's `inputs`. A model is rejected unless it has
# exactly these names in this order.
_STORED_NAMES = {
    # Volumes
    "flows": "flows",
    "probes": "probes",
    "connections": "connections",
    "sessions": "sessions",
    "long_lived": "lingering",
    "not_established_packets": "loose_packets",
    "packets": "packets",
    "burst_flows": "burst_flows",
    "burst_not_established_packets": "burst_loose",
    "burst_packets": "burst_packets",
    # Distinct counts and rates
    "peers": "peers",
    "ports": "ports",
    "client_ports": "client_ports",
    "open_connections": "held",
    "probed_peers": "probed_peers",
    "probed_ports": "probed_ports",
    "probed_subnets": "probed_subnets",
    "target_flow_ratio": "crowd",
    "flow_rate": "flow_rate",
    # Fractions of the flows or packets
    "probe_fraction": "probing",
    "established_fraction": "connected",
    "no_response_fraction": "silent",
    "rejected_fraction": "refused",
    "reply_only_fraction": "reply_only",
    "no_syn_fraction": "no_syn",
    "multicast_fraction": "multicast",
    "tcp_fraction": "tcp",
    "icmp_fraction": "icmp",
    "shell_fraction": "shell",
    "login_fraction": "login",
    "web_fraction": "web",
    "received_fraction": "received",
    "closed_fraction": "finished",
    # Mean sizes
    "packets_per_flow": "packets_per_flow",
    "sent_size": "sent_size",
    "received_size": "received_size",
    "not_established_size": "loose_size",
    # Means of logarithms
    "session_request": "request",
    "session_response": "response",
    "session_duration": "duration",
    "session_exchanges": "turns",
    "session_size_change": "size_change",
    "flow_iat_change": "pace_change",
    "session_max_iat": "pause",
    "open_request": "open_request",
    "open_response": "open_response",
    "open_exchanges": "open_turns",
    # Fractions of the burst's packets outside established connections
    "burst_tcp_fraction": "loose_tcp",
    "burst_syn_fraction": "loose_syn",
    "burst_icmp_fraction": "loose_icmp",
    "burst_failed_fraction": "loose_unwanted",
}
SCORE_FEATURE_NAMES = tuple(f"student_{name}" for name in BUILTIN_ATTACK_CLASSES)  # the flow model's mean probabilities
AGGREGATE_FEATURE_NAMES = (*_STORED_NAMES.values(), *SCORE_FEATURE_NAMES)
AGGREGATE_FEATURES = np.dtype([*((name, "f4") for name in _STORED_NAMES), ("scores", "f4", CLASS_COUNT)])


@jit_inline
def _log1p(value: float) -> float:
    return math.log(np.float32(1 + value))


@jit_inline
def _divide(numerator: float, denominator: float) -> float:
    """A decayed count can be arbitrarily close to 0, so `denominator` is clamped to at least 1."""
    return numerator / max(denominator, 1.0)


@jit_function
def extract_features(aggregate: Record, features: Record) -> None:
    """Fill the AGGREGATE_FEATURES record `features` from `aggregate`."""
    counts = aggregate.counts
    flow_count, session_count, open_count = counts[c.FLOWS], counts[c.SESSIONS], counts[c.OPEN_OBSERVATIONS]
    packet_count = counts[c.SENT_PACKETS] + counts[c.RECEIVED_PACKETS]
    not_established_count = counts[c.BURST_NOT_ESTABLISHED_PACKETS]
    burst_duration_us = aggregate.last_decay_time - aggregate.burst_start
    burst_duration_us = min(max(burst_duration_us, BURST_WINDOW_US // 12), BURST_WINDOW_US)

    features.flows = _log1p(flow_count)
    features.probes = _log1p(counts[c.PROBES])
    features.connections = _log1p(counts[c.CONNECTIONS])
    features.sessions = _log1p(session_count)
    features.long_lived = _log1p(counts[c.LONG_LIVED])
    features.not_established_packets = _log1p(counts[c.NOT_ESTABLISHED_PACKETS])
    features.packets = _log1p(packet_count)
    features.burst_flows = _log1p(counts[c.BURST_FLOWS])
    features.burst_not_established_packets = _log1p(not_established_count)
    features.burst_packets = _log1p(counts[c.BURST_PACKETS])

    features.peers = _log1p(estimate_distinct_count(aggregate, c.PEERS))
    features.ports = _log1p(estimate_distinct_count(aggregate, c.PORTS))
    features.client_ports = _log1p(estimate_distinct_count(aggregate, c.CLIENT_PORTS))
    features.open_connections = _log1p(estimate_distinct_count(aggregate, c.OPEN_CONNECTIONS))
    features.probed_peers = _log1p(estimate_distinct_count(aggregate, c.PROBED_PEERS))
    features.probed_ports = _log1p(estimate_distinct_count(aggregate, c.PROBED_PORTS))
    features.probed_subnets = _log1p(estimate_distinct_count(aggregate, c.PROBED_SUBNETS))
    features.target_flow_ratio = _log1p(_divide(aggregate.target_flow_count, counts[c.BURST_FLOWS]))
    features.flow_rate = _log1p(counts[c.BURST_FLOWS] * BURST_WINDOW_US / burst_duration_us)

    features.probe_fraction = _divide(counts[c.PROBES], flow_count)
    features.established_fraction = _divide(counts[c.CONNECTIONS], flow_count)
    features.no_response_fraction = _divide(counts[c.NO_RESPONSE_FLOWS], flow_count)
    features.rejected_fraction = _divide(counts[c.REJECTED_FLOWS], flow_count)
    features.reply_only_fraction = _divide(counts[c.REPLY_ONLY_FLOWS], flow_count)
    features.no_syn_fraction = _divide(counts[c.NO_SYN_FLOWS], flow_count)
    features.multicast_fraction = _divide(counts[c.MULTICAST_FLOWS], flow_count)
    features.tcp_fraction = _divide(counts[c.TCP_FLOWS], flow_count)
    features.icmp_fraction = _divide(counts[c.ICMP_FLOWS], flow_count)
    features.shell_fraction = _divide(counts[c.SHELL_FLOWS], flow_count)
    features.login_fraction = _divide(counts[c.LOGIN_FLOWS], flow_count)
    features.web_fraction = _divide(counts[c.WEB_FLOWS], flow_count)
    features.received_fraction = _divide(counts[c.RECEIVED_PACKETS], packet_count)
    features.closed_fraction = min(_divide(session_count, flow_count), 1.0)

    features.packets_per_flow = _log1p(_divide(packet_count, flow_count))
    features.sent_size = _log1p(_divide(counts[c.SENT_BYTES], counts[c.SENT_PACKETS]))
    features.received_size = _log1p(_divide(counts[c.RECEIVED_BYTES], counts[c.RECEIVED_PACKETS]))
    features.not_established_size = _log1p(_divide(counts[c.NOT_ESTABLISHED_BYTES], counts[c.NOT_ESTABLISHED_PACKETS]))

    features.session_request = _divide(counts[c.SESSION_REQUEST], session_count)
    features.session_response = _divide(counts[c.SESSION_RESPONSE], session_count)
    features.session_duration = _divide(counts[c.SESSION_DURATION], session_count)
    features.session_exchanges = _divide(counts[c.SESSION_EXCHANGES], session_count)
    features.session_size_change = _divide(counts[c.SESSION_SIZE_CHANGE], session_count)
    features.flow_iat_change = _divide(counts[c.FLOW_IAT_CHANGE], flow_count)
    features.session_max_iat = _divide(counts[c.SESSION_MAX_IAT], session_count)
    features.open_request = _divide(counts[c.OPEN_REQUEST], open_count)
    features.open_response = _divide(counts[c.OPEN_RESPONSE], open_count)
    features.open_exchanges = _divide(counts[c.OPEN_EXCHANGES], open_count)

    features.burst_tcp_fraction = _divide(counts[c.BURST_TCP_PACKETS], not_established_count)
    features.burst_syn_fraction = _divide(counts[c.BURST_SYN_PACKETS], not_established_count)
    features.burst_icmp_fraction = _divide(counts[c.BURST_ICMP_PACKETS], not_established_count)
    features.burst_failed_fraction = _divide(counts[c.BURST_FAILED_PACKETS], not_established_count)

    for class_index in range(CLASS_COUNT):
        features.scores[class_index] = _divide(counts[c.SCORE_SUMS + class_index], counts[c.OBSERVATIONS])
