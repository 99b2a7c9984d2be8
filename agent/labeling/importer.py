"""Reads labeled captures and flow tables as batches for the flow store."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from agent.capture.self_traffic_filter import SelfTrafficFilter
from agent.labeling.flow_filter import FlowFilter
from agent.labeling.table_identities import IDENTITY_COLUMNS, TableIdentityParser
from agent.store.labeled_flows import UNLABELED, LabeledBatch
from common.capture.reader import CaptureReader, is_capture_file
from common.errors import ConfigError, InvalidDataError
from common.flows.feature_schema import FEATURE_NAMES
from common.flows.meter import FlowMeter, extract_flows
from common.ground_truth.manifest import (
    LabeledCapture,
    LabelRule,
    RuleCoverage,
    is_manifest_file,
    load_labeled_captures,
)
from common.packets.records import RecordArray
from common.tables.dialects import COMMON_FEATURES, FEDIDS_DIALECT
from common.tables.reader import TableReader


class LabeledFlowImporter:
    """A single-use iterable over the labeled flows in `paths`, with one row for each flow: its final record.

    If `label` is not empty, every flow takes it, and no label file or label column is read.
    """

    def __init__(
        self, paths: list[Path], self_traffic_filter: SelfTrafficFilter | None, label: str, flow_filter: FlowFilter
    ) -> None:
        self.skipped_counts: Counter[str] = Counter()  # by reason; the keys appear in `label --json`
        self.warnings: list[str] = []
        self._paths = paths
        self._self_traffic_filter = self_traffic_filter
        self._label = label
        self._flow_filter = flow_filter

    def __iter__(self) -> Iterator[LabeledBatch]:
        sources = (source for path in self._paths for source in self._open_sources(path))
        for source_index, source in enumerate(sources, 1):
            if isinstance(source, TableReader):
                yield from self._read_table(source, source_index)
            else:
                yield from self._read_capture(source, source_index)

    def _open_sources(self, path: Path) -> list[LabeledCapture | TableReader]:
        if self._label and path.is_file() and is_capture_file(path):
            return [LabeledCapture(path, "", (LabelRule(self._label, self._label),))]
        if not (path.is_dir() or is_capture_file(path) or is_manifest_file(path)):
            return [TableReader(path)]
        if self._label:
            raise ConfigError(f"{path}: --as takes captures and tables, not a directory or a label file")
        if captures := load_labeled_captures(path):
            return [*captures]
        raise InvalidDataError(
            f"{path}: no label file names it; give its class with --as, or put a labels.csv beside it, "
            "with the columns path, label, attacker_ips and victim_ips"
        )

    def _read_capture(self, capture: LabeledCapture, source_index: int) -> Iterator[LabeledBatch]:
        reader = CaptureReader(capture.path)
        coverage = RuleCoverage(capture)
        for flows in extract_flows(reader, FlowMeter()):
            coverage.update(flows)
            features = structured_to_unstructured(flows[list(FEATURE_NAMES)], np.float32)
            batch = LabeledBatch.from_metered_flows(flows, features, capture.label_flows(flows), source_index)
            yield self._filter_batch(flows, batch)
        reader.raise_for_error()
        self.warnings += reader.warnings + coverage.check_matches()

    def _read_table(self, table: TableReader, source_index: int) -> Iterator[LabeledBatch]:
        if "label" not in table.column_names and not self._label:
            raise InvalidDataError(f"{table.path}: the table has no label column; give its class with --as")
        columns = _select_feature_columns(table)
        feature_indices = [FEATURE_NAMES.index(name) for name in columns]
        portable_indices = [columns.index(name) for name in COMMON_FEATURES]
        identity_parser = TableIdentityParser(source_index)
        for chunk in table.iter_input_chunks(FEDIDS_DIALECT.name, columns, ["label", *IDENTITY_COLUMNS]):
            features = np.full((len(chunk.values), len(FEATURE_NAMES)), np.nan, np.float32)
            features[:, feature_indices] = chunk.values
            records, fingerprints, origins = identity_parser.parse_chunk(chunk, chunk.values[:, portable_indices])
            if self._flow_filter != FlowFilter() and (records["timestamp"][chunk.is_valid] == 0).any():
                raise InvalidDataError(f"{table.path}: filtering flows needs their addresses, ports and ISO 8601 times")
            if self._label:
                labels = np.full(len(features), self._label)
            else:
                labels = np.array(table.extract_labels(chunk)[1].fill_null(UNLABELED).to_numpy(), str)
            batch = LabeledBatch(fingerprints, features, labels, origins)
            self.skipped_counts["with a missing or impossible value"] += int((~chunk.is_valid).sum())
            yield self._filter_batch(records[chunk.is_valid], batch.select_rows(chunk.is_valid))

    def _filter_batch(self, records: RecordArray, batch: LabeledBatch) -> LabeledBatch:
        """Drop the gateway's own traffic, unlabeled flows, and flows that the flow filter does not match."""
        is_self_traffic = np.zeros(len(records), bool)
        if self._self_traffic_filter:
            is_self_traffic = self._self_traffic_filter.match_records(records)
        is_unlabeled = (batch.labels == UNLABELED) & ~is_self_traffic
        self.skipped_counts["of the gateway's own MQTT connection"] += int(is_self_traffic.sum())
        self.skipped_counts["without a label"] += int(is_unlabeled.sum())
        return batch.select_rows(~(is_self_traffic | is_unlabeled) & self._flow_filter.match_flows(records))


def _select_feature_columns(table: TableReader) -> list[str]:
    """Return the portable features, which are required, and every other feature that the table can supply."""
    expressions = table.dialect.get_input_columns(FEDIDS_DIALECT.name)
    available = {name for name, each in expressions.items() if {*each.meta.root_names()} <= {*table.column_names}}
    return [name for name in FEATURE_NAMES if name in available or name in COMMON_FEATURES]
