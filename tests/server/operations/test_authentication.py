import asyncio

import pytest

from server.auth.principal import Principal, PrincipalType
from server.auth.rate_limit import MAX_ATTEMPTS_PER_USER_AND_ADDRESS, WINDOW_SECONDS
from server.operations.authentication import AuthenticationError, Authenticator, LoginRateLimitError


def test_secret_resolves_only_as_its_own_credential_type(stores):
    authenticator, user = Authenticator(stores), Principal(PrincipalType.CONSOLE_USER, "ana")
    secrets = authenticator.start_session(user), stores.accounts.add_token("ana")
    assert [authenticator.resolve_session(secret) for secret in secrets] == [user, None]
    assert [authenticator.resolve_token(secret) for secret in secrets] == [None, Principal(PrincipalType.TOKEN, "ana")]
    assert [authenticator.resolve_login_link(secret) for secret in secrets] == [None, None]


def test_login_lockout_ends_with_rate_limit_window(stores):
    now, password = 0, stores.accounts.add_user("ana")
    authenticator = Authenticator(stores, clock=lambda: now)
    for _ in range(MAX_ATTEMPTS_PER_USER_AND_ADDRESS):
        with pytest.raises(AuthenticationError):
            asyncio.run(authenticator.authenticate_user("ana", "wrong", "127.0.0.1"))
    with pytest.raises(LoginRateLimitError, match="in 5 min"):
        asyncio.run(authenticator.authenticate_user("ana", password, "127.0.0.1"))
    now = WINDOW_SECONDS
    assert asyncio.run(authenticator.authenticate_user("Ana", password, "127.0.0.1")).name == "ana"
