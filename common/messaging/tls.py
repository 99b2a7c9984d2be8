"""The client side of mutual TLS. A member trusts only its own fleet's certificate authority."""

import os
import ssl
import time

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from common.errors import InvalidDataError
from common.messaging.credentials import Identity

SECONDS_PER_DAY = 86_400
EXPIRY_WARNING_DAYS = 60


def encode_private_key_pem(key: Ed25519PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def create_client_context(identity: Identity) -> ssl.SSLContext:
    """Raise InvalidDataError if a certificate is corrupt, or does not match the private key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_verify_locations(cadata=identity.ca_certificate)
        load_client_certificate(context, identity)
    except (ssl.SSLError, ValueError, TypeError) as error:
        raise InvalidDataError(f"the certificates of {identity.name} are corrupt ({error})") from None
    return context


def load_client_certificate(context: ssl.SSLContext, identity: Identity) -> None:
    """`ssl` loads keys only from a path, so pass it an in-memory file, which keeps the key off the disk."""
    with os.fdopen(os.memfd_create("identity"), "wb", buffering=0) as file:
        file.write(encode_private_key_pem(identity.signing_key) + (identity.certificate or "").encode())
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")


def get_certificate_expiry(certificate: str | None) -> int | None:
    """Return the expiry of a PEM certificate in seconds since the Unix epoch."""
    if certificate is None:
        return None
    return int(x509.load_pem_x509_certificate(certificate.encode()).not_valid_after_utc.timestamp())


def format_expiry_warning(expires_at: int | None) -> str | None:
    """Return None unless `expires_at` is past or within EXPIRY_WARNING_DAYS."""
    if expires_at is None:
        return None
    remaining_days = (expires_at - time.time()) / SECONDS_PER_DAY
    if remaining_days > EXPIRY_WARNING_DAYS:
        return None
    return "has expired" if remaining_days < 0 else f"expires in {remaining_days:.0f} days"
