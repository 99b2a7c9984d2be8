"""The model file, and loading its ONNX graph."""

import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import pytest

from common.errors import FedidsError, InvalidDataError, UnsupportedVersionError
from common.model.artifact import Model
from common.model.inference import Predictor

MODEL = Model(
    graph=b"not a graph",
    weights={"head.bias": np.float32([1, 2])},
    classes=("benign", "dos"),
    columns=("a", "b", "c"),
    dialect="test",
    public_rows=np.float32([[1, 2, 3], [4, 5, 6]]),
    public_labels=np.int64([1, -1]),
    aggregate_detector={"threshold": 0.5},
    provenance={"data": ["généré"]},
)


def test_saved_model_loads_unchanged(tmp_path):
    MODEL.save(tmp_path / "a.model")
    np.testing.assert_equal(dataclasses.asdict(Model.load(tmp_path / "a.model")), dataclasses.asdict(MODEL))


def test_save_replaces_an_existing_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "a.model"
    path.write_bytes(b"previous content")
    MODEL.save(path)
    assert (list(tmp_path.iterdir()), Model.load(path).id) == ([path], MODEL.id)


def test_corruption_at_any_offset_is_rejected_with_the_file_name():
    data = MODEL.to_bytes()
    for offset in range(len(data)):
        for corrupt_data in data[:offset], data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]:
            with pytest.raises(FedidsError, match=r"^a\.model: .*corrupt"):
                Model.from_bytes(corrupt_data, "a.model")


def test_newer_format_is_rejected():
    with pytest.raises(UnsupportedVersionError, match="format 2 is newer"):
        Model.from_bytes(MODEL.to_bytes().replace(b"model 1", b"model 2", 1))


def test_predictor_rejects_an_invalid_graph():
    with pytest.raises(InvalidDataError, match="graph does not run"):
        Predictor(MODEL)


def test_inference_imports_no_heavy_library():
    code = "import sys, common.model.inference; print({'torch', 'onnx', 'pydantic', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_labels_omit_the_federated_suffix():
    model = Model.load()
    assert dataclasses.replace(model, classes=(*model.classes, "dos+")).labels == (*model.classes, "dos")


@pytest.mark.parametrize("location", ["secret", "../../{}/secret", "{}/secret"])
def test_predictor_rejects_a_graph_with_external_weights(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    default_model = Model.load()
    graph = onnx.load_from_string(default_model.graph)
    weight = max(graph.graph.initializer, key=lambda each: len(each.raw_data))
    (tmp_path / "secret").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location.format(tmp_path))
    weight.ClearField("raw_data")
    with pytest.raises(InvalidDataError, match="graph does not run"):
        Predictor(dataclasses.replace(default_model, graph=graph.SerializeToString()))
