"""Streams incidents as CSV."""

import asyncio
import csv
import io
from collections.abc import AsyncIterator, Iterable

from common.text import escape_formula
from server.console.schemas import IncidentView
from server.operations.incidents import IncidentOperations
from server.store.incident_search import IncidentQuery

EXPORT_BATCH_SIZE = 250  # rows written before yielding to the event loop
_BYTE_ORDER_MARK = "\ufeff"  # Excel needs it to detect UTF-8


async def stream_incidents_csv(incidents: IncidentOperations, query: IncidentQuery) -> AsyncIterator[str]:
    yield _BYTE_ORDER_MARK + _format_rows([IncidentView.model_fields])
    keys = incidents.search_keys(query, EXPORT_BATCH_SIZE)
    while keys:
        views = map(IncidentView.from_record, incidents.get_incidents(keys))
        yield _format_rows(view.model_dump(mode="json").values() for view in views)
        await asyncio.sleep(0)
        keys = incidents.search_keys(query, EXPORT_BATCH_SIZE, before=keys[-1])


def _format_rows(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    # Quoting keeps a cell intact in spreadsheets that split at semicolons.
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_format_cell, row) for row in rows)
    return buffer.getvalue()


def _format_cell(value: object) -> object:
    """Join a list with spaces, replace unprintable characters by spaces, and escape formulas."""
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    if not value.isprintable():
        value = "".join(character if character.isprintable() else " " for character in value)
    return escape_formula(value)
