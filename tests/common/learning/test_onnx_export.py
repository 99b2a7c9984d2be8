import numpy as np
import pytest
import torch

from common.learning.architectures import InputScaler, Student, Teacher
from common.learning.onnx_export import build_model_artifact, load_network
from common.model.artifact import Model
from common.model.inference import Predictor


def generate_heavy_tailed_rows(row_count, column_count):
    return np.random.default_rng(0).lognormal(3, 4, (row_count, column_count)).astype(np.float32)


def make_untrained_model(rows, class_count):
    torch.manual_seed(0)
    student = Student(InputScaler.fit(rows), class_count).eval()
    return student, build_model_artifact(
        student,
        classes=["benign", *map(str, range(1, class_count))],
        columns=[f"c{index}" for index in range(rows.shape[1])],
        dialect="test",
        public_rows=rows[:5],
        public_labels=np.zeros(5, int),
    )


@pytest.mark.parametrize(("column_count", "class_count"), [(1, 2), (4, 3), (80, 5), (122, 9)])
def test_onnx_probabilities_match_torch(column_count, class_count):
    rows = generate_heavy_tailed_rows(3000, column_count)
    student, model = make_untrained_model(rows, class_count)
    rows[:5, 0] = [np.nan, np.inf, -np.inf, -1, -3e9]
    expected = student(torch.tensor(rows)).softmax(1).detach().numpy()
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(Predictor(model).predict_probabilities(rows), expected, atol=1e-5)


def test_empty_input_gives_empty_probabilities():
    rows = generate_heavy_tailed_rows(10, 6)
    assert Predictor(make_untrained_model(rows, 3)[1]).predict_probabilities(rows[:0]).shape == (0, 3)


def test_load_network_restores_exported_student():
    rows = generate_heavy_tailed_rows(50, 20)
    student, model = make_untrained_model(rows, 3)
    assert torch.equal(load_network(model)(torch.tensor(rows)), student(torch.tensor(rows)))


@pytest.mark.parametrize("column_count", [3, 41, 80])
def test_every_teacher_parameter_receives_gradient(column_count):
    rows = generate_heavy_tailed_rows(64, column_count)
    teacher = Teacher(InputScaler.fit(rows), 5)
    teacher(torch.tensor(rows)).square().sum().backward()
    assert all(weight.grad.any() for weight in teacher.parameters())


def test_model_file_keeps_stored_weight_names():
    student, model = make_untrained_model(generate_heavy_tailed_rows(50, 20), 3)
    assert model.weights.keys() == Model.load().weights.keys()
    np.testing.assert_array_equal(model.weights["scaling.spread"], student.scaling.std)
