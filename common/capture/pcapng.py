"""A parser for the pcapng file format (draft-ietf-opsawg-pcapng).

Compiled code parses the packet blocks. It stops at the infrequent section header and interface description blocks,
which Python code parses.
"""

import struct
from collections.abc import Iterator

import numpy as np

from common.errors import InvalidDataError
from common.jit.decorators import jit_inline, jit_kernel
from common.jit.intrinsics import to_int64
from common.packets.byte_reader import read_u16, read_u32
from common.packets.records import SECOND_US, ByteArray, Record, RecordArray

MAGIC = b"\n\r\r\n"
MAX_BLOCK_BYTES = 16 << 20
MAX_INTERFACES = 65536

# Block types.
_SECTION_HEADER, _INTERFACE_DESCRIPTION, _OBSOLETE_PACKET, _SIMPLE_PACKET, _ENHANCED_PACKET = 0x0A0D0D0A, 1, 2, 3, 6
# Option codes.
_OPT_ENDOFOPT, _IF_TSRESOL, _IF_TSOFFSET = 0, 9, 14

_BYTE_ORDERS_BY_MAGIC = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
_MAJOR_VERSION = 1
_MIN_BLOCK_BYTES, _MIN_INTERFACE_BLOCK_BYTES, _MIN_SECTION_BLOCK_BYTES = 12, 20, 28
_SIMPLE_PACKET_HEADER_BYTES, _PACKET_HEADER_BYTES = 12, 28
_MAX_TIMESTAMP_SECONDS = 253_402_000_000  # in the year 9999, the last that `datetime` supports

_INTERFACE_RECORD = np.dtype(
    [("link_type", "i8"), ("snap_length", "i8"), ("ticks_per_second", "u8"), ("offset_seconds", "i8")]
)

# The statuses of `_parse_packet_blocks`.
_OK, _AT_METADATA_BLOCK, _INVALID_LENGTH, _UNKNOWN_INTERFACE = range(4)
_ERROR_MESSAGES = {
    _INVALID_LENGTH: f"a block's length is invalid or exceeds {MAX_BLOCK_BYTES:,} bytes",
    _UNKNOWN_INTERFACE: "a packet block refers to an interface that has no description block",
}


@jit_inline
def _convert_timestamp(ticks: np.uint64, interface: Record) -> int:
    """Convert a timestamp in the resolution of `interface` to microseconds, clamped to the years 1970 to 9999."""
    seconds, fraction = ticks // interface.ticks_per_second, ticks % interface.ticks_per_second
    if interface.ticks_per_second <= np.uint64(1 << 43):  # `fraction * SECOND_US` cannot overflow
        microseconds = to_int64(fraction * np.uint64(SECOND_US) // interface.ticks_per_second)
    else:
        microseconds = to_int64(fraction / interface.ticks_per_second * SECOND_US)
    epoch_seconds = to_int64(min(seconds, np.uint64(_MAX_TIMESTAMP_SECONDS))) + interface.offset_seconds
    return min(max(epoch_seconds, 0), _MAX_TIMESTAMP_SECONDS) * SECOND_US + microseconds


@jit_inline
def _read_interface_id(data: ByteArray, offset: int, block_type: int, big_endian: bool) -> int:
    if block_type == _ENHANCED_PACKET:
        return read_u32(data, offset + 8, big_endian)
    return read_u16(data, offset + 8, big_endian) if block_type == _OBSOLETE_PACKET else 0


@jit_kernel
def _parse_packet_blocks(
    data: ByteArray, offset: int, frames: RecordArray, big_endian: bool, interfaces: RecordArray, timestamp: int
) -> tuple[int, int, int]:
    """Return the offset of the first unparsed block, the frame count and a status. Unknown block types are skipped.

    `timestamp` is that of the previous packet. A simple packet block has no timestamp, and inherits it.
    """
    frame_count = 0
    while frame_count < len(frames) and offset + _MIN_BLOCK_BYTES <= len(data):
        block_type, block_length = read_u32(data, offset, big_endian), read_u32(data, offset + 4, big_endian)
        if block_type == _SECTION_HEADER or block_type == _INTERFACE_DESCRIPTION:  # noqa: SIM109
            return offset, frame_count, _AT_METADATA_BLOCK
        if block_length < _MIN_BLOCK_BYTES or block_length % 4 or block_length > MAX_BLOCK_BYTES:
            return offset, frame_count, _INVALID_LENGTH
        if offset + block_length > len(data):
            break
        if read_u32(data, offset + block_length - 4, big_endian) != block_length:
            return offset, frame_count, _INVALID_LENGTH
        if block_type in (_ENHANCED_PACKET, _OBSOLETE_PACKET, _SIMPLE_PACKET):
            header_bytes = _SIMPLE_PACKET_HEADER_BYTES if block_type == _SIMPLE_PACKET else _PACKET_HEADER_BYTES
            max_captured_length = block_length - header_bytes - 4
            if max_captured_length < 0:
                return offset, frame_count, _INVALID_LENGTH
            interface_id = _read_interface_id(data, offset, block_type, big_endian)
            if interface_id >= len(interfaces):
                return offset, frame_count, _UNKNOWN_INTERFACE
            interface, frame = interfaces[interface_id], frames[frame_count]
            frame.length = read_u32(data, offset + header_bytes - 4, big_endian)
            if block_type == _SIMPLE_PACKET:
                frame.captured = min(frame.length, max_captured_length, interface.snap_length)
            else:
                frame.captured = read_u32(data, offset + 20, big_endian)
                ticks = read_u32(data, offset + 12, big_endian) << 32 | read_u32(data, offset + 16, big_endian)
                timestamp = _convert_timestamp(np.uint64(ticks), interface)
            if frame.captured > max_captured_length:
                return offset, frame_count, _INVALID_LENGTH
            frame.time, frame.start, frame.link_type = timestamp, offset + header_bytes, interface.link_type
            frame_count += 1
        offset += block_length
    return offset, frame_count, _OK


def _parse_options(data: bytes, byte_order: str) -> Iterator[tuple[int, bytes]]:
    """Yield the code and value of each option."""
    offset = 0
    while offset + 4 <= len(data):
        code, length = struct.unpack_from(f"{byte_order}HH", data, offset)
        if code == _OPT_ENDOFOPT:
            return
        yield code, data[offset + 4 : offset + 4 + length]
        offset += 4 + length + -length % 4


def _parse_interface(body: bytes, byte_order: str) -> tuple[int, int, int, int]:
    """Return the fields of an `_INTERFACE_RECORD` from the body of an interface description block."""
    link_type, snap_length = struct.unpack_from(f"{byte_order}H2xI", body)
    ticks_per_second, offset_seconds = SECOND_US, 0
    for code, value in _parse_options(body[8:], byte_order):
        if code == _IF_TSRESOL and len(value) == 1:
            ticks_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
        elif code == _IF_TSOFFSET and len(value) == 8:
            (offset_seconds,) = struct.unpack(f"{byte_order}q", value)
    if ticks_per_second >= 1 << 64 or abs(offset_seconds) > _MAX_TIMESTAMP_SECONDS:
        raise InvalidDataError("an interface's time resolution or time offset is out of range")
    return link_type, snap_length or MAX_BLOCK_BYTES, ticks_per_second, offset_seconds


class PcapngParser:
    """An incremental parser that locates the frames in successive chunks of a pcapng file."""

    lookahead_bytes = 0

    def __init__(self) -> None:
        self.link_types: set[int] = set()  # declared so far, in any section
        self._byte_order = "<"
        self._interfaces = np.zeros(MAX_INTERFACES, _INTERFACE_RECORD)
        self._interface_count = 0  # in the current section
        self._last_timestamp = 0

    def parse_frames(self, data: ByteArray, offset: int, frames: RecordArray) -> tuple[int, int]:
        """Fill `frames` from `data[offset:]`. Return the offset of the first unparsed byte, and the frame count.

        A corrupt block raises `InvalidDataError`, but only after the frames before it have been returned.
        """
        interfaces = self._interfaces[: self._interface_count]
        offset, frame_count, status = _parse_packet_blocks(
            data, offset, frames, self._byte_order == ">", interfaces, self._last_timestamp
        )
        if frame_count:
            self._last_timestamp = int(frames["time"][frame_count - 1])
        elif status == _AT_METADATA_BLOCK:
            offset += self._parse_metadata_block(data[offset:].data)
        elif status != _OK:
            raise InvalidDataError(_ERROR_MESSAGES[status])
        return offset, frame_count

    def _parse_metadata_block(self, data: memoryview) -> int:
        """Parse a section header or interface description block. Return its length, or 0 if it is incomplete."""
        is_section = data[:4] == MAGIC
        byte_order = _BYTE_ORDERS_BY_MAGIC.get(bytes(data[8:12])) if is_section else self._byte_order
        if byte_order is None:
            raise InvalidDataError("a section header has an invalid byte-order magic")
        (block_length,) = struct.unpack_from(f"{byte_order}I", data, 4)
        min_length = _MIN_SECTION_BLOCK_BYTES if is_section else _MIN_INTERFACE_BLOCK_BYTES
        if not min_length <= block_length <= MAX_BLOCK_BYTES or block_length % 4:
            raise InvalidDataError(_ERROR_MESSAGES[_INVALID_LENGTH])
        if block_length > len(data):
            return 0
        if data[block_length - 4 : block_length] != data[4:8]:
            raise InvalidDataError(_ERROR_MESSAGES[_INVALID_LENGTH])
        body = bytes(data[8 : block_length - 4])
        if is_section:
            self._start_section(body, byte_order)
        else:
            self._add_interface(body)
        return block_length

    def _start_section(self, body: bytes, byte_order: str) -> None:
        (version,) = struct.unpack_from(f"{byte_order}H", body, 4)
        if version != _MAJOR_VERSION:
            raise InvalidDataError(f"unsupported pcapng version {version}; expected {_MAJOR_VERSION}")
        self._byte_order, self._interface_count = byte_order, 0

    def _add_interface(self, body: bytes) -> None:
        if self._interface_count == MAX_INTERFACES:
            raise InvalidDataError(f"a section has more than {MAX_INTERFACES:,} interfaces")
        self._interfaces[self._interface_count] = _parse_interface(body, self._byte_order)
        self.link_types.add(int(self._interfaces["link_type"][self._interface_count]))
        self._interface_count += 1
