"""The query parameters that the pages and the API share."""

import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from server.console.templating import build_url
from server.operations.context import MAX_SQLITE_INTEGER
from server.operations.status import GatewayState, GatewayStatus
from server.store.incident_search import IncidentQuery, TriageStatus

PERIOD_SECONDS = {"1h": 3600, "24h": 86_400, "7d": 7 * 86_400, "30d": 30 * 86_400}
MAX_PAGE_SIZE = 1000

_Text = Annotated[str, Field(max_length=200)]


def _parse_iso_time(raw_value: str) -> datetime:
    """pydantic would parse 20240301 as Unix seconds. An unescaped `+` before a UTC offset arrives as a space."""
    try:
        parsed = datetime.fromisoformat(re.sub(r"(:[\d.]+) (?=\d)", r"\1+", raw_value.strip().upper()))
    except ValueError:
        raise ValueError("give an ISO 8601 time, such as 2025-01-31T14:05Z") from None
    if not 1970 <= parsed.year < 9999:
        raise ValueError("the year must be from 1970 to 9998")
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


_Time = Annotated[datetime, BeforeValidator(_parse_iso_time)]


class _QueryParams(BaseModel):
    """An unknown parameter is an error, because ignoring a misspelled filter would return too many results."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    limit: int = Field(default=50, ge=1, le=MAX_PAGE_SIZE)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, values: Any) -> Any:
        return {key: value for key, value in values.items() if value != ""}

    def to_query_params(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class PaginationParams(_QueryParams):
    before: int | None = Field(
        default=None, ge=1, le=MAX_SQLITE_INTEGER, description="Where the last page ended; `next` holds it."
    )

    def build_next_url(self, path: str, keys: Sequence[int]) -> str | None:
        """Return the URL of the next page, or None if `keys`, the descending keys of the results, fit in this one."""
        return build_url(path, self.to_query_params(), before=keys[self.limit - 1]) if len(keys) > self.limit else None


class IncidentQueryParams(PaginationParams):
    q: _Text = Field("", description="Addresses, networks, ports, names and words of the evidence. All must match.")
    gateway: _Text | None = None
    kind: _Text | None = None
    state: Literal["open", "closed"] | None = None
    verdict: TriageStatus | None = None
    last: Literal["1h", "24h", "7d", "30d"] | None = None
    since: _Time | None = Field(None, description="Reported at or after. UTC unless it names a zone.")
    until: _Time | None = None

    def to_incident_query(self) -> IncidentQuery:
        since, until = (bound.timestamp() if bound else None for bound in (self.since, self.until))
        if self.last:
            since = max(since or 0, time.time() - PERIOD_SECONDS[self.last])
        gateway, attack_class = (name and name.lower() for name in (self.gateway, self.kind))
        return IncidentQuery(self.q, gateway, attack_class, self.state, self.verdict, since, until)


class GatewayQueryParams(_QueryParams):
    q: _Text = Field("", description="Part of a name.")
    status: GatewayState | None = None
    offset: int = Field(0, ge=0)

    def filter_gateways(self, gateways: list[GatewayStatus]) -> list[GatewayStatus]:
        return [
            gateway
            for gateway in gateways
            if self.q.lower() in gateway.record.name and self.status in (None, gateway.state)
        ]
