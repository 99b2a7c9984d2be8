"""Data augmentation: variants of a labeled capture, as other sensors might have recorded it.

The captures are few and clean. Without variants, the classifier would learn that attacks are one-sided, that attackers
send no other traffic, and that pollers stop after a minute.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from common.capture.reader import CaptureReader
from common.ground_truth.manifest import LabeledCapture
from common.packets.addresses import match_network
from common.packets.records import PACKET_RECORD, SECOND_US, SYN, RecordArray

MAX_CAPTURE_PACKETS = 500_000  # the remainder of a capture is ignored
_MAX_VARIANT_PACKETS = 60_000
_STEADY_STATE_US = 300 * SECOND_US  # the time after which an aggregate's counters have converged
_FIRST_EPHEMERAL_PORT = 32768

AddressWords = tuple[int, int]


def read_packets(capture: LabeledCapture, max_packets: int = MAX_CAPTURE_PACKETS) -> RecordArray:
    batches, packet_count = [np.empty(0, PACKET_RECORD)], 0
    for packets in CaptureReader(capture.path):
        batches.append(packets.copy())
        if (packet_count := packet_count + len(packets)) >= max_packets:
            break
    return np.concatenate(batches, dtype=PACKET_RECORD)[:max_packets]


def _match_host(packets: RecordArray, endpoint: str, host: AddressWords) -> NDArray[np.bool_]:
    return (packets[f"{endpoint}_hi"] == host[0]) & (packets[f"{endpoint}_lo"] == host[1])


def _sample_host(packets: RecordArray, endpoint: str, rng: np.random.Generator) -> AddressWords:
    """Draw a host with a probability proportional to its packet count."""
    packet = packets[rng.integers(len(packets))]
    return packet[f"{endpoint}_hi"], packet[f"{endpoint}_lo"]


def _find_inbound_packets(capture: LabeledCapture, packets: RecordArray, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return a mask of the packets to the victims, or, in a benign capture, to one random host."""
    victims = [network for rule in capture.attack_rules for network in rule.victims]
    if not victims:
        return _match_host(packets, "dst", _sample_host(packets, "dst", rng))
    to_victim = np.any([match_network(packets, "dst", network) for network in victims], axis=0)
    for network in (network for rule in capture.attack_rules for network in rule.attackers):
        to_victim &= ~match_network(packets, "dst", network)
    return to_victim


def _scale_time(packets: RecordArray, factor: float) -> RecordArray:
    packets, start = packets.copy(), packets["time"][0]
    packets["time"] = start + (packets["time"] - start) * factor
    return packets


def _repeat_packets(packets: RecordArray) -> RecordArray:
    """Repeat `packets` until the steady state, with different client ports in each repetition."""
    duration_us = max(int(np.ptp(packets["time"])), 1)
    copies = []
    for repetition in range(max(1, min(_STEADY_STATE_US // duration_us + 1, 4 * _MAX_VARIANT_PACKETS // len(packets)))):
        copy = packets.copy()
        copy["time"] += repetition * duration_us
        has_syn = np.isin(np.maximum(copy["src_port"], copy["dst_port"]), copy["src_port"][copy["flags"] == SYN])
        for port in (copy["src_port"], copy["dst_port"]):
            is_remapped = (port >= _FIRST_EPHEMERAL_PORT) & has_syn
            port[is_remapped] = (
                _FIRST_EPHEMERAL_PORT + (port[is_remapped].astype(int) + 997 * repetition) % _FIRST_EPHEMERAL_PORT
            )
        copies.append(copy)
    return np.concatenate(copies, dtype=PACKET_RECORD)


def _add_background(
    packets: RecordArray, host: AddressWords, background: RecordArray, rng: np.random.Generator
) -> RecordArray:
    """Merge in `background`. One of its hosts is renumbered to `host`, and the others to avoid collisions."""
    background = background.copy()
    background_host = _sample_host(background, "src", rng)
    for endpoint in ("src", "dst"):
        is_background_host = _match_host(background, endpoint, background_host)
        background[f"{endpoint}_lo"] ^= np.uint64(1 << 22)
        background[f"{endpoint}_hi"][is_background_host], background[f"{endpoint}_lo"][is_background_host] = host
    background["time"] += packets["time"][0] - background["time"][0] - rng.integers(30 * SECOND_US)
    background = background[abs(background["time"] - packets["time"][0]) < _STEADY_STATE_US]
    merged = np.concatenate([packets, background], dtype=PACKET_RECORD)
    return merged[np.argsort(merged["time"], kind="stable")]


def generate_variants(
    capture: LabeledCapture, backgrounds: Sequence[LabeledCapture], rng: np.random.Generator
) -> Iterator[RecordArray]:
    """Yield the packets of `capture`, then those of each variant. `backgrounds` are benign captures to merge in."""
    packets = read_packets(capture)
    yield packets
    if len(packets) < 20 or any(rule.start or rule.end for rule in capture.rules):
        return
    packets = packets[:_MAX_VARIANT_PACKETS]
    is_inbound = _find_inbound_packets(capture, packets, rng)
    yield packets[is_inbound]
    yield packets[~is_inbound]
    yield _scale_time(packets[rng.integers(len(packets) // 2) :], 2 ** rng.uniform(-1, 2))
    labels = {rule.label for rule in capture.rules}
    yield _scale_time(packets, 2 ** -rng.uniform(1, 5 if labels & {"portscan", "ddos"} else 2))
    # A repeated scan would be indistinguishable from periodic monitoring.
    if "portscan" not in labels and np.ptp(packets["time"]) > 15 * SECOND_US:
        yield _repeat_packets(packets)
    for endpoint in ("src", "dst") if backgrounds and is_inbound.any() else ():
        background = read_packets(backgrounds[int(rng.integers(len(backgrounds)))], _MAX_VARIANT_PACKETS)
        if len(background):
            host = _sample_host(packets[is_inbound], endpoint, rng)
            yield _add_background(_scale_time(packets, 2 ** rng.uniform(-1, 1)), host, background, rng)
