"""Two network namespaces connected by a veth pair, with no external route.

The namespaces are anonymous, so the kernel deletes them when their last descriptor and process are gone.
"""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

SENDER_IP, GATEWAY_IP = "192.0.2.1", "192.0.2.2"
UNASSIGNED_IP = "192.0.2.3"  # the gateway sees packets to this address as it would on a mirror port

_CLONE_NEWNET = 0x40000000
_CURRENT_NAMESPACE_PATH = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check_libc_result(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), "network namespaces need root")


@contextmanager
def _restore_namespace_on_exit() -> Iterator[None]:
    with Path(_CURRENT_NAMESPACE_PATH).open("rb") as original_namespace:
        try:
            yield
        finally:
            _check_libc_result(_libc.setns(original_namespace.fileno(), _CLONE_NEWNET))


class Namespace:
    def __init__(self) -> None:
        with _restore_namespace_on_exit():
            _check_libc_result(_libc.unshare(_CLONE_NEWNET))
            self._descriptor = os.open(_CURRENT_NAMESPACE_PATH, os.O_RDONLY)
            Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")  # no IPv6 autoconfiguration traffic
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.run_commands("ip link set lo up")

    def close(self) -> None:
        os.close(self._descriptor)

    @contextmanager
    def enter_namespace(self) -> Iterator[None]:
        """Switch this thread to the namespace. Sockets and processes created in the block remain in it afterward."""
        with _restore_namespace_on_exit():
            _check_libc_result(_libc.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def run_commands(self, *commands: str) -> None:
        with self.enter_namespace():
            for command in commands:
                subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL, timeout=60)


class VethLink:
    """A veth pair between two namespaces. The interface is named eth0 in both."""

    def __init__(self, sender: Namespace, gateway: Namespace) -> None:
        self.sender, self.gateway = sender, gateway
        self.connect()

    def connect(self) -> None:
        self.sender.run_commands(f"ip link add eth0 type veth peer name eth0 netns {self.gateway.path}")
        for namespace, address in ((self.sender, SENDER_IP), (self.gateway, GATEWAY_IP)):
            namespace.run_commands(f"ip address add {address}/24 dev eth0", "ip link set eth0 up")
        self.sender.run_commands(f"ip neighbor add {UNASSIGNED_IP} lladdr 02:00:00:00:00:03 dev eth0")


@contextmanager
def create_isolated_link() -> Iterator[VethLink]:
    with closing(Namespace()) as sender, closing(Namespace()) as gateway:
        yield VethLink(sender, gateway)
