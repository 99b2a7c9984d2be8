"""Conversion of a pydantic `ValidationError` to one message that names the invalid key."""

import dataclasses
import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

_UNKNOWN_KEY_ERROR_TYPES = ("extra_forbidden", "unexpected_keyword_argument")


def format_validation_error(error: ValidationError, model: type[BaseModel]) -> str:
    """Describe the first of the errors that validating `model` produced."""
    # An unknown key takes priority, because a misspelled key also causes a "missing" error for the correct one.
    details = min(error.errors(), key=lambda candidate: candidate["type"] not in _UNKNOWN_KEY_ERROR_TYPES)
    if details["type"] in _UNKNOWN_KEY_ERROR_TYPES:
        return _format_unknown_key(details["loc"], model)
    key = _format_location(_strip_union_tags(details["loc"], model))
    match details["type"]:
        case "missing":
            return f"{key} is missing"
        case "model_type" | "dataclass_type":
            return f"{key or 'the file'} must hold lines of the form `key: value`"
        case "tuple_type" | "list_type":
            return f"{key} must be a list"
        case "ip_v4_network" if "/" in str(details["input"]):
            return f"{key} must be one address, or a network without host bits, such as 10.0.0.0/24"
        case "ip_v4_network":
            return f"{key} must be an address or a network, such as 10.0.0.5 or 10.0.0.0/24"
        case "int_parsing":
            return f"{key} must be an integer, not {details['input']!r:.40}"
        case "float_parsing":
            return f"{key} must be a number, not {details['input']!r:.40}"
        case "bool_parsing":
            return f"{key} must be true or false"
        case "path_type":
            return f"{key} must be a path"
    message = details["msg"].removeprefix("Value error, ")
    if message.startswith("Input should"):
        return key + message.replace("Input should", " must", 1)
    return f"{key}: {message}" if key else message


def _format_unknown_key(location: tuple[int | str, ...], model: type[BaseModel]) -> str:
    key = _format_location(location)
    if key in _iter_dotted_keys(model):  # written with a dot, as the manual refers to it
        section, _, name = key.rpartition(".")
        return f"write {key} as `{name}:`, indented on a line below `{section}:`"
    keys_by_name = _index_keys_by_name(model)
    suggestions = difflib.get_close_matches(str(location[-1]).lower(), keys_by_name, n=1)
    return f"{key} is not a setting" + (f"; did you mean {keys_by_name[suggestions[0]]}?" if suggestions else "")


def _format_location(location: tuple[int | str, ...]) -> str:
    """Format ("allow", 0, "source") as `allow[0].source`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _strip_union_tags(location: tuple[int | str, ...], model: type[BaseModel]) -> tuple[int | str, ...]:
    """Remove the trailing parts of `location` that name a member of a union instead of a key."""
    keys_by_name = _index_keys_by_name(model)
    while location and isinstance(location[-1], str) and location[-1] not in keys_by_name:
        location = location[:-1]
    return location


def _index_keys_by_name(model: type[BaseModel]) -> dict[str, str]:
    return {key.rpartition(".")[2]: key for key in _iter_dotted_keys(model)}


def _iter_dotted_keys(annotation: Any) -> Iterator[str]:
    """Yield every key that the type `annotation` accepts, prefixed with its sections: `privacy.epsilon`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            key = field.alias or name
            yield from (f"{key}.{nested_key}" for nested_key in _iter_dotted_keys(field.annotation))
            yield key
    elif dataclasses.is_dataclass(annotation):
        yield from (member.name for member in dataclasses.fields(annotation))
    for type_argument in get_args(annotation):
        yield from _iter_dotted_keys(type_argument)
