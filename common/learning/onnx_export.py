"""Conversion between a `Student` and a model artifact.

The ONNX graph is built directly from matrix products, which takes milliseconds. Inside it each flow is a column, so
that every slice and concatenation is contiguous in memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from common.errors import InvalidDataError
from common.learning.architectures import InputScaler, Network, Student, get_step_columns
from common.model.artifact import Model

# `state_dict()` keys that have another name in model files. All other keys are stored as they are.
_STORED_WEIGHT_NAMES = {"scaling.std": "scaling.spread"}
_STATE_DICT_KEYS = {stored_name: key for key, stored_name in _STORED_WEIGHT_NAMES.items()}


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, operator: str, *inputs: str | float | Tensor, **attributes: Any) -> str:
        """Add a node and return the name of its output. An input that is not such a name becomes a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _add_constant(self, value: float | Tensor) -> str:
        self.constants.append(numpy_helper.from_array(torch.as_tensor(value).numpy(), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add_linear(self, weight: Tensor, inputs: str, bias: Tensor) -> str:
        return self("Gemm", weight, inputs, bias[:, None])

    def add_slice(self, values: str, start: int, stop: int) -> str:
        return self("Slice", values, torch.tensor([start]), torch.tensor([stop]))

    def to_bytes(self, column_count: int, output: str, output_width: int) -> bytes:
        graph = helper.make_graph(
            self.nodes,
            "student",
            [helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["flows", column_count])],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["flows", output_width])],
            self.constants,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8).SerializeToString()


def _add_scaler_nodes(graph: _GraphBuilder, scaler: InputScaler) -> str:
    log_values = graph("Log", graph("Add", graph("Clip", "rows", *scaler.RAW_RANGE), scaler.LOG_OFFSET))
    z_scores = graph("Mul", graph("Sub", graph("Transpose", log_values), scaler.mean[:, None]), 1 / scaler.std[:, None])
    return graph("Clip", z_scores, -scaler.MAX_Z_SCORE, scaler.MAX_Z_SCORE)


def _add_convolution_nodes(graph: _GraphBuilder, weights: dict[str, Tensor], steps: list[str]) -> str:
    left, right = weights["convolution.weight"].unbind(2)
    feature_maps = [
        graph("Gemm", right, steps[index + 1], graph.add_linear(left, steps[index], weights["convolution.bias"]))
        for index in range(len(steps) - 1)
    ]
    return graph("Relu", graph("Max", *feature_maps))


def _add_gru_nodes(graph: _GraphBuilder, weights: dict[str, Tensor], steps: list[str]) -> str:
    """Add the equations of torch.nn.GRU. Each parameter stacks the reset gate, the update gate and the candidate."""
    input_weights, state_weights, input_biases, state_biases = (
        weights[f"gru.{name}_l0"].chunk(3) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    state = None  # zero, so the first step needs no product with it
    for step in steps:
        gates = [
            graph.add_linear(input_weights[gate], step, input_biases[gate] + state_biases[gate]) for gate in (0, 1)
        ]
        if state:
            gates = [graph("Gemm", state_weights[gate], state, gates[gate]) for gate in (0, 1)]
        reset, update = (graph("Sigmoid", gate) for gate in gates)
        reset_state = graph(
            "Mul",
            reset,
            graph.add_linear(state_weights[2], state, state_biases[2]) if state else state_biases[2][:, None],
        )
        candidate = graph(
            "Tanh", graph("Gemm", input_weights[2], step, graph("Add", reset_state, input_biases[2][:, None]))
        )
        difference = graph("Sub", candidate, state) if state else candidate
        state = graph("Sub", candidate, graph("Mul", update, difference))
    assert state
    return state


def _add_hidden_layer_nodes(graph: _GraphBuilder, student: Student) -> tuple[str, str]:
    """Add every layer before the head. Return the names of the features and of the last dense layer's output."""
    weights, column_count = student.state_dict(), len(student.scaling.mean)
    scaled = _add_scaler_nodes(graph, student.scaling)
    steps = [
        graph.add_slice(scaled, step.start, step.stop) for step in get_step_columns(column_count, student.STEP_COUNT)
    ]
    hidden = features = graph(
        "Concat", scaled, _add_convolution_nodes(graph, weights, steps), _add_gru_nodes(graph, weights, steps), axis=0
    )
    for layer in range(len(student.dense)):
        hidden = graph(
            "Relu", graph.add_linear(weights[f"dense.{layer}.weight"], hidden, weights[f"dense.{layer}.bias"])
        )
    return features, hidden


def export_onnx(student: Student) -> bytes:
    """Return an ONNX graph from raw rows to class probabilities."""
    graph, weights = _GraphBuilder(), student.state_dict()
    features, hidden = _add_hidden_layer_nodes(graph, student)
    skip_weight, hidden_weight = weights["head.weight"].tensor_split([-student.HIDDEN_SIZES[-1]], 1)
    logits = graph("Gemm", hidden_weight, hidden, graph.add_linear(skip_weight, features, weights["head.bias"]))
    # ONNX Runtime's Softmax is slow over so few classes.
    class_axis = torch.tensor([0])
    exponentials = graph("Exp", graph("Sub", logits, graph("ReduceMax", logits, class_axis)))
    probabilities = graph("Transpose", graph("Div", exponentials, graph("ReduceSum", exponentials, class_axis)))
    return graph.to_bytes(len(student.scaling.mean), probabilities, student.head.out_features)


def export_head_inputs_onnx(student: Student) -> bytes:
    """Return an ONNX graph from raw rows to the inputs of the head."""
    graph = _GraphBuilder()
    inputs = graph("Transpose", graph("Concat", *_add_hidden_layer_nodes(graph, student), axis=0))
    return graph.to_bytes(len(student.scaling.mean), inputs, student.head.in_features)


def _export_weights(student: Student) -> dict[str, NDArray[np.float32]]:
    return {_STORED_WEIGHT_NAMES.get(key, key): weight.numpy().copy() for key, weight in student.state_dict().items()}


def build_model_artifact(
    student: Student,
    *,
    classes: Sequence[str],
    columns: Sequence[str],
    dialect: str,
    public_rows: NDArray[np.float32],
    public_labels: NDArray[np.integer[Any]],
    aggregate_detector: dict[str, Any] | None = None,
    provenance: dict[str, Any] | None = None,
) -> Model:
    return Model(
        graph=export_onnx(student),
        weights=_export_weights(student),
        classes=tuple(classes),
        columns=tuple(columns),
        dialect=dialect,
        public_rows=public_rows.astype(np.float32),
        public_labels=public_labels.astype(np.int64),
        aggregate_detector=aggregate_detector or {},
        provenance=provenance or {},
    )


def replace_weights(model: Model, student: Network) -> Model:
    """Return a copy of `model` with the weights and the graph of `student`."""
    assert isinstance(student, Student)
    return dataclasses.replace(model, graph=export_onnx(student), weights=_export_weights(student))


def load_network(model: Model) -> Student:
    """Return the student in `model`, in evaluation mode."""
    student = Student(InputScaler(len(model.columns)), len(model.classes))
    state = {_STATE_DICT_KEYS.get(name, name): torch.tensor(weight) for name, weight in model.weights.items()}
    try:
        student.load_state_dict(state)
    except RuntimeError:
        raise InvalidDataError(
            f"model {model.id} cannot be trained: its weights do not match the student architecture"
        ) from None
    return student.eval()
