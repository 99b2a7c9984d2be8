"""Measures whether a dismissed false positive stays suppressed, and whether attacks from its host are still reported.

    python -m experiments.dismissals CAPTURES... [--model FILE] [--threshold P] [--pairs N]

The incidents of each benign capture are dismissed on a separate gateway. The capture is then replayed there, alone and
together with attacks whose addresses are rewritten, in memory, to the false positive's source and target.
"""

import argparse
import ipaddress
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agent.config import GatewayConfig
from agent.labeling.service import LabelingService
from agent.runtime.gateway_pipeline import GatewayPipeline
from agent.store.incident_journal import IncidentJournal
from common.capture.reader import CaptureReader
from common.class_labels import BENIGN
from common.detection.pipeline import DetectionPipeline
from common.events.incident import Incident
from common.ground_truth.manifest import load_labeled_captures
from common.model.artifact import Model
from common.packets.addresses import split_address
from common.packets.records import SECOND_US, RecordArray

REPLAY_DELAY_US = 3600 * SECOND_US
ATTACK_DELAY_US = 5 * SECOND_US  # after the start of the replay


class DetectedCapture(NamedTuple):
    path: Path
    incident: Incident  # the one with the most packets


class CheckResults:
    """Pass counts by check name. Failures are printed as they occur."""

    def __init__(self) -> None:
        self._total_counts: Counter[str] = Counter()
        self._pass_counts: Counter[str] = Counter()

    def record_check(self, name: str, has_passed: bool, detail: str) -> None:
        self._total_counts[name] += 1
        self._pass_counts[name] += has_passed
        if not has_passed:
            print(f"failed: {name}: {detail}", flush=True)

    def print_summary(self) -> None:
        for name, total_count in sorted(self._total_counts.items()):
            print(f"{self._pass_counts[name]} of {total_count} {name}")


def read_packets(path: Path) -> RecordArray:
    return np.concatenate([packets.copy() for packets in CaptureReader(path)])


def run_pipeline(pipeline: DetectionPipeline, packets: RecordArray) -> list[Incident]:
    return [incident for incident in pipeline.process_packets(packets) + pipeline.flush() if incident.state == "closed"]


def detect_incidents(model: Model, packets: RecordArray) -> list[Incident]:
    return run_pipeline(DetectionPipeline(model, seed=0), packets)


def has_unsuppressed_incident(detector: GatewayPipeline, packets: RecordArray) -> bool:
    detector.reset_pipeline()
    return bool(run_pipeline(detector.pipeline, packets))


@contextmanager
def dismiss_incidents(model: Model, packets: RecordArray) -> Iterator[GatewayPipeline]:
    """Yield the detector of a temporary gateway on which every incident in `packets` has been dismissed."""
    with tempfile.TemporaryDirectory() as state_directory:
        config = GatewayConfig(state_dir=Path(state_directory))
        with GatewayPipeline(config, model, seed=0) as detector:
            incidents = run_pipeline(detector.pipeline, packets)
            transitions = detector.incident_tracker.drain_transitions()
            IncidentJournal(config.state_dir).append_transitions(transitions, report_to_soc=False)
        with LabelingService(config) as labeling_service:
            for incident in incidents:
                labeling_service.label_incident(incident.id, BENIGN)
        with GatewayPipeline(config, model, seed=0) as detector:
            yield detector


def retime_packets(packets: RecordArray, start_us: int, speed: float = 1) -> RecordArray:
    retimed = packets.copy()
    retimed["time"] = start_us + (packets["time"] - packets["time"][0]) / speed
    return retimed


def rewrite_addresses(packets: RecordArray, attack: Incident, false_positive: Incident) -> RecordArray:
    """Replace the busiest source and target of `attack` with those of `false_positive`."""
    rewritten = packets.copy()
    for addresses in (attack.sources[0], false_positive.sources[0]), (attack.targets[0], false_positive.targets[0]):
        (old_hi, old_lo), (new_hi, new_lo) = (split_address(ipaddress.ip_address(address)) for address in addresses)
        for end in ("src", "dst"):
            mask = (packets[f"{end}_hi"] == old_hi) & (packets[f"{end}_lo"] == old_lo)
            rewritten[f"{end}_hi"][mask], rewritten[f"{end}_lo"][mask] = new_hi, new_lo
    return rewritten


def get_category(incident: Incident) -> tuple[str, int]:
    """Return the attack class, and the service's port for a class that targets one service."""
    if incident.example is None or incident.kind in ("portscan", "ddos"):
        return incident.kind, 0
    return incident.kind, incident.example.dest_port


def sample_attacks(
    attacks: list[DetectedCapture], false_positive: Incident, count: int, rng: random.Random
) -> list[DetectedCapture]:
    """Draw up to `count` attacks of the category of `false_positive`, and as many of other categories."""
    similar = [attack for attack in attacks if get_category(attack.incident) == get_category(false_positive)]
    others = [attack for attack in attacks if attack not in similar]
    return [attack for group in (similar, others) for attack in rng.sample(group, min(count, len(group)))]


def check_dismissal(
    model: Model, benign: DetectedCapture, attacks: list[DetectedCapture], results: CheckResults
) -> None:
    packets, name = read_packets(benign.path), f"{benign.path} ({benign.incident.kind})"
    start_us = int(packets["time"][0]) + REPLAY_DELAY_US
    first_half, second_half = np.array_split(packets, 2)
    if detect_incidents(model, first_half) and detect_incidents(model, second_half):
        with dismiss_incidents(model, first_half) as detector:
            is_suppressed = not has_unsuppressed_incident(detector, second_half)
            results.record_check("suppressed: its second half, after its first", is_suppressed, name)
    with dismiss_incidents(model, packets) as detector:
        replay = retime_packets(packets, start_us)
        is_suppressed = not has_unsuppressed_incident(detector, replay)
        results.record_check("suppressed: the same again", is_suppressed, name)
        is_faster_suppressed = not has_unsuppressed_incident(detector, retime_packets(packets, start_us, speed=1.5))
        results.record_check("suppressed: the same, 1.5 times as fast", is_faster_suppressed, name)
        if not is_suppressed:
            return
        for path, attack in attacks:
            alone = rewrite_addresses(read_packets(path), attack, benign.incident)
            alone = retime_packets(alone, start_us + ATTACK_DELAY_US)
            mixed = np.concatenate([replay, alone])
            mixed = mixed[np.argsort(mixed["time"], kind="stable")]
            is_similar = get_category(attack) == get_category(benign.incident)
            check = f"reported: an attack of {'the same kind and' if is_similar else 'another kind or'} service"
            results.record_check(f"{check}, alone", has_unsuppressed_incident(detector, alone), f"{path} after {name}")
            # Skip an attack that the benign traffic masks even without a dismissal.
            if get_category(attack) in map(get_category, detect_incidents(model, mixed)):
                is_reported = has_unsuppressed_incident(detector, mixed)
                results.record_check(f"{check}, during a replay", is_reported, f"{path} with {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captures", type=Path, nargs="+")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--threshold", type=float, help="a lower one than the model's gives more false positives")
    parser.add_argument("--pairs", type=int, default=10, help="similar and other attacks to try per false positive")
    options = parser.parse_args()
    model, rng = Model.load(options.model), random.Random(0)
    if options.threshold:
        model = replace(model, aggregate_detector=model.aggregate_detector | {"threshold": options.threshold})
    false_positives, attacks = [], []
    for capture in (capture for path in options.captures for capture in load_labeled_captures(path)):
        if not (capture.is_benign or capture.attack_rules):
            continue
        if incidents := detect_incidents(model, read_packets(capture.path)):
            largest = max(incidents, key=lambda incident: incident.packets)
            (false_positives if capture.is_benign else attacks).append(DetectedCapture(capture.path, largest))
    results = CheckResults()
    for benign in false_positives:
        check_dismissal(model, benign, sample_attacks(attacks, benign.incident, options.pairs, rng), results)
    print(f"model {model.id}: {len(false_positives)} benign captures with an incident, {len(attacks)} attacks found")
    results.print_summary()


if __name__ == "__main__":
    main()
