"""Live capture from a TPACKET_V3 ring, which the kernel fills one block at a time. See packet(7)."""

import fcntl
import mmap
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from agent.capture import bpf
from common.errors import NotFoundError, OperationFailedError
from common.jit.decorators import jit_kernel
from common.packets.decoder import PacketDecoder
from common.packets.records import FRAME_RECORD, SECOND_US, RecordArray

SNAP_LENGTH = 512  # bytes; only headers are decoded, and packet sizes come from the IP header
BLOCK_BYTES, BLOCK_COUNT = 128 << 10, 256
BLOCK_TIMEOUT_MS = 50  # the kernel passes a partly filled block to user space after this timeout
BLOCK_LATENCY_SECONDS = 3 * BLOCK_TIMEOUT_MS / 1000  # upper bound on the delay until a packet is readable
MAX_BATCH_FRAMES = 16384

# linux/if_packet.h
SOL_PACKET, ETH_P_ALL = 263, 3
PACKET_ADD_MEMBERSHIP, PACKET_RX_RING, PACKET_STATISTICS, PACKET_VERSION, PACKET_IGNORE_OUTGOING = 1, 5, 6, 10, 23
TPACKET_V3, PACKET_MR_PROMISC = 2, 1
TP_STATUS_KERNEL, TP_STATUS_USER = 0, 1
# Offsets in 32-bit words, into tpacket_block_desc and into tpacket3_hdr.
BLOCK_STATUS_WORD, BLOCK_NUM_PKTS_WORD, BLOCK_FIRST_PKT_WORD = 2, 3, 4
TP_NEXT_OFFSET_WORD, TP_SEC_WORD, TP_NSEC_WORD, TP_SNAPLEN_WORD, TP_LEN_WORD, TP_MAC_WORD = 0, 1, 2, 3, 4, 6

# netdevice(7)
SIOCGIFFLAGS, IFF_RUNNING = 0x8913, 0x40
IFREQ_FLAGS = struct.Struct("16sH22x")

# Hardware type (linux/if_arp.h) to link type. Other hardware is captured as raw IP, without its link header.
ARPHRD_LOOPBACK, DLT_RAW = 772, 12
LINK_TYPES_BY_HARDWARE_TYPE = {1: 1, ARPHRD_LOOPBACK: 1, 801: 105, 803: 127}

MISSING_CAPABILITY_MESSAGE = (
    "capturing on {} needs the CAP_NET_RAW capability: run as root, give the systemd unit "
    "AmbientCapabilities=CAP_NET_RAW, or start through `sudo setpriv --reuid=$USER --regid=$(id -g) "
    "--init-groups --inh-caps=+net_raw --ambient-caps=+net_raw`"
)


@jit_kernel
def _parse_frame_headers(
    ring_u32: NDArray[np.uint32], ring_u16: NDArray[np.uint16], offset: int, link_type: int, frames: RecordArray
) -> None:
    """Fill `frames` from consecutive tpacket3_hdr structures, the first of which is at byte `offset` of the ring."""
    for frame in frames:
        header = offset // 4
        frame.time = np.int64(ring_u32[header + TP_SEC_WORD]) * SECOND_US + ring_u32[header + TP_NSEC_WORD] // 1000
        frame.start = offset + ring_u16[2 * (header + TP_MAC_WORD)]
        frame.captured = ring_u32[header + TP_SNAPLEN_WORD]
        frame.length = ring_u32[header + TP_LEN_WORD]
        frame.link_type = link_type
        offset += ring_u32[header + TP_NEXT_OFFSET_WORD]


def _get_hardware_type(interface: str) -> int:
    """Return the ARPHRD_* number of `interface`."""
    interface_names = [name for _, name in socket.if_nameindex()]
    if interface not in interface_names:
        raise NotFoundError(f"there is no interface {interface!r}; this machine has {', '.join(interface_names)}")
    try:
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as probe_socket:
            probe_socket.bind((interface, 0))
            return probe_socket.getsockname()[3]
    except PermissionError:
        raise OperationFailedError(MISSING_CAPABILITY_MESSAGE.format(interface)) from None


class LiveCapture:
    """A context manager that captures on one interface, in promiscuous mode.

    Capture resumes by itself after the link goes down and up, or the interface is removed and created again.
    """

    def __init__(self, interface: str, capture_filter: str | None = None) -> None:
        self.interface = interface
        self._capture_filter = capture_filter
        self._decoder = PacketDecoder()
        self._frames = np.empty(MAX_BATCH_FRAMES, FRAME_RECORD)
        self._next_block_index = 0
        self._drop_count = 0

    def __enter__(self) -> Self:
        hardware_type = _get_hardware_type(self.interface)
        self._link_type = LINK_TYPES_BY_HARDWARE_TYPE.get(hardware_type, DLT_RAW)
        program = bpf.compile_filter(self._capture_filter, self.interface, self._link_type, SNAP_LENGTH)
        with ExitStack() as on_failure:
            # A socket with protocol 0 receives nothing until `_bind_socket`, so no packet bypasses the filter.
            socket_type = socket.SOCK_DGRAM if self._link_type == DLT_RAW else socket.SOCK_RAW
            self._socket = on_failure.enter_context(socket.socket(socket.AF_PACKET, socket_type, 0))
            bpf.attach_filter(program, self._socket)
            if hardware_type == ARPHRD_LOOPBACK:  # delivers each packet twice, as outgoing and as incoming
                self._socket.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
            self._map_ring()
            self._warm_up_jit()
            self._bind_socket()
            on_failure.pop_all()
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        return self

    def __exit__(self, *_: object) -> None:
        self._update_drop_count()
        # The mapping holds a reference to the socket, and is unmapped when its last view is deleted.
        del self._ring, self._ring_u32, self._ring_u16
        self._socket.close()

    def read(self, timeout: float) -> RecordArray:
        """Return the available PACKET_RECORDs, valid until the next call. If none, wait up to `timeout` seconds."""
        if not self._is_next_block_ready():
            self._wait_for_block(timeout)
        consumed_blocks: list[NDArray[np.uint32]] = []
        frame_count = 0
        while self._is_next_block_ready() and len(consumed_blocks) < BLOCK_COUNT:
            block_offset = self._next_block_index * BLOCK_BYTES
            block = self._ring_u32[block_offset // 4 :]
            end_index = frame_count + int(block[BLOCK_NUM_PKTS_WORD])
            if end_index > MAX_BATCH_FRAMES:
                break
            self._parse_frames(block_offset + int(block[BLOCK_FIRST_PKT_WORD]), self._frames[frame_count:end_index])
            consumed_blocks.append(block)
            frame_count = end_index
            self._next_block_index = (self._next_block_index + 1) % BLOCK_COUNT
        packets = self._decoder.decode_frames(self._ring, self._frames[:frame_count])
        for block in consumed_blocks:  # only after decoding, since the kernel overwrites a released block
            block[BLOCK_STATUS_WORD] = TP_STATUS_KERNEL
        return packets

    def drain(self) -> Iterator[RecordArray]:
        """Stop capturing, and yield the packets that remain in the ring."""
        drop_all_program = bpf.compile_filter(None, self.interface, self._link_type, snap_length=0)
        bpf.attach_filter(drop_all_program, self._socket)
        time.sleep(BLOCK_LATENCY_SECONDS)
        while self._is_next_block_ready():
            yield self.read(0)

    @property
    def watermark(self) -> int:
        """The time (µs since 1970) before which every packet has been read, or 0 while a block is unread.

        After an empty `read`, the flow meter can safely advance to this time.
        """
        return 0 if self._is_next_block_ready() else int((time.time() - BLOCK_LATENCY_SECONDS) * SECOND_US)

    @property
    def counters(self) -> dict[str, int]:
        return self._decoder.counters

    @property
    def dropped_packet_count(self) -> int:
        """The number of packets that the kernel has dropped because the ring was full."""
        self._update_drop_count()
        return self._drop_count

    def is_link_up(self) -> bool:
        """Return False if the interface is administratively down, has no carrier, or has been removed."""
        try:
            reply = fcntl.ioctl(self._socket, SIOCGIFFLAGS, IFREQ_FLAGS.pack(self.interface.encode(), 0))
        except OSError:
            return False
        return bool(IFREQ_FLAGS.unpack(reply)[1] & IFF_RUNNING)

    def _map_ring(self) -> None:
        self._socket.setsockopt(SOL_PACKET, PACKET_VERSION, TPACKET_V3)
        tpacket_req3 = struct.pack("7I", BLOCK_BYTES, BLOCK_COUNT, BLOCK_BYTES, BLOCK_COUNT, BLOCK_TIMEOUT_MS, 0, 0)
        self._socket.setsockopt(SOL_PACKET, PACKET_RX_RING, tpacket_req3)
        self._ring = np.frombuffer(mmap.mmap(self._socket.fileno(), BLOCK_BYTES * BLOCK_COUNT), np.uint8)
        self._ring_u32, self._ring_u16 = self._ring.view(np.uint32), self._ring.view(np.uint16)

    def _warm_up_jit(self) -> None:
        """Load the compiled functions before binding, so that the ring does not overflow in the meantime."""
        self._parse_frames(0, self._frames[:0])
        self._decoder.decode_frames(self._ring, self._frames[:0])

    def _bind_socket(self) -> None:
        self._socket.bind((self.interface, ETH_P_ALL))
        packet_mreq = struct.pack("iHH8x", socket.if_nametoindex(self.interface), PACKET_MR_PROMISC, 0)
        self._socket.setsockopt(SOL_PACKET, PACKET_ADD_MEMBERSHIP, packet_mreq)

    def _parse_frames(self, offset: int, frames: RecordArray) -> None:
        _parse_frame_headers(self._ring_u32, self._ring_u16, offset, self._link_type, frames)

    def _is_next_block_ready(self) -> bool:
        return bool(self._ring_u32[self._next_block_index * BLOCK_BYTES // 4 + BLOCK_STATUS_WORD] & TP_STATUS_USER)

    def _wait_for_block(self, timeout_seconds: float) -> None:
        if any(events & select.POLLERR for _, events in self._poller.poll(timeout_seconds * 1000)):
            # The link went down. Reading SO_ERROR clears the error, and the kernel resumes when the link is up.
            self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if not self._socket.getsockname()[0]:  # the interface was removed, as when a tunnel restarts
            with suppress(OSError):
                self._bind_socket()

    def _update_drop_count(self) -> None:
        if self._socket.fileno() >= 0:
            tpacket_stats_v3 = self._socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 12)  # also resets the counters
            self._drop_count += struct.unpack("3I", tpacket_stats_v3)[1]
