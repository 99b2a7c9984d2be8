"""The name, keys and certificates of a fleet member. A gateway's serialized identity is its enrollment bundle."""

import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, ValidationError

from common.config.loader import Settings, map_external_names
from common.config.validation_errors import format_validation_error
from common.errors import InvalidDataError
from common.messaging.topics import MEMBER_NAME_PATTERN, SOC_NAME
from common.storage.atomic_write import write_atomically
from common.storage.file_format import FileFormat

IDENTITY_FORMAT = FileFormat[dict[str, Any]]()
MAX_IDENTITY_BYTES = 1 << 16
HexKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # Ed25519, in hexadecimal
MemberName = Annotated[str, Field(pattern=f"^{MEMBER_NAME_PATTERN}$")]


class BrokerAddress(Settings):
    host: Annotated[str, Field(min_length=1)]
    port: Annotated[int, Field(ge=1, le=65535)]

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Identity(Settings):
    """The credentials of the SOC or of one gateway."""

    model_config = map_external_names(ca_certificate="authority")

    format: int = IDENTITY_FORMAT.version
    name: MemberName
    private_key: HexKey = Field(repr=False)
    soc_key: HexKey  # the SOC's public key, which is also the fleet id
    broker: BrokerAddress
    ca_certificate: str | None = None  # PEM, like `certificate`; both are None with the embedded broker
    certificate: str | None = None

    @classmethod
    def generate_for_soc(cls, broker: BrokerAddress) -> Self:
        key = Ed25519PrivateKey.generate()
        return cls(
            name=SOC_NAME, private_key=key.private_bytes_raw().hex(), soc_key=_encode_public_key(key), broker=broker
        )

    def generate_for_gateway(self, name: str) -> "Identity":
        private_key = Ed25519PrivateKey.generate().private_bytes_raw().hex()
        return Identity(
            name=name, private_key=private_key, **self.model_dump(include={"soc_key", "broker", "ca_certificate"})
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            raw_json = file.read(MAX_IDENTITY_BYTES)
        try:
            values = json.loads(raw_json)
            values = IDENTITY_FORMAT.upgrade_content(path, values.pop("format"), values)
            return cls.model_validate(values, by_name=False)
        except ValidationError as error:
            raise InvalidDataError(f"{path}: corrupt: {format_validation_error(error, cls)}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise InvalidDataError(f"{path}: not a bundle from `ids-server enroll`") from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n")

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.private_key))

    @property
    def public_key(self) -> str:
        return _encode_public_key(self.signing_key)

    def sign(self, purpose: str, content: bytes = b"") -> bytes:
        return self.signing_key.sign(self._build_signed_data(purpose, content))

    def verify_signature(self, public_key: str, signature: bytes, purpose: str, content: bytes = b"") -> bool:
        """Return whether the holder of `public_key` signed `content` for `purpose` in this fleet."""
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        try:
            key.verify(signature, self._build_signed_data(purpose, content))
        except InvalidSignature:
            return False
        return True

    @property
    def password(self) -> str:
        """The password for the embedded broker. It is a signature, so the SOC stores no gateway secret."""
        return self.sign(f"login {self.name}").hex()

    def verify_password(self, name: str, public_key: str, password: str) -> bool:
        try:
            return self.verify_signature(public_key, bytes.fromhex(password), f"login {name}")
        except ValueError:
            return False

    def _build_signed_data(self, purpose: str, content: bytes) -> bytes:
        """Prefix `content` with the fleet id and `purpose`, for domain separation."""
        return f"fedids\0{self.soc_key}\0{purpose}\0".encode() + content


def _encode_public_key(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()
