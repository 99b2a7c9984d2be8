"""Password hashing with scrypt."""

import hashlib
import hmac
import secrets

MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 1000
_SALT_BYTES = 16


def hash_password(password: str, salt: bytes | None = None) -> bytes:
    """Return the salt followed by the hash. The scrypt parameters are one of OWASP's sets, and use 32 MB."""
    salt = salt or secrets.token_bytes(_SALT_BYTES)
    return salt + hashlib.scrypt(password.encode(), salt=salt, n=1 << 15, r=8, p=3, maxmem=1 << 26)


def verify_password(password: str, password_hash: bytes | None) -> bool:
    """`password_hash` is None for an unknown user. That takes the same time, so timing does not reveal usernames."""
    password_hash = password_hash or bytes(_SALT_BYTES)
    return hmac.compare_digest(hash_password(password, password_hash[:_SALT_BYTES]), password_hash)
