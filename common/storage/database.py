"""SQLite databases with schema migrations and durable transactions."""

import fcntl
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from common.errors import StorageError
from common.storage.file_format import check_format_version
from common.storage.state_directory import create_private_file, open_directory

BUSY_TIMEOUT_SECONDS = 120
WAL_SIZE_LIMIT_BYTES = 16_000_000  # the write-ahead log is truncated to this after a larger transaction

# SQL statements separated by ";\n", or a function for a change that SQL cannot express.
Migration = str | Callable[["Database"], None]


class Database:
    """A private SQLite file that is migrated when it is opened. A commit is on disk when it returns.

    `migrations[0]` creates version 1, `migrations[1]` converts that to version 2, and so on. A released migration is
    never edited: a new file runs all of them, so it has the same schema as an upgraded one.
    """

    def __init__(self, path: Path, migrations: Sequence[Migration]) -> None:
        self.path = path
        # If two connections switch a new file to WAL mode concurrently, SQLite fails one despite the busy timeout.
        with open_directory(path.parent) as directory_descriptor:
            fcntl.flock(directory_descriptor, fcntl.LOCK_EX)
            create_private_file(path)
            try:
                self._connection = sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None)
            except sqlite3.DatabaseError as error:
                raise StorageError(f"{path}: {error}") from error
            self.executemany = self._connection.executemany  # for use within a transaction
            try:
                self._migrate(migrations)
            except BaseException:
                self.close()
                raise

    def _migrate(self, migrations: Sequence[Migration]) -> None:
        """Apply all pending migrations in one transaction, so that a failure leaves the file at its old version."""
        version = self.fetch_scalar("PRAGMA user_version")
        check_format_version(self.path, version, len(migrations))
        for pragma in ("journal_mode = WAL", "synchronous = FULL", f"journal_size_limit = {WAL_SIZE_LIMIT_BYTES}"):
            self.execute(f"PRAGMA {pragma}")
        if version == len(migrations):
            return
        with self.transaction():
            for migration in migrations[version:]:
                if isinstance(migration, str):
                    self.execute_statements(migration)
                else:
                    migration(self)
            self.execute(f"PRAGMA user_version = {len(migrations)}")

    def execute_statements(self, statements: str) -> None:
        """Run statements separated by ";\\n". Unlike `executescript`, this does not commit the open transaction."""
        for statement in statements.split(";\n"):
            self.execute(statement)

    def execute(self, query: str, parameters: Sequence[object] | Mapping[str, object] = ()) -> sqlite3.Cursor:
        try:
            return self._connection.execute(query, parameters)
        except sqlite3.DatabaseError as error:
            raise StorageError(f"{self.path}: {error}") from error

    def fetch_scalar(self, query: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None."""
        row = self.execute(query, parameters).fetchone()
        return row[0] if row else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold the write lock from the start, so that values read in the transaction are current at the commit.

        A nested transaction joins the outer one.
        """
        if self._connection.in_transaction:
            yield
            return
        try:
            with self._connection:
                self.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.DatabaseError as error:
            raise StorageError(f"{self.path}: {error}") from error

    def close(self) -> None:
        self._connection.close()


class SqliteStore:
    """Base class of a store that owns one `Database`, and closes it at the end of a `with` block."""

    def __init__(self, path: Path, migrations: Sequence[Migration]) -> None:
        self._db = Database(path, migrations)
        self.transaction = self._db.transaction

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()
