"""Assembles the FastAPI application and its server.

Every handler and dependency is a coroutine, so all of them run on one thread and share its store connections.
"""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from common.errors import FedidsError
from server.console import api, login, pages
from server.console.error_handling import handle_error
from server.console.middleware import add_security_headers, reject_cross_site_requests
from server.operations.authentication import Authenticator
from server.operations.context import SocStores

MAX_BODY_BYTES = 1 << 16


def build_server(state_directory: Path, tls_context: ssl.SSLContext | None) -> uvicorn.Server:
    config = uvicorn.Config(
        add_security_headers(_build_app(state_directory)),
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,  # otherwise a local client could choose the address under which it is rate limited
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    return uvicorn.Server(config)


def _build_app(state_directory: Path) -> FastAPI:
    @asynccontextmanager
    async def open_stores(app: FastAPI) -> AsyncIterator[None]:
        with SocStores(state_directory) as stores:
            stores.open_all()
            app.state.stores = stores
            app.state.authenticator = Authenticator(stores)
            yield

    app = FastAPI(
        title="fedids",
        version=version("fedids"),
        lifespan=open_stores,
        dependencies=[Depends(reject_cross_site_requests)],
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError, FedidsError), handle_error),
        max_body_size=MAX_BODY_BYTES,
        openapi_url=None,  # FastAPI's documentation pages load remote scripts; `api` serves the schema itself
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    for router in (login.router, api.router, pages.router):
        app.include_router(router)
    app.mount("/static", StaticFiles(packages=[("server.console", "static")]))
    return app
