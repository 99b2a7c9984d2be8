"""Delivers the stored incident events to a sink, in order.

The sink's cursor is kept in the store, so that delivery resumes from it after a failure or a restart.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from common.errors import StorageError
from server.store.cursors import CursorKey
from server.store.incident_events import IncidentEvent, IncidentEventStore
from server.store.incidents import IncidentStore

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.25
CURSOR_SAVE_INTERVAL_SECONDS = 1  # each save is a commit, which waits for every other writer
DRAIN_TIMEOUT_SECONDS = 2  # at shutdown, for the remaining events


class EventSink(Protocol):
    cursor_key: CursorKey
    display_name: str  # for log lines
    batch_size: int
    max_backoff_seconds: float

    def deliver_events(self, events: list[IncidentEvent]) -> bool:
        """Return False on failure, to receive the same events again after a backoff."""


class SinkDispatcher:
    def __init__(self, store: IncidentEventStore, sink: EventSink, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._sink, self._clock = store, sink, clock
        self._cursor = store.get_cursor(sink.cursor_key) or 0
        self._delay_seconds = POLL_INTERVAL_SECONDS
        self._next_dispatch_at = 0.0

    def dispatch_if_scheduled(self) -> None:
        """Call `dispatch_pending` once the delay has elapsed. Each consecutive failure doubles the delay."""
        if self._clock() < self._next_dispatch_at:
            return
        if self.dispatch_pending():
            self._delay_seconds = POLL_INTERVAL_SECONDS
        else:
            self._delay_seconds = min(2 * self._delay_seconds, self._sink.max_backoff_seconds)
        self._next_dispatch_at = self._clock() + self._delay_seconds

    def dispatch_pending(self) -> bool:
        """Deliver all events after the cursor. Return False if the sink failed."""
        start_cursor, saved_at = self._cursor, self._clock()
        while (events := self._read_batch()) and self._sink.deliver_events(events):
            if missed_count := events[0].sequence - self._cursor - 1:
                log.error("the %s fell too far behind, and missed %d events", self._sink.display_name, missed_count)
            self._cursor, self._delay_seconds = events[-1].sequence, POLL_INTERVAL_SECONDS
            if self._clock() > saved_at + CURSOR_SAVE_INTERVAL_SECONDS:
                self._save_cursor()
                saved_at = self._clock()
        if self._cursor != start_cursor:
            self._save_cursor()
        return not events

    def _read_batch(self) -> list[IncidentEvent]:
        try:
            return self._store.read_events(self._cursor, self._sink.batch_size)
        except StorageError:  # the coordinator logs storage errors
            return []

    def _save_cursor(self) -> None:
        with suppress(StorageError):  # as on a full disk; the next save supersedes this one
            self._store.set_cursor(self._sink.cursor_key, self._cursor)


@contextmanager
def run_dispatcher_thread(state_directory: Path, sink: EventSink) -> Iterator[None]:
    """Dispatch on a separate thread and database connection, for a `sink` that may block."""
    stop_event = threading.Event()

    def dispatch_until_stopped() -> None:
        with IncidentStore(state_directory) as store:
            dispatcher = SinkDispatcher(store, sink)
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                dispatcher.dispatch_if_scheduled()
            dispatcher.dispatch_pending()

    thread = threading.Thread(target=dispatch_until_stopped, name=sink.display_name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(DRAIN_TIMEOUT_SECONDS)
