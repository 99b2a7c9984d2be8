"""Compiles pcap-filter(7) expressions to classic BPF programs, and attaches them to packet sockets."""

import ctypes
import re
import socket
import struct
from typing import Any

from common.errors import ConfigError, OperationFailedError

SO_ATTACH_FILTER = 26
DLT_EN10MB = 1
BPF_INSTRUCTION = struct.Struct("HBBI")  # struct sock_filter
BPF_RET_K = 0x06  # BPF_RET | BPF_K: accept the first k bytes of the packet
# tcpdump's value unless it is given -f, whatever the interface's address: `ip broadcast` is 255.255.255.255 or 0.0.0.0.
# A real netmask would also match unicast addresses of other mirrored subnets, since libpcap tests only the host bits.
NETMASK = 0


def compile_filter(expression: str | None, interface: str, link_type: int, snap_length: int) -> bytes:
    """Return a program that accepts `snap_length` bytes of each matching packet. `link_type` is a DLT number."""
    if not expression:
        return BPF_INSTRUCTION.pack(BPF_RET_K, 0, 0, snap_length)
    try:
        from scapy.libs import winpcapy as libpcap
    except OSError:
        raise OperationFailedError("a capture filter needs libpcap: install it (on Debian, libpcap0.8)") from None

    handle = _open_pcap_handle(libpcap, expression, interface, link_type, snap_length)
    program = libpcap.bpf_program()
    try:
        if libpcap.pcap_compile(handle, ctypes.byref(program), expression.encode(), 1, NETMASK):
            raise ConfigError(f"capture filter {expression!r}: {libpcap.pcap_geterr(handle).decode()}")
        return ctypes.string_at(program.bf_insns, program.bf_len * BPF_INSTRUCTION.size)
    finally:
        libpcap.pcap_freecode(ctypes.byref(program))
        libpcap.pcap_close(handle)


def _open_pcap_handle(libpcap: Any, expression: str, interface: str, link_type: int, snap_length: int) -> Any:
    """Return a pcap handle for compiling `expression`, a live one if possible.

    Only with a live handle does libpcap use the kernel's metadata, such as the VLAN tag that is stripped from a frame.
    An interface that is down cannot be opened, so the fallback is loopback, which also has the Ethernet link type.
    """
    error_buffer = ctypes.create_string_buffer(libpcap.PCAP_ERRBUF_SIZE)
    for name in interface, "lo":
        if handle := libpcap.pcap_open_live(name.encode(), snap_length, 0, 0, error_buffer):
            if libpcap.pcap_datalink(handle) == link_type:
                return handle
            libpcap.pcap_close(handle)
    if link_type == DLT_EN10MB and re.search(r"\bvlan\b", expression):
        raise ConfigError(f"capture filter {expression!r}: vlan needs {interface} or lo to be up")
    return libpcap.pcap_open_dead(link_type, snap_length)


def attach_filter(program: bytes, packet_socket: socket.socket) -> None:
    """Attach `program` to `packet_socket`, replacing any earlier filter."""
    program_buffer = ctypes.create_string_buffer(program)
    sock_fprog = struct.pack("HP", len(program) // BPF_INSTRUCTION.size, ctypes.addressof(program_buffer))
    try:
        packet_socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, sock_fprog)
    except OSError as error:
        raise ConfigError(f"the kernel rejected the capture filter ({error.strerror}): use a shorter filter") from None
