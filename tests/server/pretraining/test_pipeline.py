import csv
import io
import json

import numpy as np
import polars as pl
import pytest

from common.detection.pipeline import FlowAnalyzer
from common.errors import FedidsError
from common.flows.meter import FlowMeter
from common.model.artifact import Model
from server.datasets.loader import DatasetLoader
from server.evaluation.classification import evaluate_model
from server.pretraining.distillation import pretrain_model
from server.pretraining.pipeline import build_model_file
from tests.support import packet_scenarios
from tests.support.labeled_data import (
    build_table_rows,
    generate_sized_flows,
    make_labeled_flow,
    write_capture,
    write_csv,
)

PAYLOAD_SIZES = {"BENIGN": 40, "DoS Hulk": 400, "Bot": 4000}


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    table_directory = tmp_path_factory.mktemp("data")
    invalid_flows = [make_labeled_flow(""), make_labeled_flow(flow_duration="?"), make_labeled_flow("BENIG")]
    write_csv(
        table_directory / "monday.csv", build_table_rows(generate_sized_flows(0, **PAYLOAD_SIZES) + invalid_flows)
    )
    (table_directory / "README.txt").write_text("Monday's flows")
    return table_directory


@pytest.fixture(scope="module")
def pretrain_run(table_directory, tmp_path_factory, ids_server):
    path = tmp_path_factory.mktemp("model") / "m.model"
    process = ids_server("pretrain", table_directory, "-o", path, "--json")
    assert process.returncode == 0, process.stderr
    return path, process


@pytest.fixture(scope="module")
def capture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captures")
    write_capture(directory / "quiet.pcap")
    write_capture(directory / "scan.pcap", scanner="10.0.0.66")
    write_capture(directory / "unlisted.pcap")
    lines = "path,label,attacker_ips,victim_ips\nquiet.pcap,benign,,\nscan.pcap,portscan,10.0.0.66,10.0.0.9\n"
    (directory / "labels.csv").write_text(lines)
    return directory


def test_pretrain_reports_row_counts_and_public_rows(pretrain_run):
    path, process = pretrain_run
    result, model = json.loads(process.stdout), Model.load(path)
    assert model.classes == ("benign", "botnet", "dos")
    training_row_count = sum(sum(counts.values()) for counts in result["training_rows"].values())
    assert (training_row_count, result["validation"]["rows"], [*result["left_out"].values()]) == (405, 45, [1, 1, 1])
    assert "skipped README.txt" in process.stderr
    assert f"gateways will receive {len(model.public_rows)} rows of your data" in process.stderr
    assert model.aggregate_detector["threshold"] == Model.load().aggregate_detector["threshold"]
    assert "only other tools' tables show botnet" in process.stderr
    assert not [name for name in model.columns if "port" in name or "win" in name or name.endswith("_ip")]


@pytest.mark.parametrize(("tool", "expected_classes"), [("2017", set()), ("fedids", {"botnet"})])
def test_new_class_raises_incidents_only_if_trained_on_native_flows(tmp_path, tool, expected_classes):
    table = write_csv(tmp_path / "t.csv", build_table_rows(generate_sized_flows(0, BENIGN=40, Bot=4000), tool))
    build_model_file([table], tmp_path / "m", [], [], 0, print)
    detector, meter = FlowAnalyzer(Model.load(tmp_path / "m")), FlowMeter(emit_interim=True, emit_final=False)
    packets = packet_scenarios.merge_packets(packet_scenarios.generate_modbus_polling("10.0.0.5", "10.0.0.9", 30))
    rows = np.concatenate(
        [rows.copy() for batches in (meter.process_packets(packets), meter.flush()) for rows in batches]
    )
    botnet_probabilities = np.tile(np.float32([0, 1]), (len(rows), 1))
    assert {
        incident.kind for incident in detector.process_flows(rows, botnet_probabilities) + detector.advance_clock()
    } == expected_classes


def test_evaluate_warns_about_different_dialect(pretrain_run, tmp_path, ids_server):
    table = write_csv(tmp_path / "t.csv", build_table_rows(generate_sized_flows(1, **PAYLOAD_SIZES), "corrected"))
    process = ids_server("evaluate", pretrain_run[0], table, "--json")
    assert json.loads(process.stdout)["macro_f1"] > 0.98
    assert "cuts connections into flows differently" in process.stderr
    assert "450 rows: macro F1" in ids_server("evaluate", pretrain_run[0], table).stdout


def test_flows_predicts_each_table_row_and_escapes_formulas(pretrain_run, tmp_path, ids_agent):
    benign, dos, botnet = generate_sized_flows(2, **PAYLOAD_SIZES)[::150]
    flows = [botnet | {"label": "=1+1"}, make_labeled_flow(flow_duration="?"), benign | {"init_bwd_win_byts": -1}, dos]
    process = ids_agent("flows", write_csv(tmp_path / "t.csv", build_table_rows(flows)), "--model", pretrain_run[0])
    rows = list(csv.DictReader(io.StringIO(process.stdout)))
    assert [row["prediction"] for row in rows] == ["botnet", "", "benign", "dos"]
    assert (rows[0]["Label"], rows[2]["Init_Win_bytes_backward"]) == ("'=1+1", "-1")
    assert "1 of 4 rows have no prediction" in process.stderr


def test_unlabeled_scored_output_can_be_scored_again(pretrain_run, tmp_path, ids_agent):
    table = write_csv(
        tmp_path / "t.csv", [row[:-1] for row in build_table_rows(generate_sized_flows(2, **PAYLOAD_SIZES))]
    )
    first, second = tmp_path / "first.parquet", tmp_path / "second.parquet"
    ids_agent("flows", table, "--model", pretrain_run[0], "-o", first)
    ids_agent("flows", first, "--model", pretrain_run[0], "-o", second)
    assert pl.read_parquet(first).height == 450
    assert pl.read_parquet(first).equals(pl.read_parquet(second))


def test_flows_with_default_model_overwrites_output(tmp_path, ids_agent):
    output = write_csv(tmp_path / "out.csv", [["old"]])
    ids_agent(
        "flows",
        write_csv(tmp_path / "t.csv", build_table_rows([make_labeled_flow()])),
        "--model",
        "default",
        "-o",
        output,
    )
    assert "prediction" in output.read_text()


def test_captures_train_on_interim_records_and_evaluate_on_final_ones(capture_directory):
    loader = DatasetLoader([capture_directory])
    dataset = loader.load()
    assert len(dataset) > 50
    assert loader.skipped_row_counts.total() == 20
    assert "skipped unlisted.pcap: no label file lists them" in loader.warnings
    model = pretrain_model(dataset, step_scale=0.2)
    assert model.id == pretrain_model(dataset, step_scale=0.2).id
    confusion = evaluate_model(
        model, DatasetLoader([capture_directory]).read_batches(model.dialect, model.columns, include_interim=False)
    )["confusion"]
    assert confusion == {"benign": {"benign": 20, "portscan": 0}, "portscan": {"benign": 0, "portscan": 30}}


def test_public_option_replaces_source_of_public_rows(table_directory, capture_directory, tmp_path):
    messages = []
    build_model_file([table_directory], tmp_path / "m", ["DoS"], [capture_directory], 0, messages.append)
    model = Model.load(tmp_path / "m")
    assert model.classes == ("benign", "dos")
    assert {*map(tuple, model.public_rows)} == {*map(tuple, DatasetLoader([capture_directory]).load().values)}
    assert {*model.public_labels} == {0, -1}
    assert any("public rows have no dos" in line for line in messages)


def test_invalid_input_is_rejected_before_training(table_directory, capture_directory, tmp_path):
    def get_error_message(paths, output=tmp_path / "m", classes=()):
        with pytest.raises(FedidsError) as error:
            build_model_file(paths, output, classes, [], 0, print)
        return str(error.value)

    assert "no labeled table or capture" in get_error_message([tmp_path])
    assert "is not a model file" in get_error_message([table_directory], table_directory / "monday.csv")
    assert "cannot be written" in get_error_message([table_directory], tmp_path / "absent/m")
    assert "no rows of worm; the data has benign" in get_error_message([table_directory], classes=["worm"])
    assert "needs benign rows and attack rows" in get_error_message([capture_directory / "quiet.pcap"])
    assert "no labels to use" in get_error_message([capture_directory / "unlisted.pcap"])
    assert "no Label column" in get_error_message(
        [write_csv(tmp_path / "a.csv", [row[:-1] for row in build_table_rows([make_labeled_flow()])])]
    )
    assert "no labeled row" in get_error_message(
        [write_csv(tmp_path / "b.csv", build_table_rows([make_labeled_flow("No Label")]))]
    )
    assert "no labeled row" in get_error_message([write_csv(tmp_path / "c.csv", build_table_rows([]))])
