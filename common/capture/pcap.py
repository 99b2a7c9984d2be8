"""A parser for the pcap file format (draft-ietf-opsawg-pcap)."""

import struct
from typing import NamedTuple

from common.errors import InvalidDataError
from common.jit.decorators import jit_kernel
from common.packets.byte_reader import read_u32
from common.packets.records import SECOND_US, ByteArray, RecordArray

FILE_HEADER_BYTES = 24
MAX_FRAME_BYTES = 1 << 20

_LINK_TYPE_OFFSET = 20
_RECORD_HEADER_BYTES = 16
# The record headers of Alexey Kuznetzov's modified libpcap, in two variants that share one magic number.
_MODIFIED_HEADER_BYTES, _LONG_MODIFIED_HEADER_BYTES = 24, 28
_MAX_PLAUSIBLE_GAP_SECONDS = 86_400


class PcapFormat(NamedTuple):
    byte_order: str  # a `struct` prefix
    has_nanoseconds: bool
    record_header_bytes: int


FORMATS_BY_MAGIC = {
    struct.pack(f"{byte_order}I", magic): PcapFormat(byte_order, has_nanoseconds, record_header_bytes)
    for magic, has_nanoseconds, record_header_bytes in (
        (0xA1B2C3D4, False, _RECORD_HEADER_BYTES),
        (0xA1B23C4D, True, _RECORD_HEADER_BYTES),
        (0xA1B2CD34, False, _MODIFIED_HEADER_BYTES),
    )
    for byte_order in "<>"
}


@jit_kernel
def _parse_records(
    data: ByteArray,
    offset: int,
    frames: RecordArray,
    big_endian: bool,
    has_nanoseconds: bool,
    header_bytes: int,
    link_type: int,
) -> tuple[int, int, bool]:
    """Return the offset of the first unparsed record, the frame count, and whether that record is corrupt."""
    frame_count = 0
    while frame_count < len(frames) and offset + header_bytes <= len(data):
        captured_length = read_u32(data, offset + 8, big_endian)
        if captured_length > MAX_FRAME_BYTES:
            return offset, frame_count, True
        if offset + header_bytes + captured_length > len(data):
            break
        frame = frames[frame_count]
        seconds, fraction = read_u32(data, offset, big_endian), read_u32(data, offset + 4, big_endian)
        frame.time = seconds * SECOND_US + (fraction // 1000 if has_nanoseconds else fraction)
        frame.start = offset + header_bytes
        frame.captured = captured_length
        frame.length = read_u32(data, offset + 12, big_endian)
        frame.link_type = link_type
        offset += header_bytes + captured_length
        frame_count += 1
    return offset, frame_count, False


def _detect_modified_header_bytes(data: ByteArray, byte_order: str) -> int:
    """Return the record header size of a modified pcap file: the one that gives record 2 a plausible timestamp."""

    def is_plausible(header_bytes: int) -> bool:
        seconds, _, captured_length = struct.unpack_from(f"{byte_order}3I", data.data, FILE_HEADER_BYTES)
        next_offset = FILE_HEADER_BYTES + header_bytes + captured_length
        if next_offset + 4 > len(data):
            return next_offset == len(data)
        (next_seconds,) = struct.unpack_from(f"{byte_order}I", data.data, next_offset)
        return abs(next_seconds - seconds) < _MAX_PLAUSIBLE_GAP_SECONDS

    has_record = len(data) >= FILE_HEADER_BYTES + _LONG_MODIFIED_HEADER_BYTES
    if has_record and not is_plausible(_MODIFIED_HEADER_BYTES) and is_plausible(_LONG_MODIFIED_HEADER_BYTES):
        return _LONG_MODIFIED_HEADER_BYTES
    return _MODIFIED_HEADER_BYTES


class PcapParser:
    """An incremental parser that locates the frames in successive chunks of a pcap file."""

    def __init__(self, magic: bytes) -> None:
        self._byte_order, self._has_nanoseconds, self._header_bytes = FORMATS_BY_MAGIC[magic]
        self._link_type: int | None = None  # None until the file header is parsed
        # The first chunk of a modified pcap file must reach the second record.
        self.lookahead_bytes = 2 * MAX_FRAME_BYTES if self._header_bytes == _MODIFIED_HEADER_BYTES else 0

    @property
    def link_types(self) -> set[int]:
        """The link types declared so far."""
        return set() if self._link_type is None else {self._link_type}

    def parse_frames(self, data: ByteArray, offset: int, frames: RecordArray) -> tuple[int, int]:
        """Fill `frames` from `data[offset:]`. Return the offset of the first unparsed byte, and the frame count.

        A corrupt record raises `InvalidDataError`, but only after the frames before it have been returned.
        """
        if self._link_type is None:
            return self._parse_file_header(data), 0
        offset, frame_count, is_corrupt = _parse_records(
            data, offset, frames, self._byte_order == ">", self._has_nanoseconds, self._header_bytes, self._link_type
        )
        if is_corrupt and not frame_count:
            raise InvalidDataError(f"a record's captured length exceeds {MAX_FRAME_BYTES:,} bytes")
        return offset, frame_count

    def _parse_file_header(self, data: ByteArray) -> int:
        """Return the number of bytes consumed, which is 0 if the header is incomplete."""
        if len(data) < FILE_HEADER_BYTES:
            return 0
        if self._header_bytes == _MODIFIED_HEADER_BYTES:
            self._header_bytes = _detect_modified_header_bytes(data, self._byte_order)
        # The high 16 bits of the field describe the frame check sequence.
        self._link_type = struct.unpack_from(f"{self._byte_order}I", data.data, _LINK_TYPE_OFFSET)[0] & 0xFFFF
        return FILE_HEADER_BYTES
