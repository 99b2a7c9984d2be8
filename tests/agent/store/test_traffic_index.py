"""The matching rules of the traffic index, observed through the flow store."""

import numpy as np
import pytest

from agent.store.flow_origins import Precision
from agent.store.labeled_flows import FlowStore
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.flow_state import FLOW_ACTIVE_TIMEOUT_US
from common.packets.records import SECOND_US
from tests.support.flow_store import START_US, get_spending, make_connection_batch, train_round

MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US


def make_table_batch(numbers, starts_us, label="benign"):
    batch = make_connection_batch(numbers, starts_us, label)
    batch.origins["precision"] = Precision.TABLE_TIME
    return batch


def make_batch_without_endpoints(numbers, label="benign"):
    batch = make_connection_batch(numbers, np.arange(len(numbers)) * HOUR_US, label, connection=99)
    batch.origins[:] = 0
    return batch


def test_probable_match_keeps_its_own_label_and_leaves_the_stored_flow_unchanged(flow_store):
    stored = make_batch_without_endpoints([7])
    stored.features[:, FEATURE_NAMES.index("idle_max")] = np.nan
    flow_store.add_flows([stored], 10)
    stats = flow_store.add_flows([make_connection_batch([7], START_US, "dos")], 10)
    assert (stats.new_counts, stats.shared_budget_count, stats.relabeled_counts) == ({"dos": 1}, 1, {})
    flow_store.undo_verdicts([stats.verdict_id], "analyst")
    assert train_round(flow_store) == []  # the stored flow still lacks idle_max
    assert get_spending(flow_store) == {"benign": 0}


def test_original_traffic_inherits_spending_after_an_unrelated_probable_match(flow_store):
    flow_store.add_flows([make_batch_without_endpoints([7])], 10)
    assert train_round(flow_store) == [7]
    for connection in 1, 2:
        flow_store.add_flows([make_connection_batch([7], START_US, connection=connection)], 10)
    assert train_round(flow_store, job=2) == []


def test_round_uses_one_flow_of_a_shared_budget_and_charges_all(flow_store):
    flow_store.add_flows([make_connection_batch([7], START_US)], 10)
    probable_match = make_batch_without_endpoints([7], "dos")
    flow_store.add_flows([probable_match], 10)
    assert train_round(flow_store, limit=2) == [7]
    assert get_spending(flow_store) == {"benign": 1, "dos": 1}


def test_rows_without_endpoints_are_compared_beyond_their_totals(flow_store):
    flow_store.add_flows([make_batch_without_endpoints([7])], 10)
    other = make_connection_batch([7], START_US)
    other.features[:, FEATURE_NAMES.index("fwd_header_len")] = 40
    assert flow_store.add_flows([other], 10).shared_budget_count == 0


def test_stored_row_is_the_probable_match_of_one_flow_of_a_file(flow_store):
    flow_store.add_flows([make_batch_without_endpoints([7, 7])], 10)
    batches = [make_connection_batch([7], START_US, connection=connection) for connection in range(1, 6)]
    assert flow_store.add_flows(batches, 10).shared_budget_count == 2


def test_row_without_endpoints_does_not_match_traffic_after_its_import(tmp_path):
    for now_us, batch in (
        (START_US - HOUR_US, make_batch_without_endpoints([7])),
        (START_US + HOUR_US, make_connection_batch([7], START_US)),
    ):
        with FlowStore(tmp_path, clock=lambda now_us=now_us: now_us / SECOND_US) as store:
            assert store.add_flows([batch], 10).shared_budget_count == 0


@pytest.mark.parametrize("is_table_first", [True, False])
@pytest.mark.parametrize(
    ("offset_us", "is_match"),
    [
        (HOUR_US, True),
        (-345 * MINUTE_US, True),
        (26 * HOUR_US, True),
        (26 * HOUR_US + 15 * MINUTE_US, False),
        (HOUR_US + 5 * SECOND_US, False),
        (30 * 24 * HOUR_US, False),
    ],
)
def test_equal_totals_match_only_at_a_time_zone_offset(flow_store, is_table_first, offset_us, is_match):
    table_start_us = (START_US + offset_us) // SECOND_US * SECOND_US
    batches = [make_table_batch([7], table_start_us, "dos"), make_connection_batch([7], START_US)]
    first, second = batches if is_table_first else reversed(batches)
    flow_store.add_flows([first], 10)
    stats = flow_store.add_flows([second], 10)
    assert (stats.new_counts.total(), stats.shared_budget_count, stats.relabeled_counts) == (1, is_match, {})


@pytest.mark.parametrize("duration_us", [119_998_000, FLOW_ACTIVE_TIMEOUT_US])
def test_span_covers_the_last_packet_but_not_the_next_flow(flow_store, duration_us):
    flow_store.add_flows([make_connection_batch([duration_us], START_US)], 10)
    assert flow_store.add_flows([make_connection_batch([0], START_US + duration_us)], 10).new_counts == {}
    next_flow = make_connection_batch([0], START_US + FLOW_ACTIVE_TIMEOUT_US + 1)
    assert flow_store.add_flows([next_flow], 10).new_counts == {"benign": 1}


def test_complete_flow_replaces_its_stored_first_part(flow_store):
    flow_store.add_flows([make_connection_batch([10 * SECOND_US], START_US)], 10)
    flow_store.add_flows([make_connection_batch([100 * SECOND_US], START_US)], 10)
    assert flow_store.add_flows([make_connection_batch([0], START_US + MINUTE_US)], 10).new_counts == {}
    assert train_round(flow_store) == [100 * SECOND_US]
