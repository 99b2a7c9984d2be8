from contextlib import closing

import pytest

from agent.labeling.flow_filter import FlowFilter
from agent.store.flow_store_migrations import MIGRATIONS
from agent.store.labeled_flows import FLOW_STORE_FILENAME, FlowStore
from common.packets.records import SECOND_US
from common.storage.database import Database
from tests.support.flow_store import START_US, get_spending, make_connection_batch, train_round


def write_v1_store(directory, batch, action="import", flow_filter=None, spent=1):
    """Write `batch` as release 0.1.0 did, under one benign verdict."""
    with closing(Database(directory / FLOW_STORE_FILENAME, MIGRATIONS[:1])) as database, database.transaction():
        database.execute(
            "INSERT INTO verdicts VALUES (?, 'benign', '', '', 0, NULL, ?, NULL, 0, 0, 1, 0, NULL)",
            (action, flow_filter and flow_filter.model_dump_json()),
        )
        for flow_id, (fingerprint, features) in enumerate(zip(batch.fingerprints, batch.features, strict=True), 1):
            database.execute("INSERT INTO flows VALUES (?, ?, ?)", (flow_id, int(fingerprint), features.tobytes()))
            database.execute("INSERT INTO ledger VALUES (?, 'benign', ?)", (flow_id, spent))
            database.execute("INSERT INTO labels VALUES (?, 1, 'benign')", (flow_id,))


@pytest.mark.parametrize(("action", "expected"), [("import", []), ("label", [7])])
@pytest.mark.parametrize("offset_seconds", [59, 110, -3600])
def test_only_imported_v1_flows_may_be_rounded_shortened_or_shifted(tmp_path, action, expected, offset_seconds):
    write_v1_store(tmp_path, make_connection_batch([7], START_US), action)
    with FlowStore(tmp_path) as store:
        store.add_flows([make_connection_batch([7], START_US + offset_seconds * SECOND_US)], 10)
        assert train_round(store, job=2) == expected


def test_overlapping_v1_flows_share_a_budget_and_their_spending_adds_up(tmp_path):
    whole, part, following = 119_999_000, 50_000_000, 1_000_000
    starts_us = [START_US, START_US + 60 * SECOND_US, START_US + 120 * SECOND_US + 1]
    write_v1_store(tmp_path, make_connection_batch([whole, part, following], starts_us), spent=0.25)
    with FlowStore(tmp_path) as store:
        assert get_spending(store) == {"benign": 0.5}
        assert train_round(store, limit=2) == [whole, following]


@pytest.mark.parametrize(
    ("flow_filter", "expected"),
    [(FlowFilter(since=1), True), (FlowFilter(hosts=["10.0.0.5"]), False), (FlowFilter(peers=["10.0.0.5"]), False)],
)
def test_only_v1_benign_selections_without_hosts_or_peers_preserve_attacks(tmp_path, flow_filter, expected):
    write_v1_store(tmp_path, make_connection_batch([7], START_US), "label", flow_filter)
    with FlowStore(tmp_path) as store:
        assert store.verdict_log.list_verdicts()[0].preserves_attacks == expected
