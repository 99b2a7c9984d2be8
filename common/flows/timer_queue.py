"""FIFO queues of the timers that trigger interim records.

All timers of one queue have the same delay, so insertion order is deadline order and a ring buffer suffices. A flow
has at most one timer in each queue, so a queue with the capacity of the flow table cannot overflow.
"""

from typing import NamedTuple

import numpy as np

from common.flows.flow_table import PREFETCH_DISTANCE, FlowTable, SlotState, prefetch_flow
from common.jit.decorators import jit_inline, jit_kernel
from common.packets.records import SECOND_US, RecordArray

SHORT_DELAY, LONG_DELAY = 0, 1  # queue indices
TIMER_DELAYS_US = (SECOND_US, 10 * SECOND_US)  # by queue index

_NO_DEADLINE = 1 << 62
_CURSOR = np.dtype([("head", "i8"), ("size", "i8")])
_TIMER = np.dtype([("deadline", "i8"), ("slot", "i4")])  # `deadline` is in monotonic time


class TimerQueues(NamedTuple):
    cursors: RecordArray  # one for each queue
    timers: RecordArray  # one ring buffer for each queue


def create_timer_queues(capacity: int) -> TimerQueues:
    queue_count = len(TIMER_DELAYS_US)
    return TimerQueues(np.zeros(queue_count, _CURSOR), np.zeros((queue_count, capacity), _TIMER))


def grow_timer_queues(queues: TimerQueues) -> TimerQueues:
    """Return queues with the same timers and twice the capacity."""
    # In a ring buffer followed by a copy of itself, the timers are contiguous from any head index.
    return TimerQueues(queues.cursors, np.tile(queues.timers, 2))


@jit_inline
def push_timer(queues: TimerQueues, queue_index: int, slot: int, deadline: int) -> None:
    cursor, capacity = queues.cursors[queue_index], queues.timers.shape[1]
    tail = cursor.head + cursor.size
    timer = queues.timers[queue_index, tail if tail < capacity else tail - capacity]
    timer.deadline, timer.slot = deadline, slot
    cursor.size += 1


@jit_inline
def get_next_deadline(queues: TimerQueues, queue_index: int) -> int:
    """Return the earliest deadline in a queue, or a time that is never reached if the queue is empty."""
    cursor = queues.cursors[queue_index]
    return queues.timers[queue_index, cursor.head].deadline if cursor.size else _NO_DEADLINE


@jit_inline
def pop_timer(queues: TimerQueues, queue_index: int, table: FlowTable) -> int:
    """Remove the earliest timer of a non-empty queue and return its slot. Prefetch a later timer's flow."""
    cursor, capacity = queues.cursors[queue_index], queues.timers.shape[1]
    slot = queues.timers[queue_index, cursor.head].slot
    cursor.head = cursor.head + 1 if cursor.head + 1 < capacity else 0
    cursor.size -= 1
    if cursor.head + PREFETCH_DISTANCE < capacity:
        prefetch_flow(table, queues.timers[queue_index, cursor.head + PREFETCH_DISTANCE].slot)
    return slot


@jit_kernel
def remove_stale_timers(queues: TimerQueues, table: FlowTable) -> None:
    """Remove the timers of the free slots of `table`. This must run before those slots are reused."""
    capacity = queues.timers.shape[1]
    for queue_index in range(len(queues.cursors)):
        cursor, retained_count = queues.cursors[queue_index], 0
        for index in range(cursor.head, cursor.head + cursor.size):
            timer = queues.timers[queue_index, index % capacity]
            if table.slot_states[timer.slot] != SlotState.FREE:
                queues.timers[queue_index, (cursor.head + retained_count) % capacity] = timer
                retained_count += 1
        cursor.size = retained_count
