"""Implements `ids-agent flows`: converts captures or flow tables to CSV or Parquet, optionally with predictions."""

import gzip
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from agent.offline.capture_source import CaptureFlowSource
from agent.offline.signals import defer_first_sigint
from common.capture.reader import is_capture_file
from common.errors import ConfigError
from common.storage.atomic_write import open_atomic
from common.tables.csv_writer import write_csv
from common.tables.output_schemas import OUTPUT_SCHEMAS, PYPI_SCHEMA, OutputSchema, Predictor, add_label_column
from common.text import format_count

if TYPE_CHECKING:
    from common.ground_truth.manifest import LabeledCapture
    from common.model.artifact import Model
    from common.tables.reader import TableReader

_PYPI_LENGTH_WARNING = (
    "packet lengths are payload lengths, but PyPI's cicflowmeter uses frame lengths: "
    "retrain any model that was trained on its output"
)


def export_flows(source: Path, output_path: Path | None, model_path: Path | None, dialect: str | None) -> None:
    """Write the flows of `source`, which is a capture, a flow table, a label manifest or a directory.

    The suffix of `output_path` selects the format. Without `output_path`, CSV goes to standard output.
    """
    if str(output_path) in ("-", "/dev/stdout"):
        output_path = None
    _check_overwrite(output_path, source, model_path)
    model = None
    if model_path:
        from common.model.artifact import Model

        model = Model.load(model_path)
    schema = OUTPUT_SCHEMAS[dialect or "fedids"]
    if not source.is_dir() and is_capture_file(source):
        _export_captures([source], [], output_path, model, schema)
        return

    from common.ground_truth.discovery import discover_inputs  # imports polars, which a single capture does not need

    inputs = discover_inputs(source, output_path)
    if inputs.capture_paths:
        _export_captures(inputs.capture_paths, inputs.labeled_captures, output_path, model, schema)
    elif dialect:
        raise ConfigError(f"{source}: a flow table keeps its own headers; --dialect is for captures")
    else:
        _check_overwrite(output_path, *(table.path for table in inputs.tables))
        _export_tables(inputs.tables, output_path, model)


def _export_captures(
    paths: Sequence[Path],
    labeled_captures: Sequence["LabeledCapture"],
    output_path: Path | None,
    model: "Model | None",
    schema: OutputSchema,
) -> None:
    write_flows = write_csv
    if _is_parquet(output_path):
        from common.tables.parquet_writer import write_parquet as write_flows
    if schema is PYPI_SCHEMA:
        print(f"warning: {_PYPI_LENGTH_WARNING}", file=sys.stderr)
    defer_first_sigint(paths)  # must follow the import of polars, which installs its own SIGINT handler
    flow_source = CaptureFlowSource(paths, labeled_captures)
    predictor = _build_predictor(model) if model else None
    if labeled_captures:
        schema = add_label_column(schema, flow_source.format_labels)
    with _open_output(output_path) as stream:
        write_flows(flow_source, stream, schema, predictor)
        if output_path and output_path.is_file():  # partial output may create a file, but must not replace one
            flow_source.raise_for_errors()
    flow_source.raise_for_errors()


def _export_tables(tables: Sequence["TableReader"], output_path: Path | None, model: "Model | None") -> None:
    from agent.offline.table_predictions import TablePredictions
    from common.tables.parquet_writer import write_dataframes

    table_outputs = [TablePredictions(table, model, as_text=not _is_parquet(output_path)) for table in tables]
    with _open_output(output_path) as stream:
        if _is_parquet(output_path):
            write_dataframes(chain(*table_outputs), stream)
        else:
            for index, dataframe in enumerate(chain(*table_outputs)):
                stream.write(dataframe.write_csv(include_header=index == 0).encode())
    for table, table_output in zip(tables, table_outputs, strict=True):
        for warning in table_output.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        print(f"{table.path}: {format_count(table_output.row_count, 'row')}", file=sys.stderr)


def _build_predictor(model: "Model") -> Predictor:
    from common.detection.flow_classifier import FlowClassifier

    return Predictor(model.labels, FlowClassifier(model).predict_probabilities)


def _check_overwrite(output_path: Path | None, *input_paths: Path | None) -> None:
    """Raise `ConfigError` if `output_path` is the same file as one of `input_paths`, or is a capture."""
    if not output_path or not output_path.is_file():
        return
    for path in filter(None, input_paths):
        is_stdin = str(path) == "-"
        if (is_stdin or path.exists()) and os.path.samestat(
            os.fstat(0) if is_stdin else path.stat(), output_path.stat()
        ):
            raise ConfigError(f"{output_path} is also an input; choose another output path")
    if is_capture_file(output_path):
        raise ConfigError(f"{output_path} is a capture and would be overwritten; choose another output path")


def _is_parquet(output_path: Path | None) -> bool:
    return output_path is not None and output_path.suffix.lower() in (".parquet", ".pq")


@contextmanager
def _open_output(output_path: Path | None) -> Iterator[BinaryIO]:
    """Open `output_path` for atomic replacement, or else standard output. The suffix .gz enables compression."""
    with open_atomic(output_path) if output_path else open(sys.stdout.fileno(), "wb", closefd=False) as stream:
        if output_path and output_path.suffix.lower() == ".gz":
            with gzip.GzipFile(output_path.name, "wb", compresslevel=1, fileobj=stream) as gzip_stream:
                yield cast(BinaryIO, gzip_stream)
        else:
            yield stream
