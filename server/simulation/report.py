"""An experiment's results as JSON, Markdown tables and plots. Each value is a mean over the seeds."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.federation.job_config import JobConfig
from server.evaluation.classification import ClassificationScores
from server.federation.client_sampling import compute_label_entropy
from server.simulation.partitioning import DatasetSplit, WeightedDataset
from server.simulation.trial import TrialResult

ArmSummary = dict[str, Any]  # JSON; docs/federation.md lists the fields


def _compute_mean(values: Sequence[Any]) -> Any:
    return np.mean(values, axis=0).tolist()


def summarize_arm(trial_results: Sequence[TrialResult], job: JobConfig, split: DatasetSplit) -> ArmSummary:
    """Return the summary of one arm, given its result under each seed."""
    final_scores = [result.scores_by_job[-1] for result in trial_results]
    client_class_counts = [
        np.bincount(WeightedDataset.concatenate(list(datasets)).labels, minlength=len(split.classes))
        for datasets in zip(*split.client_datasets, strict=True)
    ]
    epsilon_spent = max(result.epsilon_spent for result in trial_results)
    recalls = _compute_mean(
        [[scores.recall[scores.present_class_mask] for scores in result.scores_by_job] for result in trial_results]
    )
    scored_classes = [
        name for name, is_present in zip(split.classes, final_scores[0].present_class_mask, strict=True) if is_present
    ]
    min_client_recalls = [
        np.min([scores.recall[scores.present_class_mask] for scores in result.scores_by_client], axis=0)
        for result in trial_results
    ]

    def compute_client_means(metric: Callable[[ClassificationScores, NDArray[np.int64]], float]) -> list[float]:
        """Return each client's mean over the seeds of `metric`, a function of its scores and its class counts."""
        return _compute_mean(
            [list(map(metric, result.scores_by_client, client_class_counts)) for result in trial_results]
        )

    return {
        "epsilon_spent": None if epsilon_spent == math.inf else epsilon_spent,
        "noise_multiplier": job.round_mu_squared**-0.5,
        "weighted_f1": _compute_mean([scores.weighted_f1 for scores in final_scores]),
        "weighted_f1_by_seed": [scores.weighted_f1 for scores in final_scores],
        "macro_f1": _compute_mean([scores.macro_f1 for scores in final_scores]),
        "false_alarm_rate": _compute_mean([scores.false_alarm_rate for scores in final_scores]),
        "recall_by_job": [dict(zip(scored_classes, recall, strict=True)) for recall in recalls],
        "node_weighted_f1": compute_client_means(lambda scores, _: scores.weighted_f1),
        "node_precision": compute_client_means(lambda scores, _: scores.compute_weighted_mean(scores.precision)),
        "node_recall": compute_client_means(lambda scores, _: scores.compute_weighted_mean(scores.recall)),
        "node_own_mix_f1": compute_client_means(lambda scores, counts: scores.reweight_classes(counts).weighted_f1),
        "node_least_recall": dict(zip(scored_classes, _compute_mean(min_client_recalls), strict=True)),
        "node_balance": [
            compute_label_entropy(class_counts.astype(np.float32)) for class_counts in client_class_counts
        ],
        "ignored_nodes": [sorted(result.excluded_clients) for result in trial_results],
        "gate_objections": [reason for result in trial_results for reason in result.validation_failures],
        "validation_f1_by_round": _compute_mean(
            [[score for score, _ in result.validation_curve] for result in trial_results]
        ),
        "validation_loss_by_round": _compute_mean(
            [[loss for _, loss in result.validation_curve] for result in trial_results]
        ),
    }


def _format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a Markdown table, padded so that it is aligned as plain text too."""
    cells = [[f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def format_report(arms: dict[str, ArmSummary]) -> str:
    overview = [
        (
            name,
            "no privacy" if arm["epsilon_spent"] is None else f"{arm['epsilon_spent']:.3g}",
            f"{arm['noise_multiplier']:.3g}",
            arm["weighted_f1"],
            float(np.std(arm["weighted_f1_by_seed"], ddof=1)) if arm["weighted_f1_by_seed"][1:] else "-",
            arm["macro_f1"],
            arm["false_alarm_rate"],
            min(arm["node_weighted_f1"]),
            len(arm["gate_objections"]),
        )
        for name, arm in arms.items()
    ]
    header = ("arm", "ε spent", "σ", "weighted F1", "sd", "macro F1", "false positives", "worst client", "validated")
    sections = [_format_table(header, overview)]
    for name, arm in arms.items():
        recalls = [
            (f"after job {job}" if job else "at the start", *recall.values())
            for job, recall in enumerate(arm["recall_by_job"])
        ]
        recalls.append(("at the worst node", *arm["node_least_recall"].values()))
        columns = [arm[f"node_{key}"] for key in ("balance", "precision", "recall", "weighted_f1", "own_mix_f1")]
        client_rows = list(zip(range(len(columns[0])), *columns, strict=True))
        sections += [
            f"## {name}",
            _format_table(("recall", *arm["node_least_recall"]), recalls),
            _format_table(("node", "balance", "precision", "recall", "F1", "F1 in its own mix"), client_rows),
        ]
    return "\n\n".join(sections) + "\n"


def save_plots(arms: dict[str, ArmSummary], output_directory: Path) -> None:
    from matplotlib.figure import Figure

    round_figure, client_figure = (Figure(figsize=(width, 5), layout="constrained") for width in (15, 9))
    error_axes = round_figure.add_subplot(
        121, xlabel="round", ylabel="1 − weighted F1, on validation rows", yscale="log"
    )
    loss_axes = round_figure.add_subplot(122, xlabel="round", ylabel="cross-entropy, on validation rows", yscale="log")
    client_axes = client_figure.add_subplot(
        xlabel="balance: entropy of a node's classes", ylabel="weighted F1 of its own model"
    )
    for index, (name, arm) in enumerate(arms.items()):
        style: dict[str, Any] = {"label": name.replace("$", r"\$"), "color": f"C{index % 10}"}
        round_numbers, line_style = np.arange(len(arm["validation_f1_by_round"])) + 1, ("-", "--", ":")[index // 10 % 3]
        error_axes.plot(round_numbers, 1 - np.array(arm["validation_f1_by_round"]), line_style, **style)
        loss_axes.plot(round_numbers, arm["validation_loss_by_round"], line_style, **style)
        client_axes.plot(arm["node_balance"], arm["node_weighted_f1"], "o^s"[index // 10 % 3], **style)
    for figure, axes, file_name in (round_figure, loss_axes, "rounds.png"), (client_figure, client_axes, "nodes.png"):
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", fontsize="small")
        figure.savefig(output_directory / file_name)
