"""`ids-server pretrain`: loads the data, trains and validates a model, and writes its file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from common.class_labels import BENIGN
from common.errors import ConfigError, FedidsError
from common.model.artifact import MIN_FLAGGED_FLOWS_KEY, Model
from common.tables.dialects import DIALECTS, FEDIDS_DIALECT
from server.datasets.dataset import Dataset
from server.datasets.loader import DatasetLoader
from server.evaluation.classification import evaluate_model

VALIDATION_FRACTION = 0.1
DISABLED_THRESHOLD = 1e9  # a count of suspicious flows that is never reached
MIN_ROWS_PER_CLASS = 5  # fewer are most likely a mistyped label


def build_model_file(
    paths: Sequence[Path],
    output: Path,
    classes: Sequence[str],
    public_paths: Sequence[Path],
    seed: int,
    progress: Callable[[str], object],
) -> dict[str, Any]:
    """Train on `paths`, write the model to `output`, and return the command's JSON result."""
    loader, public_loader = DatasetLoader(paths), DatasetLoader(public_paths)
    _validate_output_path(output)
    progress(f"reading {len(loader.tables):,} table(s) and {len(loader.captures):,} capture(s)")
    dataset = loader.load(seed=seed)
    if classes:
        row_count, dataset = len(dataset), _select_classes(dataset, classes)
        loader.skipped_row_counts["not of the classes asked for"] = row_count - len(dataset)
    filtered = dataset.filter_rows(pl.len().over("label") >= MIN_ROWS_PER_CLASS)
    if rare_classes := [name for name in dataset.classes if name not in filtered.classes]:
        reason = f"a class needs {MIN_ROWS_PER_CLASS} rows ({', '.join(rare_classes[:10])})"
        loader.skipped_row_counts[reason] = len(dataset) - len(filtered)
    dataset = filtered
    public_dataset = public_loader.load(dataset.dialect, dataset.columns, seed=seed) if public_paths else None
    for warning in loader.warnings + [f"--public: {warning}" for warning in public_loader.warnings]:
        progress(warning)
    training, validation = dataset.split_holdout(VALIDATION_FRACTION, seed)

    # Imported late, so that invalid input is reported without loading torch.
    from server.pretraining.aggregate.training import retrain_aggregate_detector
    from server.pretraining.distillation import pretrain_model

    detector_config = _build_aggregate_detector_config(training)
    model = pretrain_model(
        training, public_dataset=public_dataset, aggregate_detector=detector_config, seed=seed, progress=progress
    )
    if model.dialect == FEDIDS_DIALECT.name:
        model = retrain_aggregate_detector(model, list(loader.captures.values()), seed, progress)
    report = evaluate_model(model, [validation]) if len(validation) else None
    if report:
        scores = {name: report[name] for name in ("rows", "macro_f1", "weighted_f1", "false_alarm_rate")}
        model = replace(model, provenance=model.provenance | {"validation": scores})
    model.save(output)
    for warning in _list_model_warnings(model, validation, has_public_dataset=public_dataset is not None):
        progress(warning)
    return {
        "model": model.id,
        "classes": model.classes,
        "dialect": model.dialect,
        "training_rows": model.provenance["rows"],
        "public_rows": len(model.public_rows),
        "left_out": +loader.skipped_row_counts,
        "validation": report,
    }


def _build_aggregate_detector_config(training: Dataset) -> dict[str, Any]:
    """Return the default detector's configuration, with incidents disabled for classes seen only in others' tables.

    Such rows represent neither this meter's interim records nor this network: CICIDS2017's botnet traffic resembles a
    health check.
    """
    detector_config = Model.load().aggregate_detector
    native_classes = training.filter_rows(pl.col("dialect") == FEDIDS_DIALECT.name).classes
    table_only_classes = [name for name in training.classes[1:] if name not in native_classes]
    return detector_config | {
        MIN_FLAGGED_FLOWS_KEY: dict.fromkeys(table_only_classes, DISABLED_THRESHOLD)
        | detector_config[MIN_FLAGGED_FLOWS_KEY]
    }


def _validate_output_path(output: Path) -> None:
    """Fail before training if `output` is unwritable, or if a mistyped path would overwrite another kind of file."""
    if output.is_dir() or not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise ConfigError(f"{output}: cannot be written; name a file in a directory that exists and is writable")
    if output.exists() and not (output.is_file() and _is_model_or_empty(output)):
        raise ConfigError(f"{output}: exists and is not a model file; name another, or remove it")


def _is_model_or_empty(path: Path) -> bool:
    try:
        return not path.stat().st_size or bool(Model.load(path))
    except FedidsError:
        return False


def _select_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    selected_classes = {DIALECTS[dataset.dialect].normalize_label(name) for name in classes} - {None}
    if missing_classes := sorted(name for name in selected_classes if name and name not in dataset.classes):
        raise ConfigError(
            f"--classes: no rows of {', '.join(missing_classes)}; the data has {', '.join(dataset.classes)}"
        )
    return dataset.filter_rows(pl.col("label").is_in([BENIGN, *selected_classes]))


def _list_model_warnings(model: Model, validation: Dataset, has_public_dataset: bool) -> list[str]:
    warnings = []
    if unvalidated_classes := [name for name in model.classes if name not in validation.classes]:
        warnings.append(f"too few distinct rows or captures to hold any out of: {', '.join(unvalidated_classes)}")
    if model.dialect != FEDIDS_DIALECT.name:
        warnings.append(
            f"this model scores tables of {DIALECTS[model.dialect].title} only, and cannot run on a gateway"
        )
    elif disabled_classes := [
        name
        for name, threshold in model.aggregate_detector[MIN_FLAGGED_FLOWS_KEY].items()
        if threshold == DISABLED_THRESHOLD
    ]:
        warnings.append(
            f"only other tools' tables show {', '.join(disabled_classes)}, so those name flows but raise no incident"
        )
    if missing_classes := [name for index, name in enumerate(model.classes) if index not in model.public_labels]:
        warnings.append(f"the public rows have no {', '.join(missing_classes)}, so federated training may forget that")
    origin = "the --public data" if has_public_dataset else "your data (--public takes them from other data)"
    return [*warnings, f"gateways will receive {len(model.public_rows):,} rows of {origin}, inside the model"]
