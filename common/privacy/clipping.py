"""Clipping, which bounds the sensitivity of a sum to one row or one gateway."""

import math

import numpy as np
from numpy.typing import NDArray

CLIPPING_NORM_RANGE = (1e-4, 1e4)
UNCLIPPED_COUNT_SENSITIVITY = 0.5  # of `compute_unclipped_count`
_ADAPTATION_RATE = 0.2


def compute_clip_factors(norms: NDArray[np.float32], clipping_norm: float) -> NDArray[np.float32]:
    """Return the factor that scales each of `norms` to at most `clipping_norm`, or 0 for a non-finite norm."""
    return np.nan_to_num(clipping_norm / np.maximum(norms, clipping_norm))


def clip_to_norm(vector: NDArray[np.float32], clipping_norm: float) -> NDArray[np.float32]:
    """Scale `vector` to an L2 norm of at most `clipping_norm`.

    A non-finite vector becomes zero, because a NaN in the output would reveal that some row had caused it.
    """
    norm = float(np.linalg.norm(vector.astype(np.float64)))
    return vector * (clipping_norm / max(norm, clipping_norm)) if math.isfinite(norm) else np.zeros_like(vector)


def compute_unclipped_count(norms: NDArray[np.float32], clipping_norm: float) -> float:
    """Return the centered count Σ(bit − ½), where a bit is 1 if that norm is at most `clipping_norm`."""
    return float(np.count_nonzero(norms <= clipping_norm)) - len(norms) / 2


def update_clipping_norm(clipping_norm: float, unclipped_fraction: float, target_quantile: float) -> float:
    """Move `clipping_norm` toward `target_quantile` of the norms (Andrew et al., 2021).

    `unclipped_fraction` is the noised fraction of the norms that were at most `clipping_norm`.
    """
    unclipped_fraction = min(max(unclipped_fraction, 0), 1)
    factor = math.exp(-_ADAPTATION_RATE * (unclipped_fraction - target_quantile))
    return float(np.clip(clipping_norm * factor, *CLIPPING_NORM_RANGE))
