"""`ids-server simulate`: runs every arm of an experiment under every seed, and writes the results."""

import json
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress, TextColumn

from common.config.loader import read_settings
from common.errors import ConfigError
from common.model.artifact import Model
from server.simulation import report
from server.simulation.config import ExperimentConfig
from server.simulation.partitioning import load_experiment_dataset, partition_dataset
from server.simulation.trial import Trial, TrialResult


def run_simulation(
    experiment_path: Path,
    data_path: Path,
    epsilon: str | None,
    seed_count: int | None,
    output_directory: Path,
    model_path: Path | None,
) -> dict[str, Any]:
    """Return the first arm's summary, with all summaries under `arms`. `model_path` gets the first arm's seed 0."""
    experiment = read_settings(experiment_path, ExperimentConfig)
    overrides = {} if epsilon is None else {"privacy": {"epsilon": epsilon}}
    jobs = {arm: experiment.build_job_config(arm, (), overrides) for arm in experiment.arms}
    first_arm, seed_count = next(iter(jobs)), seed_count or experiment.seeds
    if model_path and (experiment.network != "student" or experiment.arms[first_arm].training == "isolated"):
        raise ConfigError(
            f"{experiment_path}: --save-model needs the student as the network, and a first arm that is not isolated"
        )
    if model_path and (model_path.is_dir() or not model_path.parent.is_dir()):
        raise ConfigError(f"{model_path}: cannot be written; name a file in a directory that exists")
    if model_path and model_path.exists() and model_path.stat().st_size:
        Model.load(model_path)  # raises, so that a mistyped path cannot overwrite a table
    dataset = load_experiment_dataset(data_path, experiment)
    output_directory.mkdir(parents=True, exist_ok=True)
    # The matrices are too small to gain from more threads, and results then do not depend on the core count.
    torch.set_num_threads(1)

    trial_results: dict[str, list[TrialResult]] = {arm: [] for arm in jobs}
    federation_counts = {
        arm: experiment.client_count if experiment.arms[arm].training == "isolated" else 1 for arm in jobs
    }
    total_rounds = (
        seed_count * experiment.job_count * sum(job.rounds * federation_counts[arm] for arm, job in jobs.items())
    )
    console = Console(stderr=True, markup=False, highlight=False)
    with Progress(
        TextColumn("rounds"), *Progress.get_default_columns()[1:], console=console, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=total_rounds)
        for seed in range(seed_count):
            split = partition_dataset(dataset, experiment, seed)
            trial = Trial(experiment, split, seed)
            for arm in jobs:
                result = trial.run_arm(arm, overrides, lambda: progress.advance(task))
                trial_results[arm].append(result)
                weighted_f1 = result.scores_by_job[-1].weighted_f1
                console.print(f"seed {seed + 1} of {seed_count}, {arm}: weighted F1 {weighted_f1:.4f}")

    arms = {arm: report.summarize_arm(trial_results[arm], job, split) for arm, job in jobs.items()}
    results = {**arms[first_arm], "classes": split.classes, "seeds": seed_count, "arms": arms}
    if model_path and (model := trial_results[first_arm][0].model):
        model.save(model_path)
    (output_directory / "results.json").write_text(json.dumps(results) + "\n")
    (output_directory / "results.md").write_text(report.format_report(arms), encoding="utf-8")
    report.save_plots(arms, output_directory)
    console.print(f"tables and plots are in {output_directory}")
    return results
