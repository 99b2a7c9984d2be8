"""Search an experiment's settings on its validation rows, with the same number of tries for every arm.

    python -m experiments.tune EXPERIMENT.yaml DATA SETTING... [--arm NAME]... [--epsilon E] [--tries N] [--seeds N]

The coordinate search starts from each arm's values, skips those that are 0 or unused by the arm, and prints lines to
put under the arm's `tuning`. It changes one setting at a time, and continues in one direction while the score rises.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch

from common.config.loader import read_settings
from common.federation.job_config import JobConfig
from server.simulation.config import ExperimentConfig
from server.simulation.partitioning import load_experiment_dataset, partition_dataset
from server.simulation.trial import Trial

INITIAL_STEP_FACTOR = 3  # the step multiplier; each later pass over the settings uses its square root
_UPPER_BOUNDS = {"momentum": 1, "old_pace": 1, "averaging": 50, "clip_quantile": 1, "row_clip": 1e4, "update_clip": 1e4}

Values = dict[str, float]


def run_coordinate_search(
    compute_score: Callable[[Values], float], best: Values, remaining_evaluations: int
) -> tuple[Values, float]:
    best_score = compute_score(best)
    for iteration, name in enumerate(list(best) * remaining_evaluations):
        factor, previous_best = INITIAL_STEP_FACTOR ** (0.5 ** (iteration // len(best))), best
        for multiplier in factor, 1 / factor:
            while remaining_evaluations:
                value = float(f"{min(best[name] * multiplier, 0.9 * _UPPER_BOUNDS.get(name, 1e6)):.2g}")
                remaining_evaluations -= 1
                if (candidate_score := compute_score(best | {name: value})) <= best_score:
                    break
                best, best_score = best | {name: value}, candidate_score
            if best is not previous_best:
                break
    return best, best_score


def get_active_hyperparameters(job: JobConfig) -> Values:
    """Return the nonzero hyperparameters that affect `job`, by their settings keys."""
    unused = {
        "printed_noise": job.server_optimizer != "adam-printed",
        "public_rate": not job.hyperparameters.public_steps,
        "benign_weight": not (job.hyperparameters.rehearsal_weight or job.hyperparameters.public_steps),
        "update_clip": job.privacy.unit != "gateway",
        "clip_quantile": job.privacy.clipping != "adaptive",
    }
    return {name: value for name, value in job.hyperparameters.model_dump().items() if value and not unused.get(name)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--arm", action="append")
    parser.add_argument("--epsilon")
    parser.add_argument("--tries", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    experiment = read_settings(options.experiment, ExperimentConfig)
    dataset = load_experiment_dataset(options.data, experiment)
    splits = [partition_dataset(dataset, experiment, seed) for seed in range(options.seeds)]
    trials = [Trial(experiment, rows, seed, is_tuning=True) for seed, rows in enumerate(splits)]
    added_classes = splits[0].classes[splits[0].class_count_by_job[0] : splits[0].class_count_by_job[1]]
    overrides = {"privacy": {"epsilon": options.epsilon}} if options.epsilon else {}
    for arm in options.arm or experiment.arms:

        def compute_score(values: Values, arm: str = arm) -> float:
            return fmean(
                trial.run_arm(arm, overrides | {"tuning": values}).scores_by_job[-1].weighted_f1 for trial in trials
            )

        initial_values = get_active_hyperparameters(experiment.build_job_config(arm, added_classes, overrides))
        best, best_score = run_coordinate_search(
            compute_score,
            {name: initial_values[name] for name in options.settings if name in initial_values},
            options.tries,
        )
        print(
            f"{arm}: {{{', '.join(f'{name}: {value:g}' for name, value in best.items())}}} # {best_score:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
