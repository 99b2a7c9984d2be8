"""A gateway's training in one round. Every output that depends on its rows passes through `add_gaussian_noise` here."""

import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from common.errors import InvalidDataError
from common.federation import fedplus
from common.federation.job_config import JobConfig
from common.federation.payloads import ArrayMessage, ClientUpdate, TrainInstruction, Vector
from common.learning.adapter import Adapter, EncodedBatch
from common.learning.onnx_export import load_network, replace_weights
from common.model.artifact import Model
from common.privacy import clipping
from common.privacy.gaussian_mechanism import SecureRandom, add_gaussian_noise, compute_noise_std

_MAX_BATCH_COUNT = 10_000
_BENCHMARK_ROW_COUNT = 2048
_EMPTY_VECTOR = np.zeros(0, np.float32)


@dataclass(frozen=True)
class BudgetAllocation:
    """The μ² that each field of a `ClientUpdate` costs. The sum is `job.round_mu_squared`; 0 means not sent."""

    model_delta: float
    num_examples: float
    class_counts: float
    unclipped_count: float
    sketch: float

    @classmethod
    def from_job(cls, job: JobConfig, adapter: Adapter) -> Self:
        statistic_fractions = [
            0.01 * (job.privacy.unit == "flow"),
            0.04 * (job.selection.strategy == "balance"),
            0.05 * (job.privacy.clipping == "adaptive"),
            0.1 * bool(adapter.sketcher.size),
        ]
        return cls(
            *(
                fraction and fraction * job.round_mu_squared
                for fraction in (1 - sum(statistic_fractions), *statistic_fractions)
            )
        )


@dataclass(frozen=True, eq=False)
class ClientState(ArrayMessage):
    """A gateway's state between the rounds of a job. It is post-processing of noised values, and costs no privacy."""

    DISPLAY_NAME = "client state"
    ARRAY_NAMES: ClassVar[dict[str, str]] = {
        "round_count": "rounds",
        "mean_num_examples": "rows",
        "weights": "weights",
        "averaged_delta": "mean_step",
        "averaged_delta_weight": "mean_step_weight",
        "averaged_delta_variance": "mean_step_variance",
    }

    round_count: int
    mean_num_examples: float  # the mean of the noised counts
    weights: Vector  # w_k of Fed+
    averaged_delta: Vector
    averaged_delta_weight: float
    averaged_delta_variance: float  # of the noise in each value of `averaged_delta`

    def compute_personal_delta(self, job: JobConfig) -> Vector:
        """Return the delta from the job's global model to this gateway's, with James-Stein shrinkage of its noise."""
        shrinkage = max(1 - self.averaged_delta_variance / max(float(np.mean(self.averaged_delta**2)), 1e-30), 0)
        return fedplus.blend_weights(job, np.zeros_like(self.averaged_delta), -shrinkage * self.averaged_delta)


@dataclass(frozen=True)
class _PrivateDelta:
    """The result of local training under one privacy unit."""

    model_delta: Vector  # noised
    noise_std: float  # of each value of `model_delta`
    num_examples: float  # noised
    mean_num_examples: float
    exact_norms: Vector  # NOT noised: the norms that were compared with the clipping norm


def train_round(
    adapter: Adapter,
    job: JobConfig,
    instruction: TrainInstruction,
    examples: EncodedBatch,
    client_state: ClientState | None,
    rng: SecureRandom,
) -> tuple[ClientUpdate, ClientState]:
    """Return one update and the next client state, at a cost of `job.round_mu_squared` to the job's privacy unit."""
    _validate_instruction(adapter, job, instruction)
    budget = BudgetAllocation.from_job(job, adapter)
    state = client_state or ClientState(0, 0.0, instruction.weights, np.zeros_like(instruction.weights), 0.0, 0.0)
    train = _train_with_flow_privacy if job.privacy.unit == "flow" else _train_with_gateway_privacy
    result = train(adapter, job, instruction, examples, state, budget, rng)

    class_counts, unclipped_count, sketch = _EMPTY_VECTOR, 0.0, _EMPTY_VECTOR
    if budget.class_counts:
        exact_counts = np.bincount(examples.labels, minlength=adapter.class_count)
        class_counts = add_gaussian_noise(exact_counts, 1, budget.class_counts, rng)
    if budget.unclipped_count:
        exact_count = clipping.compute_unclipped_count(result.exact_norms, instruction.clipping_norm)
        unclipped_count = float(
            add_gaussian_noise(exact_count, clipping.UNCLIPPED_COUNT_SENSITIVITY, budget.unclipped_count, rng)
        )
    if budget.sketch:
        exact_sketch = adapter.sketcher.compute_sketch(examples.inputs, examples.labels)
        if job.privacy.unit == "gateway":
            exact_sketch = clipping.clip_to_norm(exact_sketch, 1)
        sketch = add_gaussian_noise(exact_sketch, 1, budget.sketch, rng)

    update = ClientUpdate(
        instruction.round_number, result.model_delta, result.num_examples, class_counts, unclipped_count, sketch
    )
    fraction, total_weight = job.get_averaging_weight(instruction.round_number, state.averaged_delta_weight)
    return update, ClientState(
        round_count=state.round_count + 1,
        mean_num_examples=result.mean_num_examples,
        weights=instruction.weights - result.model_delta,
        averaged_delta=state.averaged_delta + fraction * (result.model_delta - state.averaged_delta),
        averaged_delta_weight=total_weight,
        averaged_delta_variance=(1 - fraction) ** 2 * state.averaged_delta_variance
        + (fraction * result.noise_std) ** 2,
    )


def _validate_instruction(adapter: Adapter, job: JobConfig, instruction: TrainInstruction) -> None:
    min_norm, max_norm = clipping.CLIPPING_NORM_RANGE
    if (
        len(instruction.weights) != adapter.parameter_count
        or not min_norm <= instruction.clipping_norm <= max_norm
        or not 1 <= instruction.round_number <= job.rounds
    ):
        raise InvalidDataError(
            f"the round does not match its job and model: round {instruction.round_number} of {job.rounds}, "
            f"{len(instruction.weights)} weights for {adapter.parameter_count} parameters, "
            f"clipping norm {instruction.clipping_norm:g}"
        )


def _train_with_flow_privacy(
    adapter: Adapter,
    job: JobConfig,
    instruction: TrainInstruction,
    examples: EncodedBatch,
    state: ClientState,
    budget: BudgetAllocation,
    rng: SecureRandom,
) -> _PrivateDelta:
    """Clip each row's gradient and noise each batch. The example count is a noised estimate too."""
    round_count = state.round_count + 1
    noised_count = float(add_gaussian_noise(len(examples), 1, budget.num_examples, rng))
    mean_count = state.mean_num_examples + (noised_count - state.mean_num_examples) / round_count
    num_examples = max(mean_count, compute_noise_std(1, budget.num_examples * round_count), 1.0)
    delta, gradient_norms = _run_dp_sgd(
        adapter,
        job,
        instruction.weights,
        state.weights,
        examples,
        num_examples,
        instruction.clipping_norm,
        budget.model_delta,
        rng,
    )
    batch_count = _compute_batch_count(job, num_examples)
    step_count = job.hyperparameters.epochs * batch_count
    gradient_noise_std = compute_noise_std(instruction.clipping_norm, budget.model_delta)
    learning_rate = job.hyperparameters.client_learning_rate
    noise_std = gradient_noise_std * learning_rate / num_examples * step_count * batch_count**0.5
    return _PrivateDelta(delta, noise_std, num_examples, mean_count, gradient_norms)


def _train_with_gateway_privacy(
    adapter: Adapter,
    job: JobConfig,
    instruction: TrainInstruction,
    examples: EncodedBatch,
    state: ClientState,
    budget: BudgetAllocation,
    rng: SecureRandom,
) -> _PrivateDelta:
    """Train without noise, then clip and noise the whole delta. The example count is reported as 1."""
    row_count, max_grad_norm = max(len(examples), 1), job.hyperparameters.max_grad_norm
    delta, _ = _run_dp_sgd(
        adapter, job, instruction.weights, state.weights, examples, row_count, max_grad_norm, math.inf, rng
    )
    norms = np.linalg.norm(delta[None], axis=1)
    if not len(examples):  # this unit's neighboring dataset contributes nothing: no proximal term, and no norm
        delta, norms = np.zeros_like(delta), _EMPTY_VECTOR
    clipping_norm = instruction.clipping_norm
    delta = add_gaussian_noise(clipping.clip_to_norm(delta, clipping_norm), clipping_norm, budget.model_delta, rng)
    return _PrivateDelta(delta, compute_noise_std(clipping_norm, budget.model_delta), 1.0, 1.0, norms)


def _run_dp_sgd(
    adapter: Adapter,
    job: JobConfig,
    global_weights: Vector,
    personal_weights: Vector,
    examples: EncodedBatch,
    num_examples: float,
    max_grad_norm: float,
    mu_squared: float,
    rng: SecureRandom,
) -> tuple[Vector, Vector]:
    """Run DP-SGD with the proximal term of Fed+. Return the model delta and the last epoch's per-row gradient norms.

    The batch count and the gradient's divisor depend on `num_examples`, never on `len(examples)`.
    """
    hyperparameters, kappa = job.hyperparameters, fedplus.compute_kappa(job)
    batch_count = _compute_batch_count(job, num_examples)
    step_size = hyperparameters.client_learning_rate * batch_count / num_examples
    proximal_term = (1 - kappa) * (global_weights - fedplus.blend_weights(job, global_weights, personal_weights))
    delta = np.zeros_like(global_weights)
    for _ in range(hyperparameters.epochs):
        norms = []
        for batch in _partition_batches(examples, batch_count, rng):
            gradient, batch_norms = adapter.compute_clipped_gradient(global_weights - delta, batch, max_grad_norm)
            delta += add_gaussian_noise(gradient, max_grad_norm, mu_squared / hyperparameters.epochs, rng) * step_size
            delta *= kappa
            delta += proximal_term
            norms.append(batch_norms)
    return delta, np.concatenate(norms)


def _compute_batch_count(job: JobConfig, num_examples: float) -> int:
    batch_size = job.hyperparameters.batch_size
    return min(math.ceil(num_examples / batch_size), _MAX_BATCH_COUNT) if batch_size else 1


def _partition_batches(examples: EncodedBatch, batch_count: int, rng: SecureRandom) -> Iterator[EncodedBatch]:
    """Assign each row to a batch independently. One row then affects one batch, and is charged once per epoch."""
    if batch_count == 1:
        yield examples
        return
    batch_indices = (rng.uniform(len(examples)) * batch_count).astype(np.int64)
    batch_sizes = np.bincount(batch_indices, minlength=batch_count).tolist()
    for row_indices in torch.from_numpy(batch_indices.argsort()).split(batch_sizes):
        yield examples[row_indices]


class _EncodingCache:
    """Caches the last job's adapter and encoded rows.

    The frozen layers take most of a round's time. Between rounds they never change, and the rows seldom do.
    """

    def __init__(self) -> None:
        self._adapter_key: object = None
        self._examples_key: object = None

    def get_adapter(self, model: Model, job: JobConfig) -> Adapter:
        if self._adapter_key != (key := (model.id, model.public_rows.tobytes(), job)):
            self._adapter, self._adapter_key, self._examples_key = Adapter.from_model(model, job), key, None
        return self._adapter

    def encode_rows(
        self, model: Model, job: JobConfig, rows: NDArray[np.float32], labels: NDArray[np.int64]
    ) -> tuple[Adapter, EncodedBatch]:
        adapter = self.get_adapter(model, job)
        if self._examples_key != (key := (rows.tobytes(), labels.tobytes())):
            self._examples, self._examples_key = adapter.encode_rows(rows, labels), key
        return adapter, self._examples


_encoding_cache = _EncodingCache()


def train_serialized_round(
    model: Model,
    job: JobConfig,
    instruction_bytes: bytes,
    rows: NDArray[np.float32],
    labels: ArrayLike,
    client_state_bytes: bytes | None,
) -> tuple[bytes, bytes]:
    """Return the serialized update and client state, for raw `rows` in the order of the model's columns.

    `model` is the job's initial model, and `labels` are indices into `job.get_output_classes(model)`. The caller must
    charge `job.row_mu_squared` to every row before it sends the update.
    """
    adapter, examples = _encoding_cache.encode_rows(model, job, rows, np.asarray(labels, np.int64))
    client_state = ClientState.from_bytes(client_state_bytes) if client_state_bytes else None
    update, client_state = train_round(
        adapter, job, TrainInstruction.from_bytes(instruction_bytes), examples, client_state, SecureRandom()
    )
    return update.to_bytes(), client_state.to_bytes()


def measure_seconds_per_row(model: Model, job: JobConfig, instruction_bytes: bytes) -> float:
    """Return this round's CPU time per row on this machine, measured on public rows."""
    adapter = _encoding_cache.get_adapter(model, job)
    rows = np.resize(model.public_rows, (_BENCHMARK_ROW_COUNT, len(model.columns)))
    start_seconds = time.thread_time()
    examples = adapter.encode_rows(rows, np.arange(_BENCHMARK_ROW_COUNT) % adapter.class_count)
    train_round(adapter, job, TrainInstruction.from_bytes(instruction_bytes), examples, None, SecureRandom())
    return (time.thread_time() - start_seconds) / _BENCHMARK_ROW_COUNT


def build_personalized_model(
    initial_model: Model, job: JobConfig, global_model: Model, client_state_bytes: bytes
) -> Model:
    """Return `global_model`, the job's result, with this gateway's personal delta merged in."""
    personal_delta = ClientState.from_bytes(client_state_bytes).compute_personal_delta(job)
    student = Adapter.from_model(initial_model, job).merge_weights(personal_delta, load_network(global_model))
    provenance = global_model.provenance | {"personal": global_model.id}
    return replace_weights(dataclasses.replace(global_model, provenance=provenance), student)
