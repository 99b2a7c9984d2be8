"""`ids-server simulate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from common.cli.app import JsonOption


def simulate(
    experiment: Annotated[Path, typer.Argument(help="An experiment's YAML file.")],
    data: Annotated[Path, typer.Option(help="A labeled flow table, or a directory of them.")],
    epsilon: Annotated[str | None, typer.Option(help="A number, or `none` for no privacy, for every arm.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds, instead of the file's number.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The directory for tables and plots.", show_default="results/NAME"),
    ] = None,
    save_model: Annotated[Path | None, typer.Option(help="Write the global model to this file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a federation in one process, with no broker, and score it."""
    from server.simulation import report, runner

    results = runner.run_simulation(
        experiment, data, epsilon, seeds, output or Path("results", experiment.stem), save_model
    )
    print(json.dumps(results) if as_json else report.format_report(results["arms"]).rstrip())
