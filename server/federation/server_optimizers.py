"""Server optimizers (Reddi et al., 2021). Each treats a round's aggregated model delta as a gradient."""

from collections.abc import Callable

import numpy as np

from common.federation.job_config import JobConfig, ServerOptimizerName
from common.federation.payloads import StateDict, Vector

_ADAM_BETA2 = 0.99
_ADAM_EPSILON = 1e-12
_LEARNING_RATE_DECAY = 0.2  # the fraction by which Adam's rate falls, linearly, over the whole job


class ServerOptimizer:
    """The optimizer that `job.server_optimizer` names, and its moment estimates."""

    def __init__(self, job: JobConfig, layer_sizes: list[int], rng: np.random.Generator) -> None:
        self._job, self._layer_sizes, self._rng = job, layer_sizes, rng
        self._first_moment: Vector = np.zeros(sum(layer_sizes), np.float32)
        self._second_moment: Vector = np.zeros(sum(layer_sizes), np.float32)

    def compute_step(self, gradient: Vector, round_number: int) -> Vector:
        """Update the moments, and return the step to subtract from the global weights."""
        update_rules: dict[ServerOptimizerName, Callable[[Vector, int], Vector]] = {
            "plain": lambda gradient, _: gradient,
            "momentum": self._apply_momentum,
            "adam": self._apply_adam,
            "adam-printed": self._apply_noisy_adam,
            "denoised-adam": self._apply_layerwise_adam,
        }
        direction = update_rules[self._job.server_optimizer](gradient, round_number)
        return (self._job.hyperparameters.server_learning_rate * direction).astype(np.float32)

    def state_dict(self) -> StateDict:
        return {"first": self._first_moment, "second": self._second_moment}

    def load_state_dict(self, state: StateDict) -> None:
        self._first_moment, self._second_moment = state["first"], state["second"]

    def _apply_momentum(self, gradient: Vector, round_number: int) -> Vector:
        self._first_moment = self._job.hyperparameters.momentum * self._first_moment + gradient
        return self._first_moment

    def _apply_adam(self, gradient: Vector, round_number: int, squared_gradient: Vector | None = None) -> Vector:
        beta1 = self._job.hyperparameters.momentum
        if squared_gradient is None:
            squared_gradient = gradient**2
        self._first_moment += (1 - beta1) * (gradient - self._first_moment)
        self._second_moment += (1 - _ADAM_BETA2) * (squared_gradient - self._second_moment)
        corrected_first = self._first_moment / (1 - beta1**round_number)
        corrected_second = self._second_moment / (1 - _ADAM_BETA2**round_number)
        decay = 1 - _LEARNING_RATE_DECAY * (round_number - 1) / self._job.rounds
        return decay * corrected_first / (np.sqrt(corrected_second) + _ADAM_EPSILON)

    def _apply_noisy_adam(self, gradient: Vector, round_number: int) -> Vector:
        """Adam with independent noise on the gradient and on the step. It cancels no noise, and is a baseline."""
        noise_std = self._job.hyperparameters.optimizer_noise_std
        gradient_noise, step_noise = noise_std * self._rng.standard_normal((2, len(gradient)), np.float32)
        return self._apply_adam(gradient + gradient_noise, round_number) + step_noise

    def _apply_layerwise_adam(self, gradient: Vector, round_number: int) -> Vector:
        """Adam with one second moment per layer.

        A moment per weight would normalize every coordinate to a full step, whether it holds signal or only noise.
        The other half of `denoised-adam` is `Rehearsal.train_on_public_data`.
        """
        layers = np.split(gradient**2, np.cumsum(self._layer_sizes)[:-1])
        mean_squares = np.repeat([layer.mean() for layer in layers], self._layer_sizes)
        return self._apply_adam(gradient, round_number, mean_squares)
