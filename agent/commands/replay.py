"""The `ids-agent replay` command."""

from pathlib import Path
from typing import Annotated

import typer


def replay(
    captures: Annotated[list[Path], typer.Argument(help="pcap or pcapng files, gzipped or not; - is standard input.")],
    model: Annotated[Path | None, typer.Option(help="A model file, instead of the default model.")] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="NETWORK", help="An address or network whose flows raise no incident.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print EVE lines instead of a table.")] = False,
) -> None:
    """Detect attacks in capture files. Each file is analyzed independently."""
    from agent.offline.replay import replay_captures

    if not replay_captures(captures, model, allow or [], json):
        raise typer.Exit(1)
