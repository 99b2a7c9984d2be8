"""Protocol clients with configurable rate and source address, shared by attack and benign scenarios."""

import asyncio
import os
import re
import socket
import ssl
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache

from lab import services
from lab.testbed import Actor, Testbed

TIMEOUT_SECONDS = 10


async def generate_ticks(
    testbed: Testbed, period: float, *, jitter: float = 0, stagger: bool = False
) -> AsyncIterator[int]:
    """Yield an index every `period` seconds, varied by the fraction `jitter`, for twice the capture's duration.

    `stagger` delays the first tick by a random part of `period`.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + (testbed.rng.uniform(0, period) if stagger else 0)
    for tick in range(int(2 * testbed.duration_seconds / period) + 1):
        await asyncio.sleep(deadline - clock())
        yield tick
        deadline = max(deadline + period * testbed.rng.uniform(1 - jitter, 1 + jitter), clock() - 0.05)


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def request(self, request: bytes, until: bytes | int) -> bytes:
        """Send `request`, then read the response. `until` is a separator or a byte count."""
        self.writer.write(request)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return await (self.reader.readexactly(until) if isinstance(until, int) else self.reader.readuntil(until))

    async def request_http(self, path: str, *, headers: str = "", body: int = 0, keep_alive: bool = True) -> None:
        method, length = ("POST", f"Content-Length: {body}\r\n") if body else ("GET", "")
        connection = "keep-alive" if keep_alive else "close"
        request = f"{method} {path} HTTP/1.1\r\nHost: lab.test\r\nConnection: {connection}\r\n{headers}{length}\r\n"
        response_headers = await self.request(request.encode() + b"x" * body, b"\r\n\r\n")
        await self.reader.readexactly(int(re.findall(rb"Content-Length: (\d+)", response_headers)[0]))

    async def read_modbus_registers(self, register_count: int) -> None:
        await self.request(struct.pack("!HHHBBHH", 1, 0, 6, 1, 3, 0, register_count), 9 + 2 * register_count)

    async def exchange(self, request_size: int, response_size: int) -> None:
        """Send `request_size` bytes to `emulators.start_rpc_server` and receive `response_size` bytes."""
        await self.request(struct.pack("!HH", request_size, response_size).ljust(request_size, b"\0"), response_size)

    async def mqtt_connect(self, *credentials: str) -> None:
        """Send CONNECT, anonymously if `credentials` is empty. The broker assigns the client identifier."""
        flags = b"\xc2" if credentials else b"\x02"
        fields = b"".join(map(_encode_mqtt_string, ("", *credentials)))
        await self.request(
            _encode_mqtt_packet(0x10, _encode_mqtt_string("MQTT") + b"\x04" + flags + b"\x01\x00" + fields), 4
        )

    async def mqtt_publish(self, size: int, *, acknowledged: bool) -> None:
        packet_type, identifier, response_size = (0x32, b"\x00\x01", 4) if acknowledged else (0x30, b"", 0)
        await self.request(
            _encode_mqtt_packet(packet_type, _encode_mqtt_string("site/sensor") + identifier + bytes(size)),
            response_size,
        )
        await self.writer.drain()

    async def mqtt_ping(self) -> None:
        await self.request(_encode_mqtt_packet(0xC0, b""), 2)

    def mqtt_disconnect(self) -> None:
        self.writer.write(_encode_mqtt_packet(0xE0, b""))

    async def telnet_login(self, user: str, password: str, expected_response: bytes) -> None:
        await self.request(b"", b"login: ")
        await self.request(f"{user}\r\n".encode(), b"Password: ")
        await self.request(f"{password}\r\n".encode(), expected_response)

    def reset_on_close(self) -> None:
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


ConnectionHandler = Callable[[Connection], Actor]


async def run_connection(
    server: str,
    port: int,
    handler: ConnectionHandler,
    *,
    source: str | None = None,
    tls: bool = False,
    timeout_seconds: float = TIMEOUT_SECONDS,
) -> None:
    """Connect, run `handler` and close. Connection errors and timeouts are expected traffic, and are suppressed."""
    with suppress(OSError, EOFError):
        async with asyncio.timeout(timeout_seconds):
            reader, writer = await asyncio.open_connection(
                server,
                port,
                local_addr=(source, 0) if source else None,
                ssl=_create_unverified_tls_context() if tls else None,
            )
        with closing(writer):
            await handler(Connection(reader, writer))


def create_udp_socket(testbed: Testbed, source: str, port: int = 0) -> socket.socket:
    udp_socket = socket.socket(testbed.family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    udp_socket.bind((source, port))
    return udp_socket


def send_datagram(udp_socket: socket.socket, payload: bytes, server: str, port: int) -> None:
    with suppress(BlockingIOError):
        udp_socket.sendto(payload, (server, port))


async def query_udp(udp_socket: socket.socket, payload: bytes, server: str, port: int) -> None:
    """Send `payload` and wait 1 s for a response, with one retry."""
    for _ in range(2):
        send_datagram(udp_socket, payload, server, port)
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.get_running_loop().sock_recv(udp_socket, 1 << 16)
            return


def build_dns_query(testbed: Testbed) -> bytes:
    labels = (
        testbed.rng.randbytes(testbed.rng.log_uniform_int(2, 20)).hex(),
        testbed.rng.choose("test", "test", "test", "invalid"),
    )
    name = b"".join(bytes([len(label)]) + label.encode() for label in labels)
    header = struct.pack("!HHH6x", testbed.rng.getrandbits(16), 0x0100, 1)
    return header + name + struct.pack("!xHH", testbed.rng.choose(1, 1, 28), 1)


def build_browser_headers(testbed: Testbed) -> str:
    """Return a header whose length ranges from a script's to that of a browser with cookies."""
    return f"User-Agent: {'x' * testbed.rng.log_uniform_int(8, 700)}\r\n"


def configure_ssh_client(testbed: Testbed, password: str, prompt_count: int = 1) -> list[str]:
    """Return ssh and scp options that log in to the lab account with `password` and ignore the user's config."""
    askpass = services.write_file("askpass", "#!/bin/sh", f"echo {password}")
    askpass.chmod(0o700)
    os.environ.update(SSH_ASKPASS=str(askpass), SSH_ASKPASS_REQUIRE="force")
    exchange = testbed.rng.choose("curve25519-sha256", "ecdh-sha2-nistp256", "diffie-hellman-group14-sha256")
    cipher = testbed.rng.choose("chacha20-poly1305@openssh.com", "aes128-ctr")
    config = services.write_file(
        "ssh.conf",
        f"User {services.USER}",
        f"KexAlgorithms ^{exchange}",
        f"Ciphers ^{cipher}",
        "PubkeyAuthentication no",
        f"NumberOfPasswordPrompts {prompt_count}",
        "StrictHostKeyChecking no",
        "UserKnownHostsFile /dev/null",
    )
    return ["-F", str(config)]


def _encode_mqtt_string(text: str) -> bytes:
    return struct.pack("!H", len(text)) + text.encode()


def _encode_mqtt_packet(packet_type: int, body: bytes) -> bytes:
    high, low = divmod(len(body), 128)  # two length bytes hold up to 16 kB
    return bytes([packet_type, low | 128, high] if high else [packet_type, low]) + body


@cache
def _create_unverified_tls_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # the lab server's certificate is self-signed
    return context
