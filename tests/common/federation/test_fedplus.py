import numpy as np
import pytest

from common.federation import fedplus
from common.federation.job_config import JobConfig


def make_job(method, rho):
    return JobConfig(method=method, hyperparameters={"rho": rho, "pull": 0.25})


@pytest.mark.parametrize(
    ("method", "expected_blend", "expected_kappa"),
    [
        ("fedavg", [0, 0], 1),
        ("fedprox", [0, 0], 0.8),
        ("fedavg+", [0.2, 0.25], 0.8),
        ("fedgeomed+", [0, 0], 0.8),
        ("fedcomed+", [0, 0], 0.8),
    ],
)
def test_blend_and_kappa_for_nearby_personal_model(method, expected_blend, expected_kappa):
    job = make_job(method, 1)
    np.testing.assert_allclose(fedplus.blend_weights(job, np.zeros(2), np.array([0.4, 0.5])), expected_blend)
    assert fedplus.compute_kappa(job) == expected_kappa


@pytest.mark.parametrize(("method", "expected_blend"), [("fedgeomed+", [2.4, 3.2]), ("fedcomed+", [2, 3])])
def test_median_methods_move_distant_model_by_rho(method, expected_blend):
    np.testing.assert_allclose(
        fedplus.blend_weights(make_job(method, 1), np.zeros(2), np.array([3.0, 4])), expected_blend, rtol=1e-6
    )
