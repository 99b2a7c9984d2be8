"""The `ids-agent flows` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer


def flows(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A capture (- for stdin), flow table, label file or directory.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The output file: CSV, unless it ends in .csv.gz or .parquet."
        ),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add this model's prediction and confidence to each row.")
    ] = None,
    dialect: Annotated[
        Literal["fedids", "corrected", "pypi"] | None,
        typer.Option(
            case_sensitive=False,
            help="Use the headers and units, but not the definitions, of the corrected CICFlowMeter or of PyPI's.",
        ),
    ] = None,
) -> None:
    """Write one row of features for each flow, as CSV on standard output unless a file is named."""
    from agent.offline.flow_export import export_flows

    with suppress(BrokenPipeError):  # the reader, such as `head`, closed the pipe
        export_flows(source, output, model, dialect)
