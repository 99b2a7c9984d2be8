"""Partitioning of a dataset into public, client, validation and test rows.

No row is used twice, and rows with equal inputs are in the same partition. The test rows depend only on the data, so no
experiment, under any seed, trains or is tuned on a test row of another.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from common.class_labels import BENIGN, parse_class_name
from common.errors import ConfigError, InvalidDataError
from common.tables.dialects import DIALECTS, TIMING_FEATURES
from server.datasets.dataset import Dataset, compute_row_fingerprints
from server.datasets.loader import DatasetLoader
from server.simulation.config import ExperimentConfig, LabelConfig

TEST_PERCENT = 15
MAX_HELD_OUT_ROWS = 10_000  # per label, in each of the test and validation sets
_RESPONSE_COUNT_COLUMN = "tot_bwd_pkts"
_PORT_COLUMN = "dst_port"


@dataclass(frozen=True)
class WeightedDataset:
    """Rows with their class indices and their weights in scores."""

    values: NDArray[np.float32]
    labels: NDArray[np.int64]
    weights: NDArray[np.float64]

    def select_rows(self, mask: NDArray[np.bool_]) -> "WeightedDataset":
        return WeightedDataset(self.values[mask], self.labels[mask], self.weights[mask])

    @staticmethod
    def concatenate(parts: "list[WeightedDataset]") -> "WeightedDataset":
        return WeightedDataset(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )


@dataclass(frozen=True)
class DatasetSplit:
    dialect: str
    columns: tuple[str, ...]
    classes: tuple[str, ...]  # first those with public rows, then in the order that jobs add them
    class_count_by_job: list[int]  # before the first job, and after each job
    public: WeightedDataset
    client_datasets: list[list[WeightedDataset]]  # by job, then by client
    validation: WeightedDataset
    test: WeightedDataset


def load_experiment_dataset(path: Path, experiment: ExperimentConfig) -> Dataset:
    loader = DatasetLoader([path])
    dialect, columns = loader.input_schema
    if experiment.columns == "all" and loader.tables:
        table = next(iter(loader.tables.values()))
        dialect = table.dialect.name
        columns = tuple(
            name
            for name, column in DIALECTS[dialect].native_columns.items()
            if {*column.meta.root_names()} <= {*table.column_names}
        )
    dataset = loader.load(dialect, columns)
    if _PORT_COLUMN not in columns:
        return dataset
    # The probes of a scan differ only in their port, so they form one group.
    groups = compute_row_fingerprints(np.delete(dataset.values, columns.index(_PORT_COLUMN), axis=1))
    return replace(dataset, metadata=dataset.metadata.with_columns(group=groups))


def _compute_test_mask(dataset: Dataset) -> NDArray[np.bool_]:
    """Select test rows by a hash of their timing features, which every experiment reads, whatever its columns."""
    timing_indices = [dataset.columns.index(name) for name in TIMING_FEATURES if name in dataset.columns]
    values = dataset.values[:, timing_indices] if timing_indices else dataset.values
    return compute_row_fingerprints(values) % 100 < TEST_PERCENT


class _GroupPartitioner:
    """Assigns rows to partitions so that no group of equal rows spans two of them."""

    def __init__(self, dataset: Dataset, is_test_row: NDArray[np.bool_]) -> None:
        self._groups = np.unique(dataset.metadata["group"].to_numpy(), return_inverse=True)[1]
        self._group_partitions = np.full(len(dataset), "", "U10")  # empty until the group is assigned
        self._is_assigned = is_test_row.copy()

    def assign_rows(
        self, row_indices: NDArray[np.intp], max_row_count: int, partition: str, rng: np.random.Generator
    ) -> NDArray[np.intp]:
        """Assign up to `max_row_count` of `row_indices` to `partition`, from groups that no other partition has."""
        is_group_available = np.isin(self._group_partitions[self._groups[row_indices]], ("", partition))
        row_indices = row_indices[is_group_available & ~self._is_assigned[row_indices]]
        group_ranks = rng.permutation(len(self._group_partitions))
        row_indices = row_indices[np.argsort(group_ranks[self._groups[row_indices]], kind="stable")[:max_row_count]]
        self._group_partitions[self._groups[row_indices]] = partition
        self._is_assigned[row_indices] = True
        return rng.permutation(row_indices)


def _find_label_rows(dataset: Dataset, key: str) -> NDArray[np.intp]:
    for column in "label", "raw_label":
        row_indices = np.flatnonzero(dataset.metadata.select(pl.col(column).str.to_lowercase() == key.lower()))
        if len(row_indices):
            return row_indices
    available_labels = ", ".join(dataset.metadata["raw_label"].unique().sort().head(40))
    raise InvalidDataError(f"the data has no rows labeled {key}; it has {available_labels}")


def _compute_row_weights(dataset: Dataset, row_indices: NDArray[np.intp], label: LabelConfig) -> NDArray[np.float64]:
    weights = np.ones(len(row_indices))
    if label.no_response_fraction and _RESPONSE_COUNT_COLUMN in dataset.columns:
        has_no_response = dataset.values[row_indices, dataset.columns.index(_RESPONSE_COUNT_COLUMN)] == 0
        weights = np.where(
            has_no_response,
            label.no_response_fraction / max(has_no_response.sum(), 1),
            (1 - label.no_response_fraction) / max((~has_no_response).sum(), 1),
        )
    return label.weight * weights / (weights.sum() or 1)


def partition_dataset(dataset: Dataset, experiment: ExperimentConfig, seed: int) -> DatasetSplit:
    labels, jobs = experiment.labels, range(1, experiment.job_count + 1)
    rows_by_label = {key: _find_label_rows(dataset, key) for key in labels}
    class_names = {
        key: parse_class_name(name)
        if (name := labels[key].class_name)
        else dataset.metadata["label"][int(row_indices[0])]
        for key, row_indices in rows_by_label.items()
    }
    first_jobs = {key: 0 if label.public_row_count else min(label.jobs, default=1) for key, label in labels.items()}
    if not any(class_names[key] == BENIGN and label.public_row_count for key, label in labels.items()):
        raise ConfigError("the experiment needs public benign rows, to fit the scaling on")
    classes = tuple(dict.fromkeys([BENIGN, *(class_names[key] for key in sorted(labels, key=first_jobs.__getitem__))]))
    class_count_by_job = [len({class_names[key] for key in labels if first_jobs[key] <= job}) for job in (0, *jobs)]
    client_row_counts = {
        key: np.outer(np.isin(jobs, label.jobs), label.client_row_counts or [0] * experiment.client_count)
        / experiment.downscale_factor
        for key, label in labels.items()
    }
    client_row_counts = {key: np.rint(table).astype(int) for key, table in client_row_counts.items()}

    def build_subset(key: str, row_indices: NDArray[np.intp]) -> WeightedDataset:
        label = np.full(len(row_indices), classes.index(class_names[key]))
        return WeightedDataset(
            dataset.values[row_indices], label, _compute_row_weights(dataset, row_indices, labels[key])
        )

    is_test_row = _compute_test_mask(dataset)
    partitioner, rng = _GroupPartitioner(dataset, is_test_row), np.random.default_rng([seed, 1])
    subsets_by_label = []
    for key in labels:
        assigned_rows = partitioner.assign_rows(rows_by_label[key], client_row_counts[key].sum(), "nodes", rng)
        if len(assigned_rows) < client_row_counts[key].sum():
            raise InvalidDataError(
                f"the data has {len(rows_by_label[key]):,} rows of {key}, too few to give nodes "
                f"{client_row_counts[key].sum():,} and keep {TEST_PERCENT}% for the test; raise divide_by"
            )
        rows_by_client = np.split(assigned_rows, client_row_counts[key].cumsum()[:-1])
        subsets_by_label.append([build_subset(key, row_indices) for row_indices in rows_by_client])
    public = [
        build_subset(key, partitioner.assign_rows(rows_by_label[key], label.public_row_count, "public", rng))
        for key, label in labels.items()
    ]
    test, validation = [], []
    for key in (key for key, label in labels.items() if label.weight):
        test_rows = rows_by_label[key][is_test_row[rows_by_label[key]]]
        test.append(build_subset(key, np.random.default_rng(0).permutation(test_rows)[:MAX_HELD_OUT_ROWS]))
        validation.append(
            build_subset(key, partitioner.assign_rows(rows_by_label[key], MAX_HELD_OUT_ROWS, "validation", rng))
        )
        if not (len(test[-1].labels) and len(validation[-1].labels)):
            raise InvalidDataError(
                f"the data has {len(rows_by_label[key]):,} rows of {key}, too few to hold some out for "
                "validation and the test; give the nodes or the SOC fewer"
            )
    client_datasets = [WeightedDataset.concatenate(list(parts)) for parts in zip(*subsets_by_label, strict=True)]
    client_datasets_by_job = [
        client_datasets[start : start + experiment.client_count]
        for start in range(0, len(client_datasets), experiment.client_count)
    ]
    return DatasetSplit(
        dataset.dialect,
        dataset.columns,
        classes,
        class_count_by_job,
        WeightedDataset.concatenate(public),
        client_datasets_by_job,
        WeightedDataset.concatenate(validation),
        WeightedDataset.concatenate(test),
    )
