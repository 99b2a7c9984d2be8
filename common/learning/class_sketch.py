"""Private sketches of new classes, which prevent later jobs from forgetting them.

A class learned from the fleet has no public rows, and its private rows exhaust their privacy budget. So for each class
without public rows, a job also releases a sketch: noised sums of its rows in the cells of a fixed hyperplane hash. The
SOC generates synthetic samples from the sketches and adds them to the model's public rows. Rehearsal, whitening and
validation then cover the class like any other.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.federation.payloads import Vector
from common.learning.architectures import InputScaler, Network
from common.learning.whitening import Whitening

_CELL_INDEX_BITS = 5
_WHITENING_RIDGE = 0.02
_OCCUPANCY_THRESHOLD_STDS = 4.5  # of the noise, which an occupied cell's count exceeds
_SAMPLE_NOISE_STD = 0.5  # of a synthetic sample around its cell's mean, in whitened units
SYNTHETIC_SAMPLES_PER_CLASS = 200
_CANDIDATES_PER_CLASS = 4 * SYNTHETIC_SAMPLES_PER_CLASS


class ClassSketcher:
    """Sketches the classes in `class_indices`, from layer inputs that begin with the scaled columns."""

    def __init__(self, scaler: InputScaler, public_inputs: Tensor, class_indices: list[int]) -> None:
        self._scaler, self._class_indices = scaler, class_indices
        self._column_count = column_count = len(self._scaler.mean)
        # The constant column counts a cell's rows. Matching the other columns' norm minimizes the error.
        self._whitening = Whitening(public_inputs[:, :column_count], _WHITENING_RIDGE, column_count**0.5)
        self._hyperplanes = torch.cos(
            torch.outer(torch.arange(column_count) + 0.5, torch.arange(1.0, _CELL_INDEX_BITS + 1) * 2.4)
        )
        self._shape = (len(self._class_indices), 1 << _CELL_INDEX_BITS, column_count + 1)
        self.size = int(np.prod(self._shape))

    def compute_sketch(self, inputs: Tensor, labels: Tensor) -> Vector:
        """Return the flattened cell sums. A row adds a vector of norm at most 1 to one cell: the sensitivity is 1."""
        row_indices, sketch_indices = (labels[:, None] == torch.tensor(self._class_indices)).nonzero(as_tuple=True)
        rows = self._whitening(inputs[row_indices, : self._column_count]).double()
        rows = torch.nn.functional.normalize(rows).nan_to_num(0, 0, 0)
        cell_indices = ((rows[:, :-1] @ self._hyperplanes.double() > 0) << torch.arange(_CELL_INDEX_BITS)).sum(1)
        sums = torch.zeros(self._shape, dtype=torch.float64)
        sums.index_put_((sketch_indices, cell_indices), rows, accumulate=True)
        return sums.flatten().float().numpy()

    def generate_synthetic_samples(
        self, sketches: Vector, noise_stds: NDArray[np.float64], trained_network: Network, rng: np.random.Generator
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return raw rows and their labels, given each gateway's mean sketch and its noise standard deviation.

        Only rows that `trained_network` assigns to their class are kept, so a sketch cannot change what was learned.
        """
        cells = sketches.reshape(len(sketches), *self._shape).astype(np.float64)
        # The sum over gateways reveals a class that is spread too thinly to exceed the noise at any one.
        cells = np.concatenate([cells, cells.sum(0, keepdims=True)])
        noise_stds = np.append(noise_stds, np.linalg.norm(noise_stds))
        is_occupied = cells[..., -1] > _OCCUPANCY_THRESHOLD_STDS * noise_stds[:, None, None]
        rows, labels = [np.zeros((0, self._column_count), np.float32)], []
        for sketch_index, label in enumerate(self._class_indices):
            sums = cells[:, sketch_index][is_occupied[:, sketch_index]]
            if not len(sums):
                continue
            sampling_weights = np.sqrt(sums[:, -1])  # oversample small cells
            sampled_cells = sums[
                rng.choice(len(sums), _CANDIDATES_PER_CLASS, p=sampling_weights / sampling_weights.sum())
            ]
            whitened = sampled_cells[:, :-1] / sampled_cells[:, -1:] * self._column_count**0.5
            whitened += _SAMPLE_NOISE_STD * rng.standard_normal(whitened.shape)
            raw_rows = self._scaler.inverse_transform(self._whitening.inverse_transform(torch.tensor(whitened).float()))
            is_valid = (trained_network(raw_rows).argmax(1) == label) & raw_rows.isfinite().all(1)
            rows.append(raw_rows[is_valid][:SYNTHETIC_SAMPLES_PER_CLASS].numpy())
            labels += [label] * len(rows[-1])
        return np.concatenate(rows), np.array(labels, np.int64)
