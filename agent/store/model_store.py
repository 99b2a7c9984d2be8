"""The models that the gateway has received from its SOC. Each is validated on public data before it is stored."""

import logging
from pathlib import Path

from common.detection.pipeline import validate_model
from common.errors import FedidsError
from common.messaging.credentials import Identity
from common.model.artifact import Model
from common.storage.atomic_write import write_atomically
from common.storage.state_directory import create_state_directory

log = logging.getLogger(__name__)


class ModelStore:
    """Keeps the newest model and its predecessor as `models/FLEET-VERSION.model`, and the personalized newest model."""

    def __init__(self, state_directory: Path, identity: Identity) -> None:
        self._directory = state_directory / "models"
        self._fleet_prefix = identity.soc_key[:12]
        suffixes = (path.stem.partition("-")[2] for path in self._directory.glob(f"{self._fleet_prefix}-*.model"))
        self.version = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)  # 0 without a model
        self.model: Model | None = None
        if self.version:
            try:
                self.model = _load_validated_model(self.get_model_path(self.version), base_model=None)
            except FedidsError as error:
                log.error("%s; waiting for the SOC to resend the model", error)
                self.version = 0

    def get_model_path(self, version: int) -> Path:
        return self._directory / f"{self._fleet_prefix}-{version}.model"

    @property
    def personalized_model_path(self) -> Path:
        return self._directory / f"{self._fleet_prefix}-{self.version}-personal.model"

    def install_model(self, version: int, model_bytes: bytes, is_successor: bool) -> Model:
        """Validate and store a model. If validation fails, raise and change nothing.

        `is_successor` means that it was trained from the current model, so it must not regress from that model either.
        """
        name = f"model version {version}"
        model = Model.from_bytes(model_bytes, name)
        validate_model(model, self.model if is_successor else None, name)
        create_state_directory(self._directory)
        write_atomically(self.get_model_path(version), model_bytes)
        retained_paths = {self.get_model_path(self.version), self.get_model_path(version)}
        for path in set(self._directory.glob("*.model")) - retained_paths:
            path.unlink()
        self.version, self.model = version, model
        return model

    def load_personalized_model(self) -> Model | None:
        """Return None if there is none. One that regresses from the global model on public data is deleted."""
        if not (self.model and self.personalized_model_path.exists()):
            return None
        try:
            return _load_validated_model(self.personalized_model_path, base_model=self.model)
        except FedidsError as error:
            log.info("discarding the personalized model: %s", error)
            self.personalized_model_path.unlink()
            return None


def _load_validated_model(path: Path, base_model: Model | None) -> Model:
    model = Model.load(path)
    validate_model(model, base_model, path.name)
    return model
