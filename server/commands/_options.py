"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

StateDirOption = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        metavar="DIR",
        help="The SOC's state directory.",
        show_default="/var/lib/fedids-server if it exists, else ~/.local/state/fedids/server",
    ),
]
