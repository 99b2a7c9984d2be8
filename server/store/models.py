"""Published model versions in soc.db. The highest version is the active one."""

import json
import time
from typing import Any, NamedTuple

from common.model.artifact import Model
from server.store.gateways import GatewayStore

RETENTION_COUNT = 100  # of models and of jobs; older ones keep their row, and lose their file or their rounds

# For each class: the number of public "rows", and how many were classified correctly "before" and "after".
ValidationReport = dict[str, dict[str, int]]


class ModelVersionRecord(NamedTuple):
    version: int
    id: str
    classes: list[str]
    validation_report: ValidationReport
    job_id: int | None  # of the job that trained it
    restored_from: int | None  # the version that a rollback copied
    released_at: float
    created_by: str
    has_file: bool

    def to_external_dict(self) -> dict[str, Any]:
        """Return the fields under their names in `--json` output and the API."""
        return {
            "version": self.version,
            "id": self.id,
            "classes": self.classes,
            "gate": self.validation_report,
            "job": self.job_id,
            "restores": self.restored_from,
            "released": self.released_at,
            "by": self.created_by,
            "has_file": self.has_file,
        }


class ModelStore(GatewayStore):
    """The `models` table. A new version must exceed those that the gateways report, hence the base class."""

    def add_model(
        self,
        model: Model,
        validation_report: ValidationReport,
        actor: str,
        job_id: int | None = None,
        restored_from: int | None = None,
    ) -> int:
        """Store `model` as the active model, and return its version."""
        version = self._compute_next_id("version", self.get_active_version())
        classes_json, report_json = json.dumps(model.classes), json.dumps(validation_report)
        self._db.execute(
            "INSERT INTO models VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (version, model.id, classes_json, report_json, job_id, restored_from, time.time(), actor, model.to_bytes()),
        )
        expired_version = "SELECT version FROM models ORDER BY version DESC LIMIT 1 OFFSET ?"
        self._db.execute(f"UPDATE models SET file = NULL WHERE version = ({expired_version})", (RETENTION_COUNT,))
        return version

    def get_active_version(self) -> int:
        """Return 0 if no model has been published."""
        return self._db.fetch_scalar("SELECT max(version) FROM models") or 0

    def is_behind_gateways(self) -> bool:
        """Return whether a gateway has a later version than the active one, as after a restore from a backup."""
        active_version = self.get_active_version()
        return self._compute_next_id("version", active_version) > active_version + 1

    def list_model_versions(self) -> list[ModelVersionRecord]:
        """Return all versions, oldest first."""
        columns = 'version, id, classes, gate, job, restores, released, "by", file NOTNULL'
        rows = self._db.execute(f"SELECT {columns} FROM models ORDER BY version")
        return [
            ModelVersionRecord(version, model_id, json.loads(classes), json.loads(report), *rest)
            for version, model_id, classes, report, *rest in rows
        ]

    def read_model_file(self, version: int) -> bytes:
        return self._db.fetch_scalar("SELECT file FROM models WHERE version = ?", version)
