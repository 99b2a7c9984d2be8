"""Detects two processes that use one gateway's bundle, from the `instance` field of their heartbeats.

After a restart, the old instance sends nothing more. An instance "recurs" when it sends a new heartbeat after another
instance's. One delayed or replayed heartbeat makes the running instance recur, so detection requires two that recur.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

from common.messaging.messages import Heartbeat
from server.operations.gateway_warnings import DUPLICATE_WARNING
from server.store.gateways import is_duplicate_recent

log = logging.getLogger(__name__)

MAX_INSTANCES_PER_GATEWAY = 8  # the least recently seen one is evicted


class DuplicateDetector:
    """`clock` returns Unix seconds, because the detection times are stored."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.detected_at: dict[str, float] = {}  # by gateway, for current duplicates only
        self._clock = clock
        # By gateway, then by instance, with the most recently seen instance last. A 0.1.0 gateway's instance is None.
        self._last_sequences: defaultdict[str, dict[int | None, int]] = defaultdict(dict)
        self._last_recurrences: dict[str, tuple[int | None, float]] = {}  # by gateway: the instance and the time

    def record_heartbeat(self, name: str, heartbeat: Heartbeat) -> None:
        sequences, instance, now = self._last_sequences[name], heartbeat.instance, self._clock()
        if heartbeat.sequence <= sequences.get(instance, -1):  # redelivered or replayed
            return
        if heartbeat.is_stopping:  # any other instance now counts as a restart
            self._last_sequences[name] = {} if instance is None else {instance: heartbeat.sequence}
            self._clear_duplicate(name)
            return
        has_recurred = instance in sequences and instance != next(reversed(sequences))
        sequences.pop(instance, None)
        sequences[instance] = heartbeat.sequence
        if len(sequences) > MAX_INSTANCES_PER_GATEWAY:
            del sequences[next(iter(sequences))]
        last_instance, last_recurred_at = self._last_recurrences.get(name, (None, None))
        if has_recurred:
            self._last_recurrences[name] = instance, now
        if has_recurred and instance != last_instance and is_duplicate_recent(last_recurred_at, now):
            if name not in self.detected_at:
                log.warning("%s: %s", name, DUPLICATE_WARNING)
            self.detected_at[name] = now
        elif not is_duplicate_recent(self.detected_at.get(name), now):
            self._clear_duplicate(name)

    def _clear_duplicate(self, name: str) -> None:
        if self.detected_at.pop(name, None):
            log.info("%s: its bundle is no longer used by two processes", name)
