import numpy as np
import pytest

from common.flows.flow_table import SlotState, create_flow_table, hash_flows, select_evictions
from common.packets.records import PACKET_RECORD


@pytest.mark.parametrize("fields", [("src_lo", "src_port"), ("src_hi", "src_lo"), ("src_port", "dst_port")])
def test_flow_hash_rarely_collides_for_adjacent_addresses_and_ports(fields):
    packets, hashes = np.zeros(256 * 256, PACKET_RECORD), np.zeros(256 * 256, np.uint32)
    packets["dst_lo"] = 1 << 40
    packets[fields[0]], packets[fields[1]] = np.divmod(np.arange(len(packets)), 256)
    hash_flows(packets, np.uint64(1), hashes)
    assert len(np.unique(hashes)) > len(packets) - 10


def test_eviction_selects_oldest_quarter_of_embryonic_flows_before_open_flows():
    table = create_flow_table(64)
    table.slot_states[:32], table.slot_states[32:] = SlotState.OPEN, SlotState.EMBRYONIC
    assert np.flatnonzero(select_evictions(table)).tolist() == list(range(32, 48))


def test_eviction_selects_longest_idle_sixteenth_of_open_flows_and_exempts_newest():
    table = create_flow_table(64)
    table.slot_states.fill(SlotState.OPEN)
    table.flows["iat"]["total"] = np.arange(64, 0, -1)
    assert np.flatnonzero(select_evictions(table)).tolist() == [59, 60, 61, 62]
