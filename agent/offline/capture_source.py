"""Reads the flow records of a sequence of capture files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.capture.reader import CaptureReader
from common.cli.progress import track_progress
from common.errors import FedidsError, InvalidDataError, format_error
from common.flows.capture_stats import print_capture_stats
from common.flows.meter import MAX_FLOW_CAPACITY, FlowMeter, extract_flows
from common.packets.records import RecordArray
from common.tables.ascii_format import AsciiArray

if TYPE_CHECKING:
    from common.ground_truth.manifest import LabeledCapture


class CaptureFlowSource:
    """Iterates over batches of FLOW_RECORDs, with a new flow meter for each capture.

    An error in one capture is deferred to `raise_for_errors`, and iteration continues with the next capture.
    Iteration itself raises only if no capture was readable.
    """

    def __init__(self, paths: Sequence[Path], labeled_captures: Sequence["LabeledCapture"]) -> None:
        self._paths = paths
        self._labeled_captures_by_path = {capture.path.resolve(): capture for capture in labeled_captures}
        self._max_label_bytes = max(
            (len(rule.label.encode()) for capture in labeled_captures for rule in capture.rules), default=1
        )
        self._current_labeled_capture: LabeledCapture | None = None
        self._error_messages: list[str] = []

    def __iter__(self) -> Iterator[RecordArray]:
        has_read_capture = False
        for path in self._paths:
            self._current_labeled_capture = self._labeled_captures_by_path.get(path.resolve())
            meter = FlowMeter(max_capacity=MAX_FLOW_CAPACITY)
            try:
                with track_progress(path) as on_progress:
                    capture = CaptureReader(path, on_progress)
                    yield from extract_flows(capture, meter)
                has_read_capture = True
                print_capture_stats(capture, meter.counters)
                capture.raise_for_error()
            except (FedidsError, OSError) as error:
                self._error_messages.append(format_error(error))
        if not has_read_capture:
            self.raise_for_errors()

    def format_labels(self, flow_records: RecordArray) -> AsciiArray:
        """Return the labels of `flow_records`, which must be from the latest batch. Unlabeled flows get empty ones."""
        capture = self._current_labeled_capture
        labels = capture.label_flows(flow_records) if capture else np.full(len(flow_records), "")
        return np.strings.encode(labels).astype(f"S{self._max_label_bytes}")

    def raise_for_errors(self) -> None:
        """Raise `InvalidDataError`, with one line for each capture that could not be read to its end."""
        if self._error_messages:
            raise InvalidDataError("\n".join(self._error_messages))
