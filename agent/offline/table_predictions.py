"""Prepares a flow table's rows for output, optionally with a model's prediction for each row."""

from collections.abc import Iterator

import polars as pl

from common.model.artifact import Model
from common.model.inference import Predictor
from common.tables.dialects import get_compatibility_warnings, normalize_header
from common.tables.reader import InputChunk, TableChunk, TableReader
from common.text import FORMULA_PATTERN

_PREDICTION_SCHEMA = pl.Schema({"prediction": pl.String, "confidence": pl.Float64})


class TablePredictions:
    """Iterates over dataframes with one row for each input row, in order. An empty table yields one empty dataframe.

    Headers and values stay in the table's native dialect, so that the output is detected as that dialect again. With
    `as_text`, cells keep their original text, with spreadsheet formulas escaped. Otherwise the known numeric columns
    are floats.
    """

    def __init__(self, table: TableReader, model: Model | None, *, as_text: bool) -> None:
        self.row_count = 0
        self.unscored_count = 0  # rows with a missing or invalid model input, whose prediction is null
        self._table = table
        self._as_text = as_text
        if model:
            prediction_columns = dict(_PREDICTION_SCHEMA)
            training_dialects = model.provenance.get("dialects", [])
            self._compatibility_warnings = get_compatibility_warnings([table.dialect], training_dialects)
            input_chunks = table.iter_input_chunks(model.dialect, model.columns, table.column_names)
            self._chunks = self._add_predictions(model, input_chunks)
        else:
            prediction_columns = {}
            self._compatibility_warnings = []
            self._chunks = table.iter_chunks()

        headers = _build_unique_headers(table, excluded_headers=set(prediction_columns))
        if as_text:
            headers = dict(zip(headers, _escape_formulas(pl.Series(headers.values(), dtype=pl.String)), strict=True))
        self._headers_by_column = headers | {name: name for name in prediction_columns}
        self._empty_chunk = TableChunk(
            pl.DataFrame(schema=dict.fromkeys(table.column_names, pl.String) | prediction_columns),
            pl.DataFrame(schema=dict.fromkeys(table.numeric_columns, pl.Float64)),
        )

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for chunk in self._chunks:
            self.row_count += chunk.cells.height
            yield self._format_chunk(chunk)
        if not self.row_count:
            yield self._format_chunk(self._empty_chunk)

    @property
    def warnings(self) -> list[str]:
        """The warnings for the user. The list is complete only after iteration."""
        if not self.unscored_count:
            return self._compatibility_warnings
        unscored_warning = (
            f"{self._table.path}: {self.unscored_count:,} of {self.row_count:,} rows have no prediction: "
            "a model input is missing or invalid, or the row has extra cells"
        )
        return [*self._compatibility_warnings, unscored_warning]

    def _add_predictions(self, model: Model, chunks: Iterator[InputChunk]) -> Iterator[TableChunk]:
        predictor, labels = Predictor(model), pl.Series(model.labels)
        for chunk in chunks:
            probabilities = predictor.predict_probabilities(chunk.values)
            predictions = pl.DataFrame(
                {
                    "prediction": labels.gather(probabilities.argmax(axis=1)),
                    "confidence": probabilities.max(axis=1).astype(float).round(6),
                }
            )
            self.unscored_count += int((~chunk.is_valid).sum())
            predictions = predictions.select(pl.when(pl.Series(chunk.is_valid)).then(pl.all()).name.keep())
            yield TableChunk(chunk.cells.hstack(predictions), chunk.numeric_cells)

    def _format_chunk(self, chunk: TableChunk) -> pl.DataFrame:
        replacement_columns = (
            [_escape_formulas(column) for column in chunk.cells if not chunk.is_numeric(column.name)]
            if self._as_text
            else chunk.numeric_cells
        )
        dataframe = chunk.cells.with_columns(*replacement_columns)
        return dataframe.select(*self._headers_by_column).rename(self._headers_by_column)


def _build_unique_headers(table: TableReader, excluded_headers: set[str]) -> dict[str, str]:
    """Map column names to output headers. A repeated header gets the suffix ".1", ".2" and so on, as in pandas."""
    headers: dict[str, str] = {}
    for column_name, raw_header in zip(table.column_names, table.header, strict=True):
        header, repeat_count = raw_header, 0
        while header in headers.values():
            repeat_count += 1
            header = f"{raw_header}.{repeat_count}"
        if normalize_header(raw_header) not in excluded_headers:
            headers[column_name] = header
    return headers


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Vectorized `common.text.escape_formula`, except that numbers such as "-1" are not escaped."""
    if column.dtype in (pl.Categorical, pl.Enum):
        column = column.cast(pl.String)
    if column.dtype != pl.String:
        return column
    is_text = column.cast(pl.Float64, strict=False).is_null()
    if not column.filter(is_text).str.contains(FORMULA_PATTERN).any():
        return column
    return ("'" + column).alias(column.name).zip_with(is_text & column.str.contains(FORMULA_PATTERN), column)
