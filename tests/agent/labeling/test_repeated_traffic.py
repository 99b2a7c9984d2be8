"""The same traffic, imported in another form, gets no second privacy budget."""

import io
import random
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

from agent.config import GatewayConfig, StoreConfig
from agent.labeling.flow_filter import FlowFilter
from agent.labeling.importer import LabeledFlowImporter
from agent.labeling.service import LabelingService
from agent.store.flow_store_migrations import MIGRATIONS
from agent.store.labeled_flows import FlowStore, TrainingRequest
from common.storage.database import Database

START_SECONDS = 1_699_000_000  # 3 November, so that 11/03 is ambiguous
CONNECTION_COUNT = 12
FLOW_COUNT = 3 * CONNECTION_COUNT  # each connection lasts 300 s, and the meter's timeout is 120 s


def write_capture(path, start, since=0, until=300, seed=0):
    rng, frames = random.Random(seed), []
    for index in range(CONNECTION_COUNT):
        for offset in np.arange(rng.uniform(0, 5), 300, 7):
            datagram = IP(src="10.0.0.5", dst="10.0.0.9") / UDP(sport=5000 + index, dport=502)
            frame = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / datagram / bytes(rng.randrange(90))
            frame.time = start + round(float(offset) + rng.random(), 6)
            if since <= frame.time - start < until:
                frames.append(frame)
    wrpcap(str(path), sorted(frames, key=lambda frame: frame.time))
    return path


@pytest.fixture(scope="module")
def forms(tmp_path_factory, ids_agent):
    directory = tmp_path_factory.mktemp("forms")
    capture = write_capture(directory / "whole.pcap", START_SECONDS, until=400)
    table = pl.read_csv(io.StringIO(ids_agent("flows", capture).stdout))
    time = pl.col("timestamp").str.to_datetime(time_zone="UTC")
    tables = {
        "seconds": table.with_columns(time.dt.strftime("%F %T")),
        "minutes": table.with_columns(time.dt.strftime("%F %H:%M")),
        "local time": table.with_columns(time.dt.offset_by("5h30m").dt.strftime("%F %T%.3f")),
        "shifted UTC": table.with_columns(time.dt.offset_by("1h").dt.strftime("%FT%T%.6fZ")),
        "ambiguous date": table.with_columns(time.dt.strftime("%m/%d/%Y %H:%M")),
        "no time": table.drop("timestamp"),
        "no addresses": table.drop("src_ip", "dst_ip"),
    }
    for name, variant in tables.items():
        variant.write_csv(directory / f"{name}.csv")
    parts = [
        write_capture(directory / f"{since}.pcap", START_SECONDS, since, since + 60) for since in range(0, 300, 60)
    ]
    return {name: [directory / f"{name}.csv"] for name in tables} | {"whole": [capture], "split": parts}


FORMS = ["seconds", "minutes", "local time", "shifted UTC", "ambiguous date", "no time", "no addresses", "split"]


def import_flows(directory, paths, label="benign", max_flows=1000):
    with LabelingService(GatewayConfig(state_dir=directory, store=StoreConfig(max_flows=max_flows))) as service:
        return service.import_files(paths, FlowFilter(), label).insert_stats


def count_trained_flows(directory, job):
    counts = []
    with FlowStore(directory) as store:
        request = TrainingRequest("soc", job, 1, 1.0, 0, ("benign", "worm"), ("flow_duration",))
        store.train_and_charge(request, 1, lambda features, *_: (counts.append(len(features)) or b"", b""))
    return counts[0]


@pytest.mark.parametrize("is_capture_first", [True, False])
@pytest.mark.parametrize(
    ("capture", "form"), [*(("whole", form) for form in FORMS), ("split", "seconds"), ("split", "ambiguous date")]
)
def test_another_form_of_spent_traffic_is_not_trained_on(tmp_path, forms, capture, form, is_capture_first):
    first, second = (forms[capture], forms[form])[:: 1 if is_capture_first else -1]
    stored_count = import_flows(tmp_path, first).new_counts.total()
    assert count_trained_flows(tmp_path, job=1) == stored_count >= FLOW_COUNT
    stats = import_flows(tmp_path, second)
    assert stats.new_counts.total() == stats.shared_budget_count
    assert count_trained_flows(tmp_path, job=2) == 0


def test_all_forms_in_one_import_are_trained_on_once(tmp_path, forms):
    import_flows(tmp_path, [path for form in ("whole", *FORMS) for path in forms[form]])
    assert count_trained_flows(tmp_path, job=1) == FLOW_COUNT


@pytest.mark.parametrize("form", FORMS)
def test_later_traffic_of_the_same_connections_has_its_own_budget(tmp_path, forms, form):
    import_flows(tmp_path, forms[form])
    count_trained_flows(tmp_path, job=1)
    import_flows(tmp_path, [write_capture(tmp_path / "later.pcap", START_SECONDS + 500, seed=1)])
    assert count_trained_flows(tmp_path, job=2) == FLOW_COUNT


@pytest.mark.parametrize("form", FORMS)
def test_evicted_traffic_is_recognized_in_another_form(tmp_path, forms, form):
    import_flows(tmp_path, forms["whole"])
    count_trained_flows(tmp_path, job=1)
    later = write_capture(tmp_path / "later.pcap", START_SECONDS + 9000, seed=1)
    assert import_flows(tmp_path, [later], max_flows=FLOW_COUNT).evicted_count == FLOW_COUNT
    assert import_flows(tmp_path, forms[form]).new_counts == {}


def test_row_without_addresses_does_not_relabel_its_probable_match(tmp_path, forms):
    import_flows(tmp_path, forms["whole"])
    stats = import_flows(tmp_path, forms["no addresses"], "worm")
    assert (stats.new_counts, stats.relabeled_counts, stats.shared_budget_count) == (
        {"worm": FLOW_COUNT},
        {},
        FLOW_COUNT,
    )
    assert import_flows(tmp_path, forms["seconds"], "worm").relabeled_counts == {"benign": FLOW_COUNT}


@pytest.mark.parametrize(
    ("stored", "imported"),
    [
        *(("whole", form) for form in FORMS),
        *((form, "whole") for form in ("seconds", "minutes", "local time", "no addresses")),
    ],
)
def test_flows_stored_by_version_1_are_recognized_in_another_form(tmp_path, forms, stored, imported):
    with closing(Database(tmp_path / "flows.db", MIGRATIONS[:1])) as database, database.transaction():
        for batch in LabeledFlowImporter(forms[stored], None, "benign", FlowFilter()):
            for fingerprint, features in zip(batch.fingerprints.tolist(), batch.features, strict=True):
                row = database.execute("INSERT INTO flows VALUES (NULL, ?, ?)", (fingerprint, features.tobytes()))
                database.execute("INSERT INTO ledger VALUES (?, 'benign', 1)", (row.lastrowid,))
    stats = import_flows(tmp_path, forms[imported])
    assert stats.new_counts.total() == stats.shared_budget_count == FLOW_COUNT - stats.existing_count
    assert count_trained_flows(tmp_path, job=2) == 0
