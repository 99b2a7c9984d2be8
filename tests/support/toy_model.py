"""Small synthetic flows, and a model trained on them, for tests of training."""

from functools import cache

import numpy as np
import torch

from common.learning.architectures import InputScaler, Student
from common.learning.onnx_export import build_model_artifact

COLUMN_COUNT = 8
_CLASS_CENTERS = dict(
    zip(("benign", "dos", "worm", "miner"), np.random.default_rng(1).uniform(2, 8, (4, COLUMN_COUNT)), strict=True)
)


def generate_flows(seed, **counts):
    """Return rows and their class names, as in `generate_flows(0, benign=100, worm=20)`."""
    labels = [label for label, count in counts.items() for _ in range(count)]
    centers = np.reshape([_CLASS_CENTERS[label] for label in labels], (-1, COLUMN_COUNT))
    return np.random.default_rng(seed).lognormal(centers, 0.5).astype(np.float32), labels


@cache
def get_trained_model():
    """Return a model with the classes benign and dos."""
    rows, labels = generate_flows(0, benign=300, dos=200)
    targets = np.int64([label == "dos" for label in labels])
    torch.manual_seed(0)
    student = Student(InputScaler.fit(rows), 2)
    for _ in range(40):
        student.zero_grad()
        torch.nn.functional.cross_entropy(student(torch.tensor(rows)), torch.tensor(targets)).backward()
        for weight in student.parameters():
            weight.data -= 0.2 * weight.grad
    columns = [f"c{index}" for index in range(COLUMN_COUNT)]
    return build_model_artifact(
        student, classes=["benign", "dos"], columns=columns, dialect="toy", public_rows=rows, public_labels=targets
    )
