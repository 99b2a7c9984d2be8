"""A distilled CNN-GRU against three baselines and against the same student with no teacher.

    python -m experiments.distillation nsl-kdd DATA_DIR --out DIR     # DATA_DIR holds KDDTrain+ and KDDTest+
    python -m experiments.distillation cicids2017 TABLE --out DIR

Every arm has the same rows and step count, and selects one of four settings by macro F1 on the validation rows.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from common.learning.architectures import InputScaler, Mlp, Network, Student, Teacher
from experiments.distillation_report import write_report
from server.datasets.dataset import Dataset
from server.datasets.loader import DatasetLoader
from server.evaluation.classification import ClassificationReport, build_classification_report, count_predictions
from server.pretraining.distillation import LABEL_WEIGHT, TEMPERATURE
from server.pretraining.training_loop import (
    LossFunction,
    TrainingSchedule,
    compute_logits,
    make_cross_entropy_loss,
    make_distillation_loss,
    train_network,
)

TUNING_SEED = 0


def make_focal_loss(targets: NDArray[np.int64], gamma: float) -> LossFunction:
    """−(1 − p)^γ · log p, where p is the probability of the true class (Lin et al. 2017)."""
    target_tensor = torch.from_numpy(targets)

    def compute_loss(logits: Tensor, batch_indices: Tensor) -> Tensor:
        cross_entropies = cross_entropy(logits, target_tensor[batch_indices], reduction="none")
        return ((1 - (-cross_entropies).exp()) ** gamma * cross_entropies).mean()

    return compute_loss


class Cnn(Network):
    """Three pooled convolutions along the row, then two fully connected layers."""

    FILTERS = (16, 32, 32)

    def __init__(self, scaler: InputScaler, class_count: int) -> None:
        super().__init__(scaler, self.FILTERS[-1] * (len(scaler.mean) // 8), (128,), class_count, dropout=0.1)
        self.convolutions = nn.ModuleList(nn.Conv1d(*sizes, 3, padding=1) for sizes in pairwise((1, *self.FILTERS)))

    def extract_features(self, rows: Tensor) -> Tensor:
        feature_maps = self.scaling(rows)[:, None]
        for convolution in self.convolutions:
            feature_maps = nn.functional.max_pool1d(convolution(feature_maps), 2).relu()
        return feature_maps.flatten(1)


@dataclass(frozen=True)
class Arm:
    network: Callable[[InputScaler, int], Network]
    grid: dict[str, tuple[float, ...]]  # the search grid: `learning_rate`, `max_class_rows`, focal loss `gamma`
    distillation: tuple[float, float] | None = None  # λ and T

    def list_settings(self) -> list[dict[str, float]]:
        return [dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())]


_MAX_CLASS_ROWS = (1000, 5000)
_STUDENT_GRID: dict[str, tuple[float, ...]] = {"learning_rate": (0.01, 0.03), "max_class_rows": _MAX_CLASS_ROWS}
ARMS = {
    "MLP": Arm(Mlp, {"learning_rate": (0.001, 0.002, 0.005, 0.01)}),
    "CNN, focal loss": Arm(Cnn, {"learning_rate": (0.003, 0.01), "gamma": (1, 2)}),
    "MLP, under-sampled": Arm(Mlp, {"learning_rate": (0.002, 0.005), "max_class_rows": _MAX_CLASS_ROWS}),
    "teacher": Arm(Teacher, {"learning_rate": (0.003, 0.01), "max_class_rows": _MAX_CLASS_ROWS}),
    "student, no teacher": Arm(Student, _STUDENT_GRID),
    "student, paper's λ and T": Arm(Student, _STUDENT_GRID, (0.05, 3.0)),
    "student, pretrain's λ and T": Arm(Student, _STUDENT_GRID, (LABEL_WEIGHT, TEMPERATURE)),
}


def train_arm(
    arm: Arm, setting: dict[str, float], training: Dataset, teacher: Network | None, steps: int, seed: int
) -> tuple[Network, list[float]]:
    torch.manual_seed(seed)
    network = arm.network(InputScaler.fit(training.values), len(training.classes))
    rows = training.sample_per_group(int(setting.get("max_class_rows", len(training))), ["label"], seed)
    targets = rows.encode_labels(training.classes)
    if arm.distillation:
        assert teacher
        loss = make_distillation_loss(targets, compute_logits(teacher, rows.values), *arm.distillation)
    else:
        loss = make_focal_loss(targets, setting["gamma"]) if "gamma" in setting else make_cross_entropy_loss(targets)
    return network, train_network(network, rows.values, loss, TrainingSchedule(steps, setting["learning_rate"]))


def evaluate_network(network: Network, rows: Dataset, classes: tuple[str, ...]) -> ClassificationReport:
    return build_classification_report(
        count_predictions(rows, classes, compute_logits(network, rows.values).argmax(1).numpy()), classes
    )


def compare_arms(training: Dataset, validation: Dataset, tests: dict[str, Dataset], steps: int, seeds: int) -> Any:
    classes = training.classes
    teachers: dict[int, Network] = {}
    results = {}
    for name, arm in ARMS.items():
        settings = arm.list_settings()
        candidates = [
            train_arm(arm, setting, training, teachers.get(TUNING_SEED), steps, TUNING_SEED)[0] for setting in settings
        ]
        scores = [evaluate_network(network, validation, classes)["macro_f1"] for network in candidates]
        best_index = int(np.argmax(scores))
        print(f"{name}: chose {settings[best_index]} by validation macro F1 {np.round(scores, 3)}", file=sys.stderr)
        networks, runs = {TUNING_SEED: candidates[best_index]}, []
        for seed in range(1, seeds + 1):
            networks[seed], curve = train_arm(arm, settings[best_index], training, teachers.get(seed), steps, seed)
            runs.append(
                {
                    "curve": curve,
                    "tests": {test: evaluate_network(networks[seed], rows, classes) for test, rows in tests.items()},
                }
            )
        if name == "teacher":
            teachers = networks
        parameter_count = sum(weight.numel() for weight in candidates[best_index].parameters())
        results[name] = {"setting": settings[best_index], "weights": parameter_count, "runs": runs}
    return {"steps": steps, "classes": classes, "tests": list(tests), "arms": results}


def load_nsl_kdd(directory: Path) -> tuple[Dataset, dict[str, Dataset]]:
    """Load the training rows and two test sets: KDDTest+, and a random split as in papers that report 99%."""
    rows, test_rows = (DatasetLoader(directory.glob(f"{name}.txt*")).load() for name in ("KDDTrain+", "KDDTest+"))
    is_test = rows.metadata.select(pl.int_range(pl.len()).shuffle(0).over("label") % 5 == 0).to_series().to_numpy()
    return rows.filter_rows(~is_test), {"KDDTest+": test_rows, "random split": rows.filter_rows(is_test)}


def load_cicids2017(table: Path) -> tuple[Dataset, dict[str, Dataset]]:
    """Load the training and test rows, without Heartbleed, whose 11 rows cannot be split three ways."""
    training, test = (
        DatasetLoader([table]).load().filter_rows(pl.col("label") != "heartbleed").split_holdout(0.2, seed=0)
    )
    return training, {"CICIDS2017": test}


def main() -> None:
    loaders = {"nsl-kdd": load_nsl_kdd, "cicids2017": load_cicids2017}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_set", choices=loaders)
    parser.add_argument("path", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="output directory for the figures and the raw results")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    training, tests = loaders[options.data_set](options.path)
    by_class = replace(training, metadata=training.metadata.with_columns(raw_label="label"))
    results = compare_arms(*by_class.split_holdout(0.2, seed=1), tests, options.steps, options.seeds)
    (options.out / f"{options.data_set}.json").write_text(json.dumps(results))
    print(write_report(results, options.out, options.data_set))


if __name__ == "__main__":
    main()
