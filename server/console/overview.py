"""Formats the SOC's status as the summary that the Overview page and /api/overview show."""

from collections.abc import Iterator
from enum import StrEnum

from pydantic import BaseModel

from common.text import format_count
from server.console.schemas import JobView
from server.operations.status import GatewayState, SocStatus, StatusOperations
from server.store.cursors import CursorKey
from server.store.jobs import JobState

BACKLOG_WARNING_EVENT_COUNT = 1000
MAX_GATEWAY_HEALTH_ISSUES = 3  # that name a gateway; one more issue counts the rest
_SINK_DISPLAY_NAMES = {CursorKey.EVE_LOG: "EVE log", CursorKey.WEBHOOK: "webhook"}


class Severity(StrEnum):
    CRITICAL = "bad"
    WARNING = "warn"


class HealthIssue(BaseModel):
    level: Severity
    words: str  # the message
    page: str  # the path of the page with the details


class Overview(BaseModel):
    concerns: list[HealthIssue]  # most severe first; empty if the SOC is healthy
    incidents_ongoing: int
    incidents_waiting: int
    gateways: dict[GatewayState, int]
    model_version: int
    gateways_on_model: int
    last_job: JobView | None
    refused_messages: dict[str, int]


def build_overview(operations: StatusOperations) -> Overview:
    status = operations.get_status()
    issues_by_severity = {
        Severity.CRITICAL: _iterate_critical_issues(status),
        Severity.WARNING: _iterate_warnings(status),
    }
    return Overview(
        concerns=[
            HealthIssue(level=severity, words=message, page=path)
            for severity, issues in issues_by_severity.items()
            for message, path in issues
        ],
        incidents_ongoing=status.open_untriaged_count,
        incidents_waiting=status.untriaged_count,
        gateways=status.gateway_counts_by_state,
        model_version=status.active_version,
        gateways_on_model=status.gateway_counts_by_version[status.active_version],
        last_job=JobView.from_progress(status.last_job) if status.last_job else None,
        refused_messages=status.rejection_counts,
    )


def _iterate_critical_issues(status: SocStatus) -> Iterator[tuple[str, str]]:
    """Yield (message, path). Ingestion errors come first, because they make the rest of the overview stale."""
    if status.connection_error:
        yield f"The SOC cannot reach its gateways: {status.connection_error}", "/gateways"
    if status.is_disk_full:
        yield "The SOC's disk is full, so it cannot store incidents", "/gateways"
    if count := status.open_untriaged_count:
        yield f"{_format_subject(count, 'attack', 'is', 'are')} in progress", "/incidents?state=open&verdict=none"
    if count := status.open_confirmed_count:
        yield f"{_format_subject(count, 'confirmed attack', 'has', 'have')} not ended", "/incidents?state=open&last=24h"
    if count := status.gateway_counts_by_state[GatewayState.OFFLINE]:
        yield f"{_format_subject(count, 'gateway', 'is', 'are')} offline", "/gateways?status=offline"
    gateway_issues = [
        (f"Gateway {gateway.record.name}: {warning}", f"/gateways?q={gateway.record.name}")
        for gateway in status.gateways
        for warning in gateway.critical_warnings
    ]
    yield from gateway_issues[:MAX_GATEWAY_HEALTH_ISSUES]
    if omitted_issues := gateway_issues[MAX_GATEWAY_HEALTH_ISSUES:]:
        yield format_count(len(omitted_issues), "more gateway warning"), "/gateways"


def _iterate_warnings(status: SocStatus) -> Iterator[tuple[str, str]]:
    """Yield (message, path)."""
    if (count := status.untriaged_count) > status.open_untriaged_count:
        yield f"{_format_subject(count, 'incident', 'awaits', 'await')} a verdict", "/incidents?verdict=none"
    if count := status.gateway_counts_by_state[GatewayState.WARNING]:
        yield f"{_format_subject(count, 'gateway', 'has', 'have')} warnings", "/gateways?status=warning"
    if count := status.gateway_counts_by_state[GatewayState.NEVER_SEEN]:
        yield f"{_format_subject(count, 'gateway', 'has', 'have')} never connected", "/gateways?status=never+seen"
    if status.certificate_warning:
        yield f"The SOC's certificate {status.certificate_warning}; run ids-server renew", "/"
    if status.last_job and (job := status.last_job.record).state == JobState.FAILED:
        yield f"Job {job.job_id} failed", f"/jobs/{job.job_id}"
    for sink, backlog in status.sink_backlogs.items():
        if backlog >= BACKLOG_WARNING_EVENT_COUNT:
            yield f"The {_SINK_DISPLAY_NAMES[sink]} is {backlog:,} lines behind", "/"


def _format_subject(count: int, noun: str, singular_verb: str, plural_verb: str) -> str:
    return f"{format_count(count, noun)} {singular_verb if count == 1 else plural_verb}"
