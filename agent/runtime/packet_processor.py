"""The work that both capture loops do on each batch of packets, and between batches."""

import logging
import queue

from agent.capture.self_traffic_filter import SelfTrafficFilter
from agent.runtime.gateway_pipeline import GatewayPipeline
from agent.runtime.status_writer import StatusWriter
from agent.sinks.incident_recorder import IncidentRecorder
from agent.status.report import format_model_origin
from common.errors import FedidsError
from common.model.artifact import Model
from common.packets.records import RecordArray
from common.runtime.systemd import SystemdNotifier

log = logging.getLogger(__name__)

POLL_TIMEOUT_SECONDS = 0.2  # the longest that a loop waits for input before it runs the periodic tasks

ModelQueue = queue.SimpleQueue[tuple[Model, int]]  # validated models and their versions, from the fleet client's thread


class PacketProcessor:
    def __init__(
        self,
        gateway_pipeline: GatewayPipeline,
        incident_recorder: IncidentRecorder,
        status_writer: StatusWriter,
        model_queue: ModelQueue,
        self_traffic_filter: SelfTrafficFilter | None,
    ) -> None:
        self.gateway_pipeline = gateway_pipeline
        self.incident_recorder = incident_recorder
        self.status_writer = status_writer
        self.systemd_notifier = SystemdNotifier()
        self.analyzed_packet_count = 0  # excludes the gateway's own MQTT connection
        self._model_queue = model_queue
        self._self_traffic_filter = self_traffic_filter

    def process_packets(self, packets: RecordArray) -> None:
        self.status_writer.status.packets += len(packets)
        if self._self_traffic_filter:
            packets = self._self_traffic_filter.exclude_records(packets)
        self.analyzed_packet_count += len(packets)
        self.gateway_pipeline.pipeline.process_packets(packets)

    def run_periodic_tasks(self) -> None:
        """Call this between batches of packets."""
        self.systemd_notifier.ping_watchdog()
        self.gateway_pipeline.run_periodic_tasks()
        self._record_transitions()
        while not self._model_queue.empty():
            self._activate_model(*self._model_queue.get())
        self.status_writer.run_periodic_tasks()

    def finish_detection(self) -> None:
        """End every flow and close every incident."""
        self.gateway_pipeline.pipeline.flush()
        self._record_transitions()

    def report_active_model(self, version: int) -> None:
        """Report the active model in the log and the status file. `version` is 0 unless it is from the SOC."""
        model, status = self.gateway_pipeline.model, self.status_writer.status
        status.model, status.classes, status.model_version = model.id, model.classes, version
        status.is_personalized = bool(version) and "personal" in model.provenance
        origin = format_model_origin(version, status.is_personalized)
        log.info("model %s (%s) detects %s", model.id, origin, ", ".join(map(repr, model.classes[1:])))
        self.status_writer.schedule_write()

    def _record_transitions(self) -> None:
        self.incident_recorder.record_transitions(self.gateway_pipeline.incident_tracker.drain_transitions())

    def _activate_model(self, model: Model, version: int) -> None:
        try:
            self.gateway_pipeline.swap_model(model)
        except FedidsError as error:
            log.error("keeping model %s: %s", self.gateway_pipeline.model.id, error)
        else:
            self.report_active_model(version)
