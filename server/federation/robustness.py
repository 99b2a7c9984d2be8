"""Bounds on the influence of a Byzantine client.

None of them tests whether clients agree with each other: the only client that holds a new attack is an outlier too.
"""

import numpy as np
from numpy.typing import NDArray

from common.federation.payloads import StateDict, Vector

MAX_EXAMPLE_COUNT_RATIO = 4  # relative to the median reported example count
MIN_EXAMPLE_COUNT_LIMIT = 10_000  # any client may report this many examples, whatever the median
_SIGN_FLIP_THRESHOLD_STDS = 3.0  # standard deviations of the score under pure noise


def clip_to_median_norm(
    model_deltas: Vector, example_counts: Vector, max_update_norm_ratio: float
) -> tuple[Vector, Vector]:
    """Return the deltas and counts, clipped so that no count × ‖delta‖ exceeds `max_update_norm_ratio` medians."""
    max_example_count = max(MAX_EXAMPLE_COUNT_RATIO * float(np.median(example_counts)), MIN_EXAMPLE_COUNT_LIMIT)
    example_counts = np.minimum(example_counts, max_example_count)
    weighted_norms = example_counts * np.linalg.norm(model_deltas.astype(np.float64), axis=1)
    if not weighted_norms.any():
        return model_deltas, example_counts
    max_norm = max_update_norm_ratio * np.median(weighted_norms[weighted_norms > 0])
    clip_factors = max_norm / np.maximum(weighted_norms, max_norm)
    return (model_deltas * clip_factors[:, None]).astype(np.float32), example_counts


class SignFlipDetector:
    """Detects clients that negate their updates.

    A client's loss has positive curvature whatever its data, so the change in its gradient correlates positively with
    the change in the weights. A negated gradient correlates negatively. Each array has one row per client.
    """

    def __init__(self, client_count: int, parameter_count: int) -> None:
        self._previous_weights = np.zeros((client_count, parameter_count), np.float32)
        self._previous_updates = np.zeros((client_count, parameter_count), np.float32)
        # The sum of the cosines between the two changes, each scaled to variance 1 under pure noise.
        self._curvature_scores = np.zeros(client_count)
        self.update_counts = np.zeros(client_count, np.int64)

    def record_updates(self, client_indices: list[int], weights: Vector, weighted_updates: Vector) -> None:
        """Record the updates (delta × example count) that these clients computed at the global `weights`."""
        weight_changes = (weights - self._previous_weights[client_indices]).astype(np.float64)
        update_changes = (weighted_updates - self._previous_updates[client_indices]).astype(np.float64)
        norm_products = np.linalg.norm(weight_changes, axis=1) * np.linalg.norm(update_changes, axis=1)
        cosines = np.vecdot(weight_changes, update_changes) / np.maximum(norm_products, 1e-30)
        has_previous_update = self.update_counts[client_indices] > 0
        self._curvature_scores[client_indices] += np.sqrt(len(weights)) * cosines * has_previous_update
        self._previous_weights[client_indices] = weights
        self._previous_updates[client_indices] = weighted_updates
        self.update_counts[client_indices] += 1

    @property
    def sign_flipped_mask(self) -> NDArray[np.bool_]:
        return self._curvature_scores < -_SIGN_FLIP_THRESHOLD_STDS * np.sqrt(np.maximum(self.update_counts - 1, 1))

    def state_dict(self) -> StateDict:
        return {
            "last_weights": self._previous_weights,
            "last_pushes": self._previous_updates,
            "evidence": self._curvature_scores,
            "heard": self.update_counts,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._previous_weights = state["last_weights"]
        self._previous_updates = state["last_pushes"]
        self._curvature_scores = state["evidence"]
        self.update_counts = state["heard"]
