"""Default hyperparameters for a privacy budget, tuned on validation rows with experiments/tune.py and by hand.

The keys are those of a job file's `tuning` section. `job_config.Hyperparameters` maps them to field names.
"""

import math
from typing import Any

import numpy as np

_TUNED_ROUND_COUNT = 20
_TUNED_EPSILONS = (0.1, 1.0)
# The value at each tuned ε. It is interpolated log-log between them and constant outside them, except that learning
# rates shrink in proportion to a smaller ε.
_VALUES_BY_EPSILON = {
    "ridge": (0.2, 0.0012),
    "bias": (2.0, 1.6),
    "row_clip": (0.3, 2.0),
    "local_rate": (30.0, 5.0),
    "server_rate": (0.1, 0.15),
    "old_pace": (1.0, 0.3),
    "momentum": (0.17, 0.58),
    "rehearsal": (0.3, 0.13),
    "tolerance": (0.035, 0.005),
    "benign_weight": (10.0, 3.0),
    "public_rate": (3.0, 4.0),
    "averaging": (27.0, 3.5),
}
_FIXED_VALUES = {
    "layers": "head",
    "clip_quantile": 0.5,
    "epochs": 1,
    "batch": None,
    "pull": 0.01,
    "rho": 1.0,
    "cap": 1.5,
    "printed_noise": 1e-3,
}
_NON_PRIVATE_VALUES = {"batch": 256, "local_rate": 1.0, "server_rate": 0.3, "old_pace": 1.0}
_SERVER_RATE_BY_OPTIMIZER = {"plain": 1.0, "momentum": 0.4}  # as in FedAvg; these do not normalize the step
_FINE_TUNING_RATE_SCALE = 0.15  # a job that adds no class starts near its optimum


def compute_default_hyperparameters(
    epsilon: float, round_count: int, server_optimizer: str, has_new_classes: bool
) -> dict[str, Any]:
    """Return a value for every `tuning` key. `epsilon` is infinite for a job without privacy."""
    defaults: dict[str, Any] = _FIXED_VALUES | {
        name: float(np.exp(np.interp(math.log(epsilon), np.log(_TUNED_EPSILONS), np.log(values))))
        for name, values in _VALUES_BY_EPSILON.items()
    }
    if epsilon == math.inf:
        defaults |= _NON_PRIVATE_VALUES
    # Noise accumulates as a random walk, so learning rates scale with 1 / sqrt(round_count).
    rate_scale = (
        min(epsilon / _TUNED_EPSILONS[0], 1)
        * min(math.sqrt(_TUNED_ROUND_COUNT / round_count), 1.5)
        * (1 if has_new_classes else _FINE_TUNING_RATE_SCALE)
    )
    defaults["server_rate"] = rate_scale * _SERVER_RATE_BY_OPTIMIZER.get(server_optimizer, defaults["server_rate"])
    defaults["public_rate"] *= rate_scale
    # A short job has too few rounds to correct an overshoot.
    defaults["momentum"] **= max(_TUNED_ROUND_COUNT / round_count, 1)
    if not has_new_classes:
        defaults["old_pace"] = 1.0
    defaults["public_steps"] = 3 if server_optimizer == "denoised-adam" else 0
    defaults["update_clip"] = 0.05 * defaults["local_rate"] * defaults["row_clip"]
    return {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in defaults.items()}
