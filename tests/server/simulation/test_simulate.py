import json
from pathlib import Path

import numpy as np
import pytest

from common.config.loader import read_settings
from common.errors import InvalidDataError
from common.tables.dialects import TIMING_FEATURES
from server.simulation.config import ExperimentConfig
from server.simulation.partitioning import WeightedDataset, load_experiment_dataset, partition_dataset

EXPERIMENT_DIRECTORY = Path(__file__).parents[3] / "experiments"
SKEWED_EXPERIMENT_PATH = EXPERIMENT_DIRECTORY / "skewed.yaml"


@pytest.fixture(scope="module")
def table(data):
    return data / "flows/cicids2017/rows.csv.gz"


@pytest.fixture(scope="module")
def skewed_inputs(table):
    experiment = read_settings(SKEWED_EXPERIMENT_PATH, ExperimentConfig)
    return load_experiment_dataset(table, experiment), experiment


@pytest.mark.parametrize("path", sorted(EXPERIMENT_DIRECTORY.glob("*.yaml")), ids=lambda path: path.name)
def test_every_experiment_file_has_valid_jobs(path):
    experiment = read_settings(path, ExperimentConfig)
    assert all(experiment.build_job_config(arm, (), {}).rounds for arm in experiment.arms)


def test_partitions_are_disjoint_ignoring_port(skewed_inputs):
    split = partition_dataset(*skewed_inputs, seed=0)
    partitions = split.public, WeightedDataset.concatenate(split.client_datasets[0]), split.validation, split.test
    distinct_rows = [
        {row.tobytes() for row in np.delete(partition.values, split.columns.index("dst_port"), 1)}
        for partition in partitions
    ]
    assert sum(map(len, distinct_rows)) == len(set().union(*distinct_rows))


def test_test_rows_are_never_used_by_another_experiment(skewed_inputs, table):
    other_experiment = read_settings(EXPERIMENT_DIRECTORY / "new_attack_ftp.yaml", ExperimentConfig)
    test_rows, non_test_rows = set(), set()
    for split in (
        partition_dataset(*skewed_inputs, seed=0),
        partition_dataset(*skewed_inputs, seed=1),
        partition_dataset(load_experiment_dataset(table, other_experiment), other_experiment, seed=2),
    ):
        timing_indices = [split.columns.index(name) for name in TIMING_FEATURES]
        non_test = WeightedDataset.concatenate(
            [split.public, split.validation, *(dataset for datasets in split.client_datasets for dataset in datasets)]
        )
        test_rows |= {row.tobytes() for row in split.test.values[:, timing_indices]}
        non_test_rows |= {row.tobytes() for row in non_test.values[:, timing_indices]}
    assert len(test_rows) > 5000
    assert not test_rows & non_test_rows


def test_split_matches_published_counts_and_class_weights(skewed_inputs):
    split = partition_dataset(*skewed_inputs, seed=0)
    assert split.classes == ("benign", "dos", "ddos", "portscan")
    assert np.bincount(split.client_datasets[0][7].labels).tolist() == [858, 744, 473, 486]
    np.testing.assert_allclose(np.bincount(split.test.labels, split.test.weights), [295665, 46025, 25605, 31761])
    hulk = split.test.select_rows(split.test.labels == 1)
    assert np.average(hulk.values[:, split.columns.index("tot_bwd_pkts")] == 0, weights=hulk.weights) == pytest.approx(
        0.28
    )


def test_insufficient_rows_raise_instead_of_repeating(skewed_inputs):
    dataset, experiment = skewed_inputs
    with pytest.raises(InvalidDataError, match="30,802 rows of BENIGN, too few"):
        partition_dataset(dataset, experiment.model_copy(update={"downscale_factor": 10}), seed=0)


def test_simulate_learns_skewed_split_privately_and_saves_usable_model(ids_server, ids_agent, table, tmp_path):
    model = tmp_path / "global.model"
    process = ids_server(
        "simulate",
        SKEWED_EXPERIMENT_PATH,
        "--data",
        table,
        "--epsilon",
        1,
        "--json",
        "--save-model",
        model,
        "-o",
        tmp_path,
    )
    results = json.loads(process.stdout)
    assert 0.999 < results["epsilon_spent"] <= 1
    assert results["weighted_f1"] > 0.975
    assert results["node_weighted_f1"] == pytest.approx([results["weighted_f1"]] * 10, abs=0.01)
    assert {"results.md", "rounds.png", "nodes.png"} <= {path.name for path in tmp_path.iterdir()}
    excerpt = table.parents[1] / "as_published/cicids2017_ml_infinity_nan.csv"
    assert "prediction" in ids_agent("flows", excerpt, "--model", model).stdout.partition("\n")[0]
