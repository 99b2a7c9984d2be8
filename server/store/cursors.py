"""Named integers in incidents.db: the event sinks' cursors, and two counters."""

from enum import StrEnum

from common.storage.database import SqliteStore


class CursorKey(StrEnum):
    """The values are primary keys in the `marks` table, not display text. Changing one requires a migration."""

    EVE_LOG = "EVE log"  # the sequence number of the last event delivered to that sink
    WEBHOOK = "webhook"
    INCIDENT_COUNT = "stored"
    LAST_VERDICT_ID = "verdict"


class CursorStore(SqliteStore):
    """The `marks` table."""

    def get_cursor(self, key: str) -> int | None:
        return self._db.fetch_scalar("SELECT number FROM marks WHERE name = ?", key)

    def set_cursor(self, key: str, value: int | None) -> None:
        self._db.execute("REPLACE INTO marks VALUES (?, ?)", (key, value))
