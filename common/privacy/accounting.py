"""Privacy accounting in Gaussian differential privacy (Dong, Roth and Su, 2022).

A Gaussian mechanism with L2 sensitivity s and noise standard deviation σ costs μ² = (s/σ)². Under composition μ² adds
exactly, over mechanisms, rounds and jobs (their Corollary 3.3), even if each is chosen adaptively. No amplification by
sampling is claimed.
"""

import math
from collections.abc import Callable
from functools import lru_cache


def _compute_normal_cdf(x: float) -> float:
    return math.erfc(-x / math.sqrt(2)) / 2


def _compute_delta(epsilon: float, mu_squared: float) -> float:
    """Return δ(ε) by their Corollary 2.13. If e^ε would overflow, dropping the second term overestimates δ."""
    mu = math.sqrt(mu_squared)
    second_term = math.exp(epsilon) * _compute_normal_cdf(-epsilon / mu - mu / 2) if epsilon < 700 else 0.0
    return _compute_normal_cdf(-epsilon / mu + mu / 2) - second_term


def _bisect(is_below: Callable[[float], bool]) -> tuple[float, float]:
    """Return a tight interval around the nonnegative point at which `is_below` becomes false."""
    low, high = 0.0, 1.0
    while is_below(high):
        high *= 2
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return low, high


def compute_epsilon(mu_squared: float, delta: float) -> float:
    """Return the smallest ε for which a total of `mu_squared` satisfies (ε, `delta`)-DP."""
    if mu_squared in (0, math.inf):
        return mu_squared
    return _bisect(lambda epsilon: _compute_delta(epsilon, mu_squared) > delta)[1]


@lru_cache
def compute_mu_squared(epsilon: float, delta: float) -> float:
    """Return the largest total μ² that satisfies (`epsilon`, `delta`)-DP."""
    return _bisect(lambda mu_squared: _compute_delta(epsilon, mu_squared) <= delta)[0]
