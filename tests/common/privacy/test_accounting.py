import math

import pytest
from opacus.accountants import PRVAccountant
from scipy import integrate, stats

from common.federation.job_config import JobConfig
from common.privacy.accounting import compute_epsilon, compute_mu_squared


@pytest.mark.parametrize("epsilon", [0.01, 0.1, 1, 8])
@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-9])
def test_mu_squared_satisfies_dp_definition_exactly(epsilon, delta):
    mu = math.sqrt(compute_mu_squared(epsilon, delta))
    # δ is the mass by which the output density on one dataset exceeds e^ε times that on its neighbor.
    excess, _ = integrate.quad(
        lambda x: stats.norm.pdf(x, mu) - math.exp(epsilon) * stats.norm.pdf(x), epsilon / mu + mu / 2, 30, epsabs=0
    )
    assert excess == pytest.approx(delta, rel=1e-5)
    assert compute_epsilon(mu**2, delta) == pytest.approx(epsilon, rel=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_composition_of_two_jobs_matches_opacus():
    jobs = JobConfig(rounds=20), JobConfig(rounds=5, privacy={"epsilon": 0.5})
    accountant = PRVAccountant()
    accountant.history = [(job.round_mu_squared**-0.5, 1.0, job.rounds) for job in jobs]
    epsilon = compute_epsilon(sum(job.rounds * job.round_mu_squared for job in jobs), 1e-5)
    assert epsilon == pytest.approx(accountant.get_epsilon(1e-5, eps_error=0.002) - 0.002, abs=0.002)


@pytest.mark.parametrize("rounds", [1, 7, 20, 1000])
def test_job_spends_exactly_its_budget(rounds):
    assert 0.999999 < compute_epsilon(sum([JobConfig(rounds=rounds).round_mu_squared] * rounds), 1e-5) <= 1
