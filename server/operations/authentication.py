"""Resolves passwords, session cookies, login links and API tokens to principals."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from common.errors import ConfigError, FedidsError, LimitExceededError
from server.auth.passwords import MIN_PASSWORD_LENGTH, hash_password, verify_password
from server.auth.principal import Principal, PrincipalType
from server.auth.rate_limit import LoginRateLimiter
from server.operations.context import SocStores
from server.store.accounts import CredentialType, normalize_account_name

log = logging.getLogger(__name__)

# A single worker limits a flood of logins to 32 MB and one core.
_hashing_executor = ThreadPoolExecutor(1, "passwords")


class AuthenticationError(FedidsError):
    """The credentials are missing or invalid."""


class LoginRateLimitError(LimitExceededError):
    """Too many logins have failed for this username or client address."""

    def __init__(self, retry_after_seconds: int) -> None:
        super().__init__(f"Too many wrong passwords. Try again in {math.ceil(retry_after_seconds / 60)} min.")
        self.retry_after_seconds = retry_after_seconds


class Authenticator:
    """The operations that run before there is a principal. Password hashing does not block the event loop."""

    def __init__(self, stores: SocStores, clock: Callable[[], float] = time.monotonic) -> None:
        self._accounts = stores.accounts
        self._clock = clock
        self._rate_limiter = LoginRateLimiter()

    def resolve_session(self, secret: str) -> Principal | None:
        return self._resolve_credential(CredentialType.SESSION, secret)

    def resolve_login_link(self, secret: str) -> Principal | None:
        return self._resolve_credential(CredentialType.LOGIN_TOKEN, secret)

    def resolve_token(self, secret: str) -> Principal | None:
        return self._resolve_credential(CredentialType.API_TOKEN, secret)

    def start_session(self, user: Principal) -> str:
        """Return the session's secret."""
        return self._accounts.issue_credential(CredentialType.SESSION, user.name)

    def end_session(self, secret: str) -> None:
        self._accounts.end_session(secret)

    def has_initial_password(self) -> bool:
        return self._accounts.initial_password_path.exists()

    async def authenticate_user(self, raw_username: str, password: str, client_address: str) -> Principal:
        username = normalize_account_name(raw_username)
        if not await self._verify_password(username, password, client_address):
            raise AuthenticationError("That name and password do not match.")
        return Principal(PrincipalType.CONSOLE_USER, username)

    async def change_password(
        self, user: Principal, old_password: str, new_password: str, confirmation: str, client_address: str
    ) -> None:
        """Set the password of `user`, which ends all of that user's sessions."""
        if len(new_password) < MIN_PASSWORD_LENGTH:
            raise ConfigError(f"The new password needs {MIN_PASSWORD_LENGTH} characters or more.")
        if new_password != confirmation:
            raise ConfigError("The two new passwords differ.")
        if not await self._verify_password(user.name, old_password, client_address):
            raise AuthenticationError("That is not your current password.")
        password_hash = await asyncio.wrap_future(_hashing_executor.submit(hash_password, new_password))
        self._accounts.set_password_hash(user.name, password_hash)

    async def _verify_password(self, username: str, password: str, client_address: str) -> bool:
        if delay_seconds := math.ceil(self._rate_limiter.reserve_attempt(username, client_address, self._clock())):
            raise LoginRateLimitError(delay_seconds)
        password_hash = self._accounts.get_password_hash(username)
        is_valid = await asyncio.wrap_future(_hashing_executor.submit(verify_password, password, password_hash))
        # The password may have been reset during hashing.
        if not is_valid or password_hash != self._accounts.get_password_hash(username):
            # An unknown username is not logged, because it is often a password typed into the wrong field.
            logged_name = username if password_hash else "an unknown user"
            log.warning("a wrong password for %s from %s", logged_name, client_address)
            return False
        self._rate_limiter.reset_attempts(username, client_address)
        return True

    def _resolve_credential(self, credential_type: CredentialType, secret: str) -> Principal | None:
        if not (name := self._accounts.resolve_principal(credential_type, secret)):
            return None
        is_token = credential_type is CredentialType.API_TOKEN
        return Principal(PrincipalType.TOKEN if is_token else PrincipalType.CONSOLE_USER, name)
