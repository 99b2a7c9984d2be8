"""A CSV reader with bounded memory that detects compression, encoding, delimiter, preamble and number locale."""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import chardet
import polars as pl

from common.errors import InvalidDataError, LimitExceededError

DELIMITERS = ",;\t|"
ENCODING_NAMES = "UTF-8, UTF-16 or Windows-1252"
MAX_PREAMBLE_LINES = 100
MAX_LINE_LENGTH = 1 << 16  # characters
EXTRA_COLUMN = "cell past the last column"  # not null in a row that has more cells than the header

# With more candidates, one accented letter is too little evidence to distinguish the single-byte encodings.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ENCODING_BLOCK_BYTES = 1 << 16
_CHUNK_LENGTH = 1 << 21  # characters; larger chunks fragment the heap, which then grows with the file
_DECIMAL_SAMPLE_LENGTH = 1 << 18
_THOUSANDS_SEPARATOR_PATTERNS = {".": r"[,'’\s]", ",": r"[.'’\s]"}  # by decimal separator
_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def _open_file(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open `path`, decompressing it if it starts with the gzip magic number."""
    with path.open("rb") as file:
        opener: Callable[..., Any] = gzip.open if file.read(2) == _GZIP_MAGIC else open
    try:
        with opener(path, mode, **options) as stream:
            yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidDataError(f"{path}: the gzip file is truncated or corrupt ({error})") from None


def _read_encoding_sample(path: Path) -> bytes:
    """Return up to two blocks, from the first non-ASCII one. Earlier blocks are no evidence of the encoding."""
    with _open_file(path, "rb") as file:
        blocks = iter(partial(file.read, _ENCODING_BLOCK_BYTES), b"")
        first_block = next(blocks, b"")
        sample = next((block for block in chain([first_block], blocks) if not block.isascii()), first_block)
        # Without the padding, a file's last byte could be mistaken for a truncated UTF-8 sequence.
        return sample + next(blocks, b"\n\n")


class CsvReader:
    """Reads a CSV file from `first_row`, which is normally its header. Create one with `detect_format`."""

    def __init__(
        self, path: Path, encoding: str, delimiter: str, preamble_line_count: int, first_row: list[str]
    ) -> None:
        self.path = path
        self.encoding = encoding
        self.delimiter = delimiter
        self.preamble_line_count = preamble_line_count
        self.first_row = first_row

    @classmethod
    def detect_format(cls, path: Path, is_first_row: Callable[[list[str]], object]) -> "CsvReader | None":
        """Detect the encoding, the delimiter and the first row that `is_first_row` accepts. None if there is none."""
        sample = _read_encoding_sample(path)
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
        if encoding is None:  # binary data
            return None
        with _open_file(path, "rt", encoding=encoding, errors="replace") as stream:
            for preamble_line_count in range(MAX_PREAMBLE_LINES + 1):
                line = stream.readline(MAX_LINE_LENGTH)
                for delimiter in DELIMITERS:
                    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                    while cells and not cells[-1].strip():
                        cells.pop()
                    if "\0" not in line and is_first_row(cells):
                        return cls(path, encoding, delimiter, preamble_line_count, [cell.strip() for cell in cells])
        return None

    def iter_chunks(
        self, column_names: Sequence[str], selected_columns: Sequence[str], chunk_length: int = _CHUNK_LENGTH
    ) -> Iterator[pl.DataFrame]:
        """Yield `selected_columns` and `EXTRA_COLUMN` as strings, from `first_row` on. An empty cell is null.

        `column_names` names all columns of the file. A chunk has about `chunk_length` characters.
        """
        schema = dict.fromkeys([*column_names, EXTRA_COLUMN], pl.String)
        with _open_file(self.path, "rt", encoding=self.encoding, errors="replace") as stream:
            for _ in range(self.preamble_line_count):
                stream.readline(MAX_LINE_LENGTH)
            while chunk := self._read_complete_rows(stream, chunk_length):
                cells = pl.scan_csv(
                    chunk,
                    has_header=False,
                    separator=self.delimiter,
                    schema=schema,
                    truncate_ragged_lines=True,
                    missing_columns="insert",
                    extra_columns="ignore",
                ).select(*selected_columns, EXTRA_COLUMN)
                try:
                    yield cells.collect().slice(1).rechunk()
                except pl.exceptions.ComputeError:
                    raise InvalidDataError(
                        f"{self.path}: a quotation mark is not closed, or is inside a cell"
                    ) from None

    def iter_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based starting line number and the stripped cells of each row below the header."""
        line_number = self.preamble_line_count + 2

        def iter_lines(stream: IO[str]) -> Iterator[str]:
            while line := stream.readline(MAX_LINE_LENGTH):
                if len(line) == MAX_LINE_LENGTH:
                    raise LimitExceededError(
                        f"{self.path}, line {line_number}: a row is over {MAX_LINE_LENGTH:,} characters"
                    )
                yield line

        with _open_file(self.path, "rt", encoding=self.encoding, errors="replace") as stream:
            for _ in range(self.preamble_line_count + 1):
                stream.readline(MAX_LINE_LENGTH)
            reader = csv.reader(iter_lines(stream), delimiter=self.delimiter, skipinitialspace=True, strict=True)
            try:
                for cells in reader:
                    yield line_number, [cell.strip() for cell in cells]
                    line_number = self.preamble_line_count + 2 + reader.line_num
            except csv.Error:
                raise InvalidDataError(
                    f"{self.path}, line {line_number}: a quotation mark is not closed, or is inside a cell"
                ) from None

    def _read_complete_rows(self, stream: IO[str], chunk_length: int) -> bytes:
        """Read about `chunk_length` characters as UTF-8, ending at a row boundary. Return b"" at EOF."""
        min_row_length = 4 * len(self.first_row)  # once parsed, a short row takes as much memory as a full one
        lines: list[str] = []
        row_length, is_quoted = 0, False
        while (chunk_length > 0 or is_quoted) and (line := stream.readline(MAX_LINE_LENGTH)):
            if (row_length := row_length * is_quoted + len(line)) >= MAX_LINE_LENGTH:
                raise LimitExceededError(
                    f"{self.path}: a row is over {MAX_LINE_LENGTH:,} characters, or a quotation mark is open"
                )
            if is_quoted or line != "\n":
                lines.append(line)
                chunk_length -= max(len(line), min_row_length)
                is_quoted ^= '"' in line and line.count('"') % 2 == 1
        # The leading empty line stops polars from mistaking the first bytes for a compression format's magic number.
        return "".join(["\n", *lines]).encode() if lines else b""

    def detect_decimal_separator(self, column_names: Sequence[str], numeric_columns: Sequence[str]) -> str | None:
        """Return "." or ",", or None if the first rows of `numeric_columns` are valid with either."""
        first_chunk = next(self.iter_chunks(column_names, numeric_columns, _DECIMAL_SAMPLE_LENGTH))
        cells = first_chunk.drop(EXTRA_COLUMN).unpivot()["value"].str.strip_chars()
        fits_point, fits_comma = _match_numbers(cells, "."), _match_numbers(cells, ",")
        evidence_counts = {".": (fits_point & ~fits_comma).sum(), ",": (fits_comma & ~fits_point).sum()}
        if any(evidence_counts.values()):
            return max(evidence_counts, key=lambda separator: evidence_counts[separator])
        return "." if self.delimiter == "," else None


def strip_cells(cells: pl.Expr) -> pl.Expr:
    """Strip whitespace, and make empty cells null."""
    return cells.str.strip_chars().replace("", None)


def normalize_numbers(cells: pl.Series, decimal_separator: str | None) -> pl.Series:
    """Rewrite numbers with a decimal point and without thousands separators. Other text is unchanged.

    If `decimal_separator` is None, each cell's is inferred, and an ambiguous cell such as 1.234 raises `ValueError`.
    """
    cells = cells.str.replace(r"^−(\d)", "-$1")
    if decimal_separator is None:
        is_ambiguous = _match_numbers(cells, ".") & _match_numbers(cells, ",") & cells.str.contains("[.,]")
        for cell in cells.filter(is_ambiguous).head(1):
            raise ValueError(f"{cell} could have decimals or thousands; save the file without thousands separators")
        return normalize_numbers(normalize_numbers(cells, ","), ".")
    ungrouped = cells.str.replace_all(_THOUSANDS_SEPARATOR_PATTERNS[decimal_separator], "")
    is_number = _match_numbers(cells, decimal_separator).fill_null(False)
    return ungrouped.str.replace(",", ".", literal=True).zip_with(is_number, cells)


def _match_numbers(cells: pl.Series, decimal_separator: str) -> pl.Series:
    """Return whether each cell is a valid number in a locale with `decimal_separator`."""
    integer_part = rf"(\d*|[1-9]\d{{0,2}}({_THOUSANDS_SEPARATOR_PATTERNS[decimal_separator]}\d{{3}})+)"
    return cells.str.contains(rf"^[-+]?{integer_part}({re.escape(decimal_separator)}\d*)?([eE][-+]?\d+)?$")
