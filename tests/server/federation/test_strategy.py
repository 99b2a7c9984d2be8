"""The strategy's validation, sampling, clipping and checkpoints, driven through a job with synthetic updates."""

import dataclasses
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import InvalidDataError, UnsupportedVersionError
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate, unpack_arrays
from common.learning.adapter import Adapter
from server.federation.job import FederatedJob
from server.federation.phases import JobFailed, JobFinished, RoundOpen
from tests.support import toy_model

EMPTY = np.zeros(0, np.float32)


@cache
def get_adapter():
    return Adapter.from_model(toy_model.get_trained_model(), JobConfig())


def start_job(gateways="abcd", **settings):
    return FederatedJob(get_adapter(), JobConfig(round_timeout_seconds=10, **settings), list(gateways), now=0, seed=0)


def make_update(round_number, /, seed=0, **overrides):
    delta = np.random.default_rng([round_number, seed]).standard_normal(get_adapter().parameter_count, np.float32)
    return dataclasses.replace(ClientUpdate(round_number, delta, 100.0, EMPTY, 0.0, EMPTY), **overrides)


def complete_round(job, **overrides):
    state = job.state
    for name in state.selected_clients:
        job.receive_update(name, make_update(state.instruction.round_number, ord(name), **overrides), 0)


@pytest.mark.parametrize(
    ("gateway", "overrides", "reason"),
    [
        ("a", {}, "already responded"),
        ("z", {}, "not selected"),
        ("b", {"round_number": 2}, "not open"),
        ("b", {"model_delta": np.ones(3, np.float32)}, "wrong shape"),
        ("b", {"sketch": np.ones(3, np.float32)}, "wrong shape"),
        ("b", {"num_examples": -1.0}, "out of range"),
        ("b", {"num_examples": 1e300}, "out of range"),
        ("b", {"num_examples": float("inf")}, "not finite"),
        ("b", {"num_examples": EMPTY}, "wrong type"),
    ],
)
def test_invalid_update_is_rejected(gateway, overrides, reason):
    job = start_job()
    job.receive_update("a", make_update(1), 0)
    with pytest.raises(InvalidDataError, match=reason):
        job.receive_update(gateway, ClientUpdate.from_bytes(make_update(1, **overrides).to_bytes()), 0)
    assert list(job.rounds.received_updates) == ["a"]


@given(st.integers(0, 500), st.binary(max_size=4))
def test_corrupt_update_parses_or_is_rejected(offset, corruption):
    data = make_update(1).to_bytes()
    with suppress(InvalidDataError, UnsupportedVersionError):
        assert isinstance(
            ClientUpdate.from_bytes(data[:offset] + corruption + data[offset + len(corruption) :]).round_number, int
        )


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("abcz-"), st.integers(-1, 1), st.sampled_from([0, 1, 1e11])), max_size=40))
def test_any_event_order_ends_job_without_skipping_round(events):
    job, now, opened_rounds = start_job("abc", rounds=3), 0, [1]
    for name, lag, scale in [*events, *[("-", 0, 0)] * 6]:
        now += 6 * (name == "-")
        update = make_update(opened_rounds[-1] + lag * (lag < 0))
        with suppress(InvalidDataError):
            state = (
                job.check_deadline(now)
                if name == "-"
                else job.receive_update(name, dataclasses.replace(update, model_delta=update.model_delta * scale), now)
            )
            opened_rounds += [state.instruction.round_number] if isinstance(state, RoundOpen) else []
    assert opened_rounds == [1, 2, 3][: len(opened_rounds)]
    assert isinstance(job.state, JobFailed) or (
        len(opened_rounds) == 3 and np.isfinite(job.strategy.averaged_weights).all()
    )


def test_resumed_job_ends_with_same_weights():
    uninterrupted = start_job(rounds=6)
    for _ in range(3):
        complete_round(uninterrupted)
    resumed = start_job(rounds=6)
    resumed.restore_checkpoint(uninterrupted.serialize_checkpoint(), 0)
    for job in uninterrupted, resumed:
        for _ in range(3):
            complete_round(job)
    assert isinstance(resumed.state, JobFinished)
    np.testing.assert_array_equal(resumed.strategy.averaged_weights, uninterrupted.strategy.averaged_weights)


def test_random_sampling_selects_varying_fraction():
    job, selections = start_job(selection={"share": 0.5}), set()
    for _ in range(8):
        selections.add(job.state.selected_clients)
        complete_round(job)
    assert {len(selected) for selected in selections} == {2}
    assert {name for selected in selections for name in selected} == set("abcd")


def test_balance_sampling_selects_highest_label_entropy():
    job = start_job(selection={"by": "balance", "share": 0.5})
    for name, class_counts in zip("abcd", [[900, -20], [500, 400], [-5, -5], [800, 200]], strict=True):
        job.receive_update(name, make_update(1, class_counts=np.float32(class_counts)), 0)
    assert job.state.selected_clients == ("b", "d")


@pytest.mark.parametrize(("unclipped_count", "factor"), [(50.0, np.exp(-0.1)), (-50.0, np.exp(0.1)), (0.0, 1)])
def test_clipping_norm_moves_toward_median_norm(unclipped_count, factor):
    job = start_job(privacy={"clipping": "adaptive"}, tuning={"row_clip": 1})
    complete_round(job, unclipped_count=unclipped_count)
    assert job.state.instruction.clipping_norm == pytest.approx(factor)


def test_checkpoint_keeps_stored_array_names():
    assert unpack_arrays(start_job().serialize_checkpoint(), "checkpoint").keys() == {
        *("number", "weights", "bound", "invited"),
        *("class_rows", "sketches", "mean_weights", "mean_weight"),
        *("first", "second", "last_weights", "last_pushes", "evidence", "heard", "emphasis"),
    }
