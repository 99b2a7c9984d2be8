import gzip

import polars as pl
import pytest

from common.tables.csv_reader import CsvReader
from tests.support.labeled_data import write_csv


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["Passwörter", "Déni", "Señal", "Løsepenge", "Œuvre", "café"])
@pytest.mark.parametrize(("ascii_row_count", "compress"), [(0, bytes), (30_000, gzip.compress)])
def test_encoding_is_detected_from_single_non_ascii_letter(tmp_path, encoding, name, ascii_row_count, compress):
    text = "path,label\r\n" + "x.pcap,benign\r\n" * ascii_row_count + f"x.pcap,{name}"
    (tmp_path / "a.csv").write_bytes(compress(text.encode(encoding)))
    reader = CsvReader.detect_format(tmp_path / "a.csv", lambda cells: cells == ["path", "label"])
    *_, last_chunk = reader.iter_chunks(reader.first_row, ["label"])
    assert last_chunk["label"][-1] == name


def test_quoted_line_break_may_span_chunks(tmp_path):
    rows = [["a", "b"], *([str(index), "two\nlines"] for index in range(50))]
    reader = CsvReader.detect_format(write_csv(tmp_path / "t.csv", rows), lambda row: row == ["a", "b"])
    frames = pl.concat(reader.iter_chunks(["a", "b"], ["a", "b"], chunk_length=7)).drop_nulls("a")
    assert frames.select("a", "b").rows() == list(map(tuple, rows))
