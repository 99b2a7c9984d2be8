"""Verifies that a capture meets its scenario's `CaptureSpec`."""

from ipaddress import ip_network
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from common.capture.reader import CaptureReader
from common.packets.addresses import match_network
from common.packets.records import ACK, PACKET_RECORD, RST, SECOND_US, SYN, TCP, RecordArray
from lab.scenario import CaptureSpec, LabError

LONG_LIVED_US = 10 * SECOND_US
SOURCE_FIELDS, TARGET_FIELDS = ["src_hi", "src_lo"], ["dst_hi", "dst_lo"]


def verify_capture(spec: CaptureSpec, capture: Path) -> dict[str, float]:
    packets = np.concatenate([np.empty(0, PACKET_RECORD), *(batch.copy() for batch in CaptureReader(capture))])
    sent = packets[_match_networks(packets, "src", spec.clients) & _match_networks(packets, "dst", spec.servers)]
    received = packets[_match_networks(packets, "src", spec.servers) & _match_networks(packets, "dst", spec.clients)]
    if not len(sent):
        raise LabError(f"the capture has no packet from the clients to the servers ({spec.description})")
    metrics = compute_metrics(sent, received)
    if failures := [
        f"{metrics[name]:.0f} {name}, expected at least {minimum:.0f}"
        for name, minimum in spec.minimums.items()
        if metrics[name] < minimum
    ]:
        raise LabError(f"the capture shows {'; '.join(failures)} ({spec.description})")
    return metrics


def compute_metrics(sent: RecordArray, received: RecordArray) -> dict[str, float]:
    """Compute the metrics that `CaptureSpec.minimums` may name, from the packets that clients sent and received."""
    seconds = max(np.ptp(sent["time"]), 1) / SECOND_US
    tcp = sent[sent["protocol"] == TCP]
    connection_ids = _compute_group_ids(tcp, *SOURCE_FIELDS, *TARGET_FIELDS, "src_port", "dst_port")
    opened = np.unique(connection_ids[tcp["flags"] & (SYN | ACK) == SYN])
    acknowledged = connection_ids[tcp["flags"] & (SYN | ACK | RST) == ACK]
    _, first_indices = np.unique(connection_ids, return_index=True)
    return {
        "packets": len(sent),
        "seconds": seconds,
        "rate": len(sent) / seconds,  # packets per second
        "bytes": int(sent["payload"].sum()) + int(received["payload"].sum()),  # payload bytes in both directions
        "sources": len(set(_compute_group_ids(sent, *SOURCE_FIELDS))),
        "targets": len(set(_compute_group_ids(sent, *TARGET_FIELDS))),
        "ports": len(set(sent["dst_port"])),
        "attempts": len(opened),  # TCP connections with a SYN
        "connections": len(np.intersect1d(opened, acknowledged)),  # TCP connections with a completed handshake
        "long_lived": len(
            set(connection_ids[tcp["time"] - tcp["time"][first_indices][connection_ids] >= LONG_LIVED_US])
        ),
        "requests": int(np.count_nonzero(sent["payload"])),
        "replies": int(np.count_nonzero(received["payload"])),
    }


def _match_networks(packets: RecordArray, field_prefix: str, networks: list[str]) -> NDArray[np.bool_]:
    if networks == ["*"]:
        return np.ones(len(packets), bool)
    return np.logical_or.reduce([match_network(packets, field_prefix, ip_network(network)) for network in networks])


def _compute_group_ids(packets: RecordArray, *fields: str) -> NDArray[np.intp]:
    """Return a group id for each packet. Packets with equal `fields` have the same id."""
    keys = repack_fields(packets[list(fields)])
    return np.unique(keys.view(f"V{keys.itemsize}"), return_inverse=True)[1]
