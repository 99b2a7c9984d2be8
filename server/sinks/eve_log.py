"""The sink that writes the incident events of all gateways to one EVE log."""

import json
from contextlib import suppress
from pathlib import Path

from common.storage.rotating_file import RotatingFile, read_last_line
from server.store.cursors import CursorKey
from server.store.incident_events import IncidentEvent, IncidentEventStore


def format_eve_line(event: IncidentEvent) -> bytes:
    """`host` is Suricata's field for the sensor's name."""
    return json.dumps(event.report.to_eve() | {"host": event.gateway, "sequence": event.sequence}).encode() + b"\n"


class EveLogSink:
    cursor_key = CursorKey.EVE_LOG
    display_name = "EVE log"
    batch_size = 500
    max_backoff_seconds = 5.0

    def __init__(self, path: Path, store: IncidentEventStore) -> None:
        """Open `path`, and set the stored cursor from the log's last line, since a crash can leave either one ahead.

        If `path` has changed, the last line at the previous path determines the cursor.
        """
        self._file = RotatingFile(path)
        self._file.recover_last_line()
        previous_path, start_sequence = store.get_eve_location()
        path = path.parent.resolve() / path.name
        stored_cursor = store.get_cursor(self.cursor_key) or 0
        sequence = max(
            _read_last_sequence(previous_path, store) or stored_cursor,
            _read_last_sequence(Path(f"{previous_path}.1"), store),  # a crash may directly follow a rotation
            _read_last_sequence(path, store),  # the file may have been moved along with the setting
            start_sequence,
        )
        if sequence != stored_cursor:
            store.set_cursor(self.cursor_key, sequence)
        if path != previous_path:
            store.set_eve_location(path, sequence)

    def deliver_events(self, events: list[IncidentEvent]) -> bool:
        return self._file.write(map(format_eve_line, events))


def _read_last_sequence(path: Path, store: IncidentEventStore) -> int:
    """Return the sequence number of the file's last complete line, or 0 unless that line came from `store`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        line = json.loads(read_last_line(path))
        (event,) = store.read_events(line["sequence"] - 1, 1)
        logged_fields = line["host"], line["incident"]["id"], line["incident"]["state"]
        if logged_fields == (event.gateway, event.report.id, event.report.state):
            return event.sequence
    return 0
