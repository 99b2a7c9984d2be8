"""Loading of YAML settings into pydantic models. An invalid file raises one `ConfigError`, for its first error."""

from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from common.config.validation_errors import format_validation_error
from common.errors import ConfigError

MAX_SETTINGS_BYTES = 1 << 20
SettingsT = TypeVar("SettingsT", bound=BaseModel)


def map_external_names(**external_names: str) -> ConfigDict:
    """Return a model configuration that keeps the names in files, JSON and messages apart from the Python field names.

    Each keyword is a field, and its value is the external name. Validate external input with `by_name=False`, so that
    a field name is not accepted as a second spelling.
    """
    return ConfigDict(
        alias_generator=lambda name: external_names.get(name, name), validate_by_name=True, serialize_by_alias=True
    )


class Settings(BaseModel):
    """Base class of a settings file or section: immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _lowercase_choices(cls, values: Any) -> Any:
        """Make the values of `Literal` fields case-insensitive."""
        if not isinstance(values, dict):
            return values
        return values | {
            name: values[name].lower() for name in _get_literal_keys(cls) if isinstance(values.get(name), str)
        }


@cache
def _get_literal_keys(model: type[BaseModel]) -> list[str]:
    fields = model.model_fields.items()
    return [field.alias or name for name, field in fields if get_origin(field.annotation) is Literal]


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, whose first value PyYAML silently drops, and excessive alias expansion."""

    # Scalars stay strings, for pydantic to convert. YAML 1.1 would read the port 022 as octal, and the address
    # 2001:0:0:0:0:0:0:1 in base 60.
    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        f"tag:yaml.org,2002:{tag}": yaml.SafeLoader.construct_yaml_str for tag in ("bool", "int", "timestamp")
    }

    def construct_document(self, node: yaml.Node) -> Any:
        expanded_size, pending_nodes = 0, [node]
        while pending_nodes:
            value = pending_nodes.pop().value
            if (expanded_size := expanded_size + len(value)) > MAX_SETTINGS_BYTES:
                raise yaml.MarkedYAMLError(
                    problem=f"with its aliases expanded, the file is over {MAX_SETTINGS_BYTES >> 20} MB"
                )
            if isinstance(value, list):
                pending_nodes += [child for item in value for child in (item if isinstance(item, tuple) else [item])]
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is a duplicate key", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_settings(path: Path, model: type[SettingsT]) -> SettingsT:
    """Load the YAML file at `path` as a `model`. An empty file gives the defaults."""
    with path.open("rb") as file:
        content = file.read(MAX_SETTINGS_BYTES + 1)
    if len(content) > MAX_SETTINGS_BYTES:
        raise ConfigError(f"{path}: over {MAX_SETTINGS_BYTES >> 20} MB, the size limit of a settings file")
    try:
        values = yaml.load(content, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {_explain_yaml_error(str(error.problem))}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"{path}: not a YAML file") from None
    try:
        return model.model_validate({} if values is None else values, by_name=False)
    except ValidationError as error:
        raise ConfigError(f"{path}: {format_validation_error(error, model)}") from None


def _explain_yaml_error(message: str) -> str:
    """Replace the PyYAML messages that do not tell a user what to change."""
    if "'\\t'" in message:
        return "indent with spaces, not tabs"
    return "--- is allowed only at the start of the file" if "another document" in message else message
