"""The privacy properties of a gateway's update, measured on its serialized form."""

import numpy as np
import pytest
import torch

from common.errors import InvalidDataError
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate, TrainInstruction
from common.learning.adapter import Adapter
from common.learning.client_update import train_round, train_serialized_round
from common.privacy.gaussian_mechanism import SecureRandom
from tests.support import toy_model
from tests.support.toy_model import get_trained_model

ZERO_NOISE_RNG = SecureRandom(bytes)  # all zeros, which gives no noise


def make_job(privacy=None, hyperparameters=None, **settings):
    hyperparameters = {"local_rate": 1, **(hyperparameters or {})}
    return JobConfig(
        add_classes=["worm"], method="fedavg", privacy=privacy or {}, hyperparameters=hyperparameters, **settings
    )


def make_first_instruction(adapter, job, weights=0.0):
    return TrainInstruction(1, np.full(adapter.parameter_count, weights, np.float32), job.initial_clipping_norm)


def compute_update_fields(adapter, job, examples, rng, weights=0.0):
    update, _ = train_round(adapter, job, make_first_instruction(adapter, job, weights), examples, None, rng)
    update = ClientUpdate.from_bytes(update.to_bytes())
    return vars(update) | {"model_delta": update.model_delta * update.num_examples}


def make_examples(adapter, **counts):
    rows, labels = toy_model.generate_flows(1, **counts)
    return adapter.encode_rows(rows, np.int64([("benign", "dos", "worm").index(label) for label in labels]))


@pytest.mark.parametrize(
    "job",
    [
        make_job(),
        make_job({"clipping": "adaptive"}, selection={"by": "balance"}),
        make_job(hyperparameters={"epochs": 2, "local_rate": 1e-6}),
        make_job({"unit": "gateway", "clipping": "adaptive"}, {"update_clip": 1e-3}),
    ],
    ids=["default", "every release", "two epochs", "gateway"],
)
def test_measured_sensitivity_and_noise_match_charged_mu_squared(job):
    adapter = Adapter.from_model(get_trained_model(), job)
    rng = SecureRandom(np.random.default_rng(0).bytes)
    examples = make_examples(adapter, benign=600, worm=1)
    before, after = (
        compute_update_fields(adapter, job, examples[:-1], ZERO_NOISE_RNG),
        compute_update_fields(adapter, job, examples, ZERO_NOISE_RNG),
    )
    if job.privacy.unit == "gateway":
        before = compute_update_fields(adapter, job, examples[:0], ZERO_NOISE_RNG)
    samples = [compute_update_fields(adapter, job, examples, rng) for _ in range(200)]
    mu_squared = 0
    for name in after:
        if squared_distance := np.sum(np.square(after[name] - before[name], dtype=float)):
            mu_squared += (
                squared_distance / np.var([sample[name] for sample in samples], axis=0, ddof=1, dtype=float).mean()
            )
    assert mu_squared == pytest.approx(job.round_mu_squared, rel=0.05)


@pytest.mark.parametrize("layers", ["head", "dense"])
@pytest.mark.parametrize("weights", [0.0, 1e3, 1e20, 3e38])
def test_clipping_bounds_extreme_rows_and_weights(layers, weights):
    job = make_job(hyperparameters={"layers": layers})
    adapter = Adapter.from_model(get_trained_model(), job)
    for value in 0, 1e38, np.inf, -np.inf, np.nan:
        examples = adapter.encode_rows(np.full((1, toy_model.COLUMN_COUNT), value, np.float32), np.int64([2]))
        fields = compute_update_fields(adapter, job, examples, ZERO_NOISE_RNG, weights)
        assert np.linalg.norm(fields["model_delta"]) <= job.hyperparameters.max_grad_norm * 1.0001
        assert np.linalg.norm(fields["sketch"]) <= 1.0001


def test_underflowing_input_norm_does_not_bypass_clipping():
    hyperparameters = make_job(hyperparameters={"layers": "dense", "ridge": None}).hyperparameters.model_copy(
        update={"bias_scale": 2e-23}
    )
    adapter = Adapter.from_model(
        get_trained_model(), make_job().model_copy(update={"hyperparameters": hyperparameters})
    )
    first, second, head = *adapter.network.dense, adapter.network.head
    for layer in first, second:
        layer.weight.zero_()
        layer.get_parameter("bias").fill_(2e-23)
    head.weight.zero_()
    head.weight[0, -second.out_features :] = 2e18
    examples = make_examples(adapter, worm=1)
    examples.inputs.zero_()
    examples.whitened[:, :-1] = 0
    gradient, _ = adapter.compute_clipped_gradient(np.zeros(adapter.parameter_count, np.float32), examples, 1e-4)
    assert 0 < np.linalg.norm(gradient) <= 1.0001e-4


def test_batches_partition_rows_and_are_noised_separately():
    job = make_job(hyperparameters={"batch": 100, "local_rate": 1e-6})
    adapter = Adapter.from_model(get_trained_model(), job)
    rng = SecureRandom(np.random.default_rng(0).bytes)
    examples = make_examples(adapter, worm=5000)
    exact_gradient, _ = adapter.compute_clipped_gradient(
        np.zeros(adapter.parameter_count, np.float32), examples, job.hyperparameters.max_grad_norm
    )
    fields = compute_update_fields(adapter, job, examples, rng)
    batch_count = np.ceil(fields["num_examples"] / 100)
    noise = fields["model_delta"] / (1e-6 * batch_count) - exact_gradient
    assert noise.std() == pytest.approx(
        job.hyperparameters.max_grad_norm * (batch_count / job.round_mu_squared / 0.89) ** 0.5, rel=0.15
    )


def test_rows_without_class_do_not_affect_update(monkeypatch):
    monkeypatch.setattr("common.learning.client_update.SecureRandom", lambda: ZERO_NOISE_RNG)
    job = make_job()
    instruction_bytes = make_first_instruction(Adapter.from_model(get_trained_model(), job), job).to_bytes()
    rows, labels = toy_model.generate_flows(1, worm=500, miner=500)[0], np.repeat([2, -1], 500)
    assert train_serialized_round(
        get_trained_model(), job, instruction_bytes, rows, labels, None
    ) == train_serialized_round(get_trained_model(), job, instruction_bytes, rows[:500], labels[:500], None)


def test_noise_ignores_global_seeds_and_is_added_without_rows():
    job, deltas = make_job(), []
    instruction_bytes = make_first_instruction(Adapter.from_model(get_trained_model(), job), job).to_bytes()
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        update_bytes, _ = train_serialized_round(
            get_trained_model(), job, instruction_bytes, *toy_model.generate_flows(0), None
        )
        deltas.append(ClientUpdate.from_bytes(update_bytes).model_delta)
    assert abs(np.corrcoef(deltas)[0, 1]) < 0.5


@pytest.mark.parametrize(
    ("round_number", "extra_weight_count", "clipping_norm"),
    [(0, 0, 1.0), (999, 0, 1.0), (1, 1, 1.0), (1, 0, 0.0), (1, 0, 1e30)],
)
def test_mismatched_instruction_is_rejected(round_number, extra_weight_count, clipping_norm):
    weights = np.zeros(
        Adapter.from_model(get_trained_model(), JobConfig()).parameter_count + extra_weight_count, np.float32
    )
    with pytest.raises(InvalidDataError, match="does not match"):
        train_serialized_round(
            get_trained_model(),
            JobConfig(),
            TrainInstruction(round_number, weights, clipping_norm).to_bytes(),
            *toy_model.generate_flows(0),
            None,
        )
