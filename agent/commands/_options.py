"""The options that select a gateway's settings and state directory, shared by the commands."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFileOption = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="The gateway's YAML settings.")
]
StateDirOption = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        metavar="DIR",
        help="The gateway's state directory.",
        show_default="/var/lib/fedids-agent if it exists, else ~/.local/state/fedids/agent",
    ),
]
