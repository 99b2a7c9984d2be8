"""Knowledge distillation: trains a teacher, distills a student from it, and builds the model artifact."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import torch

from common.class_labels import BENIGN
from common.errors import InvalidDataError
from common.learning.architectures import InputScaler, Student, Teacher
from common.learning.onnx_export import build_model_artifact
from common.model.artifact import Model
from common.tables.dialects import DIALECTS, TIMING_FEATURES
from server.datasets.dataset import Dataset, compute_row_fingerprints
from server.pretraining.training_loop import (
    TrainingSchedule,
    compute_logits,
    make_cross_entropy_loss,
    make_distillation_loss,
    train_network,
)

MAX_CLASSES = 64
# A class's quota is divided among its sources, and a source's among its strata, down to these minimums.
MAX_BENIGN_ROWS = 200_000
MAX_ATTACK_ROWS = 40_000  # per class
MIN_SOURCE_QUOTA_ROWS = 5_000
MIN_STRATUM_QUOTA_ROWS = 1_000
PUBLIC_ROW_COUNT = 4_000
TIMING_AUGMENTATION_FRACTION = 0.2

TEACHER_SCHEDULE = TrainingSchedule(step_count=1200, learning_rate=0.008)
STUDENT_SCHEDULE = TrainingSchedule(step_count=5000, learning_rate=0.025)
LABEL_WEIGHT = 0.9
TEMPERATURE = 2.0
FULL_SCHEDULE_ROWS = 20_000  # fewer rows get fewer steps


def pretrain_model(
    examples: Dataset,
    *,
    public_dataset: Dataset | None = None,
    aggregate_detector: dict[str, Any] | None = None,
    step_scale: float = 1.0,
    seed: int = 0,
    progress: Callable[[str], object] = lambda _: None,
) -> Model:
    """Return a model trained on `examples`. `step_scale` multiplies the step counts.

    The model's public rows are sampled from `public_dataset` if given, and otherwise from `examples`.
    """
    classes = examples.classes
    check_classes(classes)
    examples = undersample_dataset(examples, seed)
    augmented = Dataset.concatenate([examples, augment_timing(examples, seed)])
    values, targets = augmented.values, augmented.encode_labels(classes)
    step_scale *= np.clip(len(examples) / FULL_SCHEDULE_ROWS, 0.01, 1) ** 0.5
    torch.manual_seed(seed)
    scaler = InputScaler.fit(examples.values)

    progress(f"training the teacher on {len(examples):,} rows")
    teacher = Teacher(scaler, len(classes))
    train_network(teacher, values, make_cross_entropy_loss(targets), _scale_schedule(TEACHER_SCHEDULE, step_scale))

    progress("distilling the student")
    student = Student(scaler, len(classes))
    loss = make_distillation_loss(targets, compute_logits(teacher, values), LABEL_WEIGHT, TEMPERATURE)
    train_network(student, values, loss, _scale_schedule(STUDENT_SCHEDULE, step_scale))

    public_sample = sample_public_rows(examples if public_dataset is None else public_dataset, seed)
    return build_model_artifact(
        student,
        classes=classes,
        columns=examples.columns,
        dialect=examples.dialect,
        public_rows=public_sample.values,
        public_labels=public_sample.encode_labels(classes),
        aggregate_detector=aggregate_detector,
        provenance={
            "made_by": "pretrain",
            "seed": seed,
            "dialects": sorted(examples.metadata["dialect"].unique()),
            "rows": _count_rows(examples),
            "public_rows": _count_rows(public_sample),
        },
    )


def check_classes(classes: tuple[str, ...]) -> None:
    if len(classes) > MAX_CLASSES:
        raise InvalidDataError(f"the data has {len(classes):,} classes, and the limit is {MAX_CLASSES}; use --classes")
    if BENIGN not in classes or len(classes) < 2:
        raise InvalidDataError(
            f"training needs {BENIGN} rows and attack rows, and the data has {', '.join(classes) or 'none'}"
        )


def undersample_dataset(examples: Dataset, seed: int) -> Dataset:
    """Cap the rows of each class, source and stratum, so that none dominates training."""
    class_quota = pl.when(pl.col("label") == BENIGN).then(MAX_BENIGN_ROWS).otherwise(MAX_ATTACK_ROWS)
    source_quota = (class_quota // pl.col("source").n_unique().over("label")).clip(MIN_SOURCE_QUOTA_ROWS)
    stratum_quota = (source_quota // pl.col("stratum").n_unique().over("label", "source")).clip(MIN_STRATUM_QUOTA_ROWS)
    examples = examples.sample_per_group(stratum_quota, ["label", "stratum"], seed)
    examples = examples.sample_per_group(source_quota, ["label", "source"], seed)
    return examples.sample_per_group(class_quota, ["label"], seed)


def augment_timing(examples: Dataset, seed: int) -> Dataset:
    """Return copies of some rows from tools that end flows at the first FIN, with the timing of random other rows.

    Such a tool's timing features identify the tool: the median DoS Hulk flow lasts 86 s in CICIDS2017 and 0.16 s in its
    corrected edition. The copies make a model rely on sizes where they suffice.
    """
    rng = np.random.default_rng(seed)
    has_distorted_timing = pl.col("dialect").is_in(
        [name for name, dialect in DIALECTS.items() if dialect.ends_at_first_fin]
    )
    copies = examples.filter_rows(
        has_distorted_timing & pl.Series(rng.random(len(examples)) < TIMING_AUGMENTATION_FRACTION)
    )
    is_timing_column = np.isin(examples.columns, TIMING_FEATURES)
    copies.values[:, is_timing_column] = rng.choice(examples.values, len(copies))[:, is_timing_column]
    return copies


def sample_public_rows(examples: Dataset, seed: int) -> Dataset:
    """Return distinct rows, half of them benign, drawn round-robin from the strata of each class."""
    metadata = examples.metadata.with_columns(fingerprint=compute_row_fingerprints(examples.values))
    distinct = replace(examples, metadata=metadata).filter_rows(pl.col("fingerprint").is_first_distinct().over("label"))
    ranked = distinct.metadata.with_columns(stratum_rank=pl.int_range(pl.len()).shuffle(seed).over("label", "stratum"))
    benign_quota = PUBLIC_ROW_COUNT // 2
    quota = (
        pl.when(pl.col("label") == BENIGN)
        .then(benign_quota)
        .otherwise(benign_quota // max(1, len(examples.classes) - 1))
    )
    return replace(distinct, metadata=ranked).filter_rows(pl.col("stratum_rank").rank("ordinal").over("label") <= quota)


def _scale_schedule(schedule: TrainingSchedule, step_scale: float) -> TrainingSchedule:
    return replace(schedule, step_count=max(20, round(schedule.step_count * step_scale)))


def _count_rows(examples: Dataset) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = {}
    for source, label, row_count in examples.metadata.group_by("source", "label").len().sort("source", "label").rows():
        counts.setdefault(source, {})[label] = row_count
    return counts
