"""The main loop of a gateway that reads capture files."""

import logging
import os
import threading
from collections import deque
from pathlib import Path

from agent.capture.file_queue import CaptureQueue, QueuedFile, SinglePathQueue
from agent.runtime.packet_processor import POLL_TIMEOUT_SECONDS, PacketProcessor
from common.capture.reader import CaptureReader
from common.errors import FedidsError, format_error
from common.flows.capture_stats import format_capture_stats
from common.runtime.process import ShutdownFlag

log = logging.getLogger(__name__)


class FileLoop:
    def __init__(self, processor: PacketProcessor, capture_path: Path, shutdown_flag: ShutdownFlag) -> None:
        self._processor = processor
        self._capture_path = capture_path
        self._shutdown_flag = shutdown_flag
        self._queue: CaptureQueue | None = None
        # Files that were read to their end, each with the event that is set once its flows are written.
        self._unmarked_files: deque[tuple[QueuedFile, threading.Event]] = deque()

    def read_once(self) -> None:
        """Read the file at `capture_path`, and return. Each run is a new analysis, with new incident ids."""
        self._processor.incident_recorder.close_orphans()
        self._log_start()
        with self._processor.systemd_notifier:
            capture = CaptureReader(self._capture_path)
            self._process_capture(capture)
            self._finish_capture(capture)
            capture.raise_for_error()

    def read_queue(self, queue: CaptureQueue) -> None:
        """Read the files of `queue` until shutdown.

        A shutdown or a crash within a file leaves its incidents open. The next start reads that file again, gets the
        same incident ids, and closes them with their full counts. What is open after the initial files is an orphan.
        """
        self._queue = queue
        with queue, self._processor.systemd_notifier:
            self._log_start()
            for _ in range(queue.pending_count):
                self._read_next_file(queue, fail_on_error=isinstance(queue, SinglePathQueue))
                if self._shutdown_flag:
                    return
            self._processor.incident_recorder.close_orphans()
            while not self._shutdown_flag:
                self._read_next_file(queue, fail_on_error=False)
                self._run_periodic_tasks()

    def mark_files_read(self) -> None:
        """Mark the files whose incidents and flows are on disk. Call it once more after the flow recorder stops."""
        if self._queue and self._processor.incident_recorder.is_committed:
            files = []
            while self._unmarked_files and self._unmarked_files[0][1].is_set():
                files.append(self._unmarked_files.popleft()[0])
            self._queue.mark_read(files)

    def _log_start(self) -> None:
        log.info("reading %s; incidents go to %s", self._capture_path, self._processor.incident_recorder.eve_log.path)

    def _run_periodic_tasks(self) -> None:
        self._processor.run_periodic_tasks()
        self.mark_files_read()

    def _read_next_file(self, queue: CaptureQueue, fail_on_error: bool) -> None:
        if not (file := queue.get_next_file(POLL_TIMEOUT_SECONDS)):
            return
        self._processor.gateway_pipeline.reset_pipeline()
        try:
            self._read_file(file)
        except (FedidsError, OSError) as error:
            if isinstance(error, OSError):
                error.filename = str(file.path)
            self._processor.finish_detection()
            if fail_on_error:
                self._processor.incident_recorder.close_orphans()
                raise
            log.error("%s", format_error(error))
        finally:
            if file.descriptor is not None:
                os.close(file.descriptor)

    def _read_file(self, file: QueuedFile) -> None:
        capture = CaptureReader(file.readable_path)
        capture.name = str(file.path)
        if self._process_capture(capture):
            self._unmarked_files.append((file, self._finish_capture(capture)))
            capture.raise_for_error()
        else:
            log.info("%s: stopped before its end; the next start reads it again", file.path)

    def _process_capture(self, capture: CaptureReader) -> bool:
        """Return False if shutdown was requested before the end of `capture`."""
        for packets in capture:
            if self._shutdown_flag:
                return False
            self._processor.process_packets(packets)
            self._run_periodic_tasks()
        return True

    def _finish_capture(self, capture: CaptureReader) -> threading.Event:
        """Return an event that is set once the flows of `capture` are written."""
        gateway_pipeline, status_writer = self._processor.gateway_pipeline, self._processor.status_writer
        self._processor.finish_detection()
        for warning in capture.warnings:
            log.warning("%s", warning)
        log.info(
            "%s: %s", capture.name, format_capture_stats(capture.counters, gateway_pipeline.pipeline.meter.counters)
        )
        flows_written = gateway_pipeline.end_capture()
        status_writer.status.captures_read += 1
        status_writer.write_status()
        return flows_written
