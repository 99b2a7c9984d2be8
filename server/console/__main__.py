"""The console subprocess. Its arguments are PARENT_PID LISTENER_FD STATE_DIRECTORY [CERTIFICATE [KEY]]."""

import socket
import sys
from pathlib import Path

from common.runtime.logging import configure_logging
from common.runtime.process import set_parent_death_signal


def main(
    parent_pid: str, listener_fd: str, state_directory: str, certificate_path: str = "", key_path: str = ""
) -> None:
    set_parent_death_signal(int(parent_pid))
    configure_logging()

    from server.console.app import build_server
    from server.console.supervisor import ListenConfig

    listen_config = ListenConfig(
        certificate_path=Path(certificate_path) if certificate_path else None,
        key_path=Path(key_path) if key_path else None,
    )
    server = build_server(Path(state_directory), listen_config.create_tls_context())
    server.run([socket.socket(fileno=int(listener_fd))])


if __name__ == "__main__":
    main(*sys.argv[1:])
