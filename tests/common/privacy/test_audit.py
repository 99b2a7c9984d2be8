"""A privacy audit by membership inference: a SOC that knows all other rows tests a job's updates for a canary row.

Its error rates give a lower bound on ε (Nasr et al., 2023). Run with -s to print the bounds.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate, TrainInstruction
from common.learning.adapter import Adapter
from common.learning.client_update import train_round
from common.privacy.accounting import compute_epsilon
from common.privacy.gaussian_mechanism import SecureRandom
from tests.support import toy_model

JOB = JobConfig(add_classes=["worm"], rounds=2)


@dataclass(frozen=True)
class ScaledNoiseRandom(SecureRandom):
    factor: float = 1.0

    def normal(self, count):
        return self.factor * super().normal(count)


def collect_updates(adapter, examples, rng):
    client_state, observations = None, []
    for round_number in range(1, JOB.rounds + 1):
        instruction = TrainInstruction(
            round_number, np.zeros(adapter.parameter_count, np.float32), JOB.initial_clipping_norm
        )
        update, client_state = train_round(adapter, JOB, instruction, examples, client_state, rng)
        update = ClientUpdate.from_bytes(update.to_bytes())
        observations += [update.model_delta * update.num_examples, update.sketch]
    return np.concatenate(observations)


def estimate_epsilon_lower_bound(noise_scale, run_count):
    """Return a lower bound on ε, with 95% confidence, when the noise is multiplied by `noise_scale`."""
    adapter = Adapter.from_model(toy_model.get_trained_model(), JOB)
    rows, _ = toy_model.generate_flows(1, benign=20, worm=1)
    with_canary = adapter.encode_rows(rows, np.int64([0] * 20 + [2]))
    datasets = with_canary[:-1], with_canary
    rng = ScaledNoiseRandom(np.random.default_rng(0).bytes, noise_scale)
    mean_without, mean_with = (collect_updates(adapter, dataset, ScaledNoiseRandom(factor=0)) for dataset in datasets)
    # The likelihood-ratio test between two normal distributions, with variances estimated from separate runs.
    variances = np.array([collect_updates(adapter, datasets[0], rng) for _ in range(100)]).var(0)
    weights, midpoint = (mean_with - mean_without) / variances, (mean_with + mean_without) / 2
    error_rates = []
    for has_canary, dataset in enumerate(datasets):
        error_count = sum(
            ((collect_updates(adapter, dataset, rng) - midpoint) @ weights > 0) != has_canary for _ in range(run_count)
        )
        error_rates.append(stats.beta.ppf(0.975, error_count + 1, run_count - error_count))  # Clopper and Pearson
    bound = compute_epsilon(max(-stats.norm.ppf(error_rates).sum(), 0) ** 2, JOB.privacy.delta)
    print(f"noise × {noise_scale}: ε is at least {bound:.2f}")
    return bound


def test_audited_epsilon_is_positive_and_below_claim():
    assert 0 < estimate_epsilon_lower_bound(noise_scale=1, run_count=1000) < JOB.privacy.epsilon


def test_audit_detects_insufficient_noise():
    assert estimate_epsilon_lower_bound(noise_scale=0.33, run_count=300) > JOB.privacy.epsilon
