"""The status of the service's MQTT client, stored in soc.db so that commands and the console can read it."""

from collections.abc import Mapping

from common.storage.database import SqliteStore


class BrokerStatusStore(SqliteStore):
    """The `link` table (the connection error) and the `refusals` table (rejected messages, by reason)."""

    def set_connection_error(self, error: str | None) -> None:
        self._db.execute("REPLACE INTO link VALUES (1, ?)", (error,))

    def get_connection_error(self) -> str | None:
        """Return why the service was disconnected from the broker at its last update, or None if it was connected."""
        return self._db.fetch_scalar("SELECT problem FROM link")

    def add_rejection_counts(self, counts: Mapping[str, int]) -> None:
        query = "INSERT INTO refusals VALUES (?, ?) ON CONFLICT (reason) DO UPDATE SET count = count + excluded.count"
        self._db.executemany(query, counts.items())

    def get_rejection_counts(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT reason, count FROM refusals ORDER BY reason"))
