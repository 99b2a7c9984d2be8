import os
import signal
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.store.labeled_flows import UNLABELED, FlowStore, StoreFullError
from common.flows.feature_schema import FEATURE_NAMES
from tests.support.flow_store import (
    START_US,
    get_spending,
    make_batch,
    make_connection_batch,
    make_request,
    train_round,
)


def test_spending_accumulates_across_jobs_and_new_flows_have_a_full_budget(flow_store):
    flow_store.add_flows([make_batch([1, 2])], 10)
    assert train_round(flow_store, job=1, limit=2) == [1, 2]
    flow_store.add_flows([make_batch([3])], 10)
    assert train_round(flow_store, job=2, limit=2) == [1, 2, 3]
    assert train_round(flow_store, job=3, limit=2) == [3]
    assert train_round(flow_store, job=4, limit=2) == []


def test_repeated_and_older_rounds_are_not_trained(flow_store):
    flow_store.add_flows([make_batch([1])], 10)
    train_round(flow_store, round=2, limit=9)
    update = flow_store.get_last_update("soc")
    assert train_round(flow_store, round=2, limit=9) is None
    assert train_round(flow_store, round=1, limit=9) is None
    assert (flow_store.get_last_update("soc"), get_spending(flow_store)) == (update, {"benign": 1})


def test_joining_another_fleet_does_not_reset_spending(flow_store):
    flow_store.add_flows([make_batch([1])], 10)
    assert train_round(flow_store, job=5) == [1]
    assert train_round(flow_store, job=1, fleet_id="other") == []


def test_relabeling_does_not_reset_spending(flow_store):
    flow_store.add_flows([make_batch([1])], 10)
    train_round(flow_store)
    stats = flow_store.add_flows([make_batch([1, 1], "dos")], 10)
    assert (stats.new_counts, stats.existing_count, get_spending(flow_store)) == ({}, 1, {"dos": 1})
    assert train_round(flow_store, job=2) == []


def test_missing_rounds_are_charged_to_every_flow_that_they_may_have_used(tmp_path):
    times = [1_800_000_000]
    with FlowStore(tmp_path, clock=lambda: times[-1]) as store:
        store.add_flows([make_batch([1])], 10)
        train_round(store, job=1, limit=3)
        for total_mu_squared in 2.5, 3, 3, 1:
            store.reconcile_spending("soc", total_mu_squared)
        store.add_flows([make_batch([2])], 10)
        assert (store.get_budget_usage(3)[0].eligible_count, train_round(store, job=4, limit=3)) == (1, [2])
        times.append(1_800_000_010)
        for number, start_us in (3, 1_800_000_005_000_000), (4, START_US), (5, 1 << 60), (6, 0):
            stats = store.add_flows([make_connection_batch([number], start_us, connection=number)], 10)
            assert stats.inherited_count == (number != 3)
        assert train_round(store, job=5, mu_squared=2, limit=3) == [3]
        assert get_spending(store) == {"benign": 3}
        assert store.get_last_update("soc").total_mu_squared == 6


def test_charge_for_missing_rounds_is_not_capped_by_a_lowered_limit(flow_store):
    flow_store.add_flows([make_batch([1])], 10)
    flow_store.reconcile_spending("soc", 4)
    assert get_spending(flow_store, limit=1) == {"benign": 4}
    train_round(flow_store, job=2, limit=1)
    flow_store.add_flows([make_batch([2])], 10)
    assert train_round(flow_store, job=3, limit=4) == []
    assert get_spending(flow_store) == {"benign": 4}


def test_spending_of_evicted_flows_is_still_reported(flow_store):
    flow_store.add_flows([make_batch([1])], 1)
    train_round(flow_store, mu_squared=0.5)
    assert flow_store.add_flows([make_batch([2])], 1).evicted_count == 1
    assert flow_store.get_budget_usage(1) == [("benign", 1, 1, 0), (UNLABELED, 0, 0, 0.5)]


def test_flows_without_the_jobs_classes_or_columns_are_not_charged(flow_store):
    incomplete = make_batch([3], "dos")
    incomplete.features[:, FEATURE_NAMES.index("idle_max")] = np.nan
    flow_store.add_flows([make_batch([1]), make_batch([2], "secret"), incomplete], 10)
    assert train_round(flow_store) == [1]
    assert get_spending(flow_store) == {"benign": 1, "secret": 0, "dos": 0}


def test_partly_spent_flow_joins_the_last_rounds_of_a_job(flow_store):
    flow_store.add_flows([make_batch([1])], 10)
    train_round(flow_store, limit=3)
    trained = [train_round(flow_store, 3, job=2, round=round, remaining_round_count=3 - round) for round in (1, 2, 3)]
    assert trained == [[], [1], [1]]


def test_round_without_noise_gets_no_flows(flow_store):
    flow_store.add_flows([make_batch([1])], 10)
    assert train_round(flow_store, mu_squared=float("inf")) == []


@pytest.mark.parametrize("mu_squared", [0, -1, float("nan")])
def test_round_with_non_positive_mu_squared_is_rejected(flow_store, mu_squared):
    with pytest.raises(ValueError, match="mu_squared must be positive"):
        train_round(flow_store, mu_squared=mu_squared)


def test_client_state_is_kept_within_one_job(flow_store):
    states = []
    for request in make_request(), make_request(round=2), make_request(job=2):
        flow_store.train_and_charge(request, 1, lambda _, __, state: (states.append(state) or b"", b"kept"))
    assert states == [b"", b"kept", b""]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_killed_in_training", [True, False])
def test_charge_and_update_commit_atomically_under_sigkill(tmp_path, is_killed_in_training):
    def kill_process(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    with FlowStore(tmp_path) as store:
        store.add_flows([make_batch(range(1, 2000))], 10_000)
    if (child_pid := os.fork()) == 0:
        try:
            train = kill_process if is_killed_in_training else lambda *_: (b"first", b"")
            FlowStore(tmp_path).train_and_charge(make_request(), 5, train)
        finally:
            kill_process()
    assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
    with FlowStore(tmp_path) as store:
        assert get_spending(store) == {"benign": 0 if is_killed_in_training else 1}
        store.train_and_charge(make_request(), 5, lambda *_: (b"second", b""))
        assert store.get_last_update("soc").payload == (b"second" if is_killed_in_training else b"first")
        assert get_spending(store) == {"benign": 1}


IMPORTS = st.lists(st.integers(1, 9), min_size=1, max_size=4)
ROUNDS = st.tuples(st.sampled_from("ab"), st.integers(1, 4), st.integers(1, 3), st.sampled_from([0.5, 1, 2]))


@settings(max_examples=25)
@given(st.lists(IMPORTS | ROUNDS, min_size=8, max_size=16))
def test_no_sequence_of_imports_and_rounds_exceeds_the_limit(tmp_path_factory, events):
    spending = dict.fromkeys(range(1, 10), 0)
    with FlowStore(tmp_path_factory.mktemp("store")) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr("agent.store.bloom_filter.FILTER_SIZE_BITS", 1 << 12)
        for event in events:
            if isinstance(event, tuple):
                fleet_id, job, round, mu_squared = event
                for number in (
                    train_round(store, 2, job=job, round=round, mu_squared=mu_squared, fleet_id=fleet_id) or []
                ):
                    spending[number] += mu_squared
            else:
                with suppress(StoreFullError):
                    store.add_flows([make_batch(event)], 4)
            assert sum(usage.flow_count for usage in store.get_budget_usage(2)) <= 4
    assert max(spending.values()) <= 2
