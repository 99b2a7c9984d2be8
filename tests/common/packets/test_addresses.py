from ipaddress import ip_address

import numpy as np
import pytest

from common.packets.addresses import join_address, match_networks, parse_networks, split_address
from common.packets.records import PACKET_RECORD

ADDRESSES = ["10.0.0.0", "10.0.0.255", "10.0.1.0", "2001:db8::1", "2001:db9::1"]


@pytest.mark.parametrize(
    ("address", "expected_words"), [("192.0.2.1", (0, 0xFFFF_C000_0201)), ("2001:db8::1", (0x2001_0DB8 << 32, 1))]
)
def test_address_round_trips_through_two_words(address, expected_words):
    assert split_address(ip_address(address)) == expected_words
    assert join_address(*expected_words) == ip_address(address)


@pytest.mark.parametrize(
    ("raw_networks", "expected_indices"),
    [
        (["10.0.0.7/24"], [0, 1]),
        (["0.0.0.0/0"], [0, 1, 2]),
        (["10.0.1.0", "2001:db8::/32"], [2, 3]),
        (["[2001:db9::1]"], [4]),
        ([], [0, 1, 2, 3, 4]),
    ],
)
def test_match_networks_selects_addresses_in_any_network(raw_networks, expected_indices):
    packets = np.zeros(len(ADDRESSES), PACKET_RECORD)
    for packet, address in zip(packets, ADDRESSES, strict=True):
        packet["src_hi"], packet["src_lo"] = split_address(ip_address(address))
    mask = match_networks(packets, "src", parse_networks("hosts", raw_networks))
    assert np.flatnonzero(mask).tolist() == expected_indices


def test_parse_networks_error_names_field_and_value():
    with pytest.raises(ValueError, match="hosts 'printer'"):
        parse_networks("hosts", ["10.0.0.1", "printer"])
