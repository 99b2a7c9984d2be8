"""The `ids-agent start` command."""

from typing import Annotated

import typer

from agent.commands._options import ConfigFileOption, StateDirOption


def start(
    config: ConfigFileOption = None,
    interface: Annotated[
        str | None,
        typer.Option(
            "--interface", "-i", help="The interface to capture from.", show_default="that of the default route"
        ),
    ] = None,
    capture_filter: Annotated[
        str | None, typer.Option("--filter", metavar="BPF", help="A capture filter, as in tcpdump.")
    ] = None,
    state_dir: StateDirOption = None,
) -> None:
    """Run the gateway: detect, print EVE lines and, once enrolled, train with the fleet."""
    from common.runtime.logging import configure_logging
    from common.runtime.process import ShutdownFlag

    shutdown_flag = ShutdownFlag()  # before the slow imports, so that an early signal also exits cleanly
    configure_logging()

    from agent.config import load_config
    from agent.service import run_gateway

    run_gateway(load_config(config, interface=interface, filter=capture_filter, state_dir=state_dir), shutdown_flag)
