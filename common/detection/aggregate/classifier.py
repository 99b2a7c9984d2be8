"""The aggregate classifier: one multilayer perceptron for each key type, and the thresholds for flagged flows.

The parameters are trained at the SOC, and are stored in the model file under `incident_stage`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.detection.aggregate.counters import (
    CLASS_COUNT,
    FLAGGED_FLOWS,
    FLAGGED_OBSERVATIONS,
    OBSERVATIONS,
    estimate_distinct_count,
)
from common.detection.aggregate.features import AGGREGATE_FEATURE_NAMES
from common.detection.aggregate.keys import KEY_TYPES
from common.detection.aggregate.thresholds import NO_CLASS
from common.errors import InvalidDataError
from common.jit.decorators import jit_fastmath, jit_inline
from common.model.artifact import MIN_FLAGGED_FLOWS_KEY
from common.packets.records import Record
from common.storage.file_format import FileFormat

CLASSIFIER_FORMAT = FileFormat[Mapping[str, Any]]()
DEFAULT_MIN_FLAGGED_FLOWS = 15  # for a class without a trained threshold
MIN_FLAGGED_FRACTION = 0.4  # of an aggregate's observations: a large one has some flagged flows by chance

Float32Array = NDArray[np.float32]


class AggregateClassifier(NamedTuple):
    """The first axis of the network's arrays is the key type. The outputs are benign, then BUILTIN_ATTACK_CLASSES."""

    input_min: Float32Array  # inputs are clamped to the range of the training data
    input_max: Float32Array
    hidden_weights: Float32Array  # (key type, input, hidden unit)
    hidden_bias: Float32Array
    output_weights: Float32Array  # (key type, output, hidden unit)
    output_bias: Float32Array
    min_flagged_flows: Float32Array  # the threshold for each of the flow model's classes
    threshold: float  # on the probability of an attack; a value above 1 disables the network and the threshold rules

    @property
    def arrays(self) -> dict[str, Float32Array]:
        """The parameters, by their keys in the model file."""
        return {
            "low": self.input_min,
            "high": self.input_max,
            "hidden_weights": self.hidden_weights,
            "hidden_bias": self.hidden_bias,
            "output_weights": self.output_weights,
            "output_bias": self.output_bias,
        }


def create_empty_classifier(
    classes: Sequence[str], threshold: float = math.inf, hidden_size: int = 1
) -> AggregateClassifier:
    """Return a classifier whose parameters are all zero. With the default `threshold`, only flagged flows alert."""
    input_count, output_count = len(AGGREGATE_FEATURE_NAMES), 1 + CLASS_COUNT

    def create_zeros(*shape: int) -> Float32Array:
        return np.zeros((len(KEY_TYPES), *shape), np.float32)

    return AggregateClassifier(
        input_min=create_zeros(input_count),
        input_max=create_zeros(input_count),
        hidden_weights=create_zeros(input_count, hidden_size),
        hidden_bias=create_zeros(hidden_size),
        output_weights=create_zeros(output_count, hidden_size),
        output_bias=create_zeros(output_count),
        min_flagged_flows=np.full(len(classes), DEFAULT_MIN_FLAGGED_FLOWS, np.float32),
        threshold=threshold,
    )


def serialize_classifier(classifier: AggregateClassifier, min_flagged_flows: Mapping[str, float]) -> dict[str, Any]:
    """Return the JSON form for `Model.aggregate_detector`."""
    arrays = {name: np.round(array.astype(float), 5).tolist() for name, array in classifier.arrays.items()}
    settings = {
        "format": CLASSIFIER_FORMAT.version,
        "inputs": list(AGGREGATE_FEATURE_NAMES),
        "threshold": classifier.threshold,
        MIN_FLAGGED_FLOWS_KEY: dict(min_flagged_flows),
    }
    return settings | arrays


def deserialize_classifier(content: Mapping[str, Any], classes: Sequence[str]) -> AggregateClassifier:
    """Parse `Model.aggregate_detector`. Compiled code does not check bounds, so shapes are validated here."""
    if not content:
        return create_empty_classifier(classes)
    content = CLASSIFIER_FORMAT.upgrade_content("the model's aggregate detector", content.get("format"), content)
    if content.get("inputs") != list(AGGREGATE_FEATURE_NAMES):
        raise InvalidDataError(
            "the model's aggregate detector was trained by another version of fedids; upgrade, or pretrain again"
        )
    try:
        classifier = create_empty_classifier(classes, float(content["threshold"]), len(content["hidden_bias"][0]))
        for name, array in classifier.arrays.items():
            array[:] = np.reshape(content[name], array.shape)
        classifier.min_flagged_flows[:] = [
            content[MIN_FLAGGED_FLOWS_KEY].get(name, DEFAULT_MIN_FLAGGED_FLOWS) for name in classes
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InvalidDataError(f"the model's aggregate detector is corrupt ({error})") from None
    return classifier


@jit_fastmath
def predict_probabilities(
    classifier: AggregateClassifier,
    key_type: int,
    inputs: Float32Array,
    hidden: Float32Array,
    probabilities: Float32Array,
) -> None:
    """Write the softmax of the network for `key_type` to `probabilities`. `hidden` is scratch space."""
    for unit in range(len(hidden)):
        hidden[unit] = classifier.hidden_bias[key_type, unit]
    for input_index in range(len(inputs)):
        value = min(
            max(inputs[input_index], classifier.input_min[key_type, input_index]),
            classifier.input_max[key_type, input_index],
        )
        for unit in range(len(hidden)):
            hidden[unit] += value * classifier.hidden_weights[key_type, input_index, unit]
    total = 0.0
    for output in range(len(probabilities)):
        logit = classifier.output_bias[key_type, output]
        for unit in range(len(hidden)):
            logit += max(hidden[unit], np.float32(0)) * classifier.output_weights[key_type, output, unit]
        probabilities[output] = math.exp(min(max(logit, -60.0), 60.0))
        total += probabilities[output]
    for output in range(len(probabilities)):
        probabilities[output] /= total


@jit_inline
def select_class(probabilities: Float32Array, eligible_classes: int) -> tuple[int, float]:
    """Return the most probable class in the bit mask `eligible_classes`, and the total probability of those classes."""
    best_class, total = NO_CLASS, 0.0
    for class_index in range(CLASS_COUNT):
        if eligible_classes >> class_index & 1:
            total += probabilities[1 + class_index]
            if best_class == NO_CLASS or probabilities[1 + class_index] > probabilities[1 + best_class]:
                best_class = class_index
    return best_class, total


@jit_inline
def count_flagged_flows(aggregate: Record) -> float:
    """Return the number of flows flagged as the majority class, or 0 if they are below MIN_FLAGGED_FRACTION."""
    min_flagged_count = max(1, MIN_FLAGGED_FRACTION * aggregate.counts[OBSERVATIONS])
    is_significant = aggregate.predicted_class and aggregate.counts[FLAGGED_OBSERVATIONS] >= min_flagged_count
    return estimate_distinct_count(aggregate, FLAGGED_FLOWS) if is_significant else 0.0
