"""Chunked reading of CSV and Parquet flow tables in any dialect, and their conversion to a model's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from common.class_labels import sanitize_label
from common.errors import InvalidDataError, LimitExceededError
from common.flows.feature_schema import FEATURE_NAMES
from common.tables import nsl_kdd
from common.tables.csv_reader import ENCODING_NAMES, EXTRA_COLUMN, CsvReader, normalize_numbers, strip_cells
from common.tables.dialects import (
    DIALECTS,
    FEDIDS_DIALECT,
    NSL_KDD_DIALECT,
    PYTHON_DIALECT,
    Dialect,
    detect_dialect,
    get_canonical_name,
    normalize_header,
)

MAX_COLUMNS = 1000
MAX_LABEL_LENGTH = 200
_PARQUET_MAGIC = b"PAR1"
_PARQUET_CHUNK_ROW_COUNT = 1 << 15
_MIN_FRAME_BYTES = 20  # an IP header
_NUMERIC_COLUMNS = {*FEATURE_NAMES, *nsl_kdd.NUMERIC_FIELDS, "src_port", "dst_port", "protocol"}
_SIGNED_COLUMNS = {"icmp_code", "icmp_type"}


class NotATableError(InvalidDataError):
    """The file is not a flow table at all, as opposed to a corrupt one."""


@dataclass(frozen=True)
class TableChunk:
    cells: pl.DataFrame  # named by `TableReader.column_names`; strings if the file is a CSV
    numeric_cells: pl.DataFrame  # the numeric columns of `cells`, as floats

    def is_numeric(self, name: str) -> bool:
        """Return whether each cell of the column `name` is a number or empty."""
        return name in self.numeric_cells and self.numeric_cells[name].null_count() == self.cells[name].null_count()


@dataclass(frozen=True)
class InputChunk(TableChunk):
    values: NDArray[np.float32]  # a model's inputs, one row for each row of `cells`
    is_valid: NDArray[np.bool_]  # false where an input is missing or out of range; `values` has zeros there


class TableReader:
    """Reads a flow table, skipping empty rows and repeated headers. The constructor detects format and dialect."""

    dialect: Dialect
    header: list[str]  # as written in the file
    column_names: list[str]  # the canonical name of each column, or "column N" for an unknown one

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            magic = file.read(len(_PARQUET_MAGIC))
        if not magic:
            raise NotATableError(f"{path}: the file is empty")
        self._csv_reader = None if magic == _PARQUET_MAGIC else self._detect_csv_format()
        self.header = self._csv_reader.first_row if self._csv_reader else self._read_parquet_header()
        if len(self.header) > MAX_COLUMNS:
            raise LimitExceededError(f"{path}: the table has over {MAX_COLUMNS:,} columns")
        if dialect := detect_dialect(self.header):
            self.dialect, self.column_names = dialect, _build_column_names(self.header)
        elif self._csv_reader:
            self.dialect = NSL_KDD_DIALECT
            self.header = self.column_names = nsl_kdd.FIELDS[: len(self.header)]
        else:
            raise NotATableError(f"{path}: the Parquet file has none of a flow table's columns")
        self.numeric_columns = [name for name in self.column_names if name in _NUMERIC_COLUMNS]
        self._decimal_separator: str | None = "."
        if self._csv_reader:
            self._decimal_separator = self._csv_reader.detect_decimal_separator(self.column_names, self.numeric_columns)

    def _detect_csv_format(self) -> CsvReader:
        csv_reader = CsvReader.detect_format(self.path, lambda cells: detect_dialect(cells) or nsl_kdd.is_record(cells))
        if csv_reader is None:
            raise NotATableError(
                f"{self.path}: not a capture (pcap, pcapng) or a flow table "
                f"(Parquet, or CSV in {ENCODING_NAMES} with a CICFlowMeter or fedids header)"
            )
        return csv_reader

    def _read_parquet_header(self) -> list[str]:
        try:
            schema = pl.scan_parquet(self.path, glob=False).collect_schema()
        except pl.exceptions.PolarsError:
            raise InvalidDataError(f"{self.path}: the Parquet file is truncated or corrupt") from None
        for header, dtype in schema.items():
            if dtype.is_nested() or (get_canonical_name(header) in _NUMERIC_COLUMNS and dtype.is_temporal()):
                raise InvalidDataError(f"{self.path}: the column {header!r} holds {dtype}, not numbers or text")
        return schema.names()

    def iter_input_chunks(
        self, dialect: str, columns: Sequence[str], passthrough_columns: Sequence[str] = ()
    ) -> Iterator[InputChunk]:
        """Iterate over the input `columns` of a model trained on `dialect`.

        The chunks also hold the cells of those `passthrough_columns` that the table has. If the table cannot supply
        `columns`, this raises immediately, not on iteration.
        """
        if self.dialect is PYTHON_DIALECT and "pkt_len_min" in self.column_names:
            self._check_frame_lengths()
        input_expressions = self._get_input_expressions(dialect, columns)
        required_columns = {name for column in input_expressions for name in column.meta.root_names()}
        if missing_columns := sorted(required_columns - {*self.column_names}):
            raise InvalidDataError(
                f"{self.path}: the table lacks columns that the model needs: {_format_names(missing_columns)}"
            )
        is_signed = np.array([name in _SIGNED_COLUMNS or dialect != FEDIDS_DIALECT.name for name in columns])

        def build_input_chunk(chunk: TableChunk) -> InputChunk:
            categorical_columns = [chunk.cells[name].str.to_lowercase() for name in required_columns - _NUMERIC_COLUMNS]
            source_columns = chunk.numeric_cells.hstack(categorical_columns)
            values = source_columns.select(input_expressions).to_numpy(order="c", writable=True)
            is_valid = (np.isfinite(values) & ((values >= 0) | is_signed)).all(axis=1)
            is_valid &= chunk.cells[EXTRA_COLUMN].is_null().to_numpy()
            values[~is_valid] = 0
            return InputChunk(chunk.cells.drop(EXTRA_COLUMN), chunk.numeric_cells, values, is_valid)

        # Detecting a repeated header needs at least one numeric column.
        selected_columns = {*required_columns, *passthrough_columns, self.numeric_columns[0]}
        chunks = self._iter_selected_chunks([name for name in self.column_names if name in selected_columns])
        return map(build_input_chunk, chunks)

    def iter_chunks(self) -> Iterator[TableChunk]:
        """Yield all columns, without dialect conversion."""
        for chunk in self._iter_selected_chunks(self.column_names):
            if chunk.cells[EXTRA_COLUMN].is_not_null().any():
                raise InvalidDataError(f"{self.path}: a row has more cells than the header")
            yield TableChunk(chunk.cells.drop(EXTRA_COLUMN), chunk.numeric_cells)

    def extract_labels(self, chunk: InputChunk) -> tuple[pl.Series, pl.Series]:
        """Return each row's label as the dataset spells it, and its class, which is null for an unlabeled row."""
        label_cells = chunk.cells["label"].cast(pl.String).fill_null("")
        distinct_labels = label_cells.unique().to_list()
        if max(map(len, distinct_labels)) > MAX_LABEL_LENGTH:
            raise LimitExceededError(f"{self.path}: a label is over {MAX_LABEL_LENGTH} characters")
        raw_labels = [sanitize_label(label) for label in distinct_labels]
        classes = [self.dialect.normalize_label(label) for label in distinct_labels]
        return (
            label_cells.replace_strict(distinct_labels, raw_labels, return_dtype=pl.String),
            label_cells.replace_strict(distinct_labels, classes, return_dtype=pl.String),
        )

    def _get_input_expressions(self, dialect: str, columns: Sequence[str]) -> list[pl.Expr]:
        available_columns = self.dialect.get_input_columns(dialect)
        unavailable_columns = [name for name in columns if name not in available_columns]
        if not unavailable_columns:
            return [available_columns[name].cast(pl.Float32).alias(name) for name in columns]
        model_title = DIALECTS[dialect].title if dialect in DIALECTS else dialect
        mismatch = f"{self.path}: the table's dialect is {self.dialect.title}, and the model's is {model_title}"
        if dialect != FEDIDS_DIALECT.name:
            raise InvalidDataError(f"{mismatch}; there is no conversion between them")
        detail = "There is no conversion"
        if available_columns:
            detail = f"{_format_names(unavailable_columns)} cannot be converted"
        raise InvalidDataError(
            f"{mismatch}. {detail}: {self.dialect.incompatibility_reason}. "
            "Use the capture, or a model trained on such tables"
        )

    def _check_frame_lengths(self) -> None:
        """Reject the output of `flows --dialect pypi`. It has the Python tool's header, but payload lengths."""
        chunks = self._iter_selected_chunks(["pkt_len_min"])
        if any((chunk.numeric_cells["pkt_len_min"] < _MIN_FRAME_BYTES).any() for chunk in chunks):
            raise InvalidDataError(
                f"{self.path}: the headers are those of {PYTHON_DIALECT.title}, but the lengths are not of whole "
                "frames. If `ids-agent flows --dialect pypi` wrote it, write it again without --dialect"
            )

    def _iter_selected_chunks(self, selected_columns: Sequence[str]) -> Iterator[TableChunk]:
        """Yield `selected_columns`. Fast path: a numeric column that parses as floats is not normalized."""
        numeric_columns = [name for name in selected_columns if name in self.numeric_columns]
        as_floats = pl.col(numeric_columns).cast(pl.Float64, strict=False)
        if self._csv_reader:
            frames = self._csv_reader.iter_chunks(self.column_names, selected_columns)
        else:
            frames = self._iter_parquet_chunks(selected_columns)
        for cells in frames:
            chunk = TableChunk(cells, cells.select(as_floats))
            unparsed_columns = [
                name for name in numeric_columns if self._decimal_separator != "." or not chunk.is_numeric(name)
            ]
            if self._csv_reader:
                cells = cells.with_columns(strip_cells(pl.exclude({*numeric_columns} - {*unparsed_columns})))
            if unparsed_columns or cells[numeric_columns[0]].has_nulls():
                cells = self._normalize_cells(cells, unparsed_columns)
                chunk = TableChunk(cells, cells.select(as_floats))
            if cells.height:
                yield TableChunk(cells, chunk.numeric_cells)

    def _normalize_cells(self, cells: pl.DataFrame, numeric_columns: Sequence[str]) -> pl.DataFrame:
        """Drop empty rows and repeated headers, and normalize the number format of `numeric_columns`."""
        if self._csv_reader:
            first_numeric_column = next(cells[name] for name in self.numeric_columns if name in cells)
            is_empty = pl.all_horizontal(pl.all().is_null())
            cells = cells.filter(~is_empty & ~self._match_repeated_headers(first_numeric_column))
        for name in cells.select(numeric_columns).select(pl.col(pl.String)).columns:
            try:
                cells = cells.with_columns(normalize_numbers(cells[name], self._decimal_separator))
            except ValueError as error:
                raise InvalidDataError(f"{self.path}: in {name}, {error}") from None
        return cells

    def _match_repeated_headers(self, column: pl.Series) -> pl.Series:
        """Return which rows repeat the header, as concatenated files do. `column` is any numeric column."""
        header_cell = self.header[self.column_names.index(column.name)]
        text_cells = column.filter(column.str.contains("[A-Za-z]{3}")).unique().to_list()
        repeated_cells = [cell for cell in text_cells if normalize_header(cell) == normalize_header(header_cell)]
        if other_headers := [cell for cell in text_cells if get_canonical_name(cell) and cell not in repeated_cells]:
            raise InvalidDataError(
                f"{self.path}: a second header has {other_headers[0]!r} under {header_cell!r}; "
                "use a separate file for each column layout"
            )
        return column.is_in(repeated_cells).fill_null(False)

    def _iter_parquet_chunks(self, selected_columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        renamed_columns = [pl.nth(self.column_names.index(name)).alias(name) for name in selected_columns]
        extra_column = pl.lit(None, pl.String).alias(EXTRA_COLUMN)
        query = pl.scan_parquet(self.path, glob=False).select(*renamed_columns, extra_column)
        try:
            yield from query.collect_batches(chunk_size=_PARQUET_CHUNK_ROW_COUNT)
        except pl.exceptions.PolarsError:
            raise InvalidDataError(f"{self.path}: the Parquet file is truncated or corrupt") from None


def _build_column_names(header: Sequence[str]) -> list[str]:
    """Return a unique name for each column. Of duplicate columns, only the first gets the canonical name."""
    names: list[str] = []
    for position, cell in enumerate(header, 1):
        name = get_canonical_name(cell)
        names.append(name if name and name not in names else f"column {position}")
    return names


def _format_names(names: Sequence[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
