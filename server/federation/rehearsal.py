"""Rehearsal: training on public rows at the SOC, which costs no privacy.

Most gateways label only benign traffic, and a model trained on that alone forgets attack classes.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from common.federation.job_config import Hyperparameters
from common.federation.payloads import StateDict, Vector
from common.learning.adapter import Adapter
from common.model.validation import MAX_ATTACK_RECALL_DROP, MAX_BENIGN_RECALL_DROP

_CLASS_WEIGHT_GROWTH = 2.0
_CLASS_WEIGHT_DECAY = 1.3
_MAX_CLASS_WEIGHT = 1000.0
_VALIDATION_MARGIN = 0.8  # as a fraction of the recall drop that validation allows
_MAX_REPAIR_STEPS = 100
_REPAIR_STEP_NORM = 0.02
_REPAIR_SHRINKAGE = 0.99


class Rehearsal:
    def __init__(self, adapter: Adapter, hyperparameters: Hyperparameters) -> None:
        self._adapter, self._hyperparameters = adapter, hyperparameters
        labels = adapter.public_batch.labels
        sample_weights = torch.where(labels == 0, hyperparameters.benign_weight, 1) / torch.bincount(labels)[labels]
        self._sample_weights = sample_weights / sample_weights.sum()
        row_counts = np.bincount(labels, minlength=adapter.class_count)
        initial_errors = self._count_errors(np.zeros(adapter.parameter_count, np.float32))
        is_attack_class = np.arange(adapter.class_count) > 0
        max_recall_drops = _VALIDATION_MARGIN * np.where(
            is_attack_class, MAX_ATTACK_RECALL_DROP, MAX_BENIGN_RECALL_DROP
        )
        self._tolerated_errors = (
            initial_errors + np.minimum(hyperparameters.recall_tolerance, max_recall_drops) * row_counts
        )
        self._max_errors = initial_errors + max_recall_drops * row_counts
        self._class_weights = np.ones(adapter.class_count, np.float32)

    def compute_rehearsal_delta(self, weights: Vector, averaged_weights: Vector) -> Vector:
        """Return the term to add to the clients' aggregated delta, and update the class weights. Call once per round.

        A class's weight grows in every round in which its errors exceed the tolerance, so the balance between existing
        and new classes adapts to whatever the gateways hold.
        """
        if not self._hyperparameters.rehearsal_weight:
            return np.zeros_like(weights)
        # The latest weights are too noisy to evaluate alone, and their average lags.
        errors = self._count_errors(0.3 * weights + 0.7 * averaged_weights)
        factors = np.where(errors > self._tolerated_errors, _CLASS_WEIGHT_GROWTH, 1 / _CLASS_WEIGHT_DECAY)
        self._class_weights = np.clip(self._class_weights * factors, 1, _MAX_CLASS_WEIGHT).astype(np.float32)
        sample_weights = self._sample_weights * torch.from_numpy(self._class_weights)[self._adapter.public_batch.labels]
        scale = self._hyperparameters.rehearsal_weight * self._hyperparameters.client_learning_rate
        return scale * self._compute_gradient(weights, sample_weights)

    def train_on_public_data(self, weights: Vector) -> Vector:
        """Return `weights` after `public_steps` gradient steps, which remove the noise that affects public rows."""
        learning_rate = self._hyperparameters.public_learning_rate
        for _ in range(self._hyperparameters.public_steps):
            weights = weights - learning_rate * self._compute_gradient(weights, self._sample_weights)
        return weights

    def repair_regressions(self, weights: Vector) -> Vector:
        """Return `weights`, changed as little as needed to pass validation.

        Each step shrinks the weights toward the initial model and descends on the classes whose recall fell too far.
        The steps are short and few. If they do not suffice, `weights` is returned unchanged, for validation to reject.
        """
        repaired = weights
        for _ in range(_MAX_REPAIR_STEPS if self._hyperparameters.rehearsal_weight else 0):
            is_regressed = self._count_errors(repaired) > self._max_errors
            if not is_regressed.any():
                return repaired
            gradient = self._compute_gradient(
                repaired, self._sample_weights * torch.from_numpy(is_regressed)[self._adapter.public_batch.labels]
            )
            repaired = _REPAIR_SHRINKAGE * repaired - _REPAIR_STEP_NORM * gradient / max(
                float(np.linalg.norm(gradient)), 1e-30
            )
        return weights

    def state_dict(self) -> StateDict:
        return {"emphasis": self._class_weights}

    def load_state_dict(self, state: StateDict) -> None:
        self._class_weights = state["emphasis"]

    def _compute_gradient(self, weights: Vector, sample_weights: torch.Tensor) -> Vector:
        return self._adapter.compute_clipped_gradient(
            weights, self._adapter.public_batch, self._hyperparameters.max_grad_norm, sample_weights
        )[0]

    def _count_errors(self, weights: Vector) -> NDArray[np.int64]:
        public = self._adapter.public_batch
        is_misclassified = self._adapter.compute_logits(weights, public).numpy().argmax(1) != public.labels.numpy()
        return np.bincount(public.labels.numpy()[is_misclassified], minlength=self._adapter.class_count)
