"""`ids-server pretrain`."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from common.cli.app import JsonOption


def pretrain(
    data: Annotated[list[Path], typer.Argument(help="Labeled tables, labeled captures, label files or directories.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    classes: Annotated[
        str | None, typer.Option(help="Learn only these classes, separated by commas. Benign is always one.")
    ] = None,
    public: Annotated[
        list[Path] | None,
        typer.Option(help="Take the rows that gateways receive from this data instead. May be repeated."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed and data give the same model.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Train a teacher, distill a student from it, and write the model file.

    The file holds a sample of the data's rows, without addresses, ports or times. Gateways will receive it.
    """
    from server.evaluation.classification import format_classification_report
    from server.pretraining.pipeline import build_model_file

    progress = partial(print, file=sys.stderr)
    result = build_model_file(data, output, classes.split(",") if classes else [], public or [], seed, progress)
    if as_json:
        print(json.dumps(result))
        return
    if result["validation"]:
        print(f"On rows held out from training:\n\n{format_classification_report(result['validation'])}\n")
    print(f"Wrote model {result['model']} to {output}, with the classes {', '.join(result['classes'])}.")
