"""Selection of the clients that train in a round: uniformly at random, or by label balance."""

import math

import numpy as np

from common.federation.job_config import ClientSamplingConfig
from common.federation.payloads import Vector


def compute_label_entropy(class_counts: Vector) -> float:
    """Return the normalized entropy of the class distribution: 0 for a single class, 1 for a uniform one."""
    fractions = class_counts[class_counts > 0] / class_counts[class_counts > 0].sum()
    return float(np.sum(fractions * np.log(1 / fractions)) / math.log(len(class_counts)))


def sample_clients(
    config: ClientSamplingConfig, round_number: int, class_counts: Vector, rng: np.random.Generator
) -> list[int]:
    """Return the sorted indices of the selected clients. `class_counts` has one row of noised counts per client."""
    client_count = len(class_counts)
    sample_size = max(round(config.fraction * client_count), 1)
    if config.strategy == "sampling":
        return sorted(rng.permutation(client_count)[:sample_size].tolist())
    if round_number == 1:  # no client has reported its class counts yet
        return list(range(client_count))
    ranking = np.argsort([-compute_label_entropy(counts) for counts in class_counts], kind="stable")
    return sorted(ranking[:sample_size].tolist())
