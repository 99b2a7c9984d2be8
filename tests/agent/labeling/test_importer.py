import gzip
import json

import polars as pl
import pytest

from agent.config import GatewayConfig
from agent.fleet.enrollment import enroll_gateway
from agent.labeling.flow_filter import FlowFilter
from agent.labeling.service import LabelingService, NoMatchingFlowsError
from agent.store.labeled_flows import FlowStore
from common.errors import InvalidDataError
from common.flows.feature_schema import FEATURES
from common.messaging.credentials import BrokerAddress, Identity
from common.tables.dialects import COMMON_FEATURES
from tests.support.scapy_captures import write_datagrams

# Six flows from an attacker, which are equal in every feature, and four from another host.
DATAGRAMS = [("10.0.0.5", 5000 + index, "10.0.0.9", 53) for index in range(6)] + [
    ("10.0.0.6", 5000 + index, "10.0.0.9", 53) for index in range(4)
]


@pytest.fixture
def config(tmp_path):
    return GatewayConfig(state_dir=tmp_path / "state")


def write_labeled_capture(directory, name, content):
    (directory / name).write_bytes(content)
    (directory / "labels.csv").write_text(
        f"path,label,attacker_ips,victim_ips\n{name},benign,,\n{name},Worm,10.0.0.5,*\n"
    )
    return directory / name


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_datagrams(tmp_path_factory.mktemp("capture") / "a.pcap", DATAGRAMS)


@pytest.fixture(scope="module")
def table(capture, ids_agent):
    rows = pl.read_csv(ids_agent("flows", capture).stdout.encode())
    return rows.with_columns(label=pl.when(src_ip="10.0.0.5").then(pl.lit("WORM")).otherwise(pl.lit("benign")))


def import_files(config, *paths, label="", **filter_fields):
    with LabelingService(config) as service:
        stats = service.import_files(paths, FlowFilter(**filter_fields), label).insert_stats
    return dict(stats.new_counts), stats.existing_count


def test_import_deduplicates_a_capture_against_its_copy_prefix_and_table(tmp_path, config, capture, table):
    content = capture.read_bytes()
    assert import_files(config, write_labeled_capture(tmp_path, "a.pcap", content)) == ({"worm": 6, "benign": 4}, 0)
    assert import_files(config, write_labeled_capture(tmp_path, "copy.pcap.gz", gzip.compress(content))) == ({}, 10)
    assert import_files(config, write_labeled_capture(tmp_path, "part.pcap", content[:-5])) == ({}, 9)
    table.reverse().write_csv(tmp_path / "a.csv", separator=";")
    assert import_files(config, tmp_path / "a.csv") == ({}, 10)
    table.with_columns(pl.col("timestamp").str.to_datetime(time_zone="UTC")).write_parquet(tmp_path / "a.parquet")
    assert import_files(config, tmp_path / "a.parquet") == ({}, 10)
    table.with_columns(timestamp=" " + pl.col("timestamp")).write_parquet(tmp_path / "padded.parquet")
    assert import_files(config, tmp_path / "padded.parquet") == ({}, 10)


def test_equal_rows_without_addresses_are_distinct_flows_and_are_stored_once(tmp_path, config, table):
    headers = {feature.name: feature.cicids2017 for feature in FEATURES if feature.cicids2017}
    table.select(*headers, "label").rename(headers).write_csv(tmp_path / "2017.csv")
    assert import_files(config, tmp_path / "2017.csv") == ({"worm": 6, "benign": 4}, 0)
    table.reverse().select("label", *COMMON_FEATURES, "icmp_type").write_csv(tmp_path / "portable.csv")
    assert import_files(config, tmp_path / "portable.csv") == ({}, 10)


def test_label_argument_applies_to_the_flows_that_match_the_filter(tmp_path, config, capture, table):
    assert import_files(config, capture, label="worm", hosts=["10.0.0.5"], ports=[5000, 5001]) == ({"worm": 2}, 0)
    table.drop("label").write_csv(tmp_path / "no_label.csv")
    assert import_files(config, tmp_path / "no_label.csv", label="worm", hosts=["10.0.0.5"]) == ({"worm": 4}, 2)
    table.drop("src_ip").write_csv(tmp_path / "no_source.csv")
    with pytest.raises(InvalidDataError, match="needs their addresses"):
        import_files(config, tmp_path / "no_source.csv", label="worm", hosts=["10.0.0.5"])


def test_import_skips_the_gateways_own_mqtt_connection(tmp_path, config):
    Identity.generate_for_soc(BrokerAddress(host="127.0.0.1", port=1883)).generate_for_gateway("a").write(
        tmp_path / "a.bundle"
    )
    enroll_gateway(config.state_dir, tmp_path / "a.bundle")
    own_datagrams = [("127.0.0.1", 5000, "127.0.0.1", 1883), ("127.0.0.1", 1883, "127.0.0.1", 5001)]
    other_datagrams = [("127.0.0.2", 5000, "127.0.0.1", 1883), ("127.0.0.1", 5000, "127.0.0.1", 80)]
    capture = write_datagrams(tmp_path / "a.pcap", own_datagrams + other_datagrams, tcp=True)
    assert import_files(config, capture, label="benign") == ({"benign": 2}, 0)


def test_import_without_labels_is_rejected_and_stores_nothing(tmp_path, config, capture, table):
    table.write_csv(tmp_path / "valid.csv")
    table.drop("label").write_csv(tmp_path / "no_label.csv")
    table.with_columns(label=pl.lit("NeedManualLabel")).write_csv(tmp_path / "blank.csv")
    for paths, error_type, message in (
        ([capture], InvalidDataError, r"put a labels\.csv beside it"),
        ([tmp_path / "valid.csv", tmp_path / "no_label.csv"], InvalidDataError, "no label column"),
        ([tmp_path / "blank.csv"], NoMatchingFlowsError, "no labeled flows; 10 without a label"),
    ):
        with pytest.raises(error_type, match=message):
            import_files(config, *paths)
    with FlowStore(config.state_dir) as store:
        assert store.get_budget_usage(1) == []


def test_label_and_status_commands_report_the_imported_flows(tmp_path, capture, ids_agent):
    result = ids_agent(
        "label", write_labeled_capture(tmp_path, "a.pcap", capture.read_bytes()), "--state-dir", tmp_path / "s"
    )
    assert "10 new flows: 6 worm, 4 benign\n" in result.stdout
    status = json.loads(ids_agent("status", "--state-dir", tmp_path / "s", "--json").stdout)
    assert status["labels"]["worm"] == {"flows": 6, "with_budget_left": 6, "epsilon_spent": 0}
    assert status["unused_labels"] == ["worm"]
    assert "worm: 6 flows" in ids_agent("status", "--state-dir", tmp_path / "s").stdout
