import numpy as np
from scipy import stats

from common.privacy.gaussian_mechanism import SecureRandom


def test_noise_is_normal_and_independent():
    noise = SecureRandom(np.random.default_rng(0).bytes).normal(100_000)
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert abs(np.corrcoef(noise.reshape(2, -1) ** 2)[0, 1]) < 0.02
