"""The MLP of Elnakib et al. on four classes of CICIDS2017, compared with the student that `pretrain` produces.

    python -m experiments.centralized TABLE

Rows with equal inputs stay on one side of the split. Test classes are weighted to the sizes in the paper's test set.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from common.flows.feature_schema import FEATURES
from common.learning.architectures import InputScaler, Mlp
from common.model.inference import Predictor
from common.tables.dialects import CICIDS2017_DIALECT
from experiments.distillation_report import format_markdown_table, format_mean_std
from server.datasets.dataset import Dataset
from server.datasets.loader import DatasetLoader
from server.pretraining.distillation import pretrain_model
from server.pretraining.training_loop import TrainingSchedule, compute_logits, make_cross_entropy_loss, train_network

PAPER_TEST_ROW_COUNTS = {"benign": 295_665, "ddos": 25_605, "dos": 46_025, "portscan": 31_761}
CLASSES = tuple(PAPER_TEST_ROW_COUNTS)
HULK_NO_RESPONSE_FRACTION = 0.28  # the fraction in the full dataset; a deduplicated sample has fewer
LEARNING_RATES = (0.001, 0.003, 0.01)
STEP_COUNT = 2000
# The paper's 78 columns, without the port, the two initial window sizes and a duplicate column.
PAPER_COLUMNS = [feature.name for feature in FEATURES if feature.cicids2017 and not feature.name.startswith("init_")]


def select_paper_classes(dataset: Dataset) -> Dataset:
    indexed = replace(dataset, metadata=dataset.metadata.with_row_index("row"))
    hulk = pl.col("raw_label").str.contains("(?i)hulk")
    return indexed.filter_rows(pl.col("label").is_in(CLASSES) & ((pl.col("label") != "dos") | hulk))


def compute_weighted_confusion(test: Dataset, predicted: NDArray[np.intp], natural_mix: bool) -> NDArray[np.float64]:
    targets = test.encode_labels(CLASSES)
    weights = (np.array([*PAPER_TEST_ROW_COUNTS.values()]) / np.bincount(targets))[targets]
    if natural_mix:
        hulk = targets == CLASSES.index("dos")
        no_response = test.values[hulk, test.columns.index("tot_bwd_pkts")] == 0
        weights[hulk] *= np.where(
            no_response,
            HULK_NO_RESPONSE_FRACTION / no_response.mean(),
            (1 - HULK_NO_RESPONSE_FRACTION) / (~no_response).mean(),
        )
    confusion = np.zeros((len(CLASSES), len(CLASSES)))
    np.add.at(confusion, (targets, predicted), weights)
    return confusion


def compute_class_f1(confusion: NDArray[np.float64]) -> NDArray[np.float64]:
    return 2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1))


def compute_weighted_f1(confusion: NDArray[np.float64]) -> float:
    return float(np.average(compute_class_f1(confusion), weights=confusion.sum(axis=1)))


def train_and_predict_mlp(training: Dataset, test: Dataset, learning_rate: float, seed: int) -> NDArray[np.intp]:
    torch.manual_seed(seed)
    network = Mlp(InputScaler.fit(training.values), len(CLASSES))
    train_network(
        network,
        training.values,
        make_cross_entropy_loss(training.encode_labels(CLASSES)),
        TrainingSchedule(STEP_COUNT, learning_rate),
    )
    return compute_logits(network, test.values).argmax(1).numpy()


def select_learning_rate(training: Dataset, validation: Dataset) -> float:
    def compute_score(learning_rate: float) -> float:
        return compute_weighted_f1(
            compute_weighted_confusion(validation, train_and_predict_mlp(training, validation, learning_rate, 0), False)
        )

    return max(LEARNING_RATES, key=compute_score)


def format_result_row(arm: str, test: Dataset, runs: list[NDArray[np.intp]]) -> list[str]:
    sample_mix, natural_mix = ([compute_weighted_confusion(test, run, mix) for run in runs] for mix in (False, True))
    total = np.sum(sample_mix, axis=0)
    return [
        arm,
        *(
            format_mean_std([compute_weighted_f1(confusion) for confusion in mix], 4)
            for mix in (sample_mix, natural_mix)
        ),
        f"{compute_class_f1(total).mean():.4f}",
        f"{total[0, 1:].sum() / total[0].sum():.2%}",
        *(
            f"{precision:.3f} / {recall:.3f}"
            for precision, recall in zip(total.diagonal() / total.sum(0), total.diagonal() / total.sum(1), strict=True)
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    common_dataset = select_paper_classes(DatasetLoader([options.table]).load())
    paper_dataset = select_paper_classes(DatasetLoader([options.table]).load(CICIDS2017_DIALECT.name, PAPER_COLUMNS))
    if not common_dataset.metadata["label"].equals(paper_dataset.metadata["label"]):
        sys.exit("some rows are usable with one set of columns and not the other")
    remainder, test = common_dataset.split_holdout(0.2, seed=0)
    splits = (*remainder.split_holdout(0.15, seed=1), test)
    print("training, validation and test rows:", *map(len, splits), file=sys.stderr)
    seeds, rows = range(1, options.seeds + 1), []
    for dataset in (paper_dataset, common_dataset):
        training, validation, holdout = (
            dataset.filter_rows(pl.col("row").is_in(split.metadata["row"].implode())) for split in splits
        )
        learning_rate = select_learning_rate(training, validation)
        runs = [train_and_predict_mlp(training, holdout, learning_rate, seed) for seed in seeds]
        rows.append(format_result_row(f"MLP, {len(dataset.columns)} columns, rate {learning_rate}", holdout, runs))
    runs = [
        Predictor(pretrain_model(splits[0], seed=seed)).predict_probabilities(test.values).argmax(axis=1)
        for seed in seeds
    ]
    rows.append(format_result_row("`pretrain`'s student", test, runs))
    header = ["model", "weighted F1", "natural mix", "macro F1", "false positive rate", *CLASSES]
    print(format_markdown_table(header, rows))


if __name__ == "__main__":
    main()
