"""The table of attack classes. To add a class, add a row to `ATTACK_CLASSES`.

A class that a fleet learns by federated training needs no row: `get_attack_class` derives one from its name.
"""

import zlib
from dataclasses import dataclass
from enum import IntEnum, StrEnum


class CorrelationKey(StrEnum):
    """The host that identifies an incident: alerts of one class with the same such host are one incident."""

    SOURCE = "source"
    TARGET = "target"


class Severity(IntEnum):
    """The values of EVE's `alert.severity`."""

    HIGH = 1
    MEDIUM = 2


@dataclass(frozen=True)
class AttackClass:
    name: str  # an incident's `kind`
    signature_id: int  # Suricata reserves 1,000,000 to 1,999,999 for local rules
    category: str  # a description from Suricata's classification.config
    severity: Severity
    correlation_key: CorrelationKey
    idle_timeout_us: int | None = None  # overrides the correlator's default, for a class whose alerts are infrequent
    is_scan: bool = False  # its flows probe many services, which a suppression rule then counts


_NETWORK_SCAN = "Detection of a Network Scan"
_DENIAL_OF_SERVICE = "Detection of a Denial of Service Attack"
_PRIVILEGE_GAIN = "Attempted User Privilege Gain"
_BAD_TRAFFIC = "Potentially Bad Traffic"

ATTACK_CLASSES = {
    attack_class.name: attack_class
    for attack_class in (
        AttackClass("portscan", 1_900_001, _NETWORK_SCAN, Severity.MEDIUM, CorrelationKey.SOURCE, is_scan=True),
        AttackClass("ddos", 1_900_002, _DENIAL_OF_SERVICE, Severity.HIGH, CorrelationKey.TARGET),
        AttackClass("dos", 1_900_003, _DENIAL_OF_SERVICE, Severity.HIGH, CorrelationKey.TARGET),
        AttackClass("bruteforce", 1_900_004, _PRIVILEGE_GAIN, Severity.HIGH, CorrelationKey.SOURCE),
    )
}

LEARNED_SIGNATURE_IDS = range(1_910_000, 2_000_000)


def get_attack_class(name: str) -> AttackClass:
    """Return the row for `name`. Any other name is a learned class, with the same signature id on every gateway."""
    if name in ATTACK_CLASSES:
        return ATTACK_CLASSES[name]
    signature_id = LEARNED_SIGNATURE_IDS[zlib.crc32(name.encode()) % len(LEARNED_SIGNATURE_IDS)]
    return AttackClass(name, signature_id, _BAD_TRAFFIC, Severity.MEDIUM, CorrelationKey.SOURCE)
