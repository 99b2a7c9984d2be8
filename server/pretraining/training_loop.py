"""The non-private training loop and its loss functions, for public labeled rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

LossFunction = Callable[[Tensor, Tensor], Tensor]  # of a batch's logits and its rows' indices
LOSS_CURVE_POINT_COUNT = 50
_INFERENCE_BATCH_SIZE = 2048


@dataclass(frozen=True)
class TrainingSchedule:
    """Adam, with a linear warm-up toward `learning_rate` followed by cosine decay."""

    step_count: int
    learning_rate: float
    batch_size: int = 256


def make_cross_entropy_loss(targets: NDArray[np.int64]) -> LossFunction:
    target_tensor = torch.from_numpy(targets)
    return lambda logits, batch_indices: cross_entropy(logits, target_tensor[batch_indices])


def make_distillation_loss(
    targets: NDArray[np.int64], teacher_logits: Tensor, label_weight: float, temperature: float
) -> LossFunction:
    """λ · CE(student, label) + (1 − λ) · T² · KL(teacher ‖ student), with both softened by T (Hinton et al. 2015)."""
    label_loss, teacher_log_probabilities = (
        make_cross_entropy_loss(targets),
        (teacher_logits / temperature).log_softmax(1),
    )

    def compute_loss(logits: Tensor, batch_indices: Tensor) -> Tensor:
        divergence = kl_div(
            (logits / temperature).log_softmax(1),
            teacher_log_probabilities[batch_indices],
            reduction="batchmean",
            log_target=True,
        )
        return label_weight * label_loss(logits, batch_indices) + (1 - label_weight) * temperature**2 * divergence

    return compute_loss


def train_network(
    network: nn.Module, values: NDArray[np.float32], loss: LossFunction, schedule: TrainingSchedule
) -> list[float]:
    """Train in place, using torch's global generator. Return the mean loss of each interval of steps."""
    rows = torch.from_numpy(values)
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    rate_factors = np.minimum(
        np.linspace(0, 10, schedule.step_count + 1)[1:], np.cos(np.linspace(0, np.pi / 2, schedule.step_count)) ** 2
    )
    losses = []
    network.train()
    for learning_rate, batch_indices in zip(
        schedule.learning_rate * rate_factors, _iter_batch_indices(len(rows), schedule.batch_size), strict=False
    ):
        optimizer.param_groups[0]["lr"] = float(learning_rate)
        optimizer.zero_grad()
        batch_loss = loss(network(rows[batch_indices]), batch_indices)
        batch_loss.backward()
        optimizer.step()
        losses.append(batch_loss.item())
    network.eval()
    return [
        float(interval.mean())
        for interval in np.array_split(np.array(losses), min(LOSS_CURVE_POINT_COUNT, len(losses)))
    ]


def _iter_batch_indices(row_count: int, batch_size: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(row_count).tensor_split(max(1, row_count // batch_size))


@torch.no_grad()
def compute_logits(network: nn.Module, values: NDArray[np.float32]) -> Tensor:
    return torch.cat([network(batch) for batch in torch.from_numpy(values).split(_INFERENCE_BATCH_SIZE)])
