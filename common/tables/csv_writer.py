"""CSV output of flow records. Formatting dominates the cost of `ids-agent flows`, so it is compiled."""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from common.flows.feature_schema import FEATURE_NAMES
from common.flows.records import FLOW_RECORD
from common.jit.decorators import jit_kernel
from common.packets.records import ByteArray, RecordArray
from common.tables.ascii_format import MAX_NUMBER_WIDTH, AsciiArray, write_number
from common.tables.output_schemas import NumberColumn, OutputSchema, Predictor, TextColumn
from common.text import escape_formula

# The location of an output column. If `width` is 0, it is column `start` of the number matrix. Otherwise it is `width`
# NUL-padded bytes from offset `start` in each row of the text matrix.
_COLUMN_LAYOUT = np.dtype([("start", "u4"), ("width", "u4"), ("is_integer", "?"), ("divisor", "f8")], align=True)
_COMMA, _NEWLINE = b",\n"
_CHUNK_ROW_COUNT = 2048  # small enough for the buffers to stay in the CPU cache


@jit_kernel
def _write_lines(layouts: RecordArray, numbers: NDArray[np.float64], texts: ByteArray, buffer: ByteArray) -> int:
    """Write one CSV line for each row of `numbers` and `texts` to `buffer`, and return the byte count."""
    offset = 0
    for row_index in range(len(numbers)):
        for column_index in range(len(layouts)):
            layout = layouts[column_index]
            if layout.width:
                for index in range(layout.start, layout.start + layout.width):
                    if not texts[row_index, index]:
                        break
                    buffer[offset] = texts[row_index, index]
                    offset += 1
            else:
                value = numbers[row_index, layout.start]
                value = value if layout.divisor == 1 else value / layout.divisor
                offset = write_number(buffer, offset, value, layout.is_integer)
            buffer[offset] = _COMMA
            offset += 1
        buffer[offset - 1] = _NEWLINE
    return offset


def _view_features(rows: RecordArray) -> NDArray[np.float64]:
    """Return the features as a matrix, without copying. They are the last fields of `FLOW_RECORD`."""
    return rows.view(np.float64).reshape(len(rows), -1)[:, -len(FEATURE_NAMES) :]


def _encode_cell(text: str) -> bytes:
    text = escape_formula(text)
    return ('"' + text.replace('"', '""') + '"' if re.search(r'[,"\r\n]', text) else text).encode()


class CsvFormatter:
    """Formats flow records in the columns of `schema`, followed by those of `predictor` if there is one."""

    def __init__(self, schema: OutputSchema, predictor: Predictor | None = None) -> None:
        self._text_formatters = [column.formatter for column in schema if isinstance(column, TextColumn)]
        number_columns = [column for column in schema if isinstance(column, NumberColumn)]
        self._extra_fields = [column.field for column in number_columns if column.field not in FEATURE_NAMES]
        self._predictor = predictor
        self._class_cells = np.array([_encode_cell(name) for name in predictor.classes] if predictor else [], "S")

        headers, layouts, text_width = [column.header for column in schema], [], 0
        for column in schema:
            if isinstance(column, NumberColumn):
                number_index = (*FEATURE_NAMES, *self._extra_fields).index(column.field)
                layouts.append((number_index, 0, column.is_integer, column.divisor))
            else:
                width = column.formatter(np.zeros(1, FLOW_RECORD)).itemsize
                layouts.append((text_width, width, False, 1))
                text_width += width
        if predictor:
            headers += ["prediction", "confidence"]
            layouts += [
                (text_width, self._class_cells.itemsize, False, 1),
                (len(FEATURE_NAMES) + len(self._extra_fields), 0, False, 1),
            ]
        self.header = ",".join(headers).encode() + b"\n"
        self._layouts = np.array(layouts, _COLUMN_LAYOUT)
        self._numbers = np.empty((_CHUNK_ROW_COUNT, len(FEATURE_NAMES) + len(self._extra_fields) + 1))
        max_line_bytes = sum((width or MAX_NUMBER_WIDTH) + 1 for _, width, _, _ in layouts)
        self._buffer = np.empty(_CHUNK_ROW_COUNT * max_line_bytes, np.uint8)

    def format_lines(self, rows: RecordArray) -> Iterator[memoryview]:
        """Yield the CSV lines of `rows` in chunks. The buffer is reused, so a chunk is valid only until the next."""
        for start in range(0, len(rows), _CHUNK_ROW_COUNT):
            yield self._format_chunk(np.ascontiguousarray(rows[start : start + _CHUNK_ROW_COUNT]))

    def _format_chunk(self, rows: RecordArray) -> memoryview:
        numbers = self._numbers[: len(rows)]
        numbers[:, : len(FEATURE_NAMES)] = _view_features(rows)
        for index, field in enumerate(self._extra_fields, len(FEATURE_NAMES)):
            numbers[:, index] = rows[field]
        texts: list[AsciiArray] = [format_column(rows) for format_column in self._text_formatters]
        if self._predictor:
            predictions, numbers[:, -1] = self._predictor.predict(rows)
            texts.append(self._class_cells[predictions])
        text_matrix = np.hstack([text.view(np.uint8).reshape(len(rows), -1) for text in texts])
        return self._buffer.data[: _write_lines(self._layouts, numbers, text_matrix, self._buffer)]


def write_csv(
    batches: Iterable[RecordArray], stream: BinaryIO, schema: OutputSchema, predictor: Predictor | None = None
) -> int:
    """Write batches of flow records and return the row count. If the first batch raises, nothing is written."""
    formatter, row_count = CsvFormatter(schema, predictor), 0
    for rows in filter(len, batches):
        if not row_count:
            stream.write(formatter.header)
        stream.writelines(formatter.format_lines(rows))
        stream.flush()
        row_count += len(rows)
    if not row_count:
        stream.write(formatter.header)
    return row_count
