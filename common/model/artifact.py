"""The model file: a signature line, a SHA-256 checksum, then zlib-compressed safetensors. Nothing is pickled."""

import hashlib
import json
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from common.class_labels import BENIGN, get_output_label
from common.errors import InvalidDataError
from common.storage.atomic_write import open_atomic
from common.storage.file_format import FileFormat

DEFAULT_MODEL_PATH = Path(__file__).with_name("default.model")
MIN_FLAGGED_FLOWS_KEY = "enough"  # the stored key, in `Model.aggregate_detector`, of the minimum for each class
MAX_MODEL_BYTES = 256 << 20
MODEL_FORMAT = FileFormat[dict[str, NDArray[Any]]]()

_MAGIC = b"fedids model "
_WEIGHT_PREFIX = "weights/"


@dataclass(frozen=True, eq=False)
class Model:
    graph: bytes  # ONNX, from raw values to probabilities
    weights: dict[str, NDArray[np.float32]]  # the same network, for training
    classes: tuple[str, ...]  # the first is BENIGN
    columns: tuple[str, ...]
    dialect: str  # the tool whose definition of `columns` the model was trained on
    public_rows: NDArray[np.float32]  # the public dataset: raw values that may be disclosed
    public_labels: NDArray[np.int64]  # indices into `classes`, or -1 for a row of no class
    aggregate_detector: dict[str, Any] = field(default_factory=dict)  # see `serialize_classifier`
    provenance: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.classes[:1] != (BENIGN,) or len(set(self.classes)) != len(self.classes):
            raise ValueError(f"classes must be distinct and start with {BENIGN}")
        if self.public_rows.shape != (len(self.public_labels), len(self.columns)):
            raise ValueError("public_rows must have the shape (len(public_labels), len(columns))")
        if ((self.public_labels < -1) | (self.public_labels >= len(self.classes))).any():
            raise ValueError("public_labels must be indices into classes, or -1")

    @property
    def labels(self) -> tuple[str, ...]:
        """The class name of each output. A built-in class that a fleet has retrained has two outputs."""
        return tuple(map(get_output_label, self.classes))

    @cached_property
    def id(self) -> str:
        """A short hash of everything that affects detection: models with equal ids give equal incidents."""
        semantics = json.dumps([self.classes, self.columns, self.aggregate_detector], sort_keys=True)
        return hashlib.sha256(self.graph + semantics.encode()).hexdigest()[:12]

    def to_bytes(self) -> bytes:
        metadata = {
            "classes": self.classes,
            "columns": self.columns,
            "dialect": self.dialect,
            "incident_stage": self.aggregate_detector,
            "provenance": self.provenance,
        }
        arrays: dict[str, NDArray[Any]] = {
            "about": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
            "graph": np.frombuffer(self.graph, np.uint8),
            "public_rows": np.ascontiguousarray(self.public_rows, np.float32),
            "public_labels": np.ascontiguousarray(self.public_labels, np.int64),
            **{_WEIGHT_PREFIX + name: np.ascontiguousarray(weight) for name, weight in self.weights.items()},
        }
        body = zlib.compress(safetensors.numpy.save(arrays))
        return b"%s%d\n" % (_MAGIC, MODEL_FORMAT.version) + hashlib.sha256(body).digest() + body

    @classmethod
    def from_bytes(cls, data: bytes, source: str = "model") -> Self:
        """Parse a model file. `source` identifies `data` in error messages."""
        signature, _, remainder = data.partition(b"\n")
        version = signature.removeprefix(_MAGIC)
        if not signature.startswith(_MAGIC) or not version.isdigit() or len(version) > 6:
            raise InvalidDataError(f"{source}: not a fedids model file, or corrupt at its start")
        MODEL_FORMAT.check_version(source, int(version))
        checksum, body = remainder[:32], remainder[32:]
        if hashlib.sha256(body).digest() != checksum:
            raise InvalidDataError(f"{source}: the model file is corrupt or truncated; copy it again")
        try:
            arrays = safetensors.numpy.load(zlib.decompressobj().decompress(body, MAX_MODEL_BYTES))
            arrays = MODEL_FORMAT.upgrade_content(source, int(version), arrays)
            metadata = json.loads(arrays["about"].tobytes())
            return cls(
                graph=arrays["graph"].tobytes(),
                weights={
                    name.removeprefix(_WEIGHT_PREFIX): arrays[name]
                    for name in arrays
                    if name.startswith(_WEIGHT_PREFIX)
                },
                classes=tuple(metadata["classes"]),
                columns=tuple(metadata["columns"]),
                dialect=metadata["dialect"],
                public_rows=arrays["public_rows"],
                public_labels=arrays["public_labels"],
                aggregate_detector=metadata["incident_stage"],
                provenance=metadata["provenance"],
            )
        except (zlib.error, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InvalidDataError(f"{source}: the model file is corrupt ({error})") from None

    def save(self, path: Path) -> None:
        """Replace `path` atomically."""
        with open_atomic(path) as file:
            file.write(self.to_bytes())

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """Load `path`. Load the bundled model if `path` is None, or is `default` and no such file exists."""
        if path is None or (str(path) == "default" and not path.exists()):
            path = DEFAULT_MODEL_PATH
        with path.open("rb") as file:
            data = file.read(len(_MAGIC))
            if data == _MAGIC:  # do not read all of an unrelated file
                data += file.read(MAX_MODEL_BYTES)
        return cls.from_bytes(data, str(path))
