"""The `ids-server serve` command."""

from pathlib import Path
from typing import Annotated

import typer

from server.commands._options import StateDirOption
from server.console.defaults import DEFAULT_CONSOLE_PORT


def serve(
    state_dir: StateDirOption = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Release this model to the fleet.", show_default="at first, the default one"),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=65535, help="The console's port.", show_default=str(DEFAULT_CONSOLE_PORT)),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where the console listens. Any but loopback needs TLS.")
    ] = "127.0.0.1",
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="The console's certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's key.")] = None,
    metrics: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The Prometheus endpoint's address, or `off`.")
    ] = "127.0.0.1:9470",
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", envvar="FEDIDS_WEBHOOK", help="POST each incident to this URL.")
    ] = None,
    eve_log: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The fleet's EVE log.",
            show_default="eve.json in systemd's LogsDirectory, or else in the state directory",
        ),
    ] = None,
) -> None:
    """Run the SOC and its console. In an empty state directory it generates its keys first."""
    from common.runtime.logging import configure_logging
    from common.runtime.process import ShutdownFlag

    shutdown_flag = ShutdownFlag()
    configure_logging()

    from server.console.supervisor import ListenConfig
    from server.service import SocOutputs, run_soc
    from server.sinks.webhook import WebhookSink
    from server.store.soc import resolve_soc_directory

    outputs = SocOutputs(
        ListenConfig(host, port, tls_cert, tls_key), metrics, WebhookSink(webhook) if webhook else None, eve_log
    )
    run_soc(resolve_soc_directory(state_dir), model, outputs, shutdown_flag)
