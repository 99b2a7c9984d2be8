"""The files of the spool directory that have been read, so that a restart neither skips nor repeats one."""

import os
from collections.abc import Mapping
from pathlib import Path

from agent.capture.file_queue import FileVersion
from common.storage.database import SqliteStore

SPOOL_INDEX_FILENAME = "spool.db"
MIGRATIONS = ("CREATE TABLE files (name BLOB PRIMARY KEY, size INTEGER NOT NULL, modified_ns INTEGER NOT NULL)",)


class SpoolIndex(SqliteStore):
    def __init__(self, state_directory: Path) -> None:
        super().__init__(state_directory / SPOOL_INDEX_FILENAME, MIGRATIONS)

    def get_versions(self) -> dict[str, FileVersion]:
        rows = self._db.execute("SELECT name, size, modified_ns FROM files")
        return {os.fsdecode(name): (size, modified_ns) for name, size, modified_ns in rows}

    def update_versions(self, versions: Mapping[str, FileVersion | None]) -> None:
        """None removes a file's entry."""
        with self.transaction():
            for name, version in versions.items():
                if version:
                    self._db.execute("REPLACE INTO files VALUES (?, ?, ?)", (os.fsencode(name), *version))
                else:
                    self._db.execute("DELETE FROM files WHERE name = ?", (os.fsencode(name),))
