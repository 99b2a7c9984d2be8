"""`ids-server evaluate`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from common.cli.app import JsonOption


def evaluate(
    model: Annotated[Path, typer.Argument(help="A model file, or `default` for the bundled model.")],
    data: Annotated[list[Path], typer.Argument(help="Labeled tables, labeled captures, label files or directories.")],
    as_json: JsonOption = False,
) -> None:
    """Score a model against the labels: its prediction for each flow, and its incidents in captures."""
    from common.model.artifact import Model
    from common.tables.dialects import get_compatibility_warnings
    from server.datasets.loader import DatasetLoader
    from server.evaluation import classification

    loaded_model = Model.load(model)
    loader = DatasetLoader(data)
    report = classification.evaluate_model(
        loaded_model, loader.read_batches(loaded_model.dialect, loaded_model.columns, include_interim=False)
    )
    for warning in loader.warnings + get_compatibility_warnings(
        loader.dialects, loaded_model.provenance.get("dialects", [])
    ):
        print(warning, file=sys.stderr)
    text = classification.format_classification_report(report)
    if loader.captures:
        from server.evaluation import incidents

        report["incidents"] = incidents.count_capture_results(
            [incidents.evaluate_capture(capture, loaded_model) for capture in loader.captures.values()]
        )
        text += f"\n{incidents.format_capture_counts(report['incidents'])}"
    print(json.dumps(report | {"left_out": +loader.skipped_row_counts}) if as_json else text)
