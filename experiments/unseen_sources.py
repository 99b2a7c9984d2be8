"""Leave-one-source-out evaluation: incidents on networks that the model was not trained on.

    python -m experiments.unseen_sources CAPTURES --also DATA...

Each source of CAPTURES is held out in turn. The student, the aggregate detector and all thresholds are trained on the
other sources and on DATA, and the held-out captures are then replayed. Prints the tables of the model card.

Aggregating the variants of every capture dominates the training time. It is therefore done once, with the scores of a
student that was trained on DATA alone, whereas `pretrain` would use the scores of each new student.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from common.class_labels import BENIGN, BUILTIN_ATTACK_CLASSES
from common.detection.aggregate.features import SCORE_FEATURE_NAMES
from common.ground_truth.manifest import LabeledCapture
from common.model.artifact import MIN_FLAGGED_FLOWS_KEY, Model
from common.packets.records import RecordArray
from server.datasets.loader import DatasetLoader
from server.evaluation.incidents import CaptureResult, count_capture_results, evaluate_capture
from server.pretraining.aggregate.dataset import build_aggregate_examples
from server.pretraining.aggregate.training import (
    TARGET_FALSE_POSITIVE_RATE,
    compute_min_flagged_flows,
    train_aggregate_classifier,
)
from server.pretraining.distillation import pretrain_model

SOURCE_ALIASES = {"nfstream": "ndpi"}  # nfstream reuses the captures of ndpi
DISABLED_THRESHOLD = 1e9
HEADINGS = ("attacks found", "kind right", "as one incident", "benign with an incident")


def build_arms(student: Model, aggregate_examples: RecordArray, captures: Sequence[LabeledCapture]) -> dict[str, Model]:
    original_examples = build_aggregate_examples(captures, student, seed=0, max_variants=1)
    combined = train_aggregate_classifier(aggregate_examples, captures, student.classes)
    combined[MIN_FLAGGED_FLOWS_KEY] = compute_min_flagged_flows(original_examples, student.classes)

    # The lowest flagged-flow threshold that gives the same false positive rate on the training captures.
    max_counts = np.zeros(len(captures))
    np.maximum.at(max_counts, original_examples["capture"], original_examples["flagged_flow_count"])
    min_flagged_flows = (
        float(np.quantile(max_counts[[capture.is_benign for capture in captures]], 1 - TARGET_FALSE_POSITIVE_RATE)) + 1
    )
    flow_model_only = combined | {
        "threshold": DISABLED_THRESHOLD,
        MIN_FLAGGED_FLOWS_KEY: dict.fromkeys(BUILTIN_ATTACK_CLASSES, min_flagged_flows),
    }

    # An input that is constant in training is clamped to that value in inference.
    scoreless_examples = aggregate_examples.copy()
    scoreless_examples["inputs"][:, -len(SCORE_FEATURE_NAMES) :] = 0
    statistics_only = train_aggregate_classifier(scoreless_examples, captures, student.classes) | {
        MIN_FLAGGED_FLOWS_KEY: dict.fromkeys(BUILTIN_ATTACK_CLASSES, DISABLED_THRESHOLD)
    }

    detectors = {"the student alone": flow_model_only, "group statistics alone": statistics_only, "both": combined}
    return {name: replace(student, aggregate_detector=detector) for name, detector in detectors.items()}


def exclude_sources(
    names: Sequence[str], aggregate_examples: RecordArray, captures: Sequence[LabeledCapture]
) -> tuple[RecordArray, list[LabeledCapture]]:
    kept_indices = np.flatnonzero([capture.source not in names for capture in captures])
    aggregate_examples = aggregate_examples[np.isin(aggregate_examples["capture"], kept_indices)]
    aggregate_examples["capture"] = np.searchsorted(kept_indices, aggregate_examples["capture"])
    return aggregate_examples, [captures[index] for index in kept_indices]


def format_row(name: str, results: Sequence[CaptureResult]) -> str:
    attacks, found, correct, single, benign, false_positives = count_capture_results(results).values()
    fractions = ((found, attacks), (correct, found), (single, found), (false_positives, benign))
    cells = (f"{count} of {total} ({count / total:.1%})" if total else "" for count, total in fractions)
    return f"| {name} | {' | '.join(cells)} |"


def format_table(title: str, results: dict[str, list[CaptureResult]]) -> str:
    lines = [f"| {title} | {' | '.join(HEADINGS)} |", "| --- " * (1 + len(HEADINGS)) + "|"]
    return "\n".join(lines + [format_row(name, row_results) for name, row_results in results.items()]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captures", type=Path, nargs="+")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="data that is always trained on")
    parser.add_argument("--effort", type=float, default=1.0, help="scales the training of each student")
    options = parser.parse_args()

    loader = DatasetLoader([*options.captures, *options.also])
    examples = loader.load().filter_rows(pl.col("label").is_in([BENIGN, *BUILTIN_ATTACK_CLASSES]))
    captures = list(loader.captures.values())
    test_sources = {capture.source for capture in DatasetLoader(options.captures).captures.values()}
    independent_student = pretrain_model(
        examples.filter_rows(~pl.col("source").is_in(test_sources)), step_scale=options.effort
    )
    aggregate_examples = build_aggregate_examples(captures, independent_student, seed=0)
    by_arm: dict[str, list[CaptureResult]] = {}
    by_source: dict[str, list[CaptureResult]] = {}
    for source in sorted(test_sources - SOURCE_ALIASES.keys()):
        names = [source, *(name for name, original in SOURCE_ALIASES.items() if original == source)]
        student = pretrain_model(examples.filter_rows(~pl.col("source").is_in(names)), step_scale=options.effort)
        for arm, model in build_arms(student, *exclude_sources(names, aggregate_examples, captures)).items():
            by_source[source] = [evaluate_capture(capture, model) for capture in captures if capture.source in names]
            by_arm.setdefault(arm, []).extend(by_source[source])
        print(format_row(source, by_source[source]), file=sys.stderr, flush=True)

    print(format_table("detector", by_arm))
    print(format_table("held-out source (both)", by_source))
    for result in by_arm["both"]:
        if result.incidents if result.capture.is_benign else not result.is_correctly_classified:
            summary = "; ".join(f"{incident.kind}: {incident.evidence}" for incident in result.incidents[:2])
            print(f"- {result.capture.source}/{result.capture.path.name}: {summary or 'missed'}")


if __name__ == "__main__":
    main()
