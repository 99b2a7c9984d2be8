"""Field formats of Suricata's EVE JSON."""

from datetime import UTC, datetime, timedelta
from typing import Any

from common.events.attack_classes import get_attack_class
from common.packets.records import ICMP, ICMP6, SCTP, TCP, UDP

_PROTOCOL_NAMES = {
    ICMP: "ICMP",
    2: "IGMP",
    TCP: "TCP",
    UDP: "UDP",
    47: "GRE",
    50: "ESP",
    ICMP6: "IPv6-ICMP",
    SCTP: "SCTP",
}
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def get_protocol_name(protocol: int) -> str:
    """Return the name of an IP protocol number, or the number as text if it has none."""
    return _PROTOCOL_NAMES.get(protocol, str(protocol))


def format_eve_time(timestamp_us: int) -> str:
    return (_UNIX_EPOCH + timedelta(microseconds=timestamp_us)).strftime("%Y-%m-%dT%H:%M:%S.%f%z")


def build_eve_alert(class_name: str) -> dict[str, Any]:
    """Return the `alert` object of an EVE event for the attack class `class_name`."""
    attack_class = get_attack_class(class_name)
    return {
        "action": "allowed",
        "gid": 1,
        "signature_id": attack_class.signature_id,
        "rev": 1,
        "signature": f"FEDIDS {class_name}",
        "category": attack_class.category,
        "severity": attack_class.severity.value,
    }
