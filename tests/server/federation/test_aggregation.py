import numpy as np
import pytest

from common.federation.job_config import JobConfig
from server.federation.aggregation import aggregate_updates


@pytest.mark.parametrize(
    ("method", "expected_center"),
    # Each side of a triangle subtends 120° at its geometric median.
    [("fedavg+", [0, 10]), ("fedgeomed+", [0, 3**-0.5]), ("fedcomed+", [0, 0])],
)
def test_aggregate_of_triangle_matches_geometry(method, expected_center):
    deltas = np.float32([[-1, 0], [1, 0], [0, 30]])
    np.testing.assert_allclose(
        aggregate_updates(JobConfig(method=method, hyperparameters={"rho": 1e-3}), deltas, np.ones(3, np.float32)),
        expected_center,
        atol=0.01,
    )
