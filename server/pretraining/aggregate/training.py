"""Trains the aggregate classifier's networks, and selects its thresholds.

One network is trained for each cross-validation fold. Their predictions on the held-out captures determine the
threshold, and the ensemble that averages their logits is the classifier.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.class_labels import BUILTIN_ATTACK_CLASSES
from common.detection.aggregate.classifier import (
    DEFAULT_MIN_FLAGGED_FLOWS,
    AggregateClassifier,
    create_empty_classifier,
    serialize_classifier,
)
from common.detection.aggregate.counters import DDOS, PORTSCAN
from common.detection.aggregate.features import AGGREGATE_FEATURE_NAMES, SCORE_FEATURE_NAMES
from common.detection.aggregate.keys import KEY_TYPES
from common.ground_truth.manifest import LabeledCapture
from common.model.artifact import MIN_FLAGGED_FLOWS_KEY, Model
from common.packets.records import RecordArray
from server.pretraining.aggregate.dataset import AGGREGATE_LABELS, build_aggregate_examples

# A classifier that is trained on fewer captures would be worse than the default one.
MIN_BENIGN_CAPTURES, MIN_CAPTURES_PER_CLASS = 50, 10

FOLD_COUNT, HIDDEN_SIZE = 5, 24
STEP_COUNT, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 2000, 256, 0.01, 0.1
INPUT_NOISE_STD = 0.2  # in standard deviations of each input
# The fraction of examples that get another example's flow model scores. The flow model was trained on these captures,
# so its scores are more reliable here than on new traffic.
SCORE_SHUFFLE_RATE = 0.5
TARGET_FALSE_POSITIVE_RATE = 0.01  # of the benign captures
MIN_THRESHOLD = 0.8
FLAGGED_FLOW_MARGIN = 3.0  # a factor on the largest flagged-flow count of a benign aggregate

_SCORE_COLUMNS = slice(len(AGGREGATE_FEATURE_NAMES) - len(SCORE_FEATURE_NAMES), None)


def retrain_aggregate_detector(
    model: Model, captures: Sequence[LabeledCapture], seed: int, progress: Callable[[str], object]
) -> Model:
    """Return `model` with an aggregate classifier that is trained on `captures`.

    With too few captures the classifier is kept, and benign captures can only raise its flagged-flow thresholds.
    """
    benign = [capture for capture in captures if capture.is_benign]
    capture_counts = Counter(label for capture in captures for label in {rule.label for rule in capture.attack_rules})
    if len(benign) >= MIN_BENIGN_CAPTURES and all(
        capture_counts[name] >= MIN_CAPTURES_PER_CLASS for name in BUILTIN_ATTACK_CLASSES
    ):
        examples = build_aggregate_examples(captures, model, seed, progress)
        progress(f"training the aggregate detector on {len(examples):,} examples")
        return replace(model, aggregate_detector=train_aggregate_classifier(examples, captures, model.classes, seed))
    if captures:
        progress(
            f"keeping the default aggregate detector: a new one needs {MIN_BENIGN_CAPTURES} benign captures and "
            f"{MIN_CAPTURES_PER_CLASS} of each of {', '.join(BUILTIN_ATTACK_CLASSES)}"
        )
    if not benign or not model.aggregate_detector:
        return model
    current = model.aggregate_detector[MIN_FLAGGED_FLOWS_KEY]
    required = compute_min_flagged_flows(build_aggregate_examples(benign, model, seed, progress), model.classes)
    min_flagged_flows = {name: max(count, current.get(name, 0)) for name, count in required.items()}
    return replace(model, aggregate_detector=model.aggregate_detector | {MIN_FLAGGED_FLOWS_KEY: min_flagged_flows})


def _assign_folds(captures: Sequence[LabeledCapture], seed: int) -> NDArray[np.int64]:
    """Return each capture's fold. Names that differ only in digits are usually one scenario, and share a fold."""
    names = (f"{seed}/{capture.source}/{re.sub(r'[0-9]+', '', capture.path.stem)}" for capture in captures)
    return np.array([zlib.crc32(name.encode()) % FOLD_COUNT for name in names])


def _compute_sampling_weights(examples: RecordArray, captures: Sequence[LabeledCapture]) -> NDArray[np.float64]:
    """Weight `examples` so that a long capture counts little more than a short one, and likewise a large source.

    Scans and floods should be detected at their first evaluations. The first seconds of the other classes resemble any
    burst of connections, so they have less weight.
    """
    _, source_indices, source_sizes = np.unique(
        [capture.source for capture in captures], return_inverse=True, return_counts=True
    )
    labels, evaluation_counts = examples["label"], 1 + examples["evaluation_index"]
    is_urgent = np.isin(labels, [1 + PORTSCAN, 1 + DDOS])
    weights = np.where(
        is_urgent, evaluation_counts**-0.5, np.where(labels > 0, np.minimum(evaluation_counts / 6, 1), 1)
    )
    _, strata = np.unique(examples["capture"].astype(np.int64) * 2 + (examples["label"] > 0), return_inverse=True)
    weights /= np.bincount(strata, weights)[strata] ** 0.75
    return weights / source_sizes[source_indices][examples["capture"]] ** 0.25


def _compute_logits(parameters: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Map `inputs` of shape (fold, example, input) to logits of shape (fold, example, label)."""
    hidden_weights, hidden_bias, output_weights, output_bias = parameters
    return torch.baddbmm(output_bias, torch.baddbmm(hidden_bias, inputs, hidden_weights).relu(), output_weights)


def _train_networks(
    inputs: Tensor, labels: Tensor, sampling_weights: Tensor, generator: torch.Generator
) -> list[Tensor]:
    """Train all folds' networks at once. `sampling_weights` has the shape (fold, example)."""
    shapes = (
        (len(AGGREGATE_FEATURE_NAMES), HIDDEN_SIZE),
        (1, HIDDEN_SIZE),
        (HIDDEN_SIZE, len(AGGREGATE_LABELS)),
        (1, len(AGGREGATE_LABELS)),
    )
    parameters = [(0.1 * torch.randn(FOLD_COUNT, *shape, generator=generator)).requires_grad_() for shape in shapes]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    sampled_indices = torch.multinomial(
        sampling_weights, STEP_COUNT * BATCH_SIZE, replacement=True, generator=generator
    )
    noise = INPUT_NOISE_STD * torch.randn(16 * BATCH_SIZE, len(AGGREGATE_FEATURE_NAMES), generator=generator)
    for batch_indices in sampled_indices.split(BATCH_SIZE, dim=1):
        start = int(torch.randint(15 * BATCH_SIZE, (), generator=generator))
        batch = inputs[batch_indices] + noise[start : start + BATCH_SIZE]
        shuffled_count = int(SCORE_SHUFFLE_RATE * BATCH_SIZE)
        batch[:, :shuffled_count, _SCORE_COLUMNS] = batch[:, :shuffled_count, _SCORE_COLUMNS].roll(1, 1)
        loss = torch.nn.functional.cross_entropy(
            _compute_logits(parameters, batch).flatten(0, 1), labels[batch_indices].flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return [parameter.detach() for parameter in parameters]


def _train_key_type(
    classifier: AggregateClassifier,
    key_type: int,
    examples: RecordArray,
    folds: NDArray[np.int64],
    weights: NDArray[np.float64],
    seed: int,
) -> NDArray[np.float32]:
    """Train and store the parameters for `key_type`. Return each example's held-out probability of an attack."""
    raw_inputs = torch.tensor(examples["inputs"])
    mean, std = raw_inputs.mean(0), raw_inputs.std(0, correction=0).clamp(min=0.25)
    inputs = (raw_inputs - mean) / std
    sampling_weights = torch.tensor(weights * (folds != np.arange(FOLD_COUNT)[:, None]) + 1e-12)
    parameters = _train_networks(
        inputs, torch.tensor(examples["label"]).long(), sampling_weights, torch.Generator().manual_seed(seed)
    )

    hidden_weights, hidden_bias, output_weights, output_bias = parameters
    raw_input_weights = torch.cat(list(hidden_weights), 1) / std[:, None]
    classifier.input_min[key_type], classifier.input_max[key_type] = raw_inputs.amin(0), raw_inputs.amax(0)
    classifier.hidden_weights[key_type] = raw_input_weights
    classifier.hidden_bias[key_type] = hidden_bias.flatten() - mean @ raw_input_weights
    classifier.output_weights[key_type] = output_weights.flatten(0, 1).T / FOLD_COUNT
    classifier.output_bias[key_type] = output_bias.mean((0, 1))

    logits = _compute_logits(parameters, inputs.expand(FOLD_COUNT, -1, -1))
    probabilities = logits[folds, np.arange(len(folds))].softmax(1).numpy()
    is_eligible = examples["eligible_classes"][:, None] >> np.arange(len(BUILTIN_ATTACK_CLASSES)) & 1
    return (probabilities[:, 1:] * is_eligible).sum(1)


def _select_threshold(
    examples: RecordArray, probabilities: NDArray[np.float32], captures: Sequence[LabeledCapture]
) -> float:
    """Return the probability that TARGET_FALSE_POSITIVE_RATE of the benign captures exceed, or MIN_THRESHOLD."""
    max_probabilities = np.zeros(len(captures))
    is_original = examples["variant"] == 0
    np.maximum.at(max_probabilities, examples["capture"][is_original], probabilities[is_original])
    benign = max_probabilities[[capture.is_benign for capture in captures]]
    return round(max(MIN_THRESHOLD, float(np.quantile(benign, 1 - TARGET_FALSE_POSITIVE_RATE))), 4)


def compute_min_flagged_flows(examples: RecordArray, classes: Sequence[str]) -> dict[str, float]:
    """Return each attack class's flagged-flow threshold: a margin above the largest count in a benign example."""
    benign = examples[examples["label"] == 0]
    max_counts = {
        name: benign["flagged_flow_count"][benign["predicted_class"] == index].max(initial=0)
        for index, name in enumerate(classes)
    }
    return {
        name: round(max(DEFAULT_MIN_FLAGGED_FLOWS, FLAGGED_FLOW_MARGIN * float(max_counts[name])))
        for name in classes[1:]
    }


def train_aggregate_classifier(
    examples: RecordArray, captures: Sequence[LabeledCapture], classes: Sequence[str], seed: int = 0
) -> dict[str, Any]:
    """Return a trained classifier, serialized for `Model.aggregate_detector`."""
    classifier, folds = (
        create_empty_classifier(classes, hidden_size=FOLD_COUNT * HIDDEN_SIZE),
        _assign_folds(captures, seed),
    )
    eligible = examples[examples["eligible_classes"] > 0]
    probabilities = np.zeros(len(eligible), np.float32)
    for key_type in range(len(KEY_TYPES)):
        subset = eligible[eligible["key_type"] == key_type]
        held_out_probabilities = _train_key_type(
            classifier, key_type, subset, folds[subset["capture"]], _compute_sampling_weights(subset, captures), seed
        )
        probabilities[eligible["key_type"] == key_type] = held_out_probabilities
    classifier = classifier._replace(threshold=_select_threshold(eligible, probabilities, captures))
    return serialize_classifier(classifier, compute_min_flagged_flows(examples, classes))
