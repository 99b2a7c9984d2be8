import multiprocessing
import os
import resource
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from common.errors import StorageError
from common.storage.database import Database

VERSION_1 = "CREATE TABLE items (name TEXT);\nINSERT INTO items VALUES ('kept')"
VERSION_2 = "ALTER TABLE items ADD COLUMN size INTEGER NOT NULL DEFAULT 7"
LARGE_WRITE = "INSERT INTO items (name) VALUES (zeroblob(20000000))"


def dump_database(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0], database.execute("SELECT * FROM items").fetchall()


def double_sizes(database):
    database.execute("UPDATE items SET size = 2 * size")


@pytest.mark.parametrize("initial_version", [0, 1, 2, 3])
def test_pending_migrations_run_once_and_in_order(tmp_path, initial_version):
    migrations = VERSION_1, VERSION_2, double_sizes
    for version in initial_version, 3, 3:
        Database(tmp_path / "a.db", migrations[:version]).close()
    assert dump_database(tmp_path / "a.db") == (3, [("kept", 14)])


def migrate_until_killed(path):
    Database(path, [VERSION_1, VERSION_2, LARGE_WRITE, lambda _: os.kill(os.getpid(), signal.SIGKILL)])


def migrate_without_space(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pytest.raises(StorageError):
        Database(path, [VERSION_1, VERSION_2, LARGE_WRITE])


@pytest.mark.parametrize(
    ("migrate", "exit_code"), [(migrate_until_killed, -signal.SIGKILL), (migrate_without_space, 0)]
)
def test_interrupted_migration_leaves_old_version_intact(tmp_path, migrate, exit_code):
    Database(path := tmp_path / "a.db", [VERSION_1]).close()
    process = multiprocessing.get_context("fork").Process(target=migrate, args=(path,))
    process.start()
    process.join(60)
    assert (process.exitcode, dump_database(path)) == (exit_code, (1, [("kept",)]))
    Database(path, [VERSION_1, VERSION_2]).close()
    assert dump_database(path) == (2, [("kept", 7)])


def test_concurrent_connections_create_database_once(tmp_path):
    barrier = threading.Barrier(3)

    def create_database(index):
        barrier.wait(60)
        database = Database(tmp_path / f"{index // 3}.db", ["CREATE TABLE items (name)"])
        row_count = database.fetch_scalar("SELECT count(*) FROM items")
        database.close()
        return row_count

    with ThreadPoolExecutor(3) as executor:
        assert set(executor.map(create_database, range(90))) == {0}
