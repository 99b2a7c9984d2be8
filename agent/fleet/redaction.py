"""Builds an incident's report. No other module decides which fields of an incident leave the gateway."""

import hmac
import ipaddress
from typing import Any

from common.events.incident_report import (
    MAX_EVIDENCE_LENGTH,
    MAX_KIND_LENGTH,
    MAX_REPORTED_ADDRESSES,
    YEAR_10000_US,
    AddressMode,
    IncidentReport,
)
from common.packets.records import SECOND_US

_PSEUDONYM_PREFIX = ipaddress.IPv6Address("100::")
_PSEUDONYM_BYTES = 6
_MAX_TIMESTAMP_US = YEAR_10000_US - SECOND_US  # a corrupt capture can contain any timestamp


def pseudonymize_address(address: str, hmac_key: bytes) -> ipaddress.IPv6Address:
    """Return a pseudonym that is stable for one `hmac_key`, and cannot be linked to `address` without that key."""
    digest = hmac.digest(hmac_key, b"address " + ipaddress.ip_address(address).packed, "sha256")
    return _PSEUDONYM_PREFIX + int.from_bytes(digest[:_PSEUDONYM_BYTES])


def build_incident_report(incident: dict[str, Any], address_mode: AddressMode, hmac_key: bytes) -> IncidentReport:
    """Redact `incident`, which holds the fields of an `Incident`, according to `address_mode`."""
    return IncidentReport.model_validate(
        {
            **{key: incident[key] for key in ("id", "state", "flows", "packets", "confidence", "model")},
            **{key: _redact_addresses(incident[key], address_mode, hmac_key) for key in ("sources", "targets")},
            **{key: min(max(incident[key], 0), _MAX_TIMESTAMP_US) for key in ("first_seen", "last_seen")},
            **_redact_sample_flow(incident["example"], address_mode, hmac_key),
            "kind": incident["kind"][:MAX_KIND_LENGTH],
            "evidence": incident["evidence"][:MAX_EVIDENCE_LENGTH],
            "addresses": address_mode,
        }
    )


def _redact_addresses(addresses: list[str], address_mode: AddressMode, hmac_key: bytes) -> list[Any]:
    if address_mode == "hidden":
        return []
    return [
        address if address_mode == "plain" else pseudonymize_address(address, hmac_key)
        for address in addresses[:MAX_REPORTED_ADDRESSES]
    ]


def _redact_sample_flow(flow: dict[str, Any] | None, address_mode: AddressMode, hmac_key: bytes) -> dict[str, Any]:
    """Return the report's flow fields. A Community ID is an unkeyed hash of addresses, so only `plain` sends it."""
    if flow is None:
        return {"has_flow": False, "port": 0, "protocol": 0}
    fields = {"port": flow["dest_port"], "protocol": flow["protocol"]}
    if address_mode == "plain":
        fields["example"] = {key: flow[key] for key in ("src_ip", "src_port", "dest_ip", "community_id")}
    elif address_mode == "pseudonyms":
        fields["example"] = {key: pseudonymize_address(flow[key], hmac_key) for key in ("src_ip", "dest_ip")}
    return fields
