"""Excludes the gateway's own MQTT traffic from detection and from the flow store."""

import ipaddress
import socket
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from common.messaging.credentials import BrokerAddress
from common.packets.addresses import match_network
from common.packets.records import TCP, RecordArray

IpNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network


class SelfTrafficFilter:
    """Matches TCP between this host and the broker's port. Traffic between other hosts and the broker never matches."""

    def __init__(self, broker: BrokerAddress) -> None:
        self._broker = broker
        self._address_pairs: frozenset[tuple[IpNetwork, IpNetwork]] = frozenset()  # (local, broker)
        self.resolve_addresses()

    def resolve_addresses(self) -> None:
        """Add the current local and broker addresses. Safe to call while another thread calls `match_records`."""
        try:
            address_infos = socket.getaddrinfo(self._broker.host, self._broker.port, type=socket.SOCK_DGRAM)
        except OSError:
            return
        for family, socket_type, _, _, broker_address in address_infos:
            with suppress(OSError), socket.socket(family, socket_type) as probe_socket:
                probe_socket.connect(broker_address)  # on a UDP socket, selects a route and sends nothing
                local_ip, broker_ip = probe_socket.getsockname()[0], broker_address[0]
                self._address_pairs |= {(ipaddress.ip_network(local_ip), ipaddress.ip_network(broker_ip))}

    def match_records(self, records: RecordArray) -> NDArray[np.bool_]:
        """Return a mask of the packet or flow records that belong to the gateway's broker connections."""
        is_outbound = records["dst_port"] == self._broker.port
        is_inbound = records["src_port"] == self._broker.port
        mask = np.zeros(len(records), bool)
        if is_outbound.any() or is_inbound.any():
            for local_ip, broker_ip in self._address_pairs:
                mask |= is_outbound & match_network(records, "src", local_ip) & match_network(records, "dst", broker_ip)
                mask |= is_inbound & match_network(records, "src", broker_ip) & match_network(records, "dst", local_ip)
            mask &= records["protocol"] == TCP
        return mask

    def exclude_records(self, records: RecordArray) -> RecordArray:
        """Return the records that do not match, without copying if none matches."""
        mask = self.match_records(records)
        return records[~mask] if mask.any() else records
