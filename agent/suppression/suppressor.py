"""Suppresses alerts that match the signature of a dismissed incident."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from agent.suppression.signature import FlowMatchKeys, IncidentSignature
from common.detection.incidents.correlator import INCIDENT_IDLE_TIMEOUT_US
from common.events.attack_classes import get_attack_class
from common.packets.records import RecordArray

log = logging.getLogger(__name__)

PREFILTER_SAMPLE_SIZE = 64  # observations that are matched first, which rules out most rules cheaply


class SuppressionRule(NamedTuple):
    incident_id: str  # of the dismissed incident
    signature: IncidentSignature


class Suppression(NamedTuple):
    """One suppressed alert."""

    verdict_id: int
    timestamp_us: int
    is_new_incident: bool  # False if it would have joined the incident of the rule's previous suppressed alert


class SignatureSuppressor:
    """The pipeline's `AlertSuppressor`. Its caller sets `rules`, and stores the result of `drain_suppressions`."""

    def __init__(self) -> None:
        self.rules: Mapping[int, SuppressionRule] = {}  # by verdict id
        self._suppressions: list[Suppression] = []
        self._last_suppressed_at: dict[int, int] = {}  # by verdict id, in µs

    def is_suppressed(self, attack_class: str, get_observations: Callable[[], RecordArray]) -> bool:
        signatures = {
            verdict_id: rule.signature
            for verdict_id, rule in self.rules.items()
            if attack_class in rule.signature.attack_classes
        }
        if not signatures or not len(observations := get_observations()):
            return False
        match_keys = FlowMatchKeys.from_flows(observations)
        stride = 1 + len(observations) // PREFILTER_SAMPLE_SIZE
        sample_keys = FlowMatchKeys.from_flows(observations[::-stride])
        for verdict_id, signature in signatures.items():
            if not len(signature.find_matching_flows(sample_keys)):
                continue
            if signature.matches_alert(observations, match_keys, is_scan=get_attack_class(attack_class).is_scan):
                self._record_suppression(verdict_id, attack_class, int(observations["last_seen"].max()))
                return True
        return False

    def drain_suppressions(self) -> list[Suppression]:
        """Return the alerts that were suppressed since the last call."""
        suppressions, self._suppressions = self._suppressions, []
        return suppressions

    def _record_suppression(self, verdict_id: int, attack_class: str, timestamp_us: int) -> None:
        is_new_incident = abs(timestamp_us - self._last_suppressed_at.get(verdict_id, 0)) > INCIDENT_IDLE_TIMEOUT_US
        self._last_suppressed_at[verdict_id] = timestamp_us
        if is_new_incident:
            log.info("verdict %d suppresses a recurrence of a dismissed %s", verdict_id, attack_class)
        self._suppressions.append(Suppression(verdict_id, timestamp_us, is_new_incident))
