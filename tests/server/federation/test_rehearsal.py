import numpy as np

from common.federation.job_config import JobConfig
from common.learning.adapter import Adapter
from common.learning.onnx_export import replace_weights
from common.model.artifact import Model
from common.model.validation import find_regression
from server.federation.rehearsal import Rehearsal


def test_repair_fixes_small_regression_but_not_large_one():
    initial_model, job = Model.load(), JobConfig()
    adapter = Adapter.from_model(initial_model, job)
    noise = np.random.default_rng(0).standard_normal(adapter.parameter_count, np.float32)

    def passes_validation(weights):
        return find_regression(replace_weights(initial_model, adapter.merge_weights(weights)), initial_model) is None

    small_delta, large_delta, rehearsal = 0.3 * noise, 3 * noise, Rehearsal(adapter, job.hyperparameters)
    assert not passes_validation(small_delta)
    assert passes_validation(rehearsal.repair_regressions(small_delta))
    assert np.linalg.norm(rehearsal.repair_regressions(small_delta) - small_delta) < 0.7 * np.linalg.norm(small_delta)
    assert not passes_validation(rehearsal.repair_regressions(large_delta))
