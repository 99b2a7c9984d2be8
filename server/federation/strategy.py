"""The learning algorithm on the server: how a round's updates become the next global model."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from common.errors import InvalidDataError, OperationFailedError
from common.federation.job_config import JobConfig
from common.federation.payloads import ClientUpdate, StateDict, TrainInstruction, Vector
from common.learning.adapter import Adapter
from common.learning.client_update import BudgetAllocation
from common.privacy.clipping import UNCLIPPED_COUNT_SENSITIVITY, update_clipping_norm
from common.privacy.gaussian_mechanism import compute_noise_std
from server.federation.aggregation import aggregate_updates
from server.federation.client_sampling import sample_clients
from server.federation.rehearsal import Rehearsal
from server.federation.robustness import SignFlipDetector, clip_to_median_norm
from server.federation.server_optimizers import ServerOptimizer

_MAX_COUNT = 1e12
_MAX_DELTA_VALUE = 1e12  # the sum of squares still fits a float32
_MAX_UNCLIPPED_COUNT_NOISE_STDS = 4


class FedPlusStrategy:
    """Fed+ with robust aggregation, a server optimizer and rehearsal. It implements `round_state.Strategy`.

    Per-client arrays have one row for each of `clients`, in that order.
    """

    def __init__(self, adapter: Adapter, job: JobConfig, clients: Sequence[str], rng: np.random.Generator) -> None:
        self._adapter, self._job, self._clients, self._rng = adapter, job, clients, rng
        self._budget = BudgetAllocation.from_job(job, adapter)
        self._optimizer = ServerOptimizer(job, adapter.layer_sizes, rng)
        self._sign_flip_detector = SignFlipDetector(len(clients), adapter.parameter_count)
        self._rehearsal = Rehearsal(adapter, job.hyperparameters)
        self._class_count_sums = np.zeros((len(clients), adapter.class_count), np.float32)
        self._sketch_sums = np.zeros((len(clients), adapter.sketcher.size), np.float32)
        self._total_averaging_weight = 0.0
        # The job's result so far: the weighted average of the global weights after each round.
        self.averaged_weights: Vector = np.zeros(adapter.parameter_count, np.float32)

    def get_initial_instruction(self) -> TrainInstruction:
        return TrainInstruction(1, np.zeros_like(self.averaged_weights), self._job.initial_clipping_norm)

    def select_clients(self, round_number: int) -> tuple[str, ...]:
        indices = sample_clients(self._job.selection, round_number, self._class_count_sums, self._rng)
        return tuple(self._clients[index] for index in indices)

    def validate_update(self, update: ClientUpdate) -> None:
        class_count = self._adapter.class_count if self._job.selection.strategy == "balance" else 0
        expected_sizes = (self._adapter.parameter_count, class_count, self._adapter.sketcher.size)
        sizes = (len(update.model_delta), len(update.class_counts), len(update.sketch))
        if sizes != expected_sizes:
            raise InvalidDataError(
                f"the update has the wrong shape: its model delta, class counts and sketch have sizes {sizes}, "
                f"expected {expected_sizes}"
            )
        counts = np.concatenate([[update.num_examples, update.unclipped_count], update.class_counts, update.sketch])
        if not (
            update.num_examples >= 1
            and np.abs(counts).max() <= _MAX_COUNT
            and np.abs(update.model_delta).max() <= _MAX_DELTA_VALUE
        ):
            raise InvalidDataError("the update contains a value that is out of range")

    def aggregate_round(self, instruction: TrainInstruction, updates: Mapping[str, ClientUpdate]) -> TrainInstruction:
        # Client order, not arrival order, so that floating-point sums are reproducible.
        client_indices = [index for index, client in enumerate(self._clients) if client in updates]
        ordered_updates = [updates[self._clients[index]] for index in client_indices]
        self._accumulate_statistics(client_indices, ordered_updates)
        deltas, example_counts, unclipped_rates = self._screen_updates(instruction, client_indices, ordered_updates)
        weights = self._update_weights(instruction, aggregate_updates(self._job, deltas, example_counts))
        if not np.isfinite(weights).all():
            raise OperationFailedError(
                f"training diverged in round {instruction.round_number}; lower the job's learning rates"
            )
        self._update_average(weights, instruction.round_number)
        clipping_norm = self._adapt_clipping_norm(instruction.clipping_norm, unclipped_rates, example_counts)
        return TrainInstruction(instruction.round_number + 1, weights, clipping_norm)

    def repair_regressions(self) -> None:
        """Adjust `averaged_weights` so that the result passes validation, if a small change suffices."""
        self.averaged_weights = self._rehearsal.repair_regressions(self.averaged_weights)

    @property
    def excluded_clients(self) -> list[str]:
        """Clients whose updates appear sign-flipped. They are excluded from aggregation for as long as that holds."""
        if self._job.hyperparameters.max_update_norm_ratio is None:
            return []
        return [self._clients[index] for index in np.flatnonzero(self._sign_flip_detector.sign_flipped_mask).tolist()]

    def generate_synthetic_samples(self) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return synthetic rows and their labels, for the classes that have no public rows."""
        update_counts = self._sign_flip_detector.update_counts
        is_trusted = (update_counts > 0) & ~np.isin(self._clients, self.excluded_clients)
        noise_stds = compute_noise_std(1, self._budget.sketch or math.inf) / np.sqrt(update_counts[is_trusted])
        mean_sketches = (self._sketch_sums[is_trusted] / update_counts[is_trusted, None]).astype(np.float32)
        network = self._adapter.merge_weights(self.averaged_weights)
        return self._adapter.sketcher.generate_synthetic_samples(mean_sketches, noise_stds, network, self._rng)

    def state_dict(self) -> StateDict:
        """Return everything that one round passes to the next. The keys are the checkpoint's array names."""
        return {
            "class_rows": self._class_count_sums,
            "sketches": self._sketch_sums,
            "mean_weights": self.averaged_weights,
            "mean_weight": self._total_averaging_weight,
            **self._optimizer.state_dict(),
            **self._sign_flip_detector.state_dict(),
            **self._rehearsal.state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._class_count_sums = state["class_rows"]
        self._sketch_sums = state["sketches"]
        self.averaged_weights = state["mean_weights"]
        self._total_averaging_weight = float(state["mean_weight"])
        self._optimizer.load_state_dict(state)
        self._sign_flip_detector.load_state_dict(state)
        self._rehearsal.load_state_dict(state)

    def _accumulate_statistics(self, client_indices: list[int], updates: list[ClientUpdate]) -> None:
        self._sketch_sums[client_indices] += [update.sketch for update in updates]
        if self._job.selection.strategy == "balance":
            self._class_count_sums[client_indices] += [update.class_counts for update in updates]

    def _screen_updates(
        self, instruction: TrainInstruction, client_indices: list[int], updates: list[ClientUpdate]
    ) -> tuple[Vector, Vector, NDArray[np.float64]]:
        """Bound each client's influence and drop sign-flipped updates, unless all of them are.

        Returns the remaining clients' model deltas, example counts, and unclipped counts per example.
        """
        deltas = np.array([update.model_delta for update in updates])
        example_counts = np.array([update.num_examples for update in updates], np.float32)
        unclipped_rates = np.array([update.unclipped_count for update in updates]) / example_counts
        self._sign_flip_detector.record_updates(client_indices, instruction.weights, deltas * example_counts[:, None])
        if (max_norm_ratio := self._job.hyperparameters.max_update_norm_ratio) is not None:
            deltas, example_counts = clip_to_median_norm(deltas, example_counts, max_norm_ratio)
            if (is_trusted := ~self._sign_flip_detector.sign_flipped_mask[client_indices]).any():
                return deltas[is_trusted], example_counts[is_trusted], unclipped_rates[is_trusted]
        return deltas, example_counts, unclipped_rates

    def _update_weights(self, instruction: TrainInstruction, aggregated_delta: Vector) -> Vector:
        """Return the global weights after one optimizer step and the steps on public rows."""
        previous_weights = instruction.weights
        gradient = aggregated_delta + self._rehearsal.compute_rehearsal_delta(previous_weights, self.averaged_weights)
        weights = previous_weights - self._optimizer.compute_step(gradient, instruction.round_number)
        weights = self._rehearsal.train_on_public_data(weights)
        return previous_weights + self._damp_existing_classes(weights - previous_weights)

    def _damp_existing_classes(self, step: Vector) -> Vector:
        """Scale, in place, the part of `step` that moves existing classes relative to each other.

        Their boundaries were learned from flows that are not in this job, so nothing here would restore them.
        """
        adapter = self._adapter
        head_step = step[-adapter.layer_sizes[-1] :].reshape(adapter.class_count, -1)
        existing = head_step[: adapter.existing_class_count]
        existing -= (1 - self._job.hyperparameters.existing_class_lr_scale) * (existing - existing.mean(0))
        return step

    def _update_average(self, weights: Vector, round_number: int) -> None:
        fraction, self._total_averaging_weight = self._job.get_averaging_weight(
            round_number, self._total_averaging_weight
        )
        self.averaged_weights = self.averaged_weights + fraction * (weights - self.averaged_weights)

    def _adapt_clipping_norm(
        self, clipping_norm: float, unclipped_rates: NDArray[np.float64], example_counts: Vector
    ) -> float:
        if self._job.privacy.clipping != "adaptive":
            return clipping_norm
        # An honest client's rate is in [-0.5, 0.5] before noise. Clip each rate to what that and noise can explain.
        noise_std = compute_noise_std(UNCLIPPED_COUNT_SENSITIVITY, self._budget.unclipped_count)
        max_rates = 0.5 + _MAX_UNCLIPPED_COUNT_NOISE_STDS * noise_std / example_counts
        mean_rate = float(np.average(unclipped_rates.clip(-max_rates, max_rates), weights=example_counts))
        return update_clipping_norm(clipping_norm, mean_rate + 0.5, self._job.hyperparameters.clip_quantile)
