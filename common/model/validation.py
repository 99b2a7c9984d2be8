"""The checks that a model must pass before it becomes active."""

import numpy as np
from numpy.typing import NDArray

from common.errors import InvalidDataError
from common.model.artifact import Model
from common.model.inference import Predictor

MAX_BENIGN_RECALL_DROP = 0.01
MAX_ATTACK_RECALL_DROP = 0.05
MIN_PUBLIC_ACCURACY = 0.5  # on the model's own public benign rows, and on its attack rows
_TOLERATED_ROW_COUNT = 2  # so that a class with few rows does not fail because of one


def _predict_class_names(model: Model, rows: NDArray[np.float32]) -> NDArray[np.str_]:
    """Return the most probable class of each row, or "" where the probabilities are not finite."""
    probabilities = Predictor(model).predict_probabilities(rows)
    return np.where(np.isfinite(probabilities).all(1), np.array(model.classes)[probabilities.argmax(1)], "")


def find_regression(candidate: Model, current: Model) -> str | None:
    """Return why `candidate` must not replace `current`, measured on the public rows of `current`, or None."""
    if (candidate.columns, candidate.dialect) != (current.columns, current.dialect):
        return "it reads other columns than the current model"
    current_predictions = _predict_class_names(current, current.public_rows)
    candidate_predictions = _predict_class_names(candidate, current.public_rows)
    for class_index, name in enumerate(current.classes):
        mask = current.public_labels == class_index
        row_count = np.count_nonzero(mask)
        current_correct = np.count_nonzero(current_predictions[mask] == name)
        candidate_correct = np.count_nonzero(candidate_predictions[mask] == name)
        max_recall_drop = MAX_ATTACK_RECALL_DROP if class_index else MAX_BENIGN_RECALL_DROP
        if current_correct - candidate_correct > max(_TOLERATED_ROW_COUNT, max_recall_drop * row_count):
            return (
                f"it gets {candidate_correct:,} of {row_count:,} public {name} rows right, "
                f"and the current model gets {current_correct:,}"
            )
    return None


def validate_predictions(model: Model, base_model: Model | None, name: str) -> None:
    """Raise InvalidDataError if `model` misclassifies its public rows, or regresses from `base_model`."""
    probabilities = Predictor(model).predict_probabilities(model.public_rows)
    is_flagged = probabilities.argmax(axis=1) > 0
    benign_correct, attack_correct = ~is_flagged[model.public_labels == 0], is_flagged[model.public_labels > 0]
    if not len(benign_correct):
        raise InvalidDataError(f"{name} has no public benign rows to be checked on")
    reason: str | None = None
    if not np.isfinite(probabilities).all():
        reason = "its scores are not finite"
    elif benign_correct.mean() < MIN_PUBLIC_ACCURACY:
        reason = f"it flags {1 - benign_correct.mean():.0%} of its own public benign rows"
    elif len(attack_correct) and attack_correct.mean() < MIN_PUBLIC_ACCURACY:
        reason = f"it misses {1 - attack_correct.mean():.0%} of its own public attack rows"
    elif base_model:
        reason = find_regression(model, base_model)
    if reason:
        raise InvalidDataError(f"{name} fails its check: {reason}")
