"""Running statistics of the flows of an open incident, in constant memory for any number of addresses."""

import math

import numpy as np

from common.detection.observations import (
    CLOSED,
    ESTABLISHED,
    ICMP_ERROR,
    NEW_FLOW,
    NO_RESPONSE,
    OBSERVATION,
    REJECTED,
    REPLY_ONLY,
    is_icmp_response,
)
from common.events.incident import MAX_LISTED_ADDRESSES, SampleFlow
from common.flows.community_id import compute_community_id
from common.jit.decorators import jit_function, jit_inline
from common.jit.hashing import mix_hash
from common.jit.intrinsics import to_int64
from common.packets.addresses import IpAddress, join_address
from common.packets.records import ICMP, Record

MAX_OPEN_INCIDENTS = 256
MAX_EXACT_ADDRESS_COUNT = 8  # the number of Space-Saving counters; a larger count is estimated

_REGISTER_INDEX_BITS = 12
_REGISTER_COUNT = 1 << _REGISTER_INDEX_BITS
_MIN_RELATIVE_WEIGHT = 0.1  # of the top address's weight, for another address to be listed
_ICMP_PORT_UNREACHABLE, _ICMP6_PORT_UNREACHABLE = (3, 3), (1, 4)  # type and code

_ADDRESS_COUNTER = np.dtype([("hi", "u8"), ("lo", "u8"), ("weight", "i8"), ("overestimate", "i8")])
_ADDRESS_SKETCH = np.dtype(
    [("top_addresses", _ADDRESS_COUNTER, MAX_EXACT_ADDRESS_COUNT), ("registers", "u1", _REGISTER_COUNT)]
)

INCIDENT_STATS = np.dtype(
    [
        ("serial", "i8"),  # 0 while the slot is free
        ("is_from_flow_model", "?"),
        ("is_reflected", "?"),  # the client of `sample` is the victim
        ("first_seen", "i8"),
        ("last_seen", "i8"),
        ("flow_count", "i8"),
        ("packet_count", "i8"),
        ("payload_bytes", "f8"),  # sent by the attacker
        ("no_response_count", "i8"),
        ("rejected_count", "i8"),
        ("closed_count", "i8"),
        ("sample", OBSERVATION),  # a flow to the most frequent service, by Boyer-Moore majority vote
        ("majority_count", "i8"),
        ("sources", _ADDRESS_SKETCH),
        ("targets", _ADDRESS_SKETCH),
        ("port_bitmap", "u1", 1 << 13),  # one bit for each destination port
    ],
    align=True,
)


@jit_inline
def _count_address(
    sketch: Record, hi: np.uint64, lo: np.uint64, keyed_hash: np.uint64, is_keyed: bool, weight: int
) -> None:
    """Update the top-k (Space-Saving, Metwally et al. 2005) and the cardinality (HyperLogLog, Flajolet et al. 2007).

    The estimate's error is a function of the hashes, so it identifies the set of addresses unless `is_keyed`.
    """
    min_counter = sketch.top_addresses[0]
    for index in range(MAX_EXACT_ADDRESS_COUNT):
        counter = sketch.top_addresses[index]
        if counter.lo == lo and counter.hi == hi and counter.weight:
            counter.weight += weight
            return
        if counter.weight < min_counter.weight:
            min_counter = counter
    min_counter.hi, min_counter.lo, min_counter.overestimate = hi, lo, min_counter.weight
    min_counter.weight += weight
    address_hash = to_int64((keyed_hash if is_keyed else mix_hash(mix_hash(np.uint64(1), hi), lo)) >> np.uint64(1))
    register, remaining_bits, rank = address_hash % _REGISTER_COUNT, address_hash >> _REGISTER_INDEX_BITS | 1 << 50, 1
    while not remaining_bits & 1:
        remaining_bits, rank = remaining_bits >> 1, rank + 1
    sketch.registers[register] = max(sketch.registers[register], rank)


@jit_inline
def _is_from_router(observation: Record) -> bool:
    """Every ICMP error except "port unreachable" is sent by an intermediate host."""
    port_unreachable = _ICMP_PORT_UNREACHABLE if observation.protocol == ICMP else _ICMP6_PORT_UNREACHABLE
    return (observation.icmp_type, observation.icmp_code) != port_unreachable


@jit_function
def add_to_incident(stats: Record, observation: Record, is_uncounted: bool, is_reflected: bool, is_keyed: bool) -> None:
    """Count `observation` in `stats`, and set its `incident_serial`.

    `is_uncounted` counts its flow even without NEW_FLOW. `is_keyed` says that its address hashes are keyed.
    """
    observation.incident_serial = stats.serial
    packet_count = to_int64(observation.sent_packets) + observation.received_packets
    flags = to_int64(observation.state_flags)
    stats.first_seen = min(stats.first_seen, observation.first_seen) if stats.packet_count else observation.first_seen
    stats.last_seen = max(stats.last_seen, observation.last_seen)
    stats.packet_count += packet_count
    if flags & ICMP_ERROR and stats.majority_count and not stats.sample.state_flags & ICMP_ERROR:
        # Each ICMP error is the response to another flow, and is not counted as a flow itself.
        stats.rejected_count += 0 if _is_from_router(observation) else packet_count
        return

    stats.payload_bytes += observation.received_bytes if is_reflected else observation.sent_bytes
    stats.closed_count += flags & (ESTABLISHED | CLOSED) == ESTABLISHED | CLOSED
    if is_uncounted or flags & NEW_FLOW:
        stats.flow_count += 1
        stats.no_response_count += flags & (NO_RESPONSE | REPLY_ONLY) == (REPLY_ONLY if is_reflected else NO_RESPONSE)
        stats.rejected_count += flags & REJECTED != 0
    stats.port_bitmap[observation.dst_port >> 3] |= 1 << (observation.dst_port & 7)
    clients, servers = (stats.targets, stats.sources) if is_reflected else (stats.sources, stats.targets)
    _count_address(clients, observation.src_hi, observation.src_lo, observation.src_hash, is_keyed, packet_count)
    _count_address(servers, observation.dst_hi, observation.dst_lo, observation.dst_hash, is_keyed, packet_count)

    is_same_service = observation.dst_port == stats.sample.dst_port and observation.protocol == stats.sample.protocol
    stats.majority_count += packet_count if is_same_service and stats.majority_count else -packet_count
    if stats.majority_count <= 0:
        stats.sample, stats.majority_count, stats.is_reflected = (
            observation,
            max(1, -stats.majority_count),
            is_reflected,
        )


def get_top_addresses(sketch: np.void) -> list[IpAddress]:
    """Return the addresses with the most packets, in descending order, without those of negligible weight."""
    counters = sketch["top_addresses"][sketch["top_addresses"]["weight"] > 0]
    lower_bounds = counters["weight"] - counters["overestimate"]
    return [
        join_address(*counters[["hi", "lo"]][index])
        for index in np.argsort(-lower_bounds, kind="stable")[:MAX_LISTED_ADDRESSES]
        if lower_bounds[index] >= _MIN_RELATIVE_WEIGHT * lower_bounds.max()
    ]


def estimate_cardinality(sketch: np.void) -> tuple[int, bool]:
    """Return the number of distinct addresses, and whether it is exact. An estimate's error is about 2%."""
    counters, registers = sketch["top_addresses"], sketch["registers"]
    if not counters["overestimate"].any():
        return int(np.count_nonzero(counters["weight"])), True
    size, zero_count = len(registers), int(np.count_nonzero(registers == 0))
    estimate = 0.7213 / (1 + 1.079 / size) * size**2 / np.exp2(-registers.astype(float)).sum()
    return round(size * math.log(size / zero_count) if zero_count and estimate < 2.5 * size else estimate), False


def count_ports(stats: np.void) -> int:
    return int(np.bitwise_count(stats["port_bitmap"]).sum())


def build_sample_flow(stats: np.void) -> SampleFlow:
    """Return the incident's sample flow, oriented from the attacker to the victim."""
    sample = stats["sample"]
    client = join_address(sample["src_hi"], sample["src_lo"]), int(sample["src_port"])
    server = join_address(sample["dst_hi"], sample["dst_lo"]), int(sample["dst_port"])
    protocol, icmp = int(sample["protocol"]), (int(sample["icmp_type"]), int(sample["icmp_code"]))
    # The Community ID depends on the direction only for ICMP, whose type is that of the first packet.
    sender, receiver = (server, client) if is_icmp_response(sample) else (client, server)
    community_id = compute_community_id(*sender, *receiver, protocol, *icmp)
    source, target = (server, client) if stats["is_reflected"] else (client, server)
    return SampleFlow(str(source[0]), source[1], str(target[0]), target[1], protocol, community_id)
