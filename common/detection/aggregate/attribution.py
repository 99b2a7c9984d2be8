"""Selects the flows of an aggregate that belong to a detected attack.

A victim's aggregate also contains its legitimate clients, and an attacker's contains its other traffic.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from common.detection.aggregate.counters import ANY_PROTOCOL, INCIDENT_BINDING
from common.detection.aggregate.engine import EngineState, find_history_indices
from common.detection.aggregate.keys import BY_DST, BY_SRC
from common.detection.observations import ESTABLISHED, ICMP_ERROR, NOT_ESTABLISHED, PROBE, REPLY_ONLY
from common.detection.windows import BURST_WINDOW_US, LONG_WINDOW_US, WINDOW_US
from common.events.attack_classes import ATTACK_CLASSES, CorrelationKey
from common.jit.decorators import jit_kernel
from common.jit.intrinsics import to_int64
from common.packets.addresses import IpAddress, join_address
from common.packets.records import SECOND_US, TCP, RecordArray

_ANY_STATE = ESTABLISHED | NOT_ESTABLISHED
_FLOOD_LOOKBACK_US = 5 * BURST_WINDOW_US
_FLOOD_RATE_WINDOW_US = 2 * SECOND_US
_MIN_FLOOD_PACKETS = 50  # within _FLOOD_RATE_WINDOW_US, for a flood to be ongoing
_MIN_RELATIVE_FLOOD_RATE = 0.25  # of an open flood's mean packet rate, for other traffic to join its incident
_SAMPLE_SIZE = 1000  # the most recent observations


@dataclass(frozen=True)
class _AttributionPolicy:
    state_flags: int = _ANY_STATE  # an observation of the attack has one of these flags
    max_gap_us: int = LONG_WINDOW_US  # between the observations of one attack, when searching backward for its start
    ttl_us: int = 12 * SECOND_US  # the time after an alert during which new flows are still attributed to it


_DEFAULT_POLICY = _AttributionPolicy()
_POLICIES = {
    "portscan": _AttributionPolicy(PROBE, LONG_WINDOW_US),
    "ddos": _AttributionPolicy(NOT_ESTABLISHED, BURST_WINDOW_US, ttl_us=4 * SECOND_US),
    "dos": _AttributionPolicy(_ANY_STATE, WINDOW_US // 2),
    "bruteforce": _AttributionPolicy(_ANY_STATE, 2 * WINDOW_US),
}


@dataclass(frozen=True)
class Attribution:
    attack_class: str
    history_indices: NDArray[np.intp]  # the attack's observations so far, oldest first
    binding: np.void  # an INCIDENT_BINDING that selects its later observations
    source: IpAddress | None = None  # only the host that the class is correlated by is set
    target: IpAddress | None = None


def get_attribution_ttl(attack_class: str) -> int:
    """Return the time after an alert, in µs, during which new flows are still attributed to it."""
    return _POLICIES.get(attack_class, _DEFAULT_POLICY).ttl_us


def attribute_flows(
    engine: EngineState, detection: np.void, attack_class: str, predicted_class: int
) -> Attribution | None:
    """Select the flows that explain `detection`. A nonzero `predicted_class` selects only flows flagged as that class.

    Return None for a stale detection: an aggregate's counts outlast an attack, and may be due to a different one.
    """
    key_type, key, clock = int(detection["key_type"]), detection["key"], detection["clock"]
    policy, is_flood = _POLICIES.get(attack_class, _DEFAULT_POLICY), attack_class == "ddos"
    binding = np.zeros(1, INCIDENT_BINDING)[0]
    binding["state_flags"], binding["protocol"] = policy.state_flags, ANY_PROTOCOL
    binding["predicted_class"] = predicted_class

    def select_recent(indices: NDArray[np.intp], duration_us: int) -> NDArray[np.intp]:
        """`indices` are oldest first, and the monotonic clock never decreases."""
        return indices[bisect_left(indices, clock - duration_us, key=engine.history["clock"].__getitem__) :]

    indices = find_history_indices(engine, key_type, key, binding)
    if is_flood and any(
        _is_probe_traffic(engine.history, select_recent(indices, duration_us))
        for duration_us in (_FLOOD_RATE_WINDOW_US, WINDOW_US)
    ):
        binding["state_flags"], indices = PROBE, indices[engine.history["state_flags"][indices] & PROBE != 0]
    sample = _sample_latest(engine, select_recent(indices, _FLOOD_RATE_WINDOW_US if is_flood else policy.ttl_us))
    if not len(sample):
        return None
    if is_flood:
        if _is_scan_pattern(sample):  # the source's aggregate decides: a scanner uses only a few source ports
            if key_type == BY_DST:
                return None
            if len(set(sample["src_port"].tolist())) < 5:
                return attribute_flows(engine, detection, "portscan", predicted_class)
        if _count_packets(sample).sum() < _MIN_FLOOD_PACKETS or not _narrow_to_flood(binding, sample, key_type):
            return None
    elif attack_class == "dos" and key_type == BY_DST:
        _narrow_to_client(binding, sample)
    elif attack_class == "portscan" and _is_single_service(sample):
        return None

    indices = find_history_indices(engine, key_type, key, binding)  # a subset, if the binding has been narrowed
    indices = select_recent(indices, _FLOOD_LOOKBACK_US if is_flood else 2 * LONG_WINDOW_US)
    indices = indices[_find_attack_start(engine.history["clock"][indices], policy.max_gap_us) :]
    sample = _sample_latest(engine, indices)
    if _is_correlated_by_target(attack_class, key_type):
        target = _find_top_address(sample, "src" if binding["is_reflected"] else "dst")
        return Attribution(attack_class, indices, binding, target=target)
    return Attribution(attack_class, indices, binding, source=_find_top_address(sample, "src"))


def is_background_traffic(
    engine: EngineState, attribution: Attribution, binding: np.void, stats: np.void, clock: int
) -> bool:
    """Return whether `attribution` would move an open flood's `binding` to different and far weaker traffic.

    The aggregate's counts outlast the flood, so they keep causing detections that only the victim's clients are left
    to explain. A real, weaker flood is detected once the incident has closed and the counts have been reset.
    """
    is_same_traffic = all(attribution.binding[name] == binding[name] for name in ("state_flags", "protocol"))
    if attribution.attack_class != "ddos" or is_same_traffic:
        return False
    indices = attribution.history_indices
    recent = engine.history.take(indices[engine.history["clock"][indices] >= clock - _FLOOD_RATE_WINDOW_US])
    flood_rate = stats["packet_count"] / max(stats["last_seen"] - stats["first_seen"], SECOND_US)
    return bool(_count_packets(recent).sum() / _FLOOD_RATE_WINDOW_US < _MIN_RELATIVE_FLOOD_RATE * flood_rate)


def _is_correlated_by_target(attack_class: str, key_type: int) -> bool:
    """A learned class has no row in ATTACK_CLASSES, and is correlated by the host that its aggregate is keyed by."""
    if attack_class in ATTACK_CLASSES:
        return ATTACK_CLASSES[attack_class].correlation_key is CorrelationKey.TARGET
    return key_type == BY_DST


def _sample_latest(engine: EngineState, indices: NDArray[np.intp]) -> RecordArray:
    return engine.history.take(indices[-_SAMPLE_SIZE:])  # fancy indexing would copy each record field by field


def _count_packets(observations: RecordArray) -> NDArray[np.uint32]:
    return observations["sent_packets"] + observations["received_packets"]


def _find_mode(values: NDArray[np.integer], weights: NDArray[np.integer] | None = None) -> tuple[int, float]:
    """Return the first index of the most frequent value, and its fraction of the total weight.

    The smallest value wins a tie, so hosts must be compared by their keyed hashes and never by their addresses.
    """
    if (values == values[0]).all():
        return 0, 1.0
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    totals = np.bincount(inverse, weights)
    return first_indices[totals.argmax()], totals.max() / totals.sum()


def _find_top_address(observations: RecordArray, endpoint: Literal["src", "dst"]) -> IpAddress:
    observation = observations[_find_mode(observations[f"{endpoint}_hash"])[0]]
    return join_address(observation[f"{endpoint}_hi"], observation[f"{endpoint}_lo"])


def _find_attack_start(clocks: NDArray[np.int64], max_gap_us: int) -> int:
    """Return the index after the last gap that exceeds `max_gap_us`, or that is long for the attack's recent rate."""
    gaps = np.diff(clocks)
    recent_gaps = gaps[-32:]
    median_gap = np.sort(recent_gaps)[len(recent_gaps) // 2] if len(gaps) else 0
    long_gaps = np.flatnonzero(gaps > min(max_gap_us, max(WINDOW_US // 2, 20 * median_gap)))
    return long_gaps[-1] + 1 if len(long_gaps) else 0


@jit_kernel
def _is_probe_traffic(history: RecordArray, indices: NDArray[np.intp]) -> bool:
    """Return whether more than a third of the packets belong to probes."""
    total_packet_count = probe_packet_count = 0
    for index in indices:
        observation = history[index]
        packet_count = to_int64(observation.sent_packets) + to_int64(observation.received_packets)
        total_packet_count += packet_count
        probe_packet_count += packet_count if observation.state_flags & PROBE else 0
    return 3 * probe_packet_count > total_packet_count


def _hash_services(observations: RecordArray) -> NDArray[np.uint64]:
    return observations["dst_hash"] ^ observations["dst_port"].astype(np.uint64) << np.uint64(48)


def _is_single_service(sample: RecordArray) -> bool:
    return len(sample) > 50 and _find_mode(_hash_services(sample))[1] > 0.5


def _is_scan_pattern(sample: RecordArray) -> bool:
    """Return whether one client tries many TCP services once or twice each, as a fast scan does and a flood may."""
    is_tcp_request = (sample["protocol"] == TCP) & (sample["state_flags"] & REPLY_ONLY == 0)
    is_single_client = _find_mode(sample["src_hash"])[1] > 0.9 and is_tcp_request.mean() > 0.9
    return is_single_client and len(set(_hash_services(sample).tolist())) > 0.4 * len(sample) > 10


def _narrow_to_flood(binding: np.void, sample: RecordArray, key_type: int) -> bool:
    """Restrict `binding` to the flood's protocol and target.

    Return False if the packets converge on no host, as when the uplink of a NAT is down.
    """
    non_errors = sample.compress(sample["state_flags"] & ICMP_ERROR == 0)
    sample = non_errors if 10 * len(non_errors) >= len(sample) else sample
    packet_counts, flags = _count_packets(sample), sample["state_flags"]
    protocol_index, protocol_fraction = _find_mode(sample["protocol"], packet_counts)
    if protocol_fraction >= 0.8:
        binding["protocol"] = sample["protocol"][protocol_index]
    server_index, server_fraction = _find_mode(sample["dst_hash"], packet_counts)
    # Unsolicited replies are a reflected flood, unless they are one server's responses to a flood that is not captured.
    is_unsolicited = 2 * packet_counts[flags & REPLY_ONLY != 0].sum() > packet_counts.sum()
    is_backscatter = sample["protocol"][protocol_index] == TCP or flags[protocol_index] & ICMP_ERROR
    binding["is_reflected"] = is_unsolicited and (server_fraction < 0.5 or not is_backscatter)
    if key_type == BY_SRC and not binding["is_reflected"]:
        binding["peer_hash"] = sample["dst_hash"][server_index]
        return server_fraction >= 0.25
    return True


def _narrow_to_client(binding: np.void, sample: RecordArray) -> None:
    """Restrict `binding` to the most frequent client, if it is dominant."""
    index, fraction = _find_mode(sample["src_hash"])
    if fraction >= 0.4:
        binding["peer_hash"] = sample["src_hash"][index]
