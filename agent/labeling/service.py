"""Applies verdicts, from the command line or from the SOC, to buffered flows and to imported files.

A flow reaches the flow buffer when it ends, up to FLOW_ACTIVE_TIMEOUT_US after it starts. A verdict therefore stays
active, and `label_pending_flows` applies it to the flows that are buffered later.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from agent.capture.self_traffic_filter import SelfTrafficFilter
from agent.config import GatewayConfig
from agent.fleet.enrollment import read_identity
from agent.labeling.flow_filter import FlowFilter
from agent.store.flow_buffer import MAX_TIMESTAMP_US, FlowBuffer, StoredIncident
from agent.store.labeled_flows import FlowStore, InsertStats, LabeledBatch, StoreFullError
from agent.store.verdict_log import VerdictAction, VerdictRecord
from agent.suppression.signature import FlowMatchKeys, IncidentSignature
from common.class_labels import BENIGN
from common.detection.incidents.correlator import INCIDENT_UPDATE_INTERVAL_US
from common.errors import ConfigError, ConflictError, NotFoundError
from common.flows.flow_state import FLOW_ACTIVE_TIMEOUT_US
from common.packets.records import SECOND_US, RecordArray
from common.storage.lock import is_service_running
from common.time_parsing import format_utc

_MAX_ONGOING_IDLE_US = 3 * INCIDENT_UPDATE_INTERVAL_US  # an open incident is ongoing if its last packet is more recent
_MAX_BUFFERING_DELAY_US = FLOW_ACTIVE_TIMEOUT_US + 10 * SECOND_US  # from a flow's start until it is in the flow buffer
_MAX_DESCRIPTION_LENGTH = 500


class UnknownIncidentError(NotFoundError):
    """No incident in the flow buffer has the given id prefix."""


class NoMatchingFlowsError(NotFoundError):
    """The verdict would label no flow, now or later."""


@dataclass
class LabelingResult:
    """The effect of a verdict, or in a dry run the effect that it would have."""

    verdict: VerdictRecord
    insert_stats: InsertStats = field(default_factory=InsertStats)
    skipped_counts: Counter[str] = field(default_factory=Counter)  # by reason; the keys appear in `label --json`
    warnings: list[str] = field(default_factory=list)
    has_pending_flows: bool = False
    suppression_signature: IncidentSignature | None = None


class LabelingService:
    """With `dry_run`, a method returns its result and changes nothing."""

    def __init__(
        self, config: GatewayConfig, actor: str = "", is_from_soc: bool = False, clock: Callable[[], float] = time.time
    ) -> None:
        self._state_directory = config.state_dir
        self._max_flows = config.store.max_flows
        self._actor = actor
        self._is_from_soc = is_from_soc
        self._clock = clock
        self.flow_buffer = FlowBuffer(config.state_dir)
        self.flow_store = FlowStore(config.state_dir, clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flow_buffer.__exit__()
        self.flow_store.__exit__()

    def label_incident(self, id_prefix: str, label: str | None, dry_run: bool = False) -> LabelingResult:
        """Confirm the incident if `label` is None or its class, dismiss it if `label` is benign, else reclassify it."""
        stored = self._find_incident(id_prefix)
        incident = stored.incident
        label = label or incident.kind
        action: VerdictAction = "dismiss" if label == BENIGN else "confirm" if label == incident.kind else "rename"
        endpoints = format_endpoints(incident.sources, incident.targets)
        description = f"incident {incident.id[:8]}, {incident.kind} {endpoints}"
        verdict = self._add_audit_fields(VerdictRecord(action, label, description, incident_id=incident.id))
        is_open = incident.state == "open"
        idle_us = verdict.created_at - incident.last_seen
        result = LabelingResult(verdict, has_pending_flows=is_open or 0 <= idle_us < _MAX_BUFFERING_DELAY_US)

        signature_json = None
        if action == "dismiss":
            signature = stored.signature
            if is_open and idle_us < _MAX_ONGOING_IDLE_US:
                signature = signature.extrapolate_rate(incident.last_seen - incident.first_seen)
            result.suppression_signature, signature_json = signature, signature.to_json()

        batches = self._iter_incident_batches(stored, label)
        if action != "dismiss" and not result.has_pending_flows:
            batches = _require_flows(batches, f"none of the flows of incident {incident.id} is kept any more")
        add_flows = partial(self.flow_store.add_flows, suppression_signature=signature_json, dry_run=dry_run)
        try:
            result.insert_stats = add_flows(batches, self._max_flows, verdict)
        except StoreFullError:
            if action != "dismiss":
                raise
            result.insert_stats = add_flows([], self._max_flows, verdict)
            result.warnings.append("the store is full, so its flows get no label; raise store.max_flows")
        return result

    def label_matching_flows(
        self, flow_filter: FlowFilter, label: str, dry_run: bool = False, overwrite: bool = False
    ) -> LabelingResult:
        """Label the buffered flows that match, up to now. A benign `label` replaces attacks only with `overwrite`."""
        now_us = self._get_time_us()
        until = now_us if flow_filter.until is None else min(flow_filter.until, now_us)
        flow_filter = flow_filter.model_copy(update={"until": until})
        verdict = VerdictRecord(
            "label",
            label,
            str(flow_filter),
            flow_filter_json=flow_filter.model_dump_json(),
            until=until,
            preserves_attacks=label == BENIGN and not overwrite,
        )
        has_pending_flows = now_us - until < _MAX_BUFFERING_DELAY_US and is_service_running(self._state_directory)
        result = LabelingResult(self._add_audit_fields(verdict), has_pending_flows=has_pending_flows)
        batches = self._iter_filtered_batches(flow_filter, label, result.skipped_counts)
        if not has_pending_flows:
            message = f"no {flow_filter} can be labeled; this gateway has {self._format_buffer_extent()}"
            batches = _require_flows(batches, message, result.skipped_counts)
        result.insert_stats = self.flow_store.add_flows(batches, self._max_flows, result.verdict, dry_run=dry_run)
        return result

    def import_files(
        self,
        paths: list[Path],
        flow_filter: FlowFilter,
        label: str = "",
        dry_run: bool = False,
        overwrite: bool = False,
    ) -> LabelingResult:
        """Import the matching flows of `paths`, with `label` or, if it is empty, with the labels in the files."""
        # Slow to import, and the gateway service never needs it.
        from agent.labeling.importer import LabeledFlowImporter

        identity = read_identity(self._state_directory)
        self_traffic_filter = SelfTrafficFilter(identity.broker) if identity else None
        importer = LabeledFlowImporter(paths, self_traffic_filter, label, flow_filter)
        path_list = ", ".join(map(str, paths))
        description = f"{flow_filter} in {path_list}"[:_MAX_DESCRIPTION_LENGTH]
        verdict = self._add_audit_fields(
            VerdictRecord("import", label, description, preserves_attacks=label == BENIGN and not overwrite)
        )
        batches = _require_flows(iter(importer), f"{path_list}: no labeled {flow_filter}", importer.skipped_counts)
        stats = self.flow_store.add_flows(batches, self._max_flows, verdict, dry_run=dry_run)
        return LabelingResult(verdict, stats, importer.skipped_counts, importer.warnings)

    def find_verdict_to_undo(self, verdict_reference: str) -> VerdictRecord:
        """`verdict_reference` is a verdict id, or "last" for the latest verdict that is not undone."""
        reference = verdict_reference.strip().lstrip("#").lower()
        verdicts = self.flow_store.verdict_log.list_verdicts()
        if reference == "last":
            matches = [verdict for verdict in verdicts if verdict.undone_by is None]
        else:
            matches = [verdict for verdict in verdicts if str(verdict.verdict_id) == reference]
        if not matches:
            raise NotFoundError(f"there is no verdict {reference!r} to undo; `ids-agent label` lists their numbers")
        if matches[-1].undone_by is not None:
            raise ConflictError(f"verdict {reference} was undone already, by {matches[-1].undone_by}")
        return matches[-1]

    def undo_verdicts(self, verdicts: list[VerdictRecord], dry_run: bool = False) -> Counter[str]:
        return self.flow_store.undo_verdicts([verdict.verdict_id for verdict in verdicts], self._actor, dry_run)

    def label_pending_flows(self) -> None:
        """Apply the active verdicts to the flows that were buffered since the last call.

        If the store is full, the other verdicts are still applied and the cursor advances before the error is raised.
        """
        after_flow_id, last_verdict_id = self.flow_buffer.labeling_cursor
        last_flow_id = self.flow_buffer.last_flow_id
        new_verdicts = self.flow_store.verdict_log.list_verdicts_after(last_verdict_id)
        after_flow_id = min([after_flow_id, *(verdict.last_flow_id for verdict in new_verdicts)])
        flow_count, first_us, last_us = self.flow_buffer.get_flow_extent(after_flow_id)
        store_full_error = None
        if flow_count:
            incidents = {each.incident.id: each for each in self.flow_buffer.find_incidents_between(first_us, last_us)}
            for verdict in self.flow_store.verdict_log.list_active_verdicts(incidents, first_us):
                try:
                    self._extend_verdict(verdict, incidents, max(after_flow_id, verdict.last_flow_id))
                except StoreFullError as error:
                    store_full_error = error
        if flow_count or new_verdicts:
            last_verdict_id = new_verdicts[-1].verdict_id if new_verdicts else last_verdict_id
            self.flow_buffer.labeling_cursor = last_flow_id, last_verdict_id
        if store_full_error:
            raise store_full_error

    def _extend_verdict(self, verdict: VerdictRecord, incidents: dict[str, StoredIncident], after_flow_id: int) -> None:
        if verdict.incident_id:
            batches = self._iter_incident_batches(incidents[verdict.incident_id], verdict.label, after_flow_id)
        else:
            flow_filter = FlowFilter.model_validate_json(verdict.flow_filter_json or "")
            batches = self._iter_filtered_batches(flow_filter, verdict.label, Counter(), after_flow_id)
        if non_empty_batches := [batch for batch in batches if len(batch.labels)]:
            self.flow_store.add_flows(non_empty_batches, self._max_flows, verdict)

    def _find_incident(self, id_prefix: str) -> StoredIncident:
        normalized_prefix = id_prefix.strip().lower()
        matches = self.flow_buffer.find_incidents_by_prefix(normalized_prefix) if normalized_prefix else []
        if not matches:
            raise UnknownIncidentError(f"there is no incident {id_prefix!r} here; `ids-agent label` lists them")
        if len(matches) > 1:
            raise ConfigError(f"the ids of {len(matches):,} incidents begin with {id_prefix!r}; give a longer prefix")
        return matches[0]

    def _iter_incident_batches(
        self, incident: StoredIncident, label: str, after_flow_id: int = 0
    ) -> Iterator[LabeledBatch]:
        for flows in self.flow_buffer.iter_flows(*incident.time_range, after_flow_id):
            yield _build_batch(flows[incident.signature.find_matching_flows(FlowMatchKeys.from_flows(flows))], label)

    def _iter_filtered_batches(
        self, flow_filter: FlowFilter, label: str, skipped_counts: Counter[str], after_flow_id: int = 0
    ) -> Iterator[LabeledBatch]:
        """A benign `label` skips the flows of undismissed incidents, which each need a verdict of their own."""
        since, until = flow_filter.since or -MAX_TIMESTAMP_US, flow_filter.until or MAX_TIMESTAMP_US
        for buffered_flows in self.flow_buffer.iter_flows(since, until, after_flow_id):
            flows = buffered_flows[flow_filter.match_flows(buffered_flows)]
            if label == BENIGN and len(flows):
                in_incident = self._match_undismissed_incidents(flows)
                skipped_counts["behind incidents that nobody has dismissed"] += int(in_incident.sum())
                flows = flows[~in_incident]
            yield _build_batch(flows, label)

    def _match_undismissed_incidents(self, flows: RecordArray) -> NDArray[np.bool_]:
        match_keys, timestamps = FlowMatchKeys.from_flows(flows), flows["timestamp"]
        dismissed_ids = {verdict.incident_id for verdict in self.flow_store.verdict_log.list_active_dismissals()}
        mask = np.zeros(len(flows), bool)
        for stored in self.flow_buffer.find_incidents_between(int(timestamps.min()), int(timestamps.max())):
            if stored.incident.id not in dismissed_ids:
                mask[stored.find_matching_flows(match_keys, timestamps)] = True
        return mask

    def _format_buffer_extent(self) -> str:
        flow_count, first_us, last_us = self.flow_buffer.get_flow_extent()
        if not flow_count:
            return "no flows yet"
        return f"{flow_count:,} flows from {format_utc(first_us)} to {format_utc(last_us)} UTC"

    def _add_audit_fields(self, verdict: VerdictRecord) -> VerdictRecord:
        return verdict._replace(
            actor=self._actor,
            created_at=self._get_time_us(),
            last_flow_id=self.flow_buffer.last_flow_id,
            is_from_soc=self._is_from_soc,
        )

    def _get_time_us(self) -> int:
        return round(self._clock() * SECOND_US)


def format_endpoints(sources: Sequence[str], targets: Sequence[str]) -> str:
    source, target = ("".join(hosts[:1]) + " and others" * (len(hosts) > 1) for hosts in (sources, targets))
    return f"from {source} to {target}"


def _build_batch(buffered_flows: RecordArray, label: str) -> LabeledBatch:
    labels = np.full(len(buffered_flows), label)
    return LabeledBatch.from_metered_flows(buffered_flows, buffered_flows["features"], labels)


def _require_flows(
    batches: Iterator[LabeledBatch], error_message: str, skipped_counts: Counter[str] | None = None
) -> Iterator[LabeledBatch]:
    """Return `batches`, or raise NoMatchingFlowsError if all are empty. Reading them fills `skipped_counts`."""
    first_batch = next((batch for batch in batches if len(batch.labels)), None)
    if first_batch is None:
        reasons = (f"; {count:,} {reason} were skipped" for reason, count in (skipped_counts or {}).items() if count)
        raise NoMatchingFlowsError(error_message + "".join(reasons))
    return chain([first_batch], batches)
