"""Security headers, and protection against cross-site request forgery and DNS rebinding."""

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.console.supervisor import is_loopback

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def add_security_headers(app: ASGIApp) -> ASGIApp:
    async def wrapped_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        # Handle HEAD as GET; uvicorn omits the response body.
        await app({**scope, "method": "GET"} if scope.get("method") == "HEAD" else scope, receive, send_with_headers)

    return wrapped_app


def is_same_origin(request: Request) -> bool | None:
    """Decide by the headers that a browser sets and a script cannot. Return None if the client sends neither."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site == "same-origin"
    if origin := request.headers.get("origin"):
        return origin == f"{request.url.scheme}://{request.url.netloc}"
    return None


async def reject_cross_site_requests(request: Request) -> None:
    # DNS rebinding: a site that resolves to 127.0.0.1 is same-origin. With TLS, certificate verification stops it.
    # Starlette substitutes the socket's address for a Host header that it cannot parse, which a browser may send.
    is_host_parsed = request.url.netloc == request.headers.get("host", request.url.netloc)
    if request.url.scheme == "http" and not (is_host_parsed and is_loopback(request.url.hostname or "")):
        raise HTTPException(400, "Without TLS, the console answers only as localhost or 127.0.0.1.")
    if request.method != "GET" and is_same_origin(request) is False:
        raise HTTPException(403, "This request came from another site, and was rejected.")
