"""FastAPI dependencies that authenticate a request, by session cookie or bearer token."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from server.auth.principal import Principal
from server.console.middleware import is_same_origin
from server.operations.authentication import Authenticator

_bearer_scheme = HTTPBearer(auto_error=False, description="From `ids-server token NAME`.")
_CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}


def get_authenticator(request: Request) -> Authenticator:
    return request.app.state.authenticator


def get_session_cookie_name(request: Request) -> str:
    """The name includes the port, because browsers share cookies between ports and a demo may run beside a real SOC."""
    return f"fedids-{request.scope['server'][1]}"


def get_session_secret(request: Request) -> str:
    return request.cookies.get(get_session_cookie_name(request), "")


def get_session_user(request: Request) -> Principal | None:
    return get_authenticator(request).resolve_session(get_session_secret(request))


async def _require_session(request: Request) -> Principal:
    if not (user := get_session_user(request)):
        raise HTTPException(401, "Log in, or send an API token.", _CHALLENGE_HEADERS)
    if request.method != "GET" and not is_same_origin(request):
        raise HTTPException(403, "A login can make changes only from the console's own pages. Scripts use a token.")
    request.state.principal = user
    return user


async def _require_session_or_token(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer_scheme)]
) -> Principal:
    if bearer is None:
        return await _require_session(request)
    if not (token := get_authenticator(request).resolve_token(bearer.credentials)):
        raise HTTPException(401, "The token is unknown or revoked.", _CHALLENGE_HEADERS)
    request.state.principal = token
    return token


# Both set `request.state.principal`.
REQUIRE_SESSION = Depends(_require_session)
REQUIRE_SESSION_OR_TOKEN = Depends(_require_session_or_token)
SessionUser = Annotated[Principal, REQUIRE_SESSION]
