"""Runs the console as a supervised subprocess, so that it does not contend with the SOC's loop for the GIL."""

import errno
import ipaddress
import logging
import os
import socket
import ssl
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from common.errors import ConfigError
from server.auth.principal import get_local_principal
from server.console.defaults import DEFAULT_CONSOLE_PORT
from server.operations.accounts import AccountOperations
from server.operations.context import SocStores
from server.store.accounts import INITIAL_USERNAME

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class ListenConfig:
    host: str = "127.0.0.1"
    port: int | None = None  # None: DEFAULT_CONSOLE_PORT if it is free, and otherwise an ephemeral port
    certificate_path: Path | None = None
    key_path: Path | None = None  # None if the key is in `certificate_path`

    def create_tls_context(self) -> ssl.SSLContext | None:
        if not self.certificate_path:
            if self.key_path or not is_loopback(self.host):
                raise ConfigError(f"the console needs TLS on {self.host}: pass --tls-cert FILE and --tls-key FILE")
            return None
        for path in filter(None, (self.certificate_path, self.key_path)):
            path.open().close()  # OpenSSL's error would not name the unreadable file
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.certificate_path, self.key_path, password="")
        except ssl.SSLError:
            raise ConfigError(
                f"{self.certificate_path} and {self.key_path or 'the key in it'}: "
                "not a PEM certificate with its own key, free of a passphrase"
            ) from None
        return context

    def create_listener(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        port = DEFAULT_CONSOLE_PORT if self.port is None else self.port
        try:
            return socket.create_server((self.host, port), family=family)
        except OSError as error:
            if self.port is not None or error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"the console cannot listen: {error.strerror}; pass another --host or --port"
                ) from None
        log.warning("port %d is in use, so the console listens on another; set one with --port", DEFAULT_CONSOLE_PORT)
        return socket.create_server((self.host, 0), family=family)

    def format_url(self, port: int) -> str:
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        return f"{'https' if self.certificate_path else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def run_console(state_directory: Path, listen_config: ListenConfig) -> Iterator[str]:
    """Yield the console's URL. Connections wait in the listener's backlog until the subprocess is ready."""
    stop_event = threading.Event()
    with listen_config.create_listener() as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets it creates
        url = listen_config.format_url(listener.getsockname()[1])
        _prepare_first_login(state_directory, url)
        tls_paths = filter(None, (listen_config.certificate_path, listen_config.key_path))
        arguments = (os.getpid(), listener.fileno(), state_directory, *tls_paths)
        command = [sys.executable, "-P", "-m", "server.console", *map(str, arguments)]
        thread = threading.Thread(
            target=_supervise_subprocess, args=(command, listener, stop_event), name="console", daemon=True
        )
        thread.start()
        try:
            yield url
        finally:
            stop_event.set()
            thread.join()


def _supervise_subprocess(command: list[str], listener: socket.socket, stop_event: threading.Event) -> None:
    """Run `command`, and restart it whenever it exits, until `stop_event` is set."""
    while not stop_event.is_set():
        try:
            # A separate process group keeps a terminal's SIGINT from reaching the subprocess.
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()], process_group=0)
        except OSError as error:
            log.error("the console cannot start: %s", error.strerror)
        else:
            while process.poll() is None and not stop_event.wait(POLL_INTERVAL_SECONDS):
                pass
            process.kill()  # safe, because the console commits every change before it responds
            process.wait()
        if not stop_event.wait(POLL_INTERVAL_SECONDS):
            log.error("the console has exited; restarting it")


def _prepare_first_login(state_directory: Path, url: str) -> None:
    """Add the initial user if there is none, and log how to log in."""
    with SocStores(state_directory) as stores:
        accounts = AccountOperations(stores, get_local_principal())
        password = accounts.add_initial_user()
        log.info("the console is at %s", url)
        if password_path := accounts.get_initial_password_path():
            # The password goes only to a terminal, because other users may be able to read a log.
            password_text = f" {password}, which is also" if password and sys.stderr.isatty() else ""
            log.info("log in as %s, with the password%s in %s", INITIAL_USERNAME, password_text, password_path)
