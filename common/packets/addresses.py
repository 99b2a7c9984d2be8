"""Conversion between IP addresses and their two-word form in records, and CIDR matching on record arrays."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

import numpy as np
from numpy.typing import NDArray

from common.packets.records import RecordArray

IPV4_MAPPED_PREFIX = 0xFFFF << 32  # the low word of ::ffff:0:0/96 (RFC 4291, 2.5.5.2)

IpAddress = IPv4Address | IPv6Address
IpNetwork = IPv4Network | IPv6Network
IpNetworks = tuple[IpNetwork, ...]  # an empty tuple matches every address


def join_address(high_word: int, low_word: int) -> IpAddress:
    """Build an address from its two 64-bit words. An IPv4-mapped address is returned as IPv4."""
    address = IPv6Address(int(high_word) << 64 | int(low_word))
    return address.ipv4_mapped or address


def split_address(address: IpAddress) -> tuple[int, int]:
    """Return the high and low 64-bit words of `address`. This is the inverse of `join_address`."""
    return (0, IPV4_MAPPED_PREFIX | int(address)) if address.version == 4 else divmod(int(address), 1 << 64)


def parse_networks(field_name: str, raw_values: Iterable[str]) -> IpNetworks:
    """Parse addresses and CIDR networks. An invalid value raises a `ValueError` that names `field_name`."""
    networks = []
    for raw_value in raw_values:
        try:
            networks.append(ip_network(raw_value.strip("[]"), strict=False))
        except ValueError:
            raise ValueError(f"{field_name} {raw_value!r}: give an address or a network, such as 10.0.0.0/24") from None
    return tuple(networks)


def match_network(records: RecordArray, endpoint: str, network: IpNetwork) -> NDArray[np.bool_]:
    """Return the mask of the packet or flow `records` whose `endpoint`, "src" or "dst", is in `network`."""
    (min_high, min_low), (max_high, max_low) = split_address(network[0]), split_address(network[-1])
    high, low = records[f"{endpoint}_hi"], records[f"{endpoint}_lo"]
    return (min_high <= high) & (high <= max_high) & (min_low <= low) & (low <= max_low)


def match_networks(records: RecordArray, endpoint: str, networks: IpNetworks) -> NDArray[np.bool_]:
    """Return the mask of the `records` whose `endpoint` is in any of `networks`, or all true if that is empty."""
    mask = np.full(len(records), not networks)
    for network in networks:
        mask |= match_network(records, endpoint, network)
    return mask
