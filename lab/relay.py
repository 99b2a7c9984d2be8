"""Emulates delay and packet loss between two tap devices, without the kernel's netem."""

import os
import random
import select
import time
from collections import deque
from contextlib import suppress
from typing import NoReturn

MAX_FRAME_BYTES = 2048


def relay_frames(
    first_tap: int, second_tap: int, delay_seconds: float, loss_probability: float, seed: float
) -> NoReturn:
    """Forward frames in both directions, in order, each after 1 to 1.1 times `delay_seconds`."""
    rng = random.Random(seed)
    peer_tap = {first_tap: second_tap, second_tap: first_tap}
    queue: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(queue[0][0] - time.monotonic(), 0) if queue else None
        for tap in select.select([first_tap, second_tap], [], [], timeout)[0]:
            deadline = time.monotonic() + delay_seconds * rng.uniform(1, 1.1)
            with suppress(BlockingIOError):
                while frame := os.read(tap, MAX_FRAME_BYTES):
                    if rng.random() >= loss_probability:
                        queue.append((deadline, peer_tap[tap], frame))
        while queue and queue[0][0] <= time.monotonic():
            _, tap, frame = queue.popleft()
            with suppress(OSError):  # a device that is not up yet drops the frame
                os.write(tap, frame)
