"""The padding of a round's duration, on a clock that only simulated training and sleeping advance."""

import numpy as np
import pytest

from agent.store.labeled_flows import FlowStore, LabeledBatch
from agent.training.trainer_process import TrainRoundTask
from common.federation.job_config import JobConfig
from common.flows.feature_schema import FEATURE_NAMES
from common.model.artifact import DEFAULT_MODEL_PATH

SECONDS_PER_ROW = 1e-3


@pytest.fixture
def measure_round(tmp_path, monkeypatch):
    def measure(label, slowdown=1):
        """Return the training time and the padded duration of a job that adds `label`."""
        durations = []

        def train(model, job, round_, rows, labels, client_state):
            durations.append(slowdown * SECONDS_PER_ROW * len(rows))
            return b"update", b"client_state"

        monkeypatch.setattr("common.learning.client_update.measure_seconds_per_row", lambda *_: SECONDS_PER_ROW)
        monkeypatch.setattr("common.learning.client_update.train_serialized_round", train)
        labels = np.repeat(["worm", "miner"], [990, 10])
        with FlowStore(tmp_path / label) as store:
            store.add_flows([LabeledBatch(np.arange(1000) << 32, np.ones((1000, len(FEATURE_NAMES))), labels)], 1000)
            job = JobConfig(add_classes=[label])
            TrainRoundTask(
                fleet_id="soc",
                job=1,
                settings=job,
                base_model_path=DEFAULT_MODEL_PATH,
                round=1,
                weights=b"",
                mu_squared_limit=1,
            ).run(store, clock=lambda: sum(durations), sleep=durations.append)
        return durations[0], sum(durations)

    return measure


def test_round_duration_is_independent_of_job_label(measure_round):
    training_times, padded_durations = zip(*map(measure_round, ("worm", "miner", "absent")), strict=True)
    assert training_times == pytest.approx((0.99, 0.01, 0))
    assert padded_durations == pytest.approx([10.24] * 3)


def test_overrun_doubles_padded_duration(measure_round):
    assert measure_round("worm", slowdown=25)[1] == pytest.approx(40.96)
