"""Minimal emulators of field devices, and of applications for which Debian has no lightweight daemon."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from ipaddress import ip_address

from lab.services import PASSWORD, USER
from lab.testbed import Testbed

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

TELNET_OPTIONS = bytes.fromhex("fffd01 fffd1f fffb01 fffb03")  # do echo, do window size, will echo, will skip go-ahead


async def start_tcp_server(testbed: Testbed, port: int, handle: Handler) -> None:
    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            await handle(reader, writer)

    with testbed.server_side.use_namespace():
        listener = socket.create_server(("", port), family=testbed.family)
    await asyncio.start_server(handle_connection, sock=listener, backlog=512)


async def start_modbus_server(testbed: Testbed, port: int) -> None:
    """Emulate a controller that responds to "read holding registers" at the end of its scan cycle."""
    scan_cycle_seconds = testbed.rng.choose(0, 0.002, 0.02)

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            transaction, unit, register_count = struct.unpack("!H4xB3xH", await reader.readexactly(12))
            await asyncio.sleep(testbed.rng.uniform(0, scan_cycle_seconds))
            size = 2 * register_count
            writer.write(struct.pack("!HHHBBB", transaction, 0, 3 + size, unit, 3, size) + bytes(size))

    await start_tcp_server(testbed, port, respond)


async def start_telnet_server(testbed: Testbed, port: int) -> None:
    """Emulate the login prompt of a camera or a router."""
    max_attempts, failure_delay_seconds, echo = (
        testbed.rng.choose(1, 3, 3, 5),
        testbed.rng.choose(0.05, 1, 3, 3, 3),
        testbed.rng.bernoulli(0.7),
    )

    async def log_in(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(TELNET_OPTIONS)
        await asyncio.sleep(0.05)
        for _ in range(max_attempts):
            writer.write(b"\r\ndevice login: ")
            user = await reader.readuntil(b"\r")
            if echo:
                writer.write(USER.encode() + b"\r\n")
            writer.write(b"Password: ")
            password = await reader.readuntil(b"\r")
            if USER.encode() in user and PASSWORD.encode() in password:
                testbed.log("telnet: accepted")
                writer.write(b"\r\n$ ")
                while await reader.read(1024):
                    writer.write(bytes(testbed.rng.log_uniform_int(20, 3000)) + b"\r\n$ ")
                return
            testbed.log("telnet: rejected")
            await asyncio.sleep(failure_delay_seconds)
            writer.write(b"\r\nLogin incorrect")

    await start_tcp_server(testbed, port, log_in)


async def start_rpc_server(testbed: Testbed, port: int) -> None:
    """Emulate a generic binary protocol: each request starts with its own size and the response size."""
    max_delay_seconds = testbed.rng.choose(0, 0.001, 0.01)

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            request_size, response_size = struct.unpack("!HH", await reader.readexactly(4))
            await reader.readexactly(request_size - 4)
            await asyncio.sleep(testbed.rng.uniform(0, max_delay_seconds))
            writer.write(bytes(response_size))

    await start_tcp_server(testbed, port, respond)


async def start_discard_server(testbed: Testbed, port: int, banner: bytes = b"") -> None:
    async def discard_input(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(banner)
        while await reader.read(1 << 16):
            pass

    await start_tcp_server(testbed, port, discard_input)


def start_udp_responder(testbed: Testbed, address: str, port: int, sizes: Callable[[], list[int]] = list) -> None:
    """Respond to each datagram with one datagram for each size that `sizes` returns; by default, with none."""
    udp_socket = _bind_udp_socket(testbed, address, port)
    _register_responder(udp_socket, udp_socket, sizes)


def start_discovery_responder(testbed: Testbed, address: str, group: str, port: int, sizes: list[int]) -> None:
    """Respond from `address` to datagrams sent to it or to `group`, an IPv4 multicast or broadcast address."""
    unicast_socket, group_socket = _bind_udp_socket(testbed, address, port), _bind_udp_socket(testbed, group, port)
    if ip_address(group).is_multicast:
        membership = socket.inet_aton(group) + socket.inet_aton(address)
        group_socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
    for udp_socket in unicast_socket, group_socket:
        _register_responder(udp_socket, unicast_socket, lambda: sizes)


def _bind_udp_socket(testbed: Testbed, address: str, port: int) -> socket.socket:
    with testbed.server_side.use_namespace():
        udp_socket = socket.socket(testbed.family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    udp_socket.bind((address, port))
    return udp_socket


def _register_responder(listener: socket.socket, reply_socket: socket.socket, sizes: Callable[[], list[int]]) -> None:
    def respond() -> None:
        with suppress(OSError):
            _, sender = listener.recvfrom(1)
            for size in sizes():
                reply_socket.sendto(bytes(size), sender)

    asyncio.get_running_loop().add_reader(listener, respond)
