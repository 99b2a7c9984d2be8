"""The gateway's credentials: the identity from its enrollment bundle, and the HMAC key that it generates itself."""

import logging
import secrets
from pathlib import Path

from common.errors import ConfigError, FedidsError, InvalidDataError, UnsupportedVersionError
from common.messaging import tls, topics
from common.messaging.credentials import Identity
from common.messaging.envelope import MessageRejectedError, RejectionReason
from common.storage.file_format import FileFormat
from common.storage.key_file import read_key_file, write_key_file
from common.storage.state_directory import create_state_directory

log = logging.getLogger(__name__)

IDENTITY_FILENAME = "identity.json"
HMAC_KEY_FILENAME = "secret"
HMAC_KEY_FORMAT = FileFormat[bytes]()
HMAC_KEY_BYTES = 32


class WrongStateDirectoryError(ConfigError):
    """The directory is the SOC's. Its identity file has the same name, and a gateway must never use or replace it."""


def read_identity(state_directory: Path) -> Identity | None:
    """Return None if the gateway is not enrolled."""
    path = state_directory / IDENTITY_FILENAME
    if not path.exists():
        return None
    identity = Identity.read(path)
    if identity.name == topics.SOC_NAME:
        raise WrongStateDirectoryError(
            f"{state_directory} is the SOC's state directory; give the gateway its own with --state-dir"
        )
    return identity


def enroll_gateway(state_directory: Path, bundle_path: Path) -> Identity:
    """Install the bundle's identity. Stored flows and their privacy spending are kept, even if the SOC changes."""
    identity = Identity.read(bundle_path)
    if identity.name == topics.SOC_NAME:
        raise InvalidDataError(f"{bundle_path}: this is the SOC's own key; make a bundle with `ids-server enroll NAME`")
    if identity.ca_certificate:
        tls.create_client_context(identity)  # raises for invalid certificates
    try:
        read_identity(state_directory)
    except (WrongStateDirectoryError, UnsupportedVersionError):
        raise
    except FedidsError:
        log.warning("replacing a corrupt %s", state_directory / IDENTITY_FILENAME)
    create_state_directory(state_directory)
    load_or_create_hmac_key(state_directory)
    identity.write(state_directory / IDENTITY_FILENAME)
    return identity


def install_renewed_certificate(state_directory: Path, identity: Identity, certificate: bytes) -> Identity:
    """Store and return `identity` with `certificate`, which must be for the same key and must expire later."""
    renewed = identity.model_copy(update={"certificate": certificate.decode(errors="replace")})
    try:
        tls.create_client_context(renewed)
    except FedidsError as error:
        raise MessageRejectedError(RejectionReason.MALFORMED, str(error)) from None
    current_expiry = tls.get_certificate_expiry(identity.certificate) or 0
    if (tls.get_certificate_expiry(renewed.certificate) or 0) <= current_expiry:
        raise MessageRejectedError(RejectionReason.STALE, "a certificate")
    if read_identity(state_directory) == identity:  # differs after a new enrollment while the service runs
        renewed.write(state_directory / IDENTITY_FILENAME)
    log.info("installed a renewed certificate")
    return renewed


def load_or_create_hmac_key(state_directory: Path) -> bytes:
    """Return the key for address pseudonyms. It is generated locally, because the SOC knows a bundle's content."""
    path = state_directory / HMAC_KEY_FILENAME
    if not path.exists():
        write_key_file(path, HMAC_KEY_FORMAT, secrets.token_bytes(HMAC_KEY_BYTES))
    key = read_key_file(path, HMAC_KEY_FORMAT)
    if len(key) != HMAC_KEY_BYTES:
        raise InvalidDataError(f"{path}: corrupt; restore a backup, or delete it, which changes every pseudonym")
    return key
