"""Stores sampled flows and incident updates for labeling, and loads the suppression rules.

The detection thread only samples and enqueues. A writer thread does all disk I/O, so a slow disk, or a training round
that holds the flow store's lock, loses sampled flows at worst and never packets.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from agent.config import GatewayConfig
from agent.labeling.sampler import FlowSampler
from agent.labeling.service import LabelingService
from agent.store.flow_buffer import MAX_STORED_INCIDENTS, FlowBuffer, SampledBatch, StoredIncident
from agent.store.verdict_log import VerdictLog
from agent.suppression.signature import IncidentSignature
from agent.suppression.suppressor import Suppression, SuppressionRule
from common.errors import FedidsError, StorageError, format_error
from common.packets.records import RecordArray
from common.text import format_count

log = logging.getLogger(__name__)

FLUSH_INTERVAL_SECONDS = 0.5
SAMPLING_BATCH_SIZE = 4096  # flows
MAX_PENDING_FLOWS = 100_000  # sampled flows that may wait for the writer; flows of incidents have twice this limit
_RETRY_INTERVAL_SECONDS = 2
_START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 10


@dataclass
class _PendingWrites:
    """The bounded content of the writer's next transaction."""

    incidents: dict[str, StoredIncident] = field(default_factory=dict)
    suppression_stats: dict[int, tuple[int, int]] = field(default_factory=dict)  # count and last time, by verdict id
    samples: list[SampledBatch] = field(default_factory=list)
    flow_count: int = 0
    write_attempted: threading.Event = field(default_factory=threading.Event)

    def add_incident(self, stored_incident: StoredIncident) -> None:
        self.incidents[stored_incident.incident.id] = stored_incident
        if len(self.incidents) > MAX_STORED_INCIDENTS:
            del self.incidents[next(iter(self.incidents))]

    def add_suppression(self, suppression: Suppression) -> None:
        count, _ = self.suppression_stats.get(suppression.verdict_id, (0, 0))
        self.suppression_stats[suppression.verdict_id] = count + suppression.is_new_incident, suppression.timestamp_us

    def add_sample(self, sample: SampledBatch) -> None:
        if self.flow_count >= MAX_PENDING_FLOWS:
            sample = SampledBatch._make(column[sample.in_incident] for column in sample)
        if len(sample.flows) and self.flow_count < 2 * MAX_PENDING_FLOWS:
            self.samples.append(sample)
            self.flow_count += len(sample.flows)

    def write_to(self, flow_buffer: FlowBuffer, max_flows: int) -> None:
        if not (self.incidents or self.suppression_stats or self.samples):
            return
        with flow_buffer.transaction():
            flow_buffer.update_open_incidents(self.incidents.values())
            for verdict_id, (count, last_suppressed_at) in self.suppression_stats.items():
                flow_buffer.record_suppressions(verdict_id, count, last_suppressed_at)
            for sample in self.samples:
                flow_buffer.add_flows(sample, max_flows)


class FlowRecorder:
    """The writer thread runs within a `with` block. Any thread may call `write_pending`; the other methods belong to
    the detection thread."""

    def __init__(
        self,
        config: GatewayConfig,
        incidents: Collection[StoredIncident],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`incidents` is a live view of the incidents to which a finished flow may belong."""
        # By verdict id. The writer thread replaces the mapping and never mutates it, so reading needs no lock.
        self.suppression_rules: Mapping[int, SuppressionRule] = {}
        self.write_cycle_count = 0
        self._config = config
        self._incidents = incidents
        self._clock = clock
        self._sampler = FlowSampler()
        self._unsampled_batches: list[RecordArray] = []
        self._unsampled_count = 0
        self._next_flush_at = 0.0
        self._pending = _PendingWrites()
        self._pending_lock = threading.Lock()  # never held during I/O
        self._write_lock = threading.Lock()  # keeps transactions in order
        self._started_event = threading.Event()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_writer, daemon=True)

    def __enter__(self) -> Self:
        """Return once the suppression rules have been loaded, or have failed to load."""
        self._thread.start()
        self._started_event.wait(_START_TIMEOUT_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()
        self._stop_event.set()
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def enqueue_flows(self, flow_records: RecordArray) -> None:
        """Accept the final records of finished flows."""
        self._unsampled_batches.append(flow_records)
        self._unsampled_count += len(flow_records)
        if self._unsampled_count >= SAMPLING_BATCH_SIZE:
            self.flush()

    def enqueue_updates(self, incidents: Iterable[StoredIncident], suppressions: Iterable[Suppression]) -> None:
        """Accept the latest counts of open incidents, and suppressed alerts."""
        with self._pending_lock:
            for stored_incident in incidents:
                self._pending.add_incident(stored_incident)
            for suppression in suppressions:
                self._pending.add_suppression(suppression)

    def flush(self) -> None:
        """Sample the enqueued flows, and pass the sample to the writer thread."""
        batches, self._unsampled_batches, self._unsampled_count = self._unsampled_batches, [], 0
        self._next_flush_at = self._clock() + FLUSH_INTERVAL_SECONDS
        if batches:
            sample = self._sampler.sample_flows(batches, self._incidents)
            with self._pending_lock:
                self._pending.add_sample(sample)

    def run_periodic_tasks(self) -> None:
        if self._clock() >= self._next_flush_at:
            self.flush()

    def end_capture(self) -> threading.Event:
        """Finish a capture file. The returned event is set once its flows have been written, or the write failed."""
        self.flush()
        self._sampler.reset_counts()
        with self._pending_lock:
            return self._pending.write_attempted

    def write_pending(self, flow_buffer: FlowBuffer) -> None:
        """Write what awaits the writer thread now, through the calling thread's own `flow_buffer` connection."""
        with self._write_lock:
            with self._pending_lock:
                pending, self._pending = self._pending, _PendingWrites()
            try:
                with suppress(StorageError):  # IncidentRecorder logs a failing journal
                    flow_buffer.apply_journal()
                pending.write_to(flow_buffer, self._config.store.recent_flows)
            finally:
                pending.write_attempted.set()

    def _run_writer(self) -> None:
        """Reopen the stores after any error, because detection must continue."""
        last_error = None
        while True:
            try:
                with LabelingService(self._config) as labeling_service:
                    if not self._started_event.is_set():
                        self._load_suppression_rules(labeling_service.flow_store.verdict_log)
                        self._started_event.set()
                    self._write_until_stopped(labeling_service)
                    return
            except (FedidsError, OSError) as error:
                if last_error != (last_error := format_error(error)):
                    log.error("cannot store flows for labeling: %s", last_error)
            except Exception:
                log.exception("unexpected error in the flow writer thread")
            self._started_event.set()
            if self._stop_event.wait(_RETRY_INTERVAL_SECONDS):
                return

    def _write_until_stopped(self, labeling_service: LabelingService) -> None:
        verdict_log = labeling_service.flow_store.verdict_log
        data_version, is_stopping = None, False
        while not is_stopping:
            is_stopping = self._stop_event.wait(FLUSH_INTERVAL_SECONDS)
            if data_version != (data_version := verdict_log.data_version):
                self._load_suppression_rules(verdict_log)
            self.write_pending(labeling_service.flow_buffer)
            labeling_service.label_pending_flows()
            self.write_cycle_count += 1

    def _load_suppression_rules(self, verdict_log: VerdictLog) -> None:
        dismissals = verdict_log.list_active_dismissals()
        if {verdict.verdict_id for verdict in dismissals} == self.suppression_rules.keys():
            return
        self.suppression_rules = {
            verdict.verdict_id: SuppressionRule(verdict.incident_id or "", IncidentSignature.from_json(signature))
            for verdict in dismissals
            if (signature := verdict_log.get_suppression_signature(verdict.verdict_id))
        }
        log.info("%s; `ids-agent label` lists them", format_count(len(self.suppression_rules), "active dismissal"))
