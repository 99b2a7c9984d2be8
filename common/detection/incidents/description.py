"""Formats an INCIDENT_STATS record as `evidence`: text that an analyst can check against the capture."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from common.detection.incidents.statistics import MAX_EXACT_ADDRESS_COUNT, count_ports, estimate_cardinality
from common.events.eve import get_protocol_name
from common.packets.records import SECOND_US, TCP, UDP
from common.text import format_count

_ADDRESS_ESTIMATE_PATTERN = re.compile(r"\babout [\d,]+ (source|host)s?\b")


def _format_address_count(sketch: np.void, noun: str) -> str:
    """An estimate is rounded to three significant digits."""
    count, is_exact = estimate_cardinality(sketch)
    return format_count(count, noun) if is_exact else f"about {format_count(round(count, 3 - len(str(count))), noun)}"


def _format_duration(stats: np.void) -> str:
    seconds = int(stats["last_seen"] - stats["first_seen"]) / SECOND_US
    if seconds < 1:
        return f"{max(1, round(seconds * 1000))} ms"
    return f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:.0f} min"


def _format_service(stats: np.void) -> str:
    sample, port_count = stats["sample"], count_ports(stats)
    protocol = get_protocol_name(int(sample["protocol"]))
    if sample["protocol"] not in (TCP, UDP):
        return protocol
    if port_count == 1:
        return f"{protocol} port {sample['dst_port']}"
    if stats["majority_count"] > stats["packet_count"] / 2:
        return f"mostly {protocol} port {sample['dst_port']}"
    return f"{port_count:,} ports"


def _format_percentage(flow_count: int, stats: np.void) -> str:
    """Format `flow_count` as a percentage of all flows, rounded down so that 100% means every flow."""
    return f"{min(100, max(0, 100 * flow_count // max(1, stats['flow_count'])))}%"


def _format_responses(stats: np.void) -> str:
    rejected = f"{_format_percentage(stats['rejected_count'], stats)} refused"
    # An ICMP error is a separate flow, so the probe that it rejects also counts as unanswered.
    if stats["rejected_count"] > stats["flow_count"] / 2:
        return rejected
    unanswered = f"{_format_percentage(stats['no_response_count'], stats)} unanswered"
    return f"{unanswered}, {rejected}" if stats["rejected_count"] * 100 >= stats["flow_count"] else unanswered


def _format_scope(stats: np.void) -> str:
    sources, hosts = _format_address_count(stats["sources"], "source"), _format_address_count(stats["targets"], "host")
    return f"from {sources} to {hosts} in {_format_duration(stats)} ({_format_service(stats)})"


def _describe_flagged_flows(stats: np.void) -> str:
    return f"{format_count(int(stats['flow_count']), 'flow')} that the model recognises, {_format_scope(stats)}"


def _describe_scan(stats: np.void) -> str:
    port_count = count_ports(stats)
    ports = format_count(port_count, "port") if port_count > 1 else _format_service(stats)
    hosts = _format_address_count(stats["targets"], "host")
    return f"{ports} on {hosts} in {_format_duration(stats)}, {_format_responses(stats)}"


def _describe_flood(stats: np.void) -> str:
    packets = format_count(int(stats["packet_count"]), "unasked-for packet" if stats["is_reflected"] else "packet")
    sources = _format_address_count(stats["sources"], "source")
    duration, service = _format_duration(stats), _format_service(stats)
    return f"{packets} from {sources} in {duration} ({service}), {_format_responses(stats)}"


def _describe_open_connections(stats: np.void) -> str:
    flow_count = int(stats["flow_count"])
    percentage = _format_percentage(flow_count - stats["closed_count"], stats)
    return f"{format_count(flow_count, 'connection')} {_format_scope(stats)}, {percentage} held open"


def _describe_connections(stats: np.void) -> str:
    flow_count = int(stats["flow_count"])
    connections, mean_bytes = format_count(flow_count, "connection"), stats["payload_bytes"] / max(1, flow_count)
    return f"{connections} {_format_scope(stats)}, each sending {mean_bytes:,.0f} bytes on average"


_DESCRIBERS: dict[str, Callable[[np.void], str]] = {
    "portscan": _describe_scan,
    "ddos": _describe_flood,
    "dos": _describe_open_connections,
}


def describe_incident(attack_class: str, stats: np.void) -> str:
    """Return the evidence for an incident. A class without specific wording is described by its connections."""
    if stats["is_from_flow_model"]:
        return _describe_flagged_flows(stats)
    return _DESCRIBERS.get(attack_class, _describe_connections)(stats)


def coarsen_evidence(incident: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `incident` without the address estimates in its evidence, for one whose estimates are unkeyed.

    Each becomes the lower bound that holds for every estimate. Rounding would still disclose a bit for each incident
    whose count is near a boundary, as the 254 hosts of a /24 are near 250.
    """
    evidence = _ADDRESS_ESTIMATE_PATTERN.sub(rf"more than {MAX_EXACT_ADDRESS_COUNT} \1s", incident["evidence"])
    return incident | {"evidence": evidence}
