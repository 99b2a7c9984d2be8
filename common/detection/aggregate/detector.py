"""The aggregate detector: drives the compiled engine, and turns its detections into alerts."""

from collections.abc import Iterator

import numpy as np

from common.class_labels import BUILTIN_ATTACK_CLASSES
from common.detection.aggregate.attribution import attribute_flows, is_background_traffic
from common.detection.aggregate.classifier import Float32Array, deserialize_classifier
from common.detection.aggregate.engine import (
    BY_AGGREGATE_MODEL,
    BY_FLOW_MODEL,
    create_engine_state,
    process_observations,
)
from common.detection.aggregate.thresholds import NO_CLASS
from common.detection.aggregate.tracking import AttributedActivity, RenewedActivity, TrackerRegistry
from common.detection.detector import Detector, FlowBatch, Watermark
from common.detection.incidents.correlator import INCIDENT_UPDATE_INTERVAL_US
from common.events.alert import Alert
from common.model.artifact import Model


def build_class_projection(model: Model) -> Float32Array:
    """Return the matrix that maps the model's probabilities to BUILTIN_ATTACK_CLASSES; 0 for a class that it lacks."""
    return np.equal.outer(model.labels, BUILTIN_ATTACK_CLASSES).astype(np.float32)


def _compute_flow_model_confidence(flagged_flow_count: float) -> float:
    """A ranking, not a calibrated probability: it rises from about 0.75 with `flagged_flow_count`."""
    return flagged_flow_count / (flagged_flow_count + 5)


class AggregateDetector(Detector):
    """Alerts on an aggregate whose features indicate an attack, or in which the flow model has flagged many flows."""

    def __init__(self, model: Model, seed: int) -> None:
        super().__init__(model, seed)
        self._engine = create_engine_state(seed)
        self._bindings = self._engine.table.aggregates["bindings"]
        self._trackers = TrackerRegistry(self._engine)
        self.swap_model(model)

    def swap_model(self, model: Model) -> None:
        """Continue with `model`. Aggregates and their bindings to incidents carry over."""
        self._classifier = deserialize_classifier(model.aggregate_detector, model.classes)
        self._hidden = np.zeros(self._classifier.hidden_bias.shape[1], np.float32)
        self._class_projection = build_class_projection(model)
        if model.classes[: len(self.model.classes)] != self.model.classes:
            self._reset_predicted_classes()
        super().swap_model(model)

    def process_flows(self, batch: FlowBatch) -> Iterator[Alert | Watermark]:
        observations, scores = batch.observations, batch.probabilities @ self._class_projection
        while True:
            # Closing an incident resets its aggregates, so the engine must not run past a close time.
            until = self._trackers.get_next_close_time(limit=batch.clock)
            processed_count, has_detection = process_observations(
                self._engine, self._classifier, self._hidden, observations, scores, until
            )
            observations, scores = observations[processed_count:], scores[processed_count:]
            if has_detection:
                yield from self._generate_alerts(self._engine.detection[0])
            elif until < batch.clock:
                yield Watermark(until)
            else:
                return

    def _reset_predicted_classes(self) -> None:
        """Discard all stored indices into the model's classes, because their meaning is about to change."""
        self._bindings["serial"][:, BY_FLOW_MODEL] = 0
        self._engine.table.aggregates["predicted_class"] = self._engine.history["predicted_class"] = 0

    def _generate_alerts(self, detection: np.void) -> Iterator[Alert]:
        """Yield up to two alerts: one from the flow model, then one from the aggregate model."""
        if detection["predicted_class"]:
            attack_class = self.model.classes[detection["predicted_class"]]
            confidence = _compute_flow_model_confidence(detection["flagged_flow_count"])
            if alert := self._build_alert(detection, BY_FLOW_MODEL, attack_class, confidence):
                yield alert
        if detection["attack_class"] != NO_CLASS:
            attack_class = BUILTIN_ATTACK_CLASSES[detection["attack_class"]]
            if alert := self._build_alert(detection, BY_AGGREGATE_MODEL, attack_class, float(detection["probability"])):
                yield alert

    def _build_alert(self, detection: np.void, origin: int, attack_class: str, confidence: float) -> Alert | None:
        """Return None if no recent flows explain `detection`. `origin` is BY_FLOW_MODEL or BY_AGGREGATE_MODEL."""
        binding, clock = self._bindings[detection["slot"], origin], int(detection["clock"])
        tracker = self._trackers.get_tracker(int(binding["serial"]))
        predicted_class = int(detection["predicted_class"]) if origin == BY_FLOW_MODEL else 0
        class_index = int(detection["attack_class"]) if origin == BY_AGGREGATE_MODEL else 0
        if (
            tracker is not None
            and clock < binding["created_at"] + INCIDENT_UPDATE_INTERVAL_US
            and (binding["predicted_class"], binding["attack_class"]) == (predicted_class, class_index)
        ):
            return Alert(attack_class, clock, confidence, RenewedActivity(tracker, binding, attack_class, clock))

        attribution = attribute_flows(self._engine, detection, attack_class, predicted_class)
        if attribution is None:
            return None
        if tracker is not None and is_background_traffic(self._engine, attribution, binding, tracker.stats, clock):
            return None
        if attribution.attack_class != attack_class:  # a fast scan that was detected as a flood
            class_index = BUILTIN_ATTACK_CLASSES.index(attribution.attack_class)
        attribution.binding["attack_class"], attribution.binding["created_at"] = class_index, clock
        activity = AttributedActivity(self._engine, self._trackers, attribution, detection, origin)
        return Alert(attribution.attack_class, clock, confidence, activity, attribution.source, attribution.target)
