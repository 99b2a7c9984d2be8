"""Compares a model's incidents with the ground truth of labeled captures."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from common.capture.reader import CaptureReader
from common.detection.hash_keys import PUBLIC_SEED
from common.detection.pipeline import DetectionPipeline
from common.events.incident import Incident
from common.ground_truth.manifest import LabeledCapture, LabelRule
from common.model.artifact import Model
from common.packets.addresses import IpNetworks


def _is_any_in_networks(addresses: Sequence[str], networks: IpNetworks) -> bool:
    """Empty `networks` match any address."""
    return not networks or any(ipaddress.ip_address(each) in network for each in addresses for network in networks)


def _matches_rule(incident: Incident, rule: LabelRule) -> bool:
    return _is_any_in_networks(incident.sources, rule.attackers) and _is_any_in_networks(incident.targets, rule.victims)


@dataclass(frozen=True)
class CaptureResult:
    capture: LabeledCapture
    incidents: tuple[Incident, ...]

    @property
    def matching_incidents(self) -> list[Incident]:
        """The incidents whose sources include a labeled attacker, and whose targets include its victim."""
        return [each for each in self.incidents if any(_matches_rule(each, rule) for rule in self.capture.attack_rules)]

    @property
    def is_correctly_classified(self) -> bool:
        rules = self.capture.attack_rules
        return any(each.kind == rule.label and _matches_rule(each, rule) for each in self.incidents for rule in rules)


def evaluate_capture(capture: LabeledCapture, model: Model) -> CaptureResult:
    incidents = DetectionPipeline(model, seed=PUBLIC_SEED).replay_capture(CaptureReader(capture.path))
    return CaptureResult(capture, tuple(incident for incident in incidents if incident.state == "closed"))


def count_capture_results(results: Sequence[CaptureResult]) -> dict[str, int]:
    """Return the counts by their keys in the output of `evaluate --json`."""
    attacks = [result for result in results if result.capture.attack_rules]
    benign = [result for result in results if result.capture.is_benign]
    return {
        "attack_captures": len(attacks),
        "found": sum(bool(result.matching_incidents) for result in attacks),
        "named_right": sum(result.is_correctly_classified for result in attacks),
        "as_one_incident": sum(len(result.matching_incidents) == 1 for result in attacks),
        "benign_captures": len(benign),
        "with_an_incident": sum(bool(result.incidents) for result in benign),
    }


def format_capture_counts(counts: dict[str, int]) -> str:
    return (
        "Incidents: {found:,} of {attack_captures:,} attack captures found, {named_right:,} named right and "
        "{as_one_incident:,} as one incident; {with_an_incident:,} of {benign_captures:,} benign captures have one"
    ).format(**counts)
