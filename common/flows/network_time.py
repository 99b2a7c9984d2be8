"""Network time: a clock driven by packet timestamps, which may be reordered or wrong.

A clock is any record with `CLOCK_FIELDS`, both in microseconds:

- `packet_time` follows the timestamps. It also moves backward, as in concatenated captures.
- `monotonic_time` advances by the same forward steps and never decreases. It is 0 until the first packet.

A time jump takes effect only if the next timestamp confirms it, so a single outlier does not move the clock.
"""

from common.flows.flow_state import FLOW_ACTIVE_TIMEOUT_US
from common.jit.decorators import jit_inline
from common.packets.records import SECOND_US, Record

# A timestamp within this distance of `packet_time` is not a time jump.
MAX_REORDER_US = 2 * SECOND_US
# The largest single step of `monotonic_time`. A backward jump beyond the active timeout also counts as this step.
MAX_CLOCK_STEP_US = 86_400 * SECOND_US

CLOCK_FIELDS = [("packet_time", "i8"), ("monotonic_time", "i8")]


@jit_inline
def is_time_jump(clock: Record, timestamp: int) -> bool:
    """Return whether `timestamp` needs confirmation by the next packet before it moves the clock."""
    return clock.monotonic_time and abs(timestamp - clock.packet_time) > MAX_REORDER_US


@jit_inline
def advance_clock(clock: Record, timestamp: int, next_timestamp: int) -> None:
    """Advance `clock` to `timestamp`. `next_timestamp`, that of the next packet, only confirms a time jump."""
    if clock.monotonic_time and 0 <= timestamp - clock.packet_time <= MAX_REORDER_US:
        clock.monotonic_time += timestamp - clock.packet_time
        clock.packet_time = timestamp
    elif not clock.monotonic_time:
        clock.packet_time, clock.monotonic_time = timestamp, 1
    elif timestamp >= clock.packet_time:
        if clock.packet_time - FLOW_ACTIVE_TIMEOUT_US <= next_timestamp < timestamp - MAX_REORDER_US:
            timestamp = max(clock.packet_time, next_timestamp)  # `timestamp` is an outlier
        clock.monotonic_time += min(timestamp - clock.packet_time, MAX_CLOCK_STEP_US)
        clock.packet_time = timestamp
    elif max(timestamp, next_timestamp) < clock.packet_time - MAX_REORDER_US:
        # A confirmed backward jump. One that exceeds the flow timeout is the start of another capture.
        if max(timestamp, next_timestamp) < clock.packet_time - FLOW_ACTIVE_TIMEOUT_US:
            clock.monotonic_time += MAX_CLOCK_STEP_US
        clock.packet_time = timestamp if next_timestamp - timestamp <= FLOW_ACTIVE_TIMEOUT_US else next_timestamp
