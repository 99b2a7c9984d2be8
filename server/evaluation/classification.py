"""Classification metrics: weighted scores for simulations, and the report of `evaluate` and `pretrain`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from common.class_labels import BENIGN
from common.model.artifact import Model
from common.model.inference import Predictor
from server.datasets.dataset import Dataset

_FloatArray = NDArray[np.float64]


def _divide_or_zero(numerators: _FloatArray, denominators: _FloatArray) -> _FloatArray:
    return np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 0)


@dataclass(frozen=True)
class ClassificationScores:
    """Metrics of a weighted confusion matrix. Class 0 is benign."""

    confusion: _FloatArray  # total weight by true class (row) and predicted class (column)

    @classmethod
    def from_predictions(
        cls, labels: NDArray[np.int64], weights: _FloatArray, predicted: NDArray[np.int64], class_count: int
    ) -> Self:
        cells = np.bincount(labels * class_count + predicted, weights, class_count**2)
        return cls(cells.reshape(class_count, class_count).astype(float))

    def reweight_classes(self, class_counts: NDArray[np.int64]) -> "ClassificationScores":
        """Return the scores under the class distribution `class_counts`."""
        return ClassificationScores(
            self.confusion * _divide_or_zero(class_counts.astype(float), self.confusion.sum(1))[:, None]
        )

    @property
    def present_class_mask(self) -> NDArray[np.bool_]:
        return self.confusion.sum(1) > 0

    @property
    def precision(self) -> _FloatArray:
        return _divide_or_zero(self.confusion.diagonal(), self.confusion.sum(0))

    @property
    def recall(self) -> _FloatArray:
        return _divide_or_zero(self.confusion.diagonal(), self.confusion.sum(1))

    @property
    def f1(self) -> _FloatArray:
        return _divide_or_zero(2 * self.confusion.diagonal(), self.confusion.sum(0) + self.confusion.sum(1))

    def compute_weighted_mean(self, class_values: _FloatArray) -> float:
        return float(class_values @ self.confusion.sum(1) / (self.confusion.sum() or 1))

    @property
    def weighted_f1(self) -> float:
        return self.compute_weighted_mean(self.f1)

    @property
    def macro_f1(self) -> float:
        return float(self.f1[self.present_class_mask].mean())

    @property
    def false_alarm_rate(self) -> float:
        return float(_divide_or_zero(self.confusion[:1, 1:].sum(1), self.confusion[:1].sum(1))[0])


ClassificationReport = dict[str, Any]  # JSON; docs/data.md lists the fields


def evaluate_model(model: Model, batches: Iterable[Dataset]) -> ClassificationReport:
    predictor = Predictor(model)
    counts: Counter[tuple[str, str, str]] = Counter()
    for batch in batches:
        counts += count_predictions(batch, model.labels, predictor.predict_probabilities(batch.values).argmax(axis=1))
    return {"model": model.id, **build_classification_report(counts, tuple(dict.fromkeys(model.labels)))}


def count_predictions(
    examples: Dataset, classes: Sequence[str], predicted: NDArray[np.intp]
) -> Counter[tuple[str, str, str]]:
    """Count rows by raw label, true class and predicted class."""
    # A model may have a separate class for a raw label that normalization merges, such as FTP-Patator.
    classes_by_key = {_strip_to_alphanumeric(name): name for name in classes}
    rows = examples.metadata.select("raw_label", "label", predicted=pl.Series(classes).gather(predicted))
    counts: Counter[tuple[str, str, str]] = Counter()
    for raw_label, label, prediction, count in rows.group_by(pl.all()).len().rows():
        counts[raw_label, classes_by_key.get(_strip_to_alphanumeric(raw_label), label), prediction] += count
    return counts


def _strip_to_alphanumeric(label: str) -> str:
    return "".join(filter(str.isalnum, label.casefold()))


def build_classification_report(counts: Counter[tuple[str, str, str]], classes: Sequence[str]) -> ClassificationReport:
    """Scores cover only rows of `classes`. Rows of other classes appear only in `confusion` and `labels`."""
    other_classes = sorted({label for _, label, _ in counts} - {*classes})
    confusion = {label: dict.fromkeys(classes, 0) for label in (*classes, *other_classes)}
    labels: dict[str, dict[str, Any]] = {}
    for (raw_label, label, predicted), count in sorted(counts.items()):
        confusion[label][predicted] += count
        label_counts = labels.setdefault(raw_label, {"class": label, "rows": 0, "right": 0, "flagged": 0})
        label_counts["rows"] += count
        label_counts["right"] += count * (predicted == label)
        label_counts["flagged"] += count * (predicted != BENIGN)
    scores = {name: _compute_class_scores(confusion, classes, name) for name in classes}
    present_scores = [score for score in scores.values() if score["rows"]]
    scored_row_count = sum(score["rows"] for score in present_scores)
    return {
        "rows": counts.total(),
        "scored_rows": scored_row_count,
        "accuracy": _divide_or_none(sum(confusion[name][name] for name in classes), scored_row_count),
        "macro_f1": _divide_or_none(sum(score["f1"] for score in present_scores), len(present_scores)),
        "weighted_f1": _divide_or_none(sum(score["f1"] * score["rows"] for score in present_scores), scored_row_count),
        "false_alarm_rate": _divide_or_none(scores[BENIGN]["rows"] - confusion[BENIGN][BENIGN], scores[BENIGN]["rows"]),
        "classes": scores,
        "other_classes": other_classes,
        "confusion": confusion,
        "labels": labels,
    }


def _compute_class_scores(confusion: dict[str, dict[str, int]], classes: Sequence[str], name: str) -> dict[str, Any]:
    correct_count, row_count = confusion[name][name], sum(confusion[name].values())
    predicted_count = sum(confusion[label][name] for label in classes)
    return {
        "rows": row_count,
        "precision": _divide_or_none(correct_count, predicted_count),
        "recall": _divide_or_none(correct_count, row_count),
        "f1": _divide_or_none(2 * correct_count, row_count + predicted_count) if row_count else None,
    }


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def format_classification_report(report: ClassificationReport) -> str:
    """Return the report as text. Class names and raw labels are already free of control characters."""
    classes = report["classes"]
    class_table: list[Sequence[Any]] = [
        ("class", "rows", "precision", "recall", "F1", *(f"as {name}" for name in classes))
    ]
    for name, prediction_counts in report["confusion"].items():
        if row_count := sum(prediction_counts.values()):
            scores = [classes.get(name, {}).get(score) for score in ("precision", "recall", "f1")]
            class_table.append((name, row_count, *scores, *prediction_counts.values()))
    lines = _format_table(class_table)
    if {*map(str.casefold, report["labels"])} - {*report["confusion"]}:
        label_table = [
            (
                raw_label,
                label_counts["rows"],
                label_counts["right"] / label_counts["rows"],
                label_counts["flagged"] / label_counts["rows"],
            )
            for raw_label, label_counts in report["labels"].items()
        ]
        lines += ["", *_format_table([("label", "rows", "named right", "flagged"), *label_table])]
    totals = {"macro F1": "macro_f1", "weighted F1": "weighted_f1", "false positive rate": "false_alarm_rate"}
    summary = ", ".join(f"{title} {_format_cell(report[key])}" for title, key in totals.items())
    lines += ["", f"{report['scored_rows']:,} rows: {summary}"]
    if report["other_classes"]:
        unscored_count, missing_classes = report["rows"] - report["scored_rows"], ", ".join(report["other_classes"])
        lines.append(
            f"Not in these scores: {unscored_count:,} rows of classes that the model lacks ({missing_classes})"
        )
    return "\n".join(lines)


def _format_cell(value: str | int | float | None) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
    return value or "-"


def _format_table(rows: Sequence[Sequence[Any]]) -> list[str]:
    cells = [[_format_cell(value) for value in row] for row in rows]
    first_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first_width), *map(str.rjust, values, widths)]) for name, *values in cells]
