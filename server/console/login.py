"""The login, logout and password change pages."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from common.errors import ConfigError
from server.auth.passwords import MAX_PASSWORD_LENGTH, MIN_PASSWORD_LENGTH
from server.auth.principal import Principal
from server.console.authentication import (
    SessionUser,
    get_authenticator,
    get_session_cookie_name,
    get_session_secret,
    get_session_user,
)
from server.console.error_handling import to_http_error
from server.console.templating import render_page
from server.operations.authentication import AuthenticationError, LoginRateLimitError

router = APIRouter(include_in_schema=False)
LoginFormField = Annotated[str, Form(max_length=MAX_PASSWORD_LENGTH)]


def redirect_locally(path: str) -> RedirectResponse:
    """Redirect to `path` if it is within the console, and otherwise to the Overview page."""
    return RedirectResponse(path if re.fullmatch(r"/[a-z][!-~]*", path) else "/", 303)


@router.get("/login")
async def show_login(request: Request, next: str = "/", link: str = "") -> Response:
    if user := get_authenticator(request).resolve_login_link(link):
        return _start_session(request, user, next)
    return redirect_locally(next) if get_session_user(request) else _render_login_form(request, next)


@router.post("/login")
async def log_in(
    request: Request, username: LoginFormField = "", password: LoginFormField = "", next: LoginFormField = "/"
) -> Response:
    try:
        user = await get_authenticator(request).authenticate_user(username, password, _get_client_address(request))
    except (AuthenticationError, LoginRateLimitError) as error:
        return _render_login_form(request, next, username, to_http_error(error))
    return _start_session(request, user, next)


@router.post("/logout")
async def log_out(request: Request) -> Response:
    get_authenticator(request).end_session(get_session_secret(request))
    response = redirect_locally("/login")
    response.delete_cookie(get_session_cookie_name(request))
    return response


@router.get("/account")
async def show_account(request: Request, _: SessionUser, changed: bool = False) -> Response:
    return _render_account_form(request, is_changed=changed)


@router.post("/account")
async def change_password(
    request: Request, user: SessionUser, old: LoginFormField = "", new: LoginFormField = "", again: LoginFormField = ""
) -> Response:
    try:
        await get_authenticator(request).change_password(user, old, new, again, _get_client_address(request))
    except (AuthenticationError, ConfigError, LoginRateLimitError) as error:
        return _render_account_form(request, http_error=to_http_error(error))
    return _start_session(request, user, "/account?changed=1")


def _get_client_address(request: Request) -> str:
    return request.client.host if request.client else ""


def _render_login_form(
    request: Request, next_path: str, username: str = "", http_error: HTTPException | None = None
) -> Response:
    has_initial_password = get_authenticator(request).has_initial_password()
    return render_page(
        request, "login", http_error, next_path=next_path, username=username, has_initial_password=has_initial_password
    )


def _render_account_form(
    request: Request, is_changed: bool = False, http_error: HTTPException | None = None
) -> Response:
    return render_page(request, "account", http_error, is_changed=is_changed, min_password_length=MIN_PASSWORD_LENGTH)


def _start_session(request: Request, user: Principal, next_path: str) -> Response:
    response = redirect_locally(next_path)
    secret = get_authenticator(request).start_session(user)
    response.set_cookie(get_session_cookie_name(request), secret, httponly=True, secure=request.url.scheme == "https")
    return response
