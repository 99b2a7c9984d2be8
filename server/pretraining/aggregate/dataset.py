"""The aggregate classifier's training set: the aggregates that the engine evaluates in labeled captures."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from common.class_labels import BENIGN, BUILTIN_ATTACK_CLASSES
from common.detection.aggregate.classifier import create_empty_classifier
from common.detection.aggregate.detector import build_class_projection
from common.detection.aggregate.engine import (
    HISTORY_SIZE,
    create_engine_state,
    find_history_indices,
    process_observations,
)
from common.detection.aggregate.features import AGGREGATE_FEATURE_NAMES
from common.detection.detector import END_OF_INPUT
from common.detection.flow_classifier import FlowClassifier
from common.detection.hash_keys import PUBLIC_SEED
from common.detection.observations import build_observations
from common.flows.meter import FlowMeter
from common.ground_truth.manifest import LabeledCapture
from common.model.artifact import Model
from common.packets.records import RecordArray
from server.pretraining.aggregate.augmentation import generate_variants

AGGREGATE_LABELS = (BENIGN, *BUILTIN_ATTACK_CLASSES)
_UNKNOWN = -1
_LABEL_WINDOW_SIZE = 64  # an aggregate's most recent observations, which determine its label
_SUBSAMPLING_STEP = 15  # evaluations of one aggregate, after which the sampling interval grows by 1
_MAX_EXAMPLES_PER_VARIANT = 600

AGGREGATE_EXAMPLE = np.dtype(
    [
        ("capture", "i4"),
        ("variant", "i4"),  # 0 for the capture as it was recorded
        ("key_type", "i4"),
        ("eligible_classes", "i4"),
        ("label", "i4"),  # an index into AGGREGATE_LABELS
        ("evaluation_index", "i4"),  # the number of earlier detections for the same aggregate
        ("predicted_class", "i4"),
        ("flagged_flow_count", "f4"),
        ("inputs", "f4", len(AGGREGATE_FEATURE_NAMES)),
    ]
)


def _generate_flow_records(packets: RecordArray) -> Iterator[RecordArray]:
    meter = FlowMeter(emit_interim=True, emit_final=False, seed=0)
    yield from meter.process_packets(packets, buffered=True)
    yield from meter.flush()


def _select_label(flow_labels: NDArray[np.int8]) -> int:
    """Return benign if all of `flow_labels` are, an attack class if over a third are, and otherwise _UNKNOWN."""
    if len(flow_labels) and not flow_labels.any():
        return 0
    counts = np.bincount(flow_labels[flow_labels > 0], minlength=1)
    return int(counts.argmax()) if 3 * counts.max() > len(flow_labels) else _UNKNOWN


class _ExampleCollector:
    """Runs the engine with a threshold of 0, so that it reports every eligible aggregate, and labels each report."""

    def __init__(self, model: Model) -> None:
        self._engine = create_engine_state(PUBLIC_SEED)
        self._classifier = create_empty_classifier(model.classes, threshold=0.0)
        self._hidden = np.zeros(1, np.float32)
        self._history_labels = np.zeros(HISTORY_SIZE, np.int8)  # parallel to the engine's history
        self._evaluation_indices: dict[tuple[int, int], int] = {}  # by key type and key

    def collect_examples(
        self, observations: RecordArray, scores: NDArray[np.float32], flow_labels: NDArray[np.int8], until: int
    ) -> Iterator[tuple[object, ...]]:
        """Yield the fields of AGGREGATE_EXAMPLE from `key_type` on."""
        engine = self._engine
        while True:
            start = int(engine.scalars["observation_count"][0])
            count, has_detection = process_observations(
                engine, self._classifier, self._hidden, observations, scores, until
            )
            self._history_labels[np.arange(start, start + count) % HISTORY_SIZE] = flow_labels[:count]
            observations, scores, flow_labels = observations[count:], scores[count:], flow_labels[count:]
            if not has_detection:
                return
            if example := self._build_example(engine.detection[0]):
                yield example

    def _build_example(self, detection: np.void) -> tuple[object, ...] | None:
        key_type = int(detection["key_type"])
        aggregate_id = key_type, int(detection["key"])
        evaluation_index = self._evaluation_indices[aggregate_id] = self._evaluation_indices.get(aggregate_id, -1) + 1
        if evaluation_index % (1 + evaluation_index // _SUBSAMPLING_STEP):
            return None
        indices = find_history_indices(self._engine, key_type, detection["key"])
        label = _select_label(self._history_labels[indices[-_LABEL_WINDOW_SIZE:]])
        if label == _UNKNOWN:
            return None
        return (
            key_type,
            detection["eligible_classes"],
            label,
            evaluation_index,
            detection["predicted_class"],
            detection["flagged_flow_count"],
            self._engine.feature_vector.copy(),
        )


def _generate_examples(
    packets: RecordArray, capture: LabeledCapture, model: Model, flow_classifier: FlowClassifier
) -> Iterator[tuple[object, ...]]:
    collector, projection = _ExampleCollector(model), build_class_projection(model)
    labels = [
        AGGREGATE_LABELS.index(rule.label) if rule.label in AGGREGATE_LABELS else _UNKNOWN for rule in capture.rules
    ]
    label_by_rule = np.array([*labels, _UNKNOWN], np.int8)  # the last is for flows that match no rule
    for records in _generate_flow_records(packets):
        probabilities = flow_classifier.predict_probabilities(records)
        observations, scores = build_observations(records, probabilities), probabilities @ projection
        flow_labels = label_by_rule[capture.get_rule_indices(records)]
        yield from collector.collect_examples(observations, scores, flow_labels, int(records["clock"][-1]))
    if len(packets):
        yield from collector.collect_examples(observations[:0], scores[:0], flow_labels[:0], END_OF_INPUT)


def build_aggregate_examples(
    captures: Sequence[LabeledCapture],
    model: Model,
    seed: int,
    progress: Callable[[str], object] = lambda _: None,
    max_variants: int | None = None,
) -> RecordArray:
    """Return AGGREGATE_EXAMPLE records for `captures` and their variants.

    A capture's background traffic comes only from its own source, so that a source can be held out entirely.
    """
    flow_classifier, batches = FlowClassifier(model), [np.empty(0, AGGREGATE_EXAMPLE)]
    for capture_index, capture in enumerate(captures):
        if capture_index % 100 == 0:
            progress(f"aggregating the flows of capture {capture_index + 1:,} of {len(captures):,}")
        rng = np.random.default_rng([seed, *capture.path.name.encode()])
        backgrounds = [other for other in captures if other.is_benign and other.source == capture.source]
        for variant, packets in enumerate(islice(generate_variants(capture, backgrounds, rng), max_variants)):
            field_tuples = _generate_examples(packets, capture, model, flow_classifier)
            examples = np.array([(capture_index, variant, *fields) for fields in field_tuples], AGGREGATE_EXAMPLE)
            batches.append(examples[np.sort(rng.permutation(len(examples))[:_MAX_EXAMPLES_PER_VARIANT])])
    return np.concatenate(batches)
