"""Turns errors into HTTP responses. The status depends only on the error's class."""

from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from common.errors import ConfigError, FedidsError, StorageError
from server.console.authentication import get_session_user
from server.console.templating import build_url, get_path_and_query, render_page
from server.operations.authentication import AuthenticationError, LoginRateLimitError
from server.operations.incidents import IncidentNotFoundError
from server.operations.jobs import JobNotFoundError

# Every other error is 422, including a `NotFoundError` for the argument of an action, such as a rollback's version.
_STATUS_BY_ERROR_CLASS: dict[type[FedidsError], HTTPStatus] = {
    AuthenticationError: HTTPStatus.UNAUTHORIZED,
    IncidentNotFoundError: HTTPStatus.NOT_FOUND,
    JobNotFoundError: HTTPStatus.NOT_FOUND,
    LoginRateLimitError: HTTPStatus.TOO_MANY_REQUESTS,
    StorageError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def to_http_error(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    statuses = (status for error_class, status in _STATUS_BY_ERROR_CLASS.items() if isinstance(error, error_class))
    headers = {"Retry-After": str(error.retry_after_seconds)} if isinstance(error, LoginRateLimitError) else None
    return HTTPException(next(statuses, HTTPStatus.UNPROCESSABLE_ENTITY).value, str(error), headers)


async def handle_error(request: Request, error: Exception) -> Response:
    """Respond with JSON under /api/, and with a page or a redirect to the login page elsewhere."""
    if isinstance(error, RequestValidationError):
        error = ConfigError(_format_request_error(error))
    http_error = to_http_error(error)
    if request.url.path.startswith("/api/"):
        return JSONResponse({"detail": http_error.detail}, http_error.status_code, http_error.headers)
    if http_error.status_code == HTTPStatus.UNAUTHORIZED:
        next_path = get_path_and_query(request) if request.method == "GET" else "/"
        return RedirectResponse(build_url("/login", {}, next=None if next_path == "/" else next_path), 303)
    request.state.principal = get_session_user(request)
    heading = "Not found" if http_error.status_code == HTTPStatus.NOT_FOUND else "That did not work"
    if http_error.detail == HTTPStatus.NOT_FOUND.phrase:  # the router's own message
        http_error.detail = "There is no page at this address."
    return render_page(request, "error", http_error, heading=heading)


def _format_request_error(error: RequestValidationError) -> str:
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"][1:])) or "the body"
    return f"{location}: {first_error['msg'].removeprefix('Value error, ')}"
