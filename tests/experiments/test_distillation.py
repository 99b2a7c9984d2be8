from math import log

import numpy as np
import pytest
import torch

from experiments import distillation
from experiments.distillation_report import write_report
from server.datasets.loader import DatasetLoader
from tests.support.labeled_data import build_table_rows, generate_sized_flows, write_csv


def test_comparison_trains_scores_and_plots_every_arm(tmp_path):
    table = write_csv(tmp_path / "t.csv", build_table_rows(generate_sized_flows(0, BENIGN=40, Bot=4000)))
    training, holdout = DatasetLoader([table]).load().split_holdout(0.8, seed=0)
    results = distillation.compare_arms(training, holdout, {"Held out": holdout}, steps=2, seeds=1)
    tables = write_report(results, tmp_path, "toy")
    assert all(tables.count(f"| {arm} |") == 2 for arm in distillation.ARMS)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["held-out-confusion.png", "toy-loss.png"]


def test_focal_loss_matches_formula():
    loss = distillation.make_focal_loss(np.int64([1]), gamma=2)
    assert loss(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])).item() == pytest.approx(-(0.8**2) * log(0.2))
