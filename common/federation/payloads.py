"""The payloads of a round, in both directions, serialized as named arrays in safetensors."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from common.errors import InvalidDataError
from common.storage.file_format import FileFormat

Vector = NDArray[np.float32]
StateDict = dict[str, Any]  # arrays and scalars, by serialized array name

PAYLOAD_FORMAT = FileFormat[dict[str, NDArray[Any]]]()


def pack_arrays(arrays: dict[str, Any]) -> bytes:
    """Serialize `arrays`, with the format version."""
    versioned = arrays | {"format": PAYLOAD_FORMAT.version}
    return safetensors.numpy.save({name: np.array(value) for name, value in versioned.items()})


def unpack_arrays(data: bytes, description: str, names: Collection[str] | None = None) -> dict[str, NDArray[Any]]:
    """Deserialize finite arrays, and keep only `names` if given. `description` names the payload in errors."""
    try:
        arrays = safetensors.numpy.load(data)
        version = int(arrays.pop("format"))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, OverflowError):
        raise InvalidDataError(f"the {description} is corrupt") from None
    arrays = PAYLOAD_FORMAT.upgrade_content(f"the {description}", version, arrays)
    arrays = {name: array for name, array in arrays.items() if names is None or name in names}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InvalidDataError(f"the {description} contains a value that is not finite")
    return arrays


@dataclass(frozen=True, eq=False)
class ArrayMessage:
    """A dataclass of ints, floats and float32 vectors that is validated when parsed. Unknown arrays are ignored."""

    DISPLAY_NAME: ClassVar[str]  # in error messages
    ARRAY_NAMES: ClassVar[dict[str, str]]  # field name to serialized array name, for every field

    def to_arrays(self) -> StateDict:
        """Return the field values, keyed by serialized array name."""
        return {self.ARRAY_NAMES[field.name]: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: StateDict) -> Self:
        """Build a message from NumPy arrays keyed by serialized array name, without validation."""
        values = {field_name: arrays[array_name] for field_name, array_name in cls.ARRAY_NAMES.items()}
        return cls(**{name: array if array.ndim else array.item() for name, array in values.items()})

    def to_bytes(self) -> bytes:
        return pack_arrays(self.to_arrays())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        layouts_by_type: dict[object, tuple[str, int]] = {
            int: ("int64", 0),
            float: ("float64", 0),
            Vector: ("float32", 1),
        }
        expected_layouts = {cls.ARRAY_NAMES[field.name]: layouts_by_type[field.type] for field in fields(cls)}
        arrays = unpack_arrays(data, cls.DISPLAY_NAME, expected_layouts)
        if {name: (array.dtype.name, array.ndim) for name, array in arrays.items()} != expected_layouts:
            raise InvalidDataError(f"the {cls.DISPLAY_NAME} has missing fields, or fields of the wrong type")
        return cls.from_arrays(arrays)


@dataclass(frozen=True, eq=False)
class TrainInstruction(ArrayMessage):
    """The SOC's request that gateways train for one round."""

    DISPLAY_NAME = "round"
    ARRAY_NAMES: ClassVar[dict[str, str]] = {"round_number": "number", "weights": "weights", "clipping_norm": "bound"}

    round_number: int  # from 1
    weights: Vector  # the global model, as a delta from the job's initial model
    clipping_norm: float  # for the job's privacy unit


@dataclass(frozen=True, eq=False)
class ClientUpdate(ArrayMessage):
    """A gateway's result for one round. Every field except `round_number` is noised."""

    DISPLAY_NAME = "update"
    ARRAY_NAMES: ClassVar[dict[str, str]] = {
        "round_number": "round",
        "model_delta": "step",
        "num_examples": "rows",
        "class_counts": "class_rows",
        "unclipped_count": "votes",
        "sketch": "sketch",
    }

    round_number: int
    model_delta: Vector  # the global weights minus the locally trained ones
    num_examples: float  # 1 under the `gateway` unit
    class_counts: Vector  # empty unless gateways are selected by balance
    unclipped_count: float  # 0 unless clipping is adaptive
    sketch: Vector  # empty unless a class has no public rows
