"""Pretraining of the student from which an experiment starts."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from common.learning.architectures import Student
from server.pretraining.training_loop import TrainingSchedule, train_network
from server.simulation.config import PretrainingConfig
from server.simulation.partitioning import WeightedDataset

_TIMING_COLUMN_PATTERN = re.compile("duration|_iat_|_s$|^active_|^idle_")  # depend on packet timestamps


def pretrain_student(
    student: Student, public_dataset: WeightedDataset, columns: Sequence[str], settings: PretrainingConfig
) -> None:
    """Train `student` in place on `public_dataset`, augmented with copies whose timing columns are shuffled.

    The copies make it rely on packet sizes and counts too, so that it detects faster or slower variants of an attack.
    """
    values = np.tile(public_dataset.values, (1 + settings.timing_augmentation_count, 1))
    labels = torch.from_numpy(public_dataset.labels).repeat(1 + settings.timing_augmentation_count)
    copies, is_timing_column = (
        values[len(public_dataset.values) :],
        [bool(_TIMING_COLUMN_PATTERN.search(name)) for name in columns],
    )
    copies[:, is_timing_column] = copies[torch.randperm(len(copies)).numpy()][:, is_timing_column]
    train_network(
        student,
        values,
        lambda logits, batch_indices: cross_entropy(
            logits, labels[batch_indices], label_smoothing=settings.label_smoothing
        ),
        TrainingSchedule(settings.steps, learning_rate=0.01),
    )
