"""Loading of labeled tables and captures from files and directories."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from common.capture.reader import CaptureReader, is_capture_file
from common.errors import InvalidDataError
from common.ground_truth.manifest import (
    MANIFEST_FILE_NAMES,
    MANIFEST_FORMAT_DESCRIPTION,
    LabeledCapture,
    is_manifest_file,
    load_labeled_captures,
)
from common.tables.csv_reader import ENCODING_NAMES
from common.tables.dialects import COMMON_FEATURES, DIALECTS, FEDIDS_DIALECT, NSL_KDD_DIALECT, Dialect
from common.tables.reader import NotATableError, TableReader
from server.datasets.dataset import Dataset, compute_row_fingerprints

MAX_ROWS_PER_STRATUM = 200_000
_UNREADABLE_REASON = f"neither flow tables nor captures, or CSV that is not in {ENCODING_NAMES}"
# These are keys of `left_out` in JSON output.
_UNLABELED_REASON = "unlabelled, or labelled as only attempted"
_INVALID_VALUE_REASON = "a value is missing, is not a number or is out of place"
_NO_RULE_REASON = "in a capture, but under no line of its label file"


class DatasetLoader:
    """A file in `paths` must be usable. Unusable files in a directory are skipped and listed in `warnings`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.tables: dict[Path, TableReader] = {}
        self.captures: dict[Path, LabeledCapture] = {}
        self.skipped_row_counts: Counter[str] = Counter()  # by reason; filled while reading
        self._skipped_files: dict[str, list[Path]] = {}
        self._warnings: list[str] = []
        for path in paths:
            if path.is_dir():
                self._add_directory(path)
            else:
                self._add_file(path)

    def _add_file(self, path: Path) -> None:
        if is_capture_file(path) or is_manifest_file(path):
            if not self._add_captures(load_labeled_captures(path)):
                raise InvalidDataError(
                    f"{path}: no labels to use. A capture needs a line, not marked weak, in a "
                    f"{' or '.join(MANIFEST_FILE_NAMES)} in its directory or one above ({MANIFEST_FORMAT_DESCRIPTION})"
                )
        elif "label" in (table := TableReader(path)).column_names:
            self.tables[path.resolve()] = table
        else:
            raise InvalidDataError(f"{path}: the table has no Label column")

    def _add_directory(self, directory: Path) -> None:
        captures = load_labeled_captures(directory)
        has_usable_file = self._add_captures(captures)
        listed_paths = {capture.path.resolve() for capture in captures}
        for path in sorted(directory.rglob("*")):
            is_hidden = any(name.startswith(".") for name in path.relative_to(directory).parts)
            if path.is_file() and not is_hidden and path.resolve() not in listed_paths:
                has_usable_file |= self._add_discovered_file(path)
        if not has_usable_file:
            reasons = "".join(f"; {warning}" for warning in self.warnings)
            raise InvalidDataError(f"{directory}: no labeled table or capture in this directory{reasons}")

    def _add_discovered_file(self, path: Path) -> bool:
        """Add a file found in a directory, and return whether it is a usable table."""
        if is_capture_file(path):
            self._skip_file(path, "no label file lists them")
            return False
        try:
            table = TableReader(path)
        except NotATableError:
            if not is_manifest_file(path):
                self._skip_file(path, _UNREADABLE_REASON)
            return False
        if "label" not in table.column_names:
            self._skip_file(path, "no Label column")
            return False
        self.tables[path.resolve()] = table
        return True

    def _add_captures(self, captures: Sequence[LabeledCapture]) -> bool:
        """Add the captures that have reliable labels, and return whether there were any."""
        usable_captures = {}
        for capture in captures:
            if any(rule.is_reliable for rule in capture.rules):
                usable_captures[capture.path] = capture
            else:
                self._skip_file(capture.path, "only weak attack labels")
        self.captures |= usable_captures
        return bool(usable_captures)

    def _skip_file(self, path: Path, reason: str) -> None:
        self._skipped_files.setdefault(reason, []).append(path)

    @property
    def warnings(self) -> list[str]:
        """The files and rows that were skipped, with the reasons."""
        file_warnings = [
            f"skipped {paths[0].name}{f' and {len(paths) - 1:,} more' if paths[1:] else ''}: {reason}"
            for reason, paths in self._skipped_files.items()
        ]
        row_warnings = [
            f"skipped {count:,} {'row' if count == 1 else 'rows'}: {reason}"
            for reason, count in (+self.skipped_row_counts).items()
        ]
        return file_warnings + self._warnings + row_warnings

    @property
    def dialects(self) -> set[Dialect]:
        return {table.dialect for table in self.tables.values()} | ({FEDIDS_DIALECT} if self.captures else set())

    @property
    def input_schema(self) -> tuple[str, tuple[str, ...]]:
        """The dialect and columns for a new model: fedids's, unless all data is in one unconvertible dialect."""
        if self.dialects == {NSL_KDD_DIALECT}:
            return NSL_KDD_DIALECT.name, tuple(NSL_KDD_DIALECT.native_columns)
        first_dialect, *other_dialects = self.dialects
        is_canonical = other_dialects or first_dialect.canonical_columns
        return FEDIDS_DIALECT.name if is_canonical else first_dialect.name, COMMON_FEATURES

    def read_batches(self, dialect: str, columns: Sequence[str], *, include_interim: bool) -> Iterator[Dataset]:
        """Yield the rows in batches. With `include_interim`, captures also yield interim records of active flows."""
        if self.captures and dialect != FEDIDS_DIALECT.name:
            title = DIALECTS[dialect].title if dialect in DIALECTS else dialect
            raise InvalidDataError(f"{next(iter(self.captures))}: the model reads the rows of {title}, not captures")
        readers = [self._read_table(table, dialect, tuple(columns)) for table in self.tables.values()]
        readers += [self._read_capture(capture, tuple(columns), include_interim) for capture in self.captures.values()]
        row_count = 0
        for reader in readers:
            for batch in reader:
                row_count += len(batch)
                yield batch
        if not row_count:
            raise InvalidDataError("; ".join(["the data has no labeled row that can be used", *self.warnings]))

    def load(self, dialect: str | None = None, columns: Sequence[str] = (), *, seed: int = 0) -> Dataset:
        """Return all rows, by default in `input_schema`. A label in a stratum is sampled to `MAX_ROWS_PER_STRATUM`."""
        rng = np.random.default_rng(seed)
        batches: list[Dataset] = []
        row_count, compaction_threshold = 0, 2 * MAX_ROWS_PER_STRATUM
        for batch in self.read_batches(*((dialect, columns) if dialect else self.input_schema), include_interim=True):
            batch.metadata.insert_column(0, pl.Series("random_key", rng.random(len(batch))))
            batches.append(batch)
            row_count += len(batch)
            if row_count > compaction_threshold:
                batches = [_sample_strata(batches)]
                row_count = len(batches[0])
                compaction_threshold = max(compaction_threshold, 2 * row_count)
        dataset = _sample_strata(batches)
        dataset.metadata.drop_in_place("random_key")
        return dataset

    def _read_table(self, table: TableReader, dialect: str, columns: tuple[str, ...]) -> Iterator[Dataset]:
        # Outside the generator, so that an incompatible table raises before any file is read.
        chunks = table.iter_input_chunks(dialect, columns, passthrough_columns=["label"])
        source = f"{table.path.resolve().parent.name}/{table.path.name}"

        def generate_batches() -> Iterator[Dataset]:
            for chunk in chunks:
                raw_labels, labels = table.extract_labels(chunk)
                is_labeled = labels.is_not_null().to_numpy()
                self.skipped_row_counts[_UNLABELED_REASON] += int((~is_labeled & chunk.is_valid).sum())
                self.skipped_row_counts[_INVALID_VALUE_REASON] += int((~chunk.is_valid).sum())
                metadata = _build_metadata(
                    labels,
                    raw_labels,
                    table.dialect,
                    source,
                    f"{source} " + raw_labels,
                    compute_row_fingerprints(chunk.values),
                )
                yield Dataset(dialect, columns, chunk.values, metadata).filter_rows(is_labeled & chunk.is_valid)

        return generate_batches()

    def _read_capture(
        self, labeled_capture: LabeledCapture, columns: tuple[str, ...], include_interim: bool
    ) -> Iterator[Dataset]:
        from common.flows.meter import FlowMeter, extract_flows  # lazy: tables do not need numba

        capture, stratum = CaptureReader(labeled_capture.path), str(labeled_capture.path)
        labels = pl.Series([rule.label for rule in labeled_capture.rules])
        raw_labels = pl.Series([rule.raw_label for rule in labeled_capture.rules])
        group_id = zlib.crc32(f"{labeled_capture.source}/{labeled_capture.path.name}".encode())
        for rows in extract_flows(capture, FlowMeter(emit_interim=include_interim, seed=0)):
            rule_indices = labeled_capture.get_rule_indices(rows)
            self.skipped_row_counts[_NO_RULE_REASON] += int(rows["final"][rule_indices < 0].sum())
            values = structured_to_unstructured(rows[list(columns)], np.float32)[rule_indices >= 0]
            rule_indices = rule_indices[rule_indices >= 0]
            group = np.full(len(rule_indices), group_id, np.uint64)
            metadata = _build_metadata(
                labels.gather(rule_indices),
                raw_labels.gather(rule_indices),
                FEDIDS_DIALECT,
                labeled_capture.source,
                stratum,
                group,
            )
            yield Dataset(FEDIDS_DIALECT.name, columns, values, metadata)
        capture.raise_for_error()
        self._warnings += capture.warnings


def _build_metadata(
    labels: pl.Series,
    raw_labels: pl.Series,
    dialect: Dialect,
    source: str,
    stratum: str | pl.Series,
    group: NDArray[np.uint64],
) -> pl.DataFrame:
    metadata = pl.DataFrame({"label": labels, "raw_label": raw_labels, "group": group})
    return metadata.with_columns(dialect=pl.lit(dialect.name), source=pl.lit(source), stratum=pl.lit(stratum))


def _sample_strata(batches: Sequence[Dataset]) -> Dataset:
    """Concatenate `batches`, keeping the rows with the lowest random keys of each stratum and label."""
    return Dataset.concatenate(batches).filter_rows(
        pl.col("random_key").rank("ordinal").over("stratum", "label") <= MAX_ROWS_PER_STRATUM
    )
