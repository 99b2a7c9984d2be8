"""Measures what recording flows for labeling costs the detection thread, and how long labeling them takes.

    python -m benchmarks.labels CAPTURE...

Each capture is read as the service reads it, with and without recording. Times are CPU seconds, the best of three runs.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from agent.config import GatewayConfig
from agent.labeling.flow_filter import FlowFilter
from agent.labeling.service import LabelingService
from agent.runtime.gateway_pipeline import GatewayPipeline
from common.capture.reader import CaptureReader
from common.detection.pipeline import DetectionPipeline
from common.model.artifact import Model

RUN_COUNT = 3


class RecordingResult(NamedTuple):
    detection_seconds: float
    writer_seconds: float
    labeling_seconds: float
    flow_count: int
    stored_flow_count: int
    stored_megabytes: float


def measure_detection(
    pipeline: DetectionPipeline, path: Path, run_periodic_tasks: Callable[[], object] = lambda: None
) -> float:
    """Return the CPU time of the calling thread."""
    started_at = time.thread_time()
    for packets in CaptureReader(path):
        pipeline.process_packets(packets)
        run_periodic_tasks()
    pipeline.flush()
    return time.thread_time() - started_at


def get_other_threads_time() -> float:
    return time.process_time() - time.thread_time()


def measure_recording(model: Model, path: Path) -> RecordingResult:
    with tempfile.TemporaryDirectory() as state_directory:
        config, writer_started_at = GatewayConfig(state_dir=Path(state_directory)), get_other_threads_time()
        with GatewayPipeline(config, model) as detector:
            detection_seconds = measure_detection(detector.pipeline, path, detector.run_periodic_tasks)
        writer_seconds = get_other_threads_time() - writer_started_at
        stored_megabytes = sum(file.stat().st_size for file in config.state_dir.iterdir()) / 1e6
        with LabelingService(config) as labeling_service:
            labeling_started_at = time.process_time()
            labeling_service.label_matching_flows(FlowFilter(), "attack")
            return RecordingResult(
                detection_seconds=detection_seconds,
                writer_seconds=writer_seconds,
                labeling_seconds=time.process_time() - labeling_started_at,
                flow_count=detector.pipeline.meter.counters["flows"],
                stored_flow_count=labeling_service.flow_buffer.get_flow_extent()[0],
                stored_megabytes=stored_megabytes,
            )


def main() -> None:
    model = Model.load(None)
    for path in map(Path, sys.argv[1:]):
        baseline_seconds = min(measure_detection(DetectionPipeline(model), path) for _ in range(RUN_COUNT))
        result = min(measure_recording(model, path) for _ in range(RUN_COUNT))
        overhead_us = (result.detection_seconds - baseline_seconds) / result.flow_count * 1e6
        print(
            f"{path.name}: {result.flow_count:,} flows; detection {baseline_seconds:.2f} s alone and "
            f"{result.detection_seconds:.2f} s with recording ({overhead_us:.2f} µs more per flow); "
            f"{result.stored_flow_count:,} stored in {result.stored_megabytes:.0f} MB and "
            f"{result.writer_seconds:.2f} s, and all labeled in {result.labeling_seconds:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
