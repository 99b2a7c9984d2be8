"""The detection path of one capture or interface.

packets → flow meter → flow classifier → detectors → alerts → correlator → incidents
"""

import functools
import heapq
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from common.capture.reader import CaptureReader
from common.detection.aggregate.detector import AggregateDetector
from common.detection.allowlist import AllowRule
from common.detection.detector import END_OF_INPUT, Detector, FlowBatch, Watermark
from common.detection.flow_classifier import FlowClassifier
from common.detection.hash_keys import PUBLIC_SEED, derive_hash_keys, hash_addresses
from common.detection.incidents.correlator import IncidentCorrelator
from common.detection.interfaces import AlertSuppressor, IncidentListener
from common.detection.observations import OBSERVATION, build_observations, mark_allowed
from common.events.incident import Incident
from common.flows.meter import FlowMeter
from common.flows.records import FLOW_RECORD
from common.model.artifact import Model
from common.model.validation import validate_predictions
from common.packets.records import RecordArray

DETECTOR_TYPES: tuple[type[Detector], ...] = (AggregateDetector,)

_get_flow_classifier = functools.lru_cache(1)(FlowClassifier)  # creating one takes longer than a small capture


class FlowAnalyzer:
    """The pipeline from classified flows on: runs every detector, and correlates their alerts in clock order.

    Methods that return a list return the incidents that opened or closed during the call.
    """

    def __init__(
        self,
        model: Model,
        allow_rules: Sequence[AllowRule] = (),
        seed: int = PUBLIC_SEED,
        listener: IncidentListener | None = None,
        suppressor: AlertSuppressor | None = None,
    ) -> None:
        self._model = model
        self._allow_rules = allow_rules
        self._hash_keys = None if seed == PUBLIC_SEED else derive_hash_keys(seed)
        self._detectors = [detector_type(model, seed) for detector_type in DETECTOR_TYPES]
        self._correlator = IncidentCorrelator(model.id, seed, listener, suppressor)

    def swap_model(self, model: Model) -> None:
        """Continue with `model`. Open incidents carry over. If a detector rejects it, the previous model stays."""
        for index, detector in enumerate(self._detectors):
            try:
                detector.swap_model(model)
            except Exception:
                for swapped_detector in self._detectors[:index]:
                    swapped_detector.swap_model(self._model)
                raise
        self._model, self._correlator.model_id = model, model.id

    def process_flows(self, records: RecordArray, probabilities: NDArray[np.float32]) -> list[Incident]:
        """Process a non-empty batch of flow `records`, with the model's `probabilities` for each."""
        observations = build_observations(records, probabilities)
        mark_allowed(observations, self._allow_rules)
        if self._hash_keys is not None:
            hash_addresses(observations, self._hash_keys)
        return self._run_detectors(FlowBatch(records, observations, probabilities, int(records["clock"][-1])))

    def advance_clock(self, clock: int = END_OF_INPUT) -> list[Incident]:
        """Advance the monotonic time to `clock` without any flows. The default closes every incident."""
        probabilities = np.empty((0, len(self._model.classes)), np.float32)
        return self._run_detectors(FlowBatch(np.empty(0, FLOW_RECORD), np.empty(0, OBSERVATION), probabilities, clock))

    def close_incidents(self, incident_ids: Collection[str]) -> list[Incident]:
        return self._correlator.close_incidents(incident_ids)

    def _run_detectors(self, batch: FlowBatch) -> list[Incident]:
        incidents = []
        outputs = [detector.process_flows(batch) for detector in self._detectors]
        for output in heapq.merge(*outputs, key=attrgetter("clock")):
            if isinstance(output, Watermark):
                incidents += self._correlator.close_idle_incidents(output.clock)
            else:
                incidents += self._correlator.handle_alert(output)
        # The next batch may have more flows at exactly `batch.clock`.
        incidents += self._correlator.close_idle_incidents(batch.clock - 1)
        self._correlator.notify_listener(batch.clock)
        return incidents


class DetectionPipeline:
    """Packets in, incidents out. Methods return the incidents that opened or closed during the call."""

    def __init__(
        self,
        model: Model,
        allow_rules: Sequence[AllowRule] = (),
        on_flows: Callable[[RecordArray], None] | None = None,
        seed: int | None = None,
        listener: IncidentListener | None = None,
        suppressor: AlertSuppressor | None = None,
    ) -> None:
        """`on_flows` receives the final record of each flow.

        `seed` keys hashes and incident ids, and equal seeds give equal incidents. A gateway keeps it secret. None
        draws a random one. PUBLIC_SEED keys nothing, and is for incidents that stay on the machine.
        """
        self.meter = FlowMeter(emit_interim=True, emit_final=on_flows is not None)
        self._on_flows = on_flows
        self._classifier = _get_flow_classifier(model)
        seed = secrets.randbits(64) if seed is None else seed
        self._analyzer = FlowAnalyzer(model, allow_rules, seed, listener, suppressor)

    def swap_model(self, model: Model) -> None:
        """Continue with `model`. If this raises, the previous model stays active."""
        classifier = _get_flow_classifier(model)
        self._analyzer.swap_model(model)
        self._classifier = classifier

    def process_packets(self, packets: RecordArray) -> list[Incident]:
        incidents = self._analyze_flows(self.meter.process_packets(packets))
        return incidents + self._analyzer.advance_clock(self.meter.monotonic_time)

    def advance_time(self, time: int) -> list[Incident]:
        """Advance the packet time to `time`, in µs since 1970, on an idle link."""
        incidents = self._analyze_flows(self.meter.advance_time(time))
        return incidents + self._analyzer.advance_clock(self.meter.monotonic_time)

    def close_incidents(self, incident_ids: Collection[str]) -> list[Incident]:
        """Close those of `incident_ids` that are open, so that no later attack is assigned to them."""
        return self._analyzer.close_incidents(incident_ids)

    def flush(self) -> list[Incident]:
        """End every flow and close every incident."""
        return self._analyze_flows(self.meter.flush()) + self._analyzer.advance_clock()

    def replay_capture(self, capture: CaptureReader) -> Iterator[Incident]:
        """Process all of `capture`, then flush. A file's flows are buffered into larger batches; a pipe's are not."""
        for packets in capture:
            if capture.is_file:
                yield from self._analyze_flows(self.meter.process_packets(packets, buffered=True))
            else:
                yield from self.process_packets(packets)
        yield from self.flush()

    def _analyze_flows(self, batches: Iterable[RecordArray]) -> list[Incident]:
        incidents = []
        for records in batches:
            incidents += self._analyzer.process_flows(records, self._classifier.predict_probabilities(records))
            if self._on_flows and records["final"].any():
                self._on_flows(records.compress(records["final"]))
        return incidents


def validate_model(model: Model, base_model: Model | None, name: str) -> None:
    """Raise unless a gateway can run `model`, and it passes `validate_predictions`. `name` identifies it in errors."""
    DetectionPipeline(model)
    validate_predictions(model, base_model, name)
