"""The gateway's settings. Only the gateway administrator writes them; no message from the SOC changes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from common.config.loader import Settings, map_external_names, read_settings
from common.detection.allowlist import AllowRule
from common.errors import ConfigError
from common.events.incident_report import AddressMode
from common.storage.state_directory import get_default_state_directory

DEFAULT_CONFIG_PATH = Path("/etc/fedids/agent.yaml")
_PATH_SETTINGS = ("capture", "state_dir", "model", "flow_log", "eve_log")


class PrivacyLimit(Settings):
    """The (ε, δ) privacy budget of each stored flow, summed over all jobs."""

    epsilon: Annotated[float, Field(gt=0, le=100)] = 1.0
    delta: Annotated[float, Field(ge=1e-12, le=0.01)] = 1e-5


class StoreConfig(Settings):
    max_flows: Annotated[int, Field(ge=1, le=10_000_000)] = 1_000_000  # labeled flows
    recent_flows: Annotated[int, Field(ge=1000, le=10_000_000)] = 500_000  # unlabeled, in the flow buffer


class GatewayConfig(Settings):
    model_config = map_external_names(
        incident_reporting="share", training_enabled="train", accept_soc_verdicts="verdicts"
    )

    interface: str | None = None
    filter: str | None = None
    capture: Path | None = None
    state_dir: Path = Field(default_factory=lambda: get_default_state_directory("agent"))
    model: Path | None = None
    flow_log: Path | None = None
    eve_log: Path | None = None
    allow: tuple[AllowRule, ...] = ()
    incident_reporting: Literal[AddressMode, "nothing"] = "pseudonyms"  # how incidents reach the SOC
    training_enabled: bool = True
    accept_soc_verdicts: bool = True  # whether the SOC's verdicts may label flows here
    metrics: str = "127.0.0.1:9471"
    privacy: PrivacyLimit = PrivacyLimit()
    store: StoreConfig = StoreConfig()

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, values: Any) -> Any:
        return {key: values[key] for key in values if values[key] is not None} if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if self.capture and self.interface:
            raise ValueError("interface and capture are both set; keep one")
        return self


def load_config(path: Path | None, **options: Any) -> GatewayConfig:
    """Read the settings at `path`, whose paths are relative to it. `options` that are not None take precedence."""
    if not path and not options.get("state_dir") and DEFAULT_CONFIG_PATH.exists():
        path = DEFAULT_CONFIG_PATH
    config = read_settings(path, GatewayConfig) if path else GatewayConfig()
    paths = {key: _resolve_path(path, value) for key in _PATH_SETTINGS if path and (value := getattr(config, key))}
    overrides = {key: value for key, value in options.items() if value is not None}
    return config.model_copy(update=paths | ({"capture": None} if "interface" in overrides else {}) | overrides)


def _resolve_path(config_path: Path, raw_path: Path) -> Path:
    try:
        return config_path.parent / raw_path.expanduser()
    except RuntimeError:
        raise ConfigError(f"{config_path}: {raw_path.parts[0]} is not a home directory on this machine") from None
