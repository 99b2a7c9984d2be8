"""The CSV file of the `flow_log` setting. A full disk is logged, and does not stop detection."""

from pathlib import Path

from common.packets.records import RecordArray
from common.storage.rotating_file import RotatingFile
from common.tables.csv_writer import CsvFormatter
from common.tables.output_schemas import FEDIDS_SCHEMA

MAX_FLOW_LOG_BYTES = 1_000_000_000  # before rotation


class FlowLog:
    """One line for each finished flow, in the format of `ids-agent flows`."""

    def __init__(self, path: Path) -> None:
        self._formatter = CsvFormatter(FEDIDS_SCHEMA)
        self._file = RotatingFile(path, self._formatter.header, max_bytes=MAX_FLOW_LOG_BYTES)

    def write_flows(self, flow_records: RecordArray) -> None:
        self._file.write(self._formatter.format_lines(flow_records))
