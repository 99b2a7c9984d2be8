"""Reads a capture file or pipe as batches of packets. The format is detected from the content, not the file name."""

import fcntl
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

import numpy as np

from common.capture import pcap, pcapng
from common.errors import InvalidDataError
from common.packets.decoder import PacketDecoder
from common.packets.link_layer import SUPPORTED_LINK_TYPES
from common.packets.records import FRAME_RECORD, PACKET_RECORD, ByteArray, RecordArray

CHUNK_BYTES = 1 << 19  # small enough to stay in the CPU cache while it is read, parsed and decoded
_MAX_FRAMES_PER_BATCH = 8192
_NOMINAL_PACKET_BYTES = 100  # a batch from a regular file accumulates as many packets as a chunk holds at this size
_EMPTY_BATCH = np.empty(0, PACKET_RECORD)
_MAGIC_BYTES = 4
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_ERRORS = (gzip.BadGzipFile, zlib.error)

CaptureParser = pcap.PcapParser | pcapng.PcapngParser


def _open_decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    # A pipe may have delivered only one byte. That suffices, because no capture format starts with 0x1F.
    prefix = file.peek(2)[:2]
    return gzip.GzipFile(fileobj=file) if prefix and _GZIP_MAGIC.startswith(prefix) else file


def _create_parser(magic: bytes) -> CaptureParser | None:
    if magic in pcap.FORMATS_BY_MAGIC:
        return pcap.PcapParser(magic)
    return pcapng.PcapngParser() if magic == pcapng.MAGIC else None


def is_capture_file(path: Path | str) -> bool:
    """Return whether `path` starts with a capture's magic number. A pipe is assumed to, since reading consumes it."""
    if str(path) == "-" or Path(path).is_fifo():
        return True
    with Path(path).open("rb") as file:
        try:
            return _create_parser(_open_decompressed(file).read(_MAGIC_BYTES)) is not None
        except (EOFError, *_GZIP_ERRORS):
            return False


class CaptureReader:
    """A single-use iterable of packet batches. Each batch is valid until the next one is requested.

    A truncated file ends the iteration and adds to `warnings`. Corruption after the first packet also ends it without
    an exception, so that the earlier packets are not lost: output the results, then call `raise_for_error`.
    """

    def __init__(
        self, path: Path | str, on_progress: Callable[[int], None] | None = None, chunk_bytes: int = CHUNK_BYTES
    ) -> None:
        """`path` is "-" for standard input. `on_progress` receives the file offset after each batch (0 for a pipe)."""
        self._path = None if str(path) == "-" else Path(path)
        self.name = str(self._path or "standard input")
        self.is_file = self._path is not None and self._path.is_file()
        self.warnings: list[str] = []
        self._on_progress = on_progress
        self._chunk_bytes = chunk_bytes
        self._decoder = PacketDecoder()
        self._read_error: str | None = None

    @property
    def counters(self) -> dict[str, int]:
        """The number of frames that were "metered", and the number skipped for each reason."""
        return self._decoder.counters

    @property
    def _frame_count(self) -> int:
        return sum(self.counters.values())

    def raise_for_error(self) -> None:
        """Raise `InvalidDataError` if corrupt data ended the iteration."""
        if self._read_error:
            raise InvalidDataError(self._read_error)

    def __iter__(self) -> Iterator[RecordArray]:
        with ExitStack() as stack:
            file = stack.enter_context(self._path.open("rb")) if self._path else sys.stdin.buffer
            with suppress(OSError):  # the default pipe capacity of 64 KiB would limit the batch size
                fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, 2 * CHUNK_BYTES)
            stream = _open_decompressed(cast(io.BufferedReader, file))
            magic, parser = self._detect_format(stream)
            packets = _EMPTY_BATCH
            try:
                for buffer, frames in self._read_frames(stream, magic, parser):
                    packets = self._decoder.decode_frames(buffer, frames, retained_count=len(packets))
                    if self.is_file and len(packets) < self._chunk_bytes // _NOMINAL_PACKET_BYTES:
                        continue
                    yield packets
                    packets = _EMPTY_BATCH
                    if self._on_progress:
                        self._on_progress(file.tell() if self.is_file else 0)
            except EOFError:
                if not parser.link_types:
                    raise InvalidDataError(f"{self.name}: the capture is truncated within its header") from None
                self.warnings.append(f"{self.name} is truncated; its {self._frame_count:,} complete packets were read")
            except (InvalidDataError, *_GZIP_ERRORS) as error:
                self._read_error = (
                    f"{self.name} is corrupt after packet {self._frame_count:,}, and the rest is unread: {error}"
                )
            if len(packets):
                yield packets
            self._check_link_types(parser)
            if not self._frame_count:
                self.raise_for_error()

    def _detect_format(self, stream: io.BufferedIOBase) -> tuple[bytes, CaptureParser]:
        """Consume the magic number, and return it with the parser for its format."""
        try:
            magic = stream.read(_MAGIC_BYTES)
        except (EOFError, *_GZIP_ERRORS) as error:
            raise InvalidDataError(f"{self.name}: corrupt gzip data: {error}") from None
        if not magic:
            raise InvalidDataError(f"{self.name} is empty")
        parser = _create_parser(magic)
        if parser is None:
            raise InvalidDataError(f"{self.name} is not a capture: expected pcap or pcapng, plain or gzipped")
        return magic, parser

    def _read_frames(
        self, stream: io.BufferedIOBase, magic: bytes, parser: CaptureParser
    ) -> Iterator[tuple[ByteArray, RecordArray]]:
        """Yield each buffer with the frames in it. Raise `EOFError` if `stream` ends within a record."""
        buffer = np.empty(pcapng.MAX_BLOCK_BYTES + self._chunk_bytes, np.uint8)  # untouched pages are not resident
        frames = np.empty(_MAX_FRAMES_PER_BATCH, FRAME_RECORD)
        buffer[: len(magic)] = list(magic)
        pending_bytes = len(magic)  # unparsed, at the start of `buffer`
        read_bytes = stream.readinto(buffer[pending_bytes : pending_bytes + max(1, parser.lookahead_bytes)].data)
        while read_bytes:
            data, offset = buffer[: pending_bytes + read_bytes], 0
            while True:
                previous_offset = offset
                offset, frame_count = parser.parse_frames(data, offset, frames)
                if frame_count:
                    yield data, frames[:frame_count]
                elif offset == previous_offset:
                    break
                elif isinstance(parser, pcap.PcapParser) and not parser.link_types <= SUPPORTED_LINK_TYPES:
                    return  # a pcap file has a single link type, so no frame can be decoded
            pending_bytes = len(data) - offset
            if offset:
                buffer[:pending_bytes] = data[offset:]
            read_bytes = stream.readinto1(buffer[pending_bytes : pending_bytes + self._chunk_bytes].data)
        if pending_bytes:
            raise EOFError

    def _check_link_types(self, parser: CaptureParser) -> None:
        """Report unsupported link types: as a warning if any packet was decoded, and otherwise as an error."""
        skipped_count = self.counters["unsupported link type"]
        unsupported_types = parser.link_types - SUPPORTED_LINK_TYPES
        if not skipped_count and not (unsupported_types and unsupported_types == parser.link_types):
            return
        reported_types = sorted(unsupported_types or parser.link_types)
        message = f"{self.name}: unsupported link type {', '.join(map(str, reported_types))}"
        if not self.counters["metered"]:
            raise InvalidDataError(message)
        self.warnings.append(f"{message}; its {skipped_count:,} packets were skipped")
