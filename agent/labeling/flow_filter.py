"""Selects flows by host, port and time."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from common.packets.addresses import IpNetworks, match_networks
from common.packets.records import RecordArray
from common.time_parsing import format_utc


class FlowFilter(BaseModel, frozen=True):
    """An empty field matches every flow. Hosts and ports match at either endpoint. The field names are stored."""

    hosts: IpNetworks = ()
    peers: IpNetworks = ()  # the endpoint opposite the one that `hosts` matches
    ports: tuple[int, ...] = ()
    since: int | None = None  # inclusive bounds on the time of a flow's first packet, in µs since 1970
    until: int | None = None

    def match_flows(self, flows: RecordArray) -> NDArray[np.bool_]:
        mask = match_networks(flows, "src", self.hosts) & match_networks(flows, "dst", self.peers)
        mask |= match_networks(flows, "dst", self.hosts) & match_networks(flows, "src", self.peers)
        if self.ports:
            mask &= np.isin(flows["src_port"], self.ports) | np.isin(flows["dst_port"], self.ports)
        if self.since is not None:
            mask &= flows["timestamp"] >= self.since
        if self.until is not None:
            mask &= flows["timestamp"] <= self.until
        return mask

    def __str__(self) -> str:
        clauses = (
            self.hosts and f"of {_format_networks(self.hosts)}",
            self.peers and f"with {_format_networks(self.peers)}",
            self.ports and f"on port {', '.join(map(str, self.ports))}",
            self.since is not None and f"from {format_utc(self.since)}",
            self.until is not None and f"until {format_utc(self.until)}",
            (self.since, self.until) != (None, None) and "UTC",
        )
        return " ".join(["flows", *(clause for clause in clauses if clause)])


def _format_networks(networks: IpNetworks) -> str:
    return ", ".join(str(network[0] if network.num_addresses == 1 else network) for network in networks)
