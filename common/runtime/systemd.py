"""Readiness, watchdog and shutdown notifications to systemd. See sd_notify(3)."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

NOTIFY_TIMEOUT_SECONDS = 5  # a send blocks while systemd's queue is full, as it may be at boot


class SystemdNotifier:
    """A context manager that sends READY on entry and STOPPING on exit. Without NOTIFY_SOCKET it does nothing."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._ping_interval_seconds = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6 / 4
        self._next_ping_at = 0.0

    def __enter__(self) -> Self:
        self._send_state(b"READY=1")
        return self

    def __exit__(self, *_: object) -> None:
        self._send_state(b"STOPPING=1")

    def ping_watchdog(self) -> None:
        """Send WATCHDOG, at most four times per watchdog period. Call it from the main loop, to detect a hang there."""
        if self._ping_interval_seconds and self._clock() >= self._next_ping_at:
            self._next_ping_at = self._clock() + self._ping_interval_seconds
            self._send_state(b"WATCHDOG=1")

    def _send_state(self, state: bytes) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
                notify_socket.settimeout(NOTIFY_TIMEOUT_SECONDS)
                notify_socket.connect(self._address)
                notify_socket.send(state)
