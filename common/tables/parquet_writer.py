"""Parquet output of flow records, streamed one row group at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars.io.plugins import register_io_source

from common.errors import InvalidDataError, OperationFailedError
from common.flows.records import FLOW_RECORD
from common.packets.records import RecordArray
from common.tables.output_schemas import NumberColumn, OutputSchema, Predictor, TextColumn, TimestampColumn

ROW_GROUP_SIZE = 32768
_BATCHES_PER_DATAFRAME = 8  # creating a series costs as much as filling it with one batch


def _extract_values(column: NumberColumn | TextColumn, rows: RecordArray) -> NDArray[Any]:
    if isinstance(column, TimestampColumn):
        return rows["timestamp"].copy()
    if isinstance(column, TextColumn):
        return column.formatter(rows)
    return rows[column.field].astype(np.int64) if column.is_integer else rows[column.field] / column.divisor


def _build_series(column: NumberColumn | TextColumn, values: NDArray[Any]) -> pl.Series:
    if isinstance(column, TimestampColumn):
        return pl.Series(column.header, values).cast(pl.Datetime("us", "UTC"))
    if isinstance(column, TextColumn):
        return pl.Series(column.header, values.tolist(), pl.Binary).cast(pl.String)
    return pl.Series(column.header, values)


def _iter_dataframes(
    batches: Iterable[RecordArray], schema: OutputSchema, predictor: Predictor | None
) -> Iterator[pl.DataFrame]:
    # The leading empty batch guarantees one frame, which gives an empty file its schema.
    column_batches = (
        [*(_extract_values(column, rows) for column in schema), *(predictor.predict(rows) if predictor else ())]
        for rows in chain([np.zeros(0, FLOW_RECORD)], batches)
    )
    while batch_group := list(islice(column_batches, _BATCHES_PER_DATAFRAME)):
        columns = [np.concatenate(column) for column in zip(*batch_group, strict=True)]
        series = list(map(_build_series, schema, columns))
        if predictor:
            predictions, confidence = columns[len(schema) :]
            series += [pl.Series("prediction", predictor.classes)[predictions], pl.Series("confidence", confidence)]
        yield pl.DataFrame(series)


def write_dataframes(frames: Iterator[pl.DataFrame], stream: BinaryIO) -> int:
    """Write one or more frames with the same columns, and return the row count."""
    first_frame, row_count = next(frames), 0
    source_error: BaseException | None = None

    def iter_frames(*_: object) -> Iterator[pl.DataFrame]:
        nonlocal row_count, source_error
        try:
            for frame in chain([first_frame], frames):
                if frame.schema != first_frame.schema:
                    raise InvalidDataError("the tables' columns differ in type: write them one at a time")
                row_count += len(frame)
                yield frame
        except Exception as error:  # polars would wrap its text in an exception of another type
            source_error = error

    try:
        register_io_source(iter_frames, schema=first_frame.schema).sink_parquet(stream, row_group_size=ROW_GROUP_SIZE)
    except pl.exceptions.ComputeError as error:  # polars raises this for a failed write
        raise OperationFailedError(f"could not write the Parquet file; is the disk full? ({error})") from None
    if source_error:
        raise source_error
    return row_count


def write_parquet(
    batches: Iterable[RecordArray], stream: BinaryIO, schema: OutputSchema, predictor: Predictor | None = None
) -> int:
    """Write batches of flow records and return the row count."""
    return write_dataframes(_iter_dataframes(batches, schema, predictor), stream)
