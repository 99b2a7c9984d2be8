"""Validating, publishing and rolling back the fleet's model. Every release, including a rollback, has a new version."""

import numpy as np

from common.detection.pipeline import validate_model
from common.errors import ConflictError, FedidsError, LimitExceededError, NotFoundError
from common.messaging.envelope import encode_signed_message
from common.messaging.messages import ModelRelease
from common.model.artifact import Model
from common.model.inference import Predictor
from server.operations.context import Operations
from server.store.jobs import JobState
from server.store.models import RETENTION_COUNT, ModelVersionRecord, ValidationReport
from server.store.soc import SocStore

RESERVED_HEADER_BYTES = 16_384  # for the fields of a `ModelRelease` that describe its origin


class ModelOperations(Operations):
    def publish_model(self, model: Model | None, name: str) -> None:
        publish_model(self._stores.soc, model, name, self.principal.actor)

    def roll_back_model(self, version: int | None) -> ModelVersionRecord:
        """Release `version` again, and return the record of the new version."""
        store = self._stores.soc
        new_version = roll_back_model(store, version, self.principal.actor)
        return next(record for record in store.list_model_versions() if record.version == new_version)


def validate_release(store: SocStore, model: Model, name: str, base_model: Model | None = None) -> None:
    """Raise unless `model` passes validation and fits in a message. `name` identifies it in the error."""
    validate_model(model, base_model, name)
    try:
        release = ModelRelease(version=0, body=model.to_bytes() + bytes(RESERVED_HEADER_BYTES))
        encode_signed_message(store.identity, release)
    except FedidsError as error:
        raise LimitExceededError(f"{name} is too large: {error}") from None


def compute_validation_report(model: Model, base_model: Model | None = None) -> ValidationReport:
    """Count, per class, the public rows and those that `base_model` ("before") and `model` ("after") get correct.

    `base_model` defaults to `model`.
    """
    base_model = base_model or model
    rows, labels = base_model.public_rows, base_model.public_labels
    masks = {
        "rows": np.ones(len(labels), bool),
        "before": Predictor(base_model).predict_probabilities(rows).argmax(axis=1) == labels,
        "after": Predictor(model).predict_probabilities(rows).argmax(axis=1) == labels,
    }
    return {
        class_name: {key: int(mask[labels == class_index].sum()) for key, mask in masks.items()}
        for class_index, class_name in enumerate(base_model.classes)
    }


def publish_model(store: SocStore, model: Model | None, name: str, actor: str) -> None:
    """Release the administrator's `model`, or with None the default model if there is no release yet.

    The most recently supplied model is not released again, so that a restart does not undo later jobs and rollbacks.
    """
    supplied_ids = [
        record.id for record in store.list_model_versions() if not record.job_id and not record.restored_from
    ]
    if supplied_ids and (model is None or model.id == supplied_ids[-1]):
        return
    model = model or Model.load()
    validate_release(store, model, name)
    with store.transaction():
        _activate_model(store, model, actor, restored_from=None)


def roll_back_model(store: SocStore, version: int | None, actor: str) -> int:
    """Release `version` again, by default the predecessor of the active model. Return the new version."""
    with store.transaction():
        records = {record.version: record for record in store.list_model_versions()}
        active_version = store.get_active_version()
        if version is None:
            version = _find_previous_version(records, active_version)
        if version not in records:
            raise NotFoundError(f"there is no model version {version}; `ids-server models` lists them")
        name = f"model version {version}"
        if records[version].id == records[active_version].id and not store.is_behind_gateways():
            raise ConflictError(f"{name} is the live model")
        if not records[version].has_file:
            raise NotFoundError(f"the file of {name} has been deleted: the SOC keeps the last {RETENTION_COUNT}")
        model = Model.from_bytes(store.read_model_file(version), name)
        validate_release(store, model, name)
        return _activate_model(store, model, actor, restored_from=version)


def _find_previous_version(records: dict[int, ModelVersionRecord], active_version: int) -> int:
    """Follow `restored_from` to the original release first, so that each rollback goes one version further back."""
    original_version = active_version
    while original_version and (source_version := records[original_version].restored_from):
        original_version = source_version
    if not (earlier_versions := [version for version in records if version < original_version]):
        raise NotFoundError("there is no earlier model to go back to")
    return max(earlier_versions)


def _activate_model(store: SocStore, model: Model, actor: str, restored_from: int | None) -> int:
    """Store `model` as the active version, and cancel the open job, whose base model it replaces."""
    version = store.add_model(model, compute_validation_report(model), actor, restored_from=restored_from)
    if open_job := store.get_open_job():
        store.end_job(open_job.job_id, JobState.CANCELLED, f"{actor} released model version {version} while it ran")
    return version
