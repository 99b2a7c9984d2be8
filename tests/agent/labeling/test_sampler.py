"""Stratified sampling, and eviction from the flow buffer."""

import math

import numpy as np
import pytest

from agent.labeling.sampler import STRATUM_QUOTA, FlowSampler
from agent.store.flow_buffer import MAX_TIMESTAMP_US, FlowBuffer
from common.flows.records import FLOW_RECORD
from common.packets.records import UDP


def make_flows(sources, targets):
    rows = np.zeros(len(sources), FLOW_RECORD)
    rows["src_lo"], rows["dst_lo"] = sources, targets
    rows["protocol"], rows["src_port"], rows["dst_port"] = UDP, 4000, 53
    return rows


def test_sampler_keeps_formula_count_of_busy_client_and_all_of_small_one():
    sampler, batch = FlowSampler(0), make_flows([1] * 990 + [2] * 10, np.arange(1000))
    kept = np.concatenate([sampler.sample_flows([batch], []).flows["src_lo"] for _ in range(100)])
    assert np.count_nonzero(kept == 2) == 1000
    assert np.count_nonzero(kept == 1) == pytest.approx(STRATUM_QUOTA * (1 + math.log(99_000 / STRATUM_QUOTA)), rel=0.1)


def test_sampler_limits_spoofed_clients_by_server_or_link():
    for quota_factor, spoofs_targets in (8, False), (64, True):
        sampler, kept = FlowSampler(0), 0
        for sources in np.arange(500_000).reshape(-1, 4000):
            kept += len(sampler.sample_flows([make_flows(sources, sources + 10**6 if spoofs_targets else 9)], []).flows)
        assert kept == pytest.approx(
            quota_factor * STRATUM_QUOTA * (1 + math.log(500_000 / quota_factor / STRATUM_QUOTA)), rel=0.1
        )


def test_full_buffer_stays_bounded_and_evicts_busy_client_first(tmp_path):
    sampler = FlowSampler(0)
    with FlowBuffer(tmp_path) as store, store.transaction():
        for batch in [make_flows([2] * 20, 9)] + [make_flows([1] * 1000, 8)] * 20:
            store.add_flows(sampler.sample_flows([batch], []), max_flows=4000)
            assert store.get_flow_extent()[0] <= 2000
        kept = np.concatenate([flows["src_lo"] for flows in store.iter_flows(-MAX_TIMESTAMP_US, MAX_TIMESTAMP_US)])
    assert (np.count_nonzero(kept == 2), len(kept) >= 1800) == (20, True)
