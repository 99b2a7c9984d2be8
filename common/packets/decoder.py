"""The IP and transport decoders, which turn frame records into packet records.

Lengths are taken from the IP header, so that neither the snap length nor link-layer padding affects them. In each
function, `end` is the offset after the last captured byte, and `wire_end` is what it would be without a snap length.
"""

import numpy as np

from common.jit.decorators import jit_function, jit_inline, jit_kernel
from common.jit.hashing import mix_hash
from common.packets.addresses import IPV4_MAPPED_PREFIX
from common.packets.byte_reader import read_be16, read_be32, read_be64, read_u8
from common.packets.link_layer import ETHERTYPE_IPV4, find_ip_header
from common.packets.records import ICMP, ICMP6, PACKET_RECORD, SCTP, SECOND_US, TCP, UDP, ByteArray, Record, RecordArray

# The counter names, as shown to users. Indices 1 to 4 are the negated error codes of `link_layer`.
DECODE_OUTCOMES = (
    "metered",
    "not IP",
    "truncated before its addresses and ports",
    "encrypted or aggregated 802.11",
    "unsupported link type",
    "malformed IP header",
)
_DECODED, _TRUNCATED, _MALFORMED = 0, 2, 5

_IGMP = 2
_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _NO_NEXT_HEADER, _DESTINATION_OPTIONS = 0, 43, 44, 51, 59, 60
_EXTENSION_HEADERS = (_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _DESTINATION_OPTIONS)
_MAX_PACKET_BYTES = 1 << 20
_UNFRAGMENTED, _FIRST_FRAGMENT, _LATER_FRAGMENT = range(3)

# A direct-mapped cache of first fragments, from which later fragments get their ports and protocol.
# A collision overwrites an entry, and the later fragments of that datagram are then decoded without ports.
_FRAGMENT_CACHE_ENTRY = np.dtype(
    [("key", "u8"), ("time", "i8"), ("src_port", "u2"), ("dst_port", "u2"), ("protocol", "u1")]
)
_FRAGMENT_CACHE_SIZE = 1 << 16
_REASSEMBLY_TIMEOUT_US = 60 * SECOND_US  # RFC 8200, 4.5

# Outcome, offset of the IP payload, end of the packet according to its header, fragment type, fragment identifier.
_IpDecodeResult = tuple[int, int, int, int, int]


@jit_inline
def _decode_ipv4(data: ByteArray, offset: int, end: int, wire_end: int, packet: Record) -> _IpDecodeResult:
    if offset + 20 > end:
        return _TRUNCATED, 0, 0, _UNFRAGMENTED, 0
    header_length = (read_u8(data, offset) & 15) * 4
    total_length = read_be16(data, offset + 2) or wire_end - offset  # the field is 0 under segmentation offload
    if read_u8(data, offset) >> 4 != 4 or header_length < 20 or total_length < header_length:
        return _MALFORMED, 0, 0, _UNFRAGMENTED, 0
    packet.ip_version, packet.protocol = 4, read_u8(data, offset + 9)
    packet.src_hi, packet.src_lo = 0, IPV4_MAPPED_PREFIX | read_be32(data, offset + 12)
    packet.dst_hi, packet.dst_lo = 0, IPV4_MAPPED_PREFIX | read_be32(data, offset + 16)
    fragment_field = read_be16(data, offset + 6)
    fragment_offset, more_fragments = fragment_field & 0x1FFF, fragment_field & 0x2000
    fragment_type = _LATER_FRAGMENT if fragment_offset else _FIRST_FRAGMENT if more_fragments else _UNFRAGMENTED
    fragment_id = read_be16(data, offset + 4) | read_u8(data, offset + 9) << 32  # unique only within a protocol
    return _DECODED, offset + header_length, offset + total_length, fragment_type, fragment_id


@jit_inline
def _decode_ipv6(data: ByteArray, offset: int, end: int, wire_end: int, packet: Record) -> _IpDecodeResult:
    if offset + 40 > end:
        return _TRUNCATED, 0, 0, _UNFRAGMENTED, 0
    if read_u8(data, offset) >> 4 != 6:
        return _MALFORMED, 0, 0, _UNFRAGMENTED, 0
    packet.src_hi, packet.src_lo = read_be64(data, offset + 8), read_be64(data, offset + 16)
    packet.dst_hi, packet.dst_lo = read_be64(data, offset + 24), read_be64(data, offset + 32)
    payload_length, next_header = read_be16(data, offset + 4), read_u8(data, offset + 6)
    offset += 40
    # The payload length is 0 in a jumbogram and under segmentation offload.
    packet_end = offset + payload_length if payload_length or next_header == _NO_NEXT_HEADER else wire_end
    fragment_type, fragment_id = _UNFRAGMENTED, 0
    while next_header in _EXTENSION_HEADERS and fragment_type != _LATER_FRAGMENT:
        if offset + 8 > end:
            return _TRUNCATED, 0, 0, _UNFRAGMENTED, 0
        header_length = (read_u8(data, offset + 1) + 1) * 8
        if next_header == _AUTHENTICATION:
            header_length = (read_u8(data, offset + 1) + 2) * 4
        elif next_header == _FRAGMENT:
            header_length, fragment_field, fragment_id = 8, read_be16(data, offset + 2), read_be32(data, offset + 4)
            fragment_offset, more_fragments = fragment_field & 0xFFF8, fragment_field & 1
            fragment_type = _LATER_FRAGMENT if fragment_offset else _FIRST_FRAGMENT if more_fragments else _UNFRAGMENTED
        next_header = read_u8(data, offset)
        offset += header_length
    packet.ip_version, packet.protocol = 6, next_header
    return (_DECODED if offset <= packet_end else _MALFORMED), offset, packet_end, fragment_type, fragment_id


@jit_inline
def _decode_transport(data: ByteArray, offset: int, end: int, packet: Record) -> int:
    """Decode the captured part of the transport header. Return its length, or -1 if the ports were not captured."""
    protocol = packet.protocol
    if protocol in (TCP, UDP, SCTP):
        if offset + 4 > end:
            return -1
        packet.src_port, packet.dst_port = read_be16(data, offset), read_be16(data, offset + 2)
        if protocol == SCTP:
            return 12
        packet.header = 8
        if protocol == TCP:
            packet.header = max(20, (read_u8(data, offset + 12) >> 4) * 4) if offset + 13 <= end else 20
            packet.flags = read_u8(data, offset + 13) if offset + 14 <= end else 0
            packet.window = read_be16(data, offset + 14) if offset + 16 <= end else 0
        return packet.header
    if protocol in (ICMP, ICMP6):
        if offset + 2 <= end:
            packet.icmp_type, packet.icmp_code = read_u8(data, offset), read_u8(data, offset + 1)
        return 8
    return _MAX_PACKET_BYTES if protocol == _IGMP else 0  # an IGMP message has no payload


@jit_function
def _track_fragment(packet: Record, fragment_type: int, fragment_id: int, fragment_cache: RecordArray) -> None:
    """Cache the ports and protocol of a first fragment, or copy them from the cache to a later fragment."""
    key = mix_hash(mix_hash(np.uint64(fragment_id), packet.src_hi), packet.src_lo)
    key = mix_hash(mix_hash(key, packet.dst_hi), packet.dst_lo)
    entry = fragment_cache[key % np.uint64(_FRAGMENT_CACHE_SIZE)]
    if fragment_type == _FIRST_FRAGMENT:
        entry.key, entry.time, entry.protocol = key, packet.time, packet.protocol
        entry.src_port, entry.dst_port = packet.src_port, packet.dst_port
    elif entry.key == key and abs(packet.time - entry.time) <= _REASSEMBLY_TIMEOUT_US:
        packet.src_port, packet.dst_port, packet.protocol = entry.src_port, entry.dst_port, entry.protocol


@jit_inline
def _decode_frame(data: ByteArray, frame: Record, packet: Record, fragment_cache: RecordArray) -> int:
    """Decode `frame` into `packet`, and return an index into `DECODE_OUTCOMES`."""
    end = frame.start + frame.captured
    ether_type, offset = find_ip_header(data, frame.start, end, frame.link_type)
    if ether_type < 0:
        return -ether_type
    wire_end = frame.start + min(max(frame.length, frame.captured), _MAX_PACKET_BYTES)
    if ether_type == ETHERTYPE_IPV4:
        outcome, offset, packet_end, fragment_type, fragment_id = _decode_ipv4(data, offset, end, wire_end, packet)
    else:
        outcome, offset, packet_end, fragment_type, fragment_id = _decode_ipv6(data, offset, end, wire_end, packet)
    if outcome != _DECODED:
        return outcome
    packet.time = frame.time
    packet.src_port = packet.dst_port = packet.window = packet.header = packet.flags = 0
    packet.icmp_type = packet.icmp_code = -1
    header_length = 0
    if fragment_type != _LATER_FRAGMENT:
        header_length = _decode_transport(data, offset, min(end, packet_end), packet)
    if header_length < 0:
        return _TRUNCATED
    packet.payload = max(0, packet_end - offset - header_length)
    if fragment_type != _UNFRAGMENTED:
        _track_fragment(packet, fragment_type, fragment_id, fragment_cache)
    return _DECODED


@jit_kernel
def _decode_frames(
    data: ByteArray,
    frames: RecordArray,
    packets: RecordArray,
    packet_count: int,
    fragment_cache: RecordArray,
    outcome_counts: np.ndarray,
) -> int:
    """Append the IP packets in `frames` to `packets[:packet_count]`, and return the new packet count."""
    for index in range(len(frames)):
        outcome = _decode_frame(data, frames[index], packets[packet_count], fragment_cache)
        outcome_counts[outcome] += 1
        packet_count += outcome == _DECODED
    return packet_count


class PacketDecoder:
    """Decodes the frames of one capture file or interface, and counts the outcomes."""

    def __init__(self) -> None:
        self._packets = np.zeros(0, PACKET_RECORD)
        self._fragment_cache = np.zeros(_FRAGMENT_CACHE_SIZE, _FRAGMENT_CACHE_ENTRY)
        self._outcome_counts = np.zeros(len(DECODE_OUTCOMES), np.int64)

    def decode_frames(self, buffer: ByteArray, frames: RecordArray, retained_count: int = 0) -> RecordArray:
        """Return the first `retained_count` packets of the previous result, followed by the IP packets in `frames`.

        Every frame must lie within `buffer`. The result is a view that is valid until the next call.
        """
        if retained_count + len(frames) > len(self._packets):
            self._packets = np.concatenate(
                [self._packets[:retained_count], np.zeros(2 * len(frames), PACKET_RECORD)], dtype=PACKET_RECORD
            )
        packet_count = _decode_frames(
            buffer, frames, self._packets, retained_count, self._fragment_cache, self._outcome_counts
        )
        return self._packets[:packet_count]

    @property
    def counters(self) -> dict[str, int]:
        """The number of frames for each of `DECODE_OUTCOMES`."""
        return dict(zip(DECODE_OUTCOMES, self._outcome_counts.tolist(), strict=True))
