"""The status file, which the service rewrites periodically and `ids-agent status` reads."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from agent.capture.sensor import SensorStatus
from common.config.loader import map_external_names
from common.errors import FedidsError, UnsupportedVersionError
from common.storage.atomic_write import write_atomically
from common.storage.file_format import FileFormat

STATUS_FILENAME = "health.json"
STATUS_FORMAT = FileFormat[dict[str, Any]]()


class ServiceStatus(BaseModel):
    model_config = map_external_names(
        dropped_packet_count="drops",
        is_personalized="personal",
        is_training="training",
        connection_error="link_problem",
        connection_warnings="link_warnings",
        rejection_counts="refused",
    )

    format: int = STATUS_FORMAT.version
    source: str
    captures_read: int = 0
    packets: int = 0
    dropped_packet_count: int = 0
    sensor: SensorStatus = SensorStatus()
    incidents: int = 0
    model: str = ""
    classes: tuple[str, ...] = ()
    model_version: int = 0  # 0 unless the model is from the SOC
    is_personalized: bool = False
    is_training: bool = False
    job_classes: tuple[str, ...] = ()  # the classes that the running job adds
    connection_error: str | None = None
    connection_warnings: tuple[str, ...] = ()
    rejection_counts: dict[str, int] = {}
    epsilon_limit: float
    delta: float
    max_flows: int | None = None  # the `store.max_flows` setting

    def write(self, state_directory: Path) -> None:
        with suppress(OSError):  # a full disk is logged by the writers that lose data
            write_atomically(state_directory / STATUS_FILENAME, self.model_dump_json().encode(), sync=False)

    @classmethod
    def read(cls, state_directory: Path) -> Self | None:
        """Return None if the file is missing or corrupt, as it may be after a power failure."""
        path = state_directory / STATUS_FILENAME
        try:
            values = json.loads(path.read_bytes())
            return cls.model_validate(STATUS_FORMAT.upgrade_content(path, values.pop("format"), values))
        except UnsupportedVersionError:
            raise
        except (FileNotFoundError, FedidsError, ValueError, TypeError, KeyError, AttributeError):
            return None
