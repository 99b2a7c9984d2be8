"""The `ids-server init` command."""

from typing import Annotated

import typer

from server.commands._options import StateDirOption


def init(
    host: Annotated[
        str | None,
        typer.Option(help="The name or address by which gateways reach the broker.", show_default="this host's name"),
    ] = None,
    broker_port: Annotated[int, typer.Option(min=1, max=65535, help="The broker's TLS port.")] = 8883,
    state_dir: StateDirOption = None,
) -> None:
    """Set up a SOC for a network: its keys, its certificate authority and Mosquitto's configuration."""
    import socket

    from server.operations.enrollment import initialize_soc
    from server.store.soc import resolve_soc_directory

    state_directory, host = resolve_soc_directory(state_dir), host or socket.gethostname()
    config_path = initialize_soc(state_directory, host, broker_port)
    print(f"Made a SOC in {state_directory}. Gateways will connect to {host}, port {broker_port}.")
    print(f"Start the broker (mosquitto -c {config_path}) and `ids-server serve`, or their systemd units.")
