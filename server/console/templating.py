"""The Jinja environment and its filters. Output is escaped, and an undefined name is an error."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException

from common.privacy.formatting import format_epsilon
from common.text import format_count
from server.console.charts import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MINUTE, get_color_index
from server.console.schemas import to_utc_datetime


def build_url(path: str, query: Mapping[str, Any], **overrides: Any) -> str:
    """Append `query` to `path`. An override of None removes the parameter."""
    params = {key: value for key, value in {**query, **overrides}.items() if value is not None}
    return f"{path}?{urlencode(params, safe=':')}" if params else path


def get_path_and_query(request: Request) -> str:
    return f"{request.url.path}?{request.url.query}".rstrip("?")


def _format_duration(duration: timedelta) -> str:
    seconds = max(0, duration.total_seconds())
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for limit_seconds, unit_seconds, unit_name in (
        (1.5 * SECONDS_PER_MINUTE, 1, "s"),
        (1.5 * SECONDS_PER_HOUR, SECONDS_PER_MINUTE, "min"),
        (2 * SECONDS_PER_DAY, SECONDS_PER_HOUR, "h"),
    ):
        if seconds < limit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit_name}"
    return f"{seconds / SECONDS_PER_DAY:,.0f} days"


def _format_relative_time(time: datetime) -> str:
    elapsed = datetime.now(UTC) - time
    if elapsed.total_seconds() < SECONDS_PER_MINUTE:
        return "just now"
    if elapsed.total_seconds() < 1.5 * SECONDS_PER_MINUTE:
        return "1 min ago"
    return f"{_format_duration(elapsed)} ago"


def _format_utc_time(time: datetime | float, time_format: str) -> str:
    return to_utc_datetime(time.timestamp() if isinstance(time, datetime) else time).strftime(time_format)


_environment = Environment(
    loader=PackageLoader("server.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals["build_url"] = build_url
_environment.filters |= {
    "capitalize_first": lambda text: text[:1].upper() + text[1:],
    "color_index": get_color_index,
    "format_compact": "{:g}".format,
    "format_count": format_count,
    "format_duration": _format_duration,
    "format_epsilon": format_epsilon,
    "format_iso_time": partial(_format_utc_time, time_format="%Y-%m-%dT%H:%M:%SZ"),
    "format_number": "{:,}".format,
    "format_percent": "{:.1%}".format,
    "format_relative_time": _format_relative_time,
    "format_utc_time": partial(_format_utc_time, time_format="%Y-%m-%d %H:%M:%S UTC"),
}


def render_page(
    request: Request,
    template_name: str,
    http_error: HTTPException | None = None,
    auto_refresh: bool = False,
    **context: Any,
) -> HTMLResponse:
    """Render a template, with the status and message of `http_error`. With `auto_refresh`, console.js polls it."""
    principal, current_url = getattr(request.state, "principal", None), get_path_and_query(request)
    base_context = {
        "user": principal.name if principal else None,
        "section": request.url.path.split("/")[1],
        "current_url": current_url,
        "refresh_url": current_url if auto_refresh else None,
        "error_message": http_error and http_error.detail,
    }
    html = _environment.get_template(f"{template_name}.html").render(base_context | context)
    return HTMLResponse(html, http_error.status_code, http_error.headers) if http_error else HTMLResponse(html)
