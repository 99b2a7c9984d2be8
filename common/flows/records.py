"""The flow record: the output of the meter, and the input of detectors and table writers."""

import numpy as np

from common.flows.feature_schema import FEATURE_NAMES
from common.packets.records import FLOW_KEY

# A snapshot of one flow. `src` is the sender in the forward direction. A flow produces one final record when it
# ends and, if they are enabled, interim records while it is active. Times are in microseconds.
FLOW_RECORD = np.dtype(
    [
        *FLOW_KEY,
        ("final", "?"),  # False in an interim record
        ("closed", "?"),  # by an RST, or by FINs from both sides and an ACK
        ("timestamp", "i8"),  # of the first packet
        ("clock", "i8"),  # the meter's monotonic time when it wrote the record
        ("connection_time", "i8"),  # like total_tcp_flow_time, but also set for UDP
        ("new_fwd_pkts", "u4"),  # new_*: deltas since this flow's previous record
        ("new_bwd_pkts", "u4"),
        ("new_fwd_byts", "u8"),
        ("new_bwd_byts", "u8"),
        ("prior_record_count", "u2"),  # records already written for this flow; saturates at 255
        ("fwd_flags", "u1"),  # bitwise OR of the TCP flags in that direction
        ("bwd_flags", "u1"),
        ("continued", "?"),  # the connection began in an earlier flow, which timed out
        *((name, "f8") for name in FEATURE_NAMES),
    ],
    align=True,
)
