"""The record types of the packet path, which turns batches of frames into batches of packets, and those into flows.

Timestamps are microseconds since the Unix epoch. An address is stored as the high and low 64-bit words of an IPv6
address; an IPv4 address is mapped into `::ffff:0:0/96`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RecordArray = NDArray[np.void]
Record = Any  # one element of a `RecordArray` in compiled code, where fields are attributes
ByteArray = NDArray[np.uint8]

SECOND_US = 1_000_000
ICMP, TCP, UDP, ICMP6, SCTP = 1, 6, 17, 58, 132  # IP protocol numbers
FIN, SYN, RST, PSH, ACK, URG, ECE, CWR = (1 << bit for bit in range(8))  # TCP flags

# The location and metadata of one captured frame in a byte buffer.
FRAME_RECORD = np.dtype(
    [
        ("time", "i8"),
        ("start", "i8"),  # offset of the frame in the buffer
        ("captured", "i8"),  # bytes in the buffer
        ("length", "i8"),  # bytes on the wire
        ("link_type", "i8"),
    ],
    align=True,
)

# The 5-tuple and the IP version: the leading fields of packet records and flow records.
FLOW_KEY = [
    ("src_hi", "u8"),
    ("src_lo", "u8"),
    ("dst_hi", "u8"),
    ("dst_lo", "u8"),
    ("src_port", "u2"),
    ("dst_port", "u2"),
    ("protocol", "u1"),
    ("ip_version", "u1"),
]

# The decoded IP and transport headers of one packet.
PACKET_RECORD = np.dtype(
    [
        *FLOW_KEY,
        ("window", "u2"),  # TCP window, unscaled
        ("time", "i8"),
        ("payload", "u4"),  # length of the transport payload in bytes
        ("header", "u1"),  # length of the TCP or UDP header in bytes
        ("flags", "u1"),  # TCP flags
        ("icmp_type", "i2"),  # -1 unless the packet has an ICMP header
        ("icmp_code", "i2"),
    ],
    align=True,
)
