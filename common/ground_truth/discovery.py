"""Resolution of an INPUT argument that is not a single capture to the captures or flow tables that it names."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from common.capture.reader import is_capture_file
from common.errors import ConfigError, InvalidDataError
from common.ground_truth.manifest import LabeledCapture, is_manifest_file, load_labeled_captures
from common.tables.reader import NotATableError, TableReader


@dataclass(frozen=True)
class DiscoveredInputs:
    """Either captures or tables, never both. `labeled_captures` is those that a manifest lists."""

    capture_paths: list[Path] = field(default_factory=list)
    labeled_captures: list[LabeledCapture] = field(default_factory=list)
    tables: list[TableReader] = field(default_factory=list)


def discover_inputs(source: Path, output: Path | None) -> DiscoveredInputs:
    """Resolve `source`, a directory, a manifest or a flow table. `output` is the file that the caller will write."""
    if output and output.is_file() and is_manifest_file(output):
        raise ConfigError(f"{output} is a label file and would be overwritten; choose another output path")
    if source.is_dir():
        return _discover_in_directory(source, output)
    if not is_manifest_file(source):
        return DiscoveredInputs(tables=[TableReader(source)])
    if not (labeled_captures := load_labeled_captures(source)):
        raise InvalidDataError(f"{source} labels no capture")
    return DiscoveredInputs([capture.path for capture in labeled_captures], labeled_captures)


def _discover_in_directory(directory: Path, output: Path | None) -> DiscoveredInputs:
    capture_paths, tables, skipped_paths = [], [], []
    for path in sorted(directory.rglob("*")):
        if not path.is_file() or any(name.startswith(".") for name in path.relative_to(directory).parts):
            continue
        if is_capture_file(path):
            capture_paths.append(path)
        elif not is_manifest_file(path):
            try:
                tables.append(TableReader(path))
            except NotATableError:
                skipped_paths.append(path)
    for path in skipped_paths:
        print(f"warning: {path} is skipped: it is neither a capture nor a flow table", file=sys.stderr)

    if capture_paths:
        # The output of an earlier run may be in the same directory as its captures.
        if table_paths := [table.path for table in tables if not (output and output.resolve() == table.path.resolve())]:
            raise InvalidDataError(
                f"{directory} contains both captures and flow tables, such as {table_paths[0]}; "
                "use separate directories"
            )
        return DiscoveredInputs(capture_paths, load_labeled_captures(directory))
    if not tables:
        raise InvalidDataError(f"{directory} contains no capture or flow table")
    for table in tables:
        if table.header != tables[0].header:
            raise InvalidDataError(
                f"{tables[0].path} and {table.path} have different columns: write them one at a time"
            )
    return DiscoveredInputs(tables=tables)
