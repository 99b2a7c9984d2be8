"""Console users, their sessions, and API tokens, in accounts.db. Only hashes of passwords and secrets are stored."""

import hashlib
import re
import secrets
import time
from enum import StrEnum
from pathlib import Path

from common.errors import ConfigError, ConflictError, NotFoundError
from common.storage.atomic_write import write_atomically
from common.storage.database import SqliteStore
from server.auth.passwords import hash_password

ACCOUNTS_DB_FILE = "accounts.db"
INITIAL_PASSWORD_FILE = "admin-password"
INITIAL_USERNAME = "admin"
SESSION_TTL_SECONDS = 12 * 3600
MAX_SESSIONS_PER_USER = 50  # a further login ends the oldest session
_PASSWORD_ENTROPY_BYTES = 15
_ACCOUNT_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._@-]{0,47}")
_SCHEMA_V1 = """
CREATE TABLE users (name TEXT PRIMARY KEY, password BLOB NOT NULL);
CREATE TABLE secrets (digest BLOB PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL, made REAL NOT NULL)
"""
MIGRATIONS = (_SCHEMA_V1,)


class CredentialType(StrEnum):
    """The values of `secrets.kind`."""

    SESSION = "session"
    LOGIN_TOKEN = "link"  # opens sessions without a password; only the demo issues one
    API_TOKEN = "token"


class AccountStore(SqliteStore):
    def __init__(self, state_directory: Path) -> None:
        super().__init__(state_directory / ACCOUNTS_DB_FILE, MIGRATIONS)
        self.initial_password_path = state_directory / INITIAL_PASSWORD_FILE

    def add_initial_user(self) -> str | None:
        """Create INITIAL_USERNAME if there is no user, and return its password.

        The password is also kept in a private file until it is changed.
        """
        with self.transaction():
            if self.list_users():
                return None
            password = self.add_user(INITIAL_USERNAME)
            write_atomically(self.initial_password_path, f"{password}\n".encode())
            return password

    def add_user(self, raw_name: str) -> str:
        """Create a user, and return its random password."""
        name, password = _parse_account_name(raw_name), secrets.token_urlsafe(_PASSWORD_ENTROPY_BYTES)
        if not self._db.execute("INSERT OR IGNORE INTO users VALUES (?, ?)", (name, hash_password(password))).rowcount:
            raise ConflictError(f"{name} is a user already; --reset gives them a new password")
        return password

    def reset_password(self, raw_name: str) -> str:
        """Set and return a new random password."""
        password = secrets.token_urlsafe(_PASSWORD_ENTROPY_BYTES)
        self.set_password_hash(normalize_account_name(raw_name), hash_password(password))
        return password

    def set_password_hash(self, name: str, password_hash: bytes) -> None:
        self._modify_user(name, "UPDATE users SET password = ? WHERE name = ?", password_hash)

    def remove_user(self, raw_name: str) -> None:
        self._modify_user(normalize_account_name(raw_name), "DELETE FROM users WHERE name = ?")

    def list_users(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT name FROM users ORDER BY name")]

    def get_password_hash(self, name: str) -> bytes | None:
        return self._db.fetch_scalar("SELECT password FROM users WHERE name = ?", name)

    def add_token(self, raw_name: str) -> str:
        """Create an API token, and return its secret."""
        with self.transaction():
            if (name := _parse_account_name(raw_name)) in self.list_token_names():
                raise ConflictError(f"there is a token named {name} already; --revoke it first")
            return self.issue_credential(CredentialType.API_TOKEN, name)

    def revoke_token(self, raw_name: str) -> None:
        parameters = CredentialType.API_TOKEN, normalize_account_name(raw_name)
        if not self._db.execute("DELETE FROM secrets WHERE kind = ? AND name = ?", parameters).rowcount:
            raise NotFoundError(f"there is no token named {raw_name!r}; `ids-server token` lists them")

    def list_token_names(self) -> list[str]:
        rows = self._db.execute("SELECT name FROM secrets WHERE kind = ? ORDER BY name", (CredentialType.API_TOKEN,))
        return [name for (name,) in rows]

    def issue_credential(self, credential_type: CredentialType, name: str) -> str:
        """Return a new secret that authenticates `name`, and end its sessions beyond MAX_SESSIONS_PER_USER."""
        secret = f"fedids_{secrets.token_urlsafe(32)}"
        row = _hash_secret(secret), credential_type, name, time.time()
        self._db.execute("INSERT INTO secrets VALUES (?, ?, ?, ?)", row)
        excess_sessions = "SELECT digest FROM secrets WHERE kind = ? AND name = ? ORDER BY made DESC LIMIT -1 OFFSET ?"
        parameters = CredentialType.SESSION, name, MAX_SESSIONS_PER_USER
        self._db.execute(f"DELETE FROM secrets WHERE digest IN ({excess_sessions})", parameters)
        return secret

    def resolve_principal(self, credential_type: CredentialType, secret: str) -> str | None:
        """Return the name that `secret` authenticates, or None if it is unknown or expired."""
        min_created_at = time.time() - SESSION_TTL_SECONDS if credential_type == CredentialType.SESSION else 0
        query = "SELECT name FROM secrets WHERE digest = ? AND kind = ? AND made >= ?"
        return self._db.fetch_scalar(query, _hash_secret(secret), credential_type, min_created_at)

    def end_session(self, secret: str) -> None:
        parameters = _hash_secret(secret), CredentialType.SESSION
        self._db.execute("DELETE FROM secrets WHERE digest = ? AND kind = ?", parameters)

    def _modify_user(self, name: str, query: str, *parameters: bytes) -> None:
        """Run `query`, whose last parameter is `name`, and delete the user's sessions and login tokens."""
        with self.transaction():
            if not self._db.execute(query, (*parameters, name)).rowcount:
                raise NotFoundError(f"there is no user {name!r}; `ids-server user` lists them")
            self._db.execute("DELETE FROM secrets WHERE name = ? AND kind != ?", (name, CredentialType.API_TOKEN))
        if name == INITIAL_USERNAME:
            self.initial_password_path.unlink(missing_ok=True)


def normalize_account_name(raw_name: str) -> str:
    return raw_name.strip().lower()


def _parse_account_name(raw_name: str) -> str:
    if not _ACCOUNT_NAME_PATTERN.fullmatch(name := normalize_account_name(raw_name)):
        raise ConfigError(f"{raw_name!r} cannot be a name: use up to 48 letters, digits and . _ @ -")
    return name


def _hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
