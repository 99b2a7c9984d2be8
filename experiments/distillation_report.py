"""The tables and figures of `experiments.distillation`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Results = dict[str, Any]


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_mean_std(values: Sequence[float], digits: int = 3) -> str:
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=len(values) > 1):.{digits}f}"


def write_report(results: Results, output_directory: Path, name: str) -> str:
    """Save the figures in `output_directory`, and return the tables as Markdown."""
    settings = [
        [arm, f"{result['weights']:,}", ", ".join(f"{key} {value}" for key, value in result["setting"].items())]
        for arm, result in results["arms"].items()
    ]
    tables = [format_markdown_table(["arm", "weights", "chosen"], settings)]
    _plot_loss_curves(results).savefig(output_directory / f"{name}-loss.png", dpi=80)
    for test in results["tests"]:
        reports = {arm: [run["tests"][test] for run in result["runs"]] for arm, result in results["arms"].items()}
        tables += [f"{test}: precision / recall", _format_scores(reports, results["classes"])]
        file_name = f"{re.sub(r'[^a-z0-9]+', '-', test.lower()).strip('-')}-confusion.png"
        _plot_confusion_matrices(reports, results["classes"], test).savefig(output_directory / file_name, dpi=80)
    return "\n\n".join(tables)


def _format_scores(reports: dict[str, list[Any]], classes: Sequence[str]) -> str:
    def format_mean(runs: list[Any], name: str, metric: str) -> str:
        return f"{np.mean([run['classes'][name][metric] or 0 for run in runs]):.2f}"

    rows = [
        [arm, format_mean_std([run["macro_f1"] for run in runs]), f"{np.mean([run['accuracy'] for run in runs]):.3f}"]
        + [f"{format_mean(runs, name, 'precision')} / {format_mean(runs, name, 'recall')}" for name in classes]
        for arm, runs in reports.items()
    ]
    sizes = next(iter(reports.values()))[0]["classes"]
    return format_markdown_table(
        ["arm", "macro F1", "accuracy", *(f"{name} ({sizes[name]['rows']:,})" for name in classes)], rows
    )


def _plot_loss_curves(results: Results) -> Figure:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    for arm, result in results["arms"].items():
        curves = np.array([run["curve"] for run in result["runs"]])
        steps = np.linspace(0, results["steps"], curves.shape[1] + 1)[1:]
        axes.plot(steps, curves.mean(axis=0), label=arm)
        axes.fill_between(steps, curves.min(axis=0), curves.max(axis=0), alpha=0.2)
    axes.set(xlabel="step", ylabel="each arm's own training loss", yscale="log", title="Mean and range over seeds")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _plot_confusion_matrices(reports: dict[str, list[Any]], classes: Sequence[str], title: str) -> Figure:
    figure = Figure(figsize=(14, 7.5), layout="constrained")
    figure.suptitle(f"{title}: percent of each true class (row) by predicted class (column), mean over seeds")
    for plot_index, (arm, runs) in enumerate(reports.items(), 1):
        counts = np.sum([[list(run["confusion"][name].values()) for name in classes] for run in runs], axis=0)
        percent = 100 * counts / counts.sum(axis=1, keepdims=True).clip(1)
        axes = figure.add_subplot(2, 4, plot_index, title=arm)
        axes.imshow(percent, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
        axes.set_yticks(range(len(classes)), classes)
        for (row, column), value in np.ndenumerate(percent):
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", color="white" if value > 60 else "black")
    return figure
