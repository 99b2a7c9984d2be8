"""Connects the detection pipeline to the incident tracker, the suppressor and the flow recorder.

    pipeline ── incident updates ──> IncidentTracker ──────┐
    pipeline ── alerts ────────────> SignatureSuppressor ──┼──> FlowRecorder ──> flow buffer
    pipeline ── finished flows ────────────────────────────┘

Suppression rules come back from the stores in `run_periodic_tasks`. None of the three calls the pipeline.
"""

import threading
from collections.abc import Callable
from typing import Self

from agent.config import GatewayConfig
from agent.labeling.flow_recorder import FlowRecorder
from agent.labeling.incident_tracker import IncidentTracker
from agent.suppression.suppressor import SignatureSuppressor
from common.detection.pipeline import DetectionPipeline
from common.events.incident import Incident
from common.model.artifact import Model
from common.packets.records import RecordArray


class GatewayPipeline:
    """The flow recorder's writer thread runs within a `with` block."""

    def __init__(
        self,
        config: GatewayConfig,
        model: Model,
        seed: int | None = None,
        on_flows: Callable[[RecordArray], None] | None = None,
    ) -> None:
        """`seed` and `on_flows` are as for DetectionPipeline."""
        self.model = model
        self.incident_tracker = IncidentTracker()
        self.flow_recorder = FlowRecorder(config, self.incident_tracker.incidents)
        self._suppressor = SignatureSuppressor()
        self._allow_rules = config.allow
        self._seed = seed
        self._on_flows = on_flows
        self.reset_pipeline()

    def __enter__(self) -> Self:
        self.flow_recorder.__enter__()
        self._apply_suppression_rules()
        return self

    def __exit__(self, *_: object) -> None:
        self._forward_updates()
        self.flow_recorder.__exit__()

    def reset_pipeline(self) -> None:
        """Start a new analysis, as for the next capture file."""
        self.pipeline = DetectionPipeline(
            self.model,
            self._allow_rules,
            on_flows=self._handle_flows,
            seed=self._seed,
            listener=self.incident_tracker,
            suppressor=self._suppressor,
        )

    def swap_model(self, model: Model) -> None:
        """If this raises, the previous model stays active."""
        self.pipeline.swap_model(model)
        self.model = model

    def run_periodic_tasks(self) -> list[Incident]:
        """Call this between batches of packets. Return the incidents that a new dismissal has closed."""
        self._forward_updates()
        self.flow_recorder.run_periodic_tasks()
        return self._apply_suppression_rules()

    def end_capture(self) -> threading.Event:
        """Finish a capture file. Return an event that is set once its flows and updates have been written."""
        self._forward_updates()
        return self.flow_recorder.end_capture()

    def _handle_flows(self, flow_records: RecordArray) -> None:
        self.flow_recorder.enqueue_flows(flow_records)
        if self._on_flows:
            self._on_flows(flow_records)

    def _forward_updates(self) -> None:
        self.flow_recorder.enqueue_updates(self.incident_tracker.drain_updates(), self._suppressor.drain_suppressions())

    def _apply_suppression_rules(self) -> list[Incident]:
        """A dismissed incident that is still open is closed, so that no later attack is correlated with it."""
        rules = self.flow_recorder.suppression_rules
        if rules is self._suppressor.rules:
            return []
        self._suppressor.rules = rules
        return self.pipeline.close_incidents({rule.incident_id for rule in rules.values()})
