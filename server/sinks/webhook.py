"""The sink that posts each incident event to a URL as an EVE line, at least once."""

import base64
import logging
import re
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from common.errors import ConfigError
from server.sinks.eve_log import format_eve_line
from server.store.cursors import CursorKey
from server.store.incident_events import IncidentEvent

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
MAX_REJECTED_EVENT_ATTEMPTS = 3
_EVENT_REJECTION_STATUSES = (400, 413, 422)  # any other error concerns the receiver, and is retried indefinitely


class _RejectRedirectHandler(HTTPRedirectHandler):
    """urllib would follow a redirect with an empty GET, and report success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class WebhookSink:
    """The URL often contains a secret, so only its host is logged."""

    cursor_key = CursorKey.WEBHOOK
    display_name = "webhook"
    batch_size = 1
    max_backoff_seconds = 60.0

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            is_valid = parts.scheme in ("http", "https") and parts.port != 0 and (parts.hostname or "").encode("idna")
        except ValueError:
            is_valid = False
        if not is_valid or not re.fullmatch(r"[!-~]+", url.strip()):
            raise ConfigError("the webhook must be an http:// or https:// URL, in ASCII and with no spaces")
        userinfo, _, self._host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=self._host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "fedids"}
        if userinfo:
            self._headers["Authorization"] = f"Basic {base64.b64encode(unquote(userinfo).encode()).decode()}"
        self._opener = build_opener(_RejectRedirectHandler)
        self._rejection_count = 0  # of the current event
        self._last_error = ""

    def deliver_events(self, events: list[IncidentEvent]) -> bool:
        (event,) = events
        headers = self._headers | {"Idempotency-Key": _build_idempotency_key(event)}
        try:
            self._opener.open(Request(self._url, format_eve_line(event), headers), timeout=TIMEOUT_SECONDS).close()
        except HTTPError as error:
            error.close()
            self._rejection_count += error.code in _EVENT_REJECTION_STATUSES
            if self._rejection_count < MAX_REJECTED_EVENT_ATTEMPTS:
                self._log_failure(f"status {error.code}")
                return False
            log.error("the webhook at %s rejected event %d with %d; skipped", self._host, event.sequence, error.code)
        except (OSError, HTTPException) as error:
            self._log_failure(repr(getattr(error, "reason", error)))
            return False
        self._rejection_count, self._last_error = 0, ""
        return True

    def _log_failure(self, error: str) -> None:
        """Log `error`, unless it repeats the previous one."""
        if error != self._last_error:
            log.warning("the webhook at %s failed, and will be retried: %s", self._host, error)
        self._last_error = error


def _build_idempotency_key(event: IncidentEvent) -> str:
    """A revised closing report has its own key, or the receiver would discard it as a retry of the first."""
    key = f"{event.gateway}/{event.report.id}/{event.report.state}"
    return f"{key}/{event.report.packets}" if event.is_revision else key
