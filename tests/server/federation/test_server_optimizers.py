import numpy as np
import pytest
import torch

from common.federation.job_config import JobConfig
from server.federation.server_optimizers import ServerOptimizer


def make_optimizer(name, **overrides):
    job = JobConfig(rounds=5, server_optimizer=name, hyperparameters={"server_rate": 0.1, "momentum": 0.9, **overrides})
    return ServerOptimizer(job, [2, 2], np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "make_reference", "decay_per_round"),
    [
        ("plain", torch.optim.SGD, 0),
        ("momentum", lambda weights: torch.optim.SGD(weights, momentum=0.9), 0),
        ("adam", lambda weights: torch.optim.Adam(weights, betas=(0.9, 0.99)), 0.04),
        ("adam-printed", lambda weights: torch.optim.Adam(weights, betas=(0.9, 0.99)), 0.04),
    ],
)
def test_optimizer_matches_torch(name, make_reference, decay_per_round):
    optimizer, weights, actual_weights = make_optimizer(name, printed_noise=0), torch.zeros(4, requires_grad=True), 0
    reference = make_reference([weights])
    for index, gradient in enumerate(np.random.default_rng(0).standard_normal((5, 4), np.float32)):
        reference.param_groups[0]["lr"], weights.grad = 0.1 * (1 - decay_per_round * index), torch.tensor(gradient)
        reference.step()
        actual_weights -= optimizer.compute_step(gradient, index + 1)
    np.testing.assert_allclose(actual_weights, weights.detach(), atol=1e-5)


def test_noisy_adam_steps_with_zero_gradient():
    assert make_optimizer("adam-printed").compute_step(np.zeros(4, np.float32), 1).all()


def test_denoised_adam_preserves_ratios_within_layer():
    step = make_optimizer("denoised-adam").compute_step(np.float32([1, 7, 100, -700]), 1)
    np.testing.assert_allclose(step, [0.02, 0.14, 0.02, -0.14], rtol=1e-5)
