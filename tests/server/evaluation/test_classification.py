import numpy as np
import pytest

from server.evaluation.classification import ClassificationScores


def test_weighted_scores_match_hand_computed_values():
    scores = ClassificationScores.from_predictions(
        np.int64([0, 0, 1, 1]), np.float64([6, 2, 1, 1]), np.int64([0, 1, 1, 0]), class_count=3
    )
    assert scores.weighted_f1 == pytest.approx(0.8 * 12 / 15 + 0.2 * 2 / 5)
    assert scores.macro_f1 == pytest.approx((12 / 15 + 2 / 5) / 2)
    assert scores.false_alarm_rate == 0.25
    assert scores.reweight_classes(np.int64([1, 0, 0])).weighted_f1 == pytest.approx(6 / 7)
