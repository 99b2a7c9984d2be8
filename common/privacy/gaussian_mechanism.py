"""The Gaussian mechanism and its source of randomness."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class SecureRandom:
    """Draws every sample from `read_bytes`, with no PRNG in between. Only the simulator and tests replace it."""

    read_bytes: Callable[[int], bytes] = os.urandom

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Return `count` samples from the uniform distribution on [0, 1)."""
        return (np.frombuffer(self.read_bytes(8 * count), np.uint64) >> 11) * 2.0**-53

    def normal(self, count: int) -> NDArray[np.float64]:
        """Return `count` standard normal samples, by the Box-Muller transform."""
        first, second = self.uniform(count + count % 2).reshape(2, -1)
        radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * second
        return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]


def compute_noise_std(l2_sensitivity: float, mu_squared: float) -> float:
    """Return the σ at which the mechanism costs `mu_squared`. An infinite `mu_squared` means no privacy."""
    return l2_sensitivity / math.sqrt(mu_squared)


def add_gaussian_noise(
    value: ArrayLike, l2_sensitivity: float, mu_squared: float, rng: SecureRandom
) -> NDArray[np.float32]:
    """Return `value` plus Gaussian noise, at a cost of `mu_squared`.

    One privacy unit must change `value` by at most `l2_sensitivity`. The sum is computed in float64 and rounded to
    float32, which discards the low-order bits that floating-point attacks exploit.
    """
    if mu_squared == math.inf:
        return np.asarray(value, np.float32)
    exact = np.asarray(value, np.float64)
    noise = compute_noise_std(l2_sensitivity, mu_squared) * rng.normal(exact.size).reshape(exact.shape)
    return np.asarray(exact + noise, np.float32)
