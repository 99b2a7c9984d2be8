"""The parameters that a job trains: a delta to a network's last layers, as one vector.

A trained layer computes W·h + b + D·z. W and b are frozen, z is the input h whitened on public rows with a constant
appended, and D starts at zero. The privacy noise is isotropic in D, so whitening attenuates it in the directions in
which known traffic varies most, and amplifies the directions that distinguish a new attack. When the job ends, D is
merged into W and b, so the model does not grow.
"""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from common.federation.job_config import Hyperparameters, JobConfig
from common.federation.payloads import Vector
from common.learning.architectures import Network, Student
from common.learning.class_sketch import ClassSketcher
from common.learning.onnx_export import export_head_inputs_onnx, load_network
from common.learning.whitening import Whitening
from common.model.artifact import Model
from common.model.inference import OnnxSession
from common.privacy.clipping import compute_clip_factors

_CHUNK_ROWS = 4096  # bounds the memory of a gradient computation


@dataclass(frozen=True)
class EncodedBatch:
    """Labeled rows after the frozen layers."""

    inputs: Tensor  # h of the first trained layer
    whitened: Tensor  # its z
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: slice | Tensor) -> "EncodedBatch":
        return EncodedBatch(self.inputs[indices], self.whitened[indices], self.labels[indices])


def _extend_head(network: Network, class_count: int) -> Network:
    """Return a frozen copy with `class_count` outputs. A new output is the mean of the others, so never the argmax."""
    network = copy.deepcopy(network).eval()
    for name, existing_rows in list(network.head.named_parameters()):
        new_rows = existing_rows.mean(0, keepdim=True).expand(
            class_count - len(existing_rows), *existing_rows.shape[1:]
        )
        setattr(network.head, name, nn.Parameter(torch.cat([existing_rows, new_rows])))
    network.head.out_features = class_count
    return network.requires_grad_(False)


def _compute_squared_norms(rows: Tensor) -> Tensor:
    """Return each row's squared norm. The floor stops an underflow from canceling a huge norm in a product."""
    return torch.from_numpy(np.einsum("ij,ij->i", rows.numpy(), rows.numpy())) + 1e-30


class Adapter:
    """A frozen network with a trainable delta. Each `weights` argument is D of every trained layer, flattened."""

    def __init__(
        self,
        network: Network,
        class_count: int,
        public_rows: NDArray[np.float32],
        public_labels: NDArray[np.int64],
        hyperparameters: Hyperparameters,
    ) -> None:
        self.network = _extend_head(network, class_count)
        self.class_count, self.existing_class_count = class_count, network.head.out_features
        self._is_head_only = hyperparameters.layers == "head"
        self._layers = self._get_trained_layers(self.network)
        # Built from the weights: the graph in a model file is untrusted, and could mix rows to defeat clipping.
        self._frozen_layers = OnnxSession(export_head_inputs_onnx(network)) if isinstance(network, Student) else None
        self._dropout_rng = np.random.PCG64(torch.initial_seed())
        inputs, _ = self._forward(
            [(layer.weight, layer.bias) for layer in self._layers], self._run_frozen_layers(public_rows)
        )
        self._whitenings = [
            Whitening(layer_inputs, hyperparameters.whitening_ridge, hyperparameters.bias_scale)
            for layer_inputs in inputs
        ]
        self.layer_sizes = [layer.out_features * (layer.in_features + 1) for layer in self._layers]
        self.parameter_count = sum(self.layer_sizes)
        self.public_batch = self.encode_rows(public_rows, public_labels)
        self.sketcher = ClassSketcher(
            network.scaling, inputs[0], np.setdiff1d(range(class_count), public_labels).tolist()
        )

    @classmethod
    def from_model(cls, model: Model, job: JobConfig) -> Self:
        class_count = len(job.get_output_classes(model))
        return cls(load_network(model), class_count, model.public_rows, model.public_labels, job.hyperparameters)

    def encode_rows(self, rows: NDArray[np.float32], labels: NDArray[np.int64]) -> EncodedBatch:
        """Run raw `rows` through the frozen layers. Rows with label -1 are dropped."""
        if not (is_labeled := labels >= 0).all():
            rows, labels = rows[is_labeled], labels[is_labeled]
        inputs = self._run_frozen_layers(rows)
        return EncodedBatch(inputs, self._whitenings[0](inputs), torch.tensor(labels))

    def compute_logits(self, weights: Vector, examples: EncodedBatch) -> Tensor:
        return self._forward(self._merge_layer_parameters(weights, self._layers), examples.inputs)[1][-1]

    def compute_clipped_gradient(
        self, weights: Vector, examples: EncodedBatch, max_grad_norm: float, sample_weights: Tensor | None = None
    ) -> tuple[Vector, Vector]:
        """Return the sum of per-row gradients, each clipped to `max_grad_norm`, and their norms before clipping.

        `sample_weights` apply after clipping, so they change the sensitivity and are only for public rows.
        """
        layers = self._merge_layer_parameters(weights, self._layers)
        gradient_sum, norms = (
            torch.zeros(self.parameter_count, dtype=torch.float64),
            np.empty(len(examples), np.float32),
        )
        for start in range(0, len(examples), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            gradient_factors = self._backward(layers, examples[chunk])
            # A row's gradient in a layer is the outer product of its output gradient and its z, so its norm is the
            # product of their norms (Goodfellow, 2015).
            squared_norms = sum(
                _compute_squared_norms(output_gradient) * _compute_squared_norms(z)
                for output_gradient, z in gradient_factors
            )
            norms[chunk] = np.sqrt(np.asarray(squared_norms))
            clip_factors = torch.from_numpy(compute_clip_factors(norms[chunk], max_grad_norm))
            if sample_weights is not None:
                clip_factors = clip_factors * sample_weights[chunk]
            if not np.isfinite(norms[chunk]).all():
                gradient_factors = [
                    (output_gradient.nan_to_num(), z.nan_to_num()) for output_gradient, z in gradient_factors
                ]
            gradient_sum += torch.cat(
                [((output_gradient * clip_factors[:, None]).T @ z).flatten() for output_gradient, z in gradient_factors]
            )
        return gradient_sum.float().numpy(), norms

    def merge_weights(self, weights: Vector, network: Network | None = None) -> Network:
        """Return a copy of `network`, by default the job's initial network, with `weights` merged in."""
        network = copy.deepcopy(network or self.network).requires_grad_(False)
        layers = self._get_trained_layers(network)
        for layer, (weight, bias) in zip(layers, self._merge_layer_parameters(weights, layers), strict=True):
            layer.weight.copy_(weight)
            layer.bias.copy_(bias)
        return network

    def _get_trained_layers(self, network: Network) -> list[nn.Linear]:
        return [network.head] if self._is_head_only else [*network.dense, network.head]

    def _run_frozen_layers(self, rows: NDArray[np.float32]) -> Tensor:
        if self._frozen_layers is None:
            return self.network.extract_features(torch.tensor(rows))
        # The session returns the head's inputs, of which the features are a prefix.
        return torch.from_numpy(self._frozen_layers.run(rows, self._layers[0].in_features))

    def _merge_layer_parameters(self, weights: Vector, layers: list[nn.Linear]) -> list[tuple[Tensor, Tensor]]:
        """Return the weight and bias of each of `layers`, with its part of `weights` merged in."""
        parameters = []
        deltas = torch.as_tensor(weights).split(self.layer_sizes)
        for layer, whitening, delta in zip(layers, self._whitenings, deltas, strict=True):
            weight, bias = whitening.to_linear_parameters(delta.view(layer.out_features, -1))
            parameters.append((layer.weight + weight, layer.bias + bias))
        return parameters

    def _forward(
        self, layers: list[tuple[Tensor, Tensor]], first_input: Tensor, dropout: float = 0.0
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the input and the output of each trained layer."""
        inputs, outputs = [first_input], [nn.functional.linear(first_input, *layers[0])]
        for layer in layers[1:]:
            hidden = self._apply_dropout(outputs[-1].relu_(), dropout)
            has_skip_connection = self.network.has_skip_connection and layer is layers[-1]
            inputs.append(torch.cat([first_input, hidden], 1) if has_skip_connection else hidden)
            outputs.append(nn.functional.linear(inputs[-1], *layer))
        return inputs, outputs

    def _apply_dropout(self, hidden: Tensor, probability: float) -> Tensor:
        """Apply dropout in place, with 16 random bits per value. Torch's dropout takes as long as the layer itself."""
        if not probability:
            return hidden
        bits = self._dropout_rng.random_raw(hidden.numel() // 4 + 1).view(np.uint16)[: hidden.numel()]
        scaled_mask = (bits >= round(probability * 2**16)) * np.float32(1 / (1 - probability))
        return hidden.mul_(torch.from_numpy(scaled_mask).view_as(hidden))

    def _backward(self, layers: list[tuple[Tensor, Tensor]], examples: EncodedBatch) -> list[tuple[Tensor, Tensor]]:
        """Return, for each trained layer, the per-row gradient of the cross-entropy by its output, and its z."""
        dropout = self.network.dropout.p
        inputs, outputs = self._forward(layers, examples.inputs, dropout)
        # Softmax is far faster down columns than along short rows.
        output_gradients = [outputs[-1].T.contiguous().softmax(0).T - torch.eye(self.class_count)[examples.labels]]
        for (weight, _), next_input, output in zip(layers[:0:-1], inputs[:0:-1], outputs[-2::-1], strict=True):
            width = output.shape[1]  # the skip connection comes first in the head's input, and needs no gradient
            activation_gradient = output_gradients[0] @ (weight[:, -width:] / (1 - dropout))
            output_gradients.insert(0, activation_gradient.mul_(next_input[:, -width:].sign()))
        whitened = [whiten(hidden) for whiten, hidden in zip(self._whitenings[1:], inputs[1:], strict=True)]
        return list(zip(output_gradients, [examples.whitened, *whitened], strict=True))
