"""The regression check between a candidate and the current model."""

import dataclasses

import pytest

from common.learning.onnx_export import load_network, replace_weights
from common.model.validation import find_regression
from tests.support import toy_model


def make_biased_model(class_index, bias):
    student = load_network(toy_model.get_trained_model())
    student.head.get_parameter("bias").data[class_index] += bias
    return replace_weights(toy_model.get_trained_model(), student)


def test_find_regression_accepts_an_equivalent_model():
    assert find_regression(make_biased_model(0, 0.1), toy_model.get_trained_model()) is None


@pytest.mark.parametrize(
    ("class_index", "bias", "expected"),
    [(0, 100, "0 of 200 public dos"), (1, 100, "0 of 300 public benign"), (0, float("nan"), "benign")],
)
def test_find_regression_names_the_class_that_lost_recall(class_index, bias, expected):
    assert expected in find_regression(make_biased_model(class_index, bias), toy_model.get_trained_model())


def test_find_regression_rejects_other_columns():
    assert "other columns" in find_regression(
        dataclasses.replace(toy_model.get_trained_model(), dialect="other"), toy_model.get_trained_model()
    )
