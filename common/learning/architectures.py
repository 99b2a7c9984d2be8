"""The network architectures. Each takes raw feature values, scales them itself and returns logits.

Module and buffer names are the keys of `state_dict()`, from which `onnx_export` derives the names in model files.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class InputScaler(nn.Module):
    """Log transform, standardization and clamping. It is fitted once, on public rows, and never trained."""

    RAW_RANGE = (-1.0, 1e18)  # flow meters write -1 for "none"; anything lower is an overflow
    LOG_OFFSET = 2.0
    MAX_Z_SCORE = 6.0
    MIN_STD = 0.1  # a column that is constant in the public rows may vary elsewhere
    MAX_FIT_ROWS = 200_000

    mean: Tensor
    std: Tensor

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(column_count))
        self.register_buffer("std", torch.ones(column_count))

    @classmethod
    def fit(cls, rows: NDArray[np.float32]) -> Self:
        scaler = cls(rows.shape[1])
        log_values = cls._log_transform(torch.tensor(rows[:: len(rows) // cls.MAX_FIT_ROWS + 1], dtype=torch.float32))
        scaler.mean, scaler.std = log_values.mean(0), log_values.std(0, correction=0).clamp(min=cls.MIN_STD)
        return scaler

    @classmethod
    def _log_transform(cls, rows: Tensor) -> Tensor:
        return rows.nan_to_num().clamp_(*cls.RAW_RANGE).add_(cls.LOG_OFFSET).log_()

    def forward(self, rows: Tensor) -> Tensor:
        return self._log_transform(rows).sub_(self.mean).div_(self.std).clamp_(-self.MAX_Z_SCORE, self.MAX_Z_SCORE)

    def inverse_transform(self, scaled: Tensor) -> Tensor:
        return ((scaled * self.std + self.mean).exp() - self.LOG_OFFSET).clamp(*self.RAW_RANGE)


def get_step_columns(column_count: int, step_count: int) -> list[range]:
    """Return the columns of each sequence step. The last steps overlap unless `step_count` divides `column_count`."""
    width = -(-column_count // step_count)
    starts = (min(step * width, column_count - width) for step in range(step_count))
    return [range(start, start + width) for start in starts]


def _split_into_steps(scaled: Tensor, step_count: int) -> Tensor:
    """Reshape (rows, columns) to (rows, steps, width), because a GRU is slow with one column per step."""
    return torch.stack([scaled[:, step.start : step.stop] for step in get_step_columns(scaled.shape[1], step_count)], 1)


class Network(nn.Module):
    """A feature extractor, dense layers and a linear head. Federated jobs never train the feature extractor."""

    has_skip_connection = False  # whether the head reads the features as well as the last dense layer

    def __init__(
        self, scaler: InputScaler, feature_count: int, hidden_sizes: Sequence[int], class_count: int, dropout: float
    ) -> None:
        super().__init__()
        self.scaling = scaler
        self.dense = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise((feature_count, *hidden_sizes)))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_sizes[-1] + feature_count * self.has_skip_connection, class_count)

    def extract_features(self, rows: Tensor) -> Tensor:
        return self.scaling(rows)

    def compute_head_inputs(self, features: Tensor) -> Tensor:
        hidden = features
        for layer in self.dense:
            hidden = self.dropout(layer(hidden).relu())
        return torch.cat([features, hidden], 1) if self.has_skip_connection else hidden

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.compute_head_inputs(self.extract_features(rows)))


class Mlp(Network):
    """The multi-layer perceptron of Elnakib et al."""

    def __init__(self, scaler: InputScaler, class_count: int) -> None:
        super().__init__(scaler, len(scaler.mean), (512, 256, 32), class_count, dropout=0.2)


class Student(Network):
    """The small CNN-GRU that gateways run.

    Skip connections pass the scaled inputs to the dense layers and the head, so that a later job can learn an attack
    from columns that pretraining ignored.
    """

    STEP_COUNT = 3
    FILTER_COUNT = 16
    GRU_HIDDEN_SIZE = 16
    HIDDEN_SIZES = (48, 24)
    has_skip_connection = True

    def __init__(self, scaler: InputScaler, class_count: int) -> None:
        column_count = len(scaler.mean)
        super().__init__(
            scaler, column_count + self.FILTER_COUNT + self.GRU_HIDDEN_SIZE, self.HIDDEN_SIZES, class_count, dropout=0.0
        )
        width = len(get_step_columns(column_count, self.STEP_COUNT)[0])
        self.convolution = nn.Conv1d(width, self.FILTER_COUNT, kernel_size=2)
        self.gru = nn.GRU(width, self.GRU_HIDDEN_SIZE, batch_first=True)

    def extract_features(self, rows: Tensor) -> Tensor:
        scaled = self.scaling(rows)
        steps = _split_into_steps(scaled, self.STEP_COUNT)
        pooled = self.convolution(steps.mT).amax(2).relu()
        return torch.cat([scaled, pooled, self.gru(steps)[1][0]], 1)


class Teacher(Network):
    """Three pooled convolutions in parallel with a GRU encoder-decoder, then four fully connected layers."""

    STEP_COUNT = 8
    FILTER_COUNTS = (32, 64, 64)
    GRU_HIDDEN_SIZE = 48

    def __init__(self, scaler: InputScaler, class_count: int) -> None:
        super().__init__(
            scaler,
            self.FILTER_COUNTS[-1] + class_count * self.GRU_HIDDEN_SIZE,
            (256, 128, 64),
            class_count,
            dropout=0.1,
        )
        width = len(get_step_columns(len(scaler.mean), self.STEP_COUNT)[0])
        self.convolutions = nn.ModuleList(
            nn.Conv1d(input_channels, output_channels, kernel_size=3, padding=1)
            for input_channels, output_channels in pairwise((width, *self.FILTER_COUNTS))
        )
        self.encoder = nn.GRU(width, self.GRU_HIDDEN_SIZE, batch_first=True)
        self.decoder = nn.GRU(self.GRU_HIDDEN_SIZE, self.GRU_HIDDEN_SIZE, batch_first=True)

    def extract_features(self, rows: Tensor) -> Tensor:
        steps = _split_into_steps(self.scaling(rows), self.STEP_COUNT)
        feature_maps = steps.mT
        for convolution in self.convolutions:
            feature_maps = nn.functional.max_pool1d(convolution(feature_maps).relu(), 2)
        state = self.dropout(self.encoder(steps)[1][0])
        decoded, _ = self.decoder(state[:, None].expand(-1, self.head.out_features, -1))
        return torch.cat([feature_maps.flatten(1), self.dropout(decoded).flatten(1)], 1)
