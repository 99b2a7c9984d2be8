import numpy as np
import pytest
import torch

from common.federation.job_config import JobConfig
from common.learning.adapter import Adapter
from tests.support import toy_model


def make_adapter_with_random_weights(layers, **overrides):
    adapter = Adapter.from_model(
        toy_model.get_trained_model(),
        JobConfig(add_classes=["worm"], hyperparameters={"layers": layers, "ridge": 0.1, **overrides}),
    )
    rows, _ = toy_model.generate_flows(1, benign=3, dos=3, worm=3)
    weights = np.random.default_rng(0).normal(0, 0.02, adapter.parameter_count).astype(np.float32)
    return adapter, rows, adapter.encode_rows(rows, np.arange(9) % 3), weights


@pytest.mark.parametrize("layers", ["head", "dense"])
def test_merged_network_matches_adapter_logits(layers):
    adapter, rows, examples, weights = make_adapter_with_random_weights(layers)
    logits = adapter.compute_logits(weights, examples)
    assert not torch.allclose(logits, adapter.compute_logits(0 * weights, examples), atol=0.01)
    torch.testing.assert_close(adapter.merge_weights(weights)(torch.tensor(rows)), logits)


@pytest.mark.parametrize(("layers", "ridge"), [("head", 0.1), ("dense", 0.1), ("dense", None)])
def test_clipped_gradient_matches_per_row_autograd(layers, ridge):
    adapter, _, examples, weights = make_adapter_with_random_weights(layers, ridge=ridge)

    def compute_row_gradient(row):
        leaf = torch.tensor(weights, requires_grad=True)
        loss = torch.nn.functional.cross_entropy(
            adapter.compute_logits(leaf, examples[row : row + 1]), examples.labels[[row]]
        )
        return torch.autograd.grad(loss, leaf)[0].numpy()

    gradients = np.array([compute_row_gradient(row) for row in range(len(examples))])
    norms = np.linalg.norm(gradients, axis=1)
    max_grad_norm = float(np.median(norms))
    gradient_sum, measured_norms = adapter.compute_clipped_gradient(weights, examples, max_grad_norm)
    np.testing.assert_allclose(measured_norms, norms, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(gradient_sum, np.minimum(1, max_grad_norm / norms) @ gradients, atol=1e-4)


@pytest.mark.parametrize("layers", ["head", "dense"])
def test_frozen_layers_match_torch_on_non_finite_values(layers):
    adapter, rows, _, _ = make_adapter_with_random_weights(layers)
    rows[:4, 0] = np.nan, np.inf, -np.inf, 0
    features = adapter.network.extract_features(torch.tensor(rows))
    expected = adapter.network.compute_head_inputs(features) if layers == "head" else features
    torch.testing.assert_close(adapter.encode_rows(rows, np.zeros(9, np.int64)).inputs, expected, atol=1e-4, rtol=1e-4)


def test_added_class_changes_no_prediction_before_training():
    adapter, rows, examples, weights = make_adapter_with_random_weights("head")
    initial_logits = Adapter.from_model(toy_model.get_trained_model(), JobConfig()).network(torch.tensor(rows))
    assert torch.equal(adapter.compute_logits(0 * weights, examples).argmax(1), initial_logits.argmax(1))
