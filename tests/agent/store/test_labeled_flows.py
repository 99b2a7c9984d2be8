import sqlite3
import stat
from contextlib import closing

import pytest

from agent.store.labeled_flows import FLOW_STORE_FILENAME, FlowStore, StoreFullError
from common.errors import StorageError, UnsupportedVersionError
from tests.support.flow_store import make_batch, make_connection_batch, train_round


def test_timestamps_in_adjacent_buckets_are_one_flow_even_after_eviction(flow_store):
    batch = make_connection_batch(range(4), [999_999, 1_000_001, 990_000, 2_000_000])
    assert flow_store.add_flows([batch], 2).new_counts == {"benign": 2}
    train_round(flow_store)
    assert flow_store.add_flows([make_batch([8, 9])], 2).evicted_count == 2
    assert flow_store.add_flows([make_connection_batch(range(2), [1_000_001, 1_999_999])], 2).exhausted_count == 2


def test_evicted_flow_cannot_be_stored_again(tmp_path):
    with FlowStore(tmp_path) as store:
        store.add_flows([make_batch([1, 2])], 3)
        train_round(store, limit=9)
        assert store.add_flows([make_batch([3, 4])], 3).evicted_count == 1
    with FlowStore(tmp_path) as store:
        stats = store.add_flows([make_batch([1, 2])], 3)
        assert (stats.exhausted_count, stats.existing_count) == (1, 1)
        assert train_round(store, job=2, limit=9) == [2, 3, 4]


def test_import_that_would_evict_unspent_flows_changes_nothing(flow_store):
    flow_store.add_flows([make_batch([1, 2])], 3)
    with pytest.raises(StoreFullError, match=r"room for 1 more.*store\.max_flows"):
        flow_store.add_flows([make_batch([1, 3], "dos"), make_batch([4], "dos")], 3)
    assert [(usage.label, usage.flow_count) for usage in flow_store.get_budget_usage(1)] == [("benign", 2)]


def test_database_files_are_private(flow_store, tmp_path):
    flow_store.add_flows([make_batch([1])], 1)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_newer_database_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / FLOW_STORE_FILENAME)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(UnsupportedVersionError, match="format 99 is newer"):
        FlowStore(tmp_path)


def test_corrupt_database_is_rejected(tmp_path):
    (tmp_path / FLOW_STORE_FILENAME).write_bytes(b"junk" * 1000)
    with pytest.raises(StorageError, match=r"flows\.db: file is not a database"):
        FlowStore(tmp_path)
