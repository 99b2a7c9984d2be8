from math import log

import numpy as np
import pytest
import torch

from server.pretraining.training_loop import make_distillation_loss

BATCH_INDICES = torch.tensor([0])
LOGITS = torch.tensor([[0.8, 0.2]]).log()


def test_distillation_loss_matches_formula():
    # At temperature 2 the odds are square roots: 1 to 3 for the teacher, and 2 to 1 for the student.
    teacher = torch.tensor([[0.1, 0.9]]).log()
    divergence = 1 / 4 * log((1 / 4) / (2 / 3)) + 3 / 4 * log((3 / 4) / (1 / 3))
    loss = make_distillation_loss(np.int64([0]), teacher, label_weight=0.25, temperature=2)
    assert loss(LOGITS, BATCH_INDICES).item() == pytest.approx(0.25 * -log(0.8) + 0.75 * 4 * divergence)
