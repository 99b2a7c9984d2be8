import pytest

from common.flows.flow_table import SlotState, create_flow_table
from common.flows.timer_queue import (
    LONG_DELAY,
    SHORT_DELAY,
    create_timer_queues,
    get_next_deadline,
    grow_timer_queues,
    pop_timer,
    push_timer,
    remove_stale_timers,
)
from common.jit.decorators import jit_kernel


# Inlined functions can be called only from compiled code.
@jit_kernel
def push(queues, queue_index, slot, deadline):
    push_timer(queues, queue_index, slot, deadline)


@jit_kernel
def pop(queues, queue_index, table):
    return get_next_deadline(queues, queue_index), pop_timer(queues, queue_index, table)


def pop_all(queues, queue_index, table):
    return [pop(queues, queue_index, table) for _ in range(queues.cursors["size"][queue_index])]


@pytest.fixture
def table():
    table = create_flow_table(4)
    table.slot_states.fill(SlotState.OPEN)
    return table


@pytest.fixture
def wrapped_queues(table):
    """Queues of capacity 3, whose short-delay queue holds slots 0, 1 and 2 and wraps around its buffer."""
    queues = create_timer_queues(3)
    push(queues, SHORT_DELAY, 3, 0)
    pop(queues, SHORT_DELAY, table)
    for slot in range(3):
        push(queues, SHORT_DELAY, slot, 100 + slot)
    return queues


def test_each_queue_pops_its_own_timers_in_insertion_order(wrapped_queues, table):
    push(wrapped_queues, LONG_DELAY, 3, 50)
    assert pop_all(wrapped_queues, SHORT_DELAY, table) == [(100, 0), (101, 1), (102, 2)]
    assert pop_all(wrapped_queues, LONG_DELAY, table) == [(50, 3)]


def test_growth_preserves_the_order_of_a_wrapped_queue(wrapped_queues, table):
    queues = grow_timer_queues(wrapped_queues)
    push(queues, SHORT_DELAY, 3, 103)
    assert pop_all(queues, SHORT_DELAY, table) == [(100, 0), (101, 1), (102, 2), (103, 3)]


def test_remove_stale_timers_removes_only_the_timers_of_free_slots(wrapped_queues, table):
    table.slot_states[1] = SlotState.FREE
    remove_stale_timers(wrapped_queues, table)
    assert pop_all(wrapped_queues, SHORT_DELAY, table) == [(100, 0), (102, 2)]
