"""The console's HTML pages and their form handlers."""

import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Form, HTTPException, Query, Request, Response
from pydantic import ValidationError

from common.config.validation_errors import format_validation_error
from common.errors import ConfigError, FedidsError
from common.federation.job_config import FederationMethod, JobConfig, ServerOptimizerName
from server.console import charts
from server.console.authentication import REQUIRE_SESSION
from server.console.dependencies import IncidentsDep, JobsDep, ModelsDep, StatusDep
from server.console.login import redirect_locally
from server.console.overview import build_overview
from server.console.query_params import GatewayQueryParams, IncidentQueryParams, PaginationParams
from server.console.schemas import (
    IncidentDetail,
    IncidentView,
    JobDetail,
    JobView,
    build_gateway_views,
    build_job_detail,
    build_model_views,
)
from server.console.templating import render_page
from server.operations.incidents import IncidentOperations
from server.operations.jobs import JobOperations
from server.operations.status import GatewayState, StatusOperations
from server.store.incident_records import MICROSECONDS_PER_SECOND
from server.store.incident_search import IncidentQuery, TriageStatus
from server.store.soc import resolve_soc_directory
from server.store.verdicts import VerdictAction

router = APIRouter(dependencies=[REQUIRE_SESSION], include_in_schema=False)

MAX_COUNTED_MATCHES = 10_000  # the incident list counts and charts only the newest matches
PREVIEW_ITEM_COUNT = 6
MAX_ATTACK_CLASS_OPTIONS = 50
FormField = Annotated[str, Form()]


@router.get("/")
async def show_overview(request: Request, status: StatusDep, incidents: IncidentsDep) -> Response:
    now = time.time()
    since = now - 23 * charts.SECONDS_PER_HOUR
    untriaged = incidents.search_incidents(
        IncidentQuery(state="open", verdict=TriageStatus.UNTRIAGED), PREVIEW_ITEM_COUNT
    )
    untriaged += incidents.search_incidents(
        IncidentQuery(state="closed", verdict=TriageStatus.UNTRIAGED), PREVIEW_ITEM_COUNT - len(untriaged)
    )
    return render_page(
        request,
        "overview",
        auto_refresh=True,
        overview=build_overview(status),
        chart=charts.build_timeline(incidents.get_hourly_counts(since), since, now, charts.SECONDS_PER_HOUR),
        untriaged_incidents=[IncidentView.from_record(record) for record in untriaged],
        incident_count=incidents.count_incidents(),
        state_option=_format_state_option(status.get_status().state_directory),
    )


def _format_state_option(state_directory: Path) -> str:
    """Return the option that a suggested command needs to find this SOC."""
    if state_directory == resolve_soc_directory(None):
        return ""
    return f" --state-dir {shlex.quote(str(state_directory.resolve()))}"


@router.get("/incidents")
async def show_incidents(
    request: Request, incidents: IncidentsDep, params: Annotated[IncidentQueryParams, Query()]
) -> Response:
    query, http_error, keys = params.to_incident_query(), None, []
    try:
        keys = incidents.search_keys(query, MAX_COUNTED_MATCHES + 1, params.before)
    except FedidsError as error:
        http_error = HTTPException(422, str(error))
    counted_keys = keys[:MAX_COUNTED_MATCHES]
    return render_page(
        request,
        "incidents",
        http_error,
        auto_refresh=not http_error,
        params=params,
        query=params.to_query_params(),
        incidents=[IncidentView.from_record(record) for record in incidents.get_incidents(keys[: params.limit])],
        match_count=len(counted_keys),
        is_count_capped=len(keys) > MAX_COUNTED_MATCHES,
        chart=_build_search_timeline(incidents, counted_keys, query, params.before) if keys else None,
        next_url=params.build_next_url("/incidents", keys),
        attack_classes=sorted({*incidents.list_attack_classes(MAX_ATTACK_CLASS_OPTIONS), *filter(None, [query.kind])}),
        gateways=incidents.list_reporting_gateways(),
        incident_count=incidents.count_incidents(),
    )


def _build_search_timeline(
    incidents: IncidentOperations, keys: list[int], query: IncidentQuery, before: int | None
) -> charts.Timeline:
    oldest, newest, now = keys[-1] / MICROSECONDS_PER_SECOND, keys[0] / MICROSECONDS_PER_SECOND, time.time()
    until = newest + 1 if before else max(newest + 1, min(query.until or now, now))
    since = oldest if len(keys) == MAX_COUNTED_MATCHES else query.since or min(oldest, until - charts.SECONDS_PER_HOUR)
    bucket_seconds = charts.select_bucket_seconds(until - since)
    return charts.build_timeline(incidents.get_bucket_counts(keys, bucket_seconds), since, until, bucket_seconds)


@router.get("/incidents/{gateway}/{incident_id}")
async def show_incident(
    request: Request, incidents: IncidentsDep, status: StatusDep, gateway: str, incident_id: str
) -> Response:
    incident = IncidentDetail.from_history(incidents.get_incident(gateway, incident_id))
    related = []
    if incident.sources:
        related = [
            IncidentView.from_record(record)
            for record in incidents.search_incidents(IncidentQuery(incident.sources[0]), PREVIEW_ITEM_COUNT + 1)
            if (record.gateway, record.report.id) != (gateway, incident_id)
        ]
    return render_page(
        request,
        "incident",
        auto_refresh=True,
        incident=incident,
        related=related[:PREVIEW_ITEM_COUNT],
        attack_classes=status.get_status().model_versions[-1].classes[1:],
    )


@router.post("/incidents/{gateway}/{incident_id}/verdict")
async def record_verdict(
    incidents: IncidentsDep,
    gateway: str,
    incident_id: str,
    action: Annotated[VerdictAction, Form()],
    label: FormField = "",
    next: FormField = "/",
) -> Response:
    incidents.record_verdict(gateway, incident_id, action, label)
    return redirect_locally(next)


@router.get("/gateways")
async def show_gateways(
    request: Request, status: StatusDep, params: Annotated[GatewayQueryParams, Query()]
) -> Response:
    soc_status, states = status.get_status(), list(GatewayState)
    matches = sorted(params.filter_gateways(soc_status.gateways), key=lambda gateway: states.index(gateway.state))
    return render_page(
        request,
        "gateways",
        auto_refresh=True,
        params=params,
        query=params.to_query_params(),
        gateways=build_gateway_views(soc_status, matches[params.offset : params.offset + params.limit]),
        match_count=len(matches),
        counts_by_state={state: soc_status.gateway_counts_by_state[state] for state in states},
        state_option=_format_state_option(soc_status.state_directory),
    )


@router.get("/jobs")
async def show_jobs(
    request: Request,
    jobs: JobsDep,
    incidents: IncidentsDep,
    status: StatusDep,
    params: Annotated[PaginationParams, Query()],
) -> Response:
    return _render_jobs_page(request, jobs, incidents, status, params, form_values={})


@router.post("/jobs")
async def submit_job(request: Request, jobs: JobsDep, incidents: IncidentsDep, status: StatusDep) -> Response:
    form_values = {key: value.strip() for key, value in (await request.form()).items() if isinstance(value, str)}
    try:
        return redirect_locally(f"/jobs/{jobs.submit_job(_parse_job_form(form_values))}")
    except FedidsError as error:
        http_error = HTTPException(422, str(error))
    return _render_jobs_page(request, jobs, incidents, status, PaginationParams(), form_values, http_error)


def _parse_job_form(form_values: Mapping[str, str]) -> JobConfig:
    """The form has the keys of a job file, with those of `privacy` at the top level. An empty value is the default."""
    settings: dict[str, Any] = {key: value for key, value in form_values.items() if value}
    settings["privacy"] = {key: settings.pop(key) for key in ("epsilon", "delta", "unit") if key in settings}
    class_names = form_values.get("add_classes", "").replace(";", ",").split(",")
    settings["add_classes"] = [name for name in class_names if name.strip()]
    try:
        return JobConfig.model_validate(settings, by_name=False)
    except ValidationError as error:
        raise ConfigError(format_validation_error(error, JobConfig)) from None


def _render_jobs_page(
    request: Request,
    jobs: JobOperations,
    incidents: IncidentOperations,
    status: StatusOperations,
    params: PaginationParams,
    form_values: dict[str, str],
    http_error: HTTPException | None = None,
) -> Response:
    views = [JobView.from_progress(progress) for progress in jobs.list_jobs(params.limit + 1, params.before)]
    defaults, model_classes = JobConfig(), status.get_status().model_versions[-1].classes
    reclassified_labels = incidents.list_reclassified_labels(PREVIEW_ITEM_COUNT)
    return render_page(
        request,
        "jobs",
        http_error,
        auto_refresh=True,
        jobs=views[: params.limit],
        next_url=params.build_next_url("/jobs", [job.number for job in views]),
        form=defaults.model_dump() | defaults.privacy.model_dump() | {"add_classes": ""} | form_values,
        suggested_classes=[label for label in reclassified_labels if label not in model_classes],
        methods=get_args(FederationMethod),
        server_optimizers=get_args(ServerOptimizerName),
    )


@router.get("/jobs/{number}")
async def show_job(request: Request, jobs: JobsDep, number: int) -> Response:
    job = build_job_detail(jobs, number)
    return render_page(request, "job", auto_refresh=True, job=job, charts=_build_job_charts(job))


@router.post("/jobs/{number}/cancel")
async def cancel_job(jobs: JobsDep, number: int) -> Response:
    jobs.cancel_job(number)
    return redirect_locally(f"/jobs/{number}")


def _build_job_charts(job: JobDetail) -> dict[str, charts.LineChart]:
    """Return the charts by title."""
    round_count = job.settings.rounds
    accuracies = {
        "benign": [round_view.benign_right for round_view in job.rounds],
        "attacks": [round_view.attack_right for round_view in job.rounds],
    }
    min_accuracy = min((value for series in accuracies.values() for value in series if value is not None), default=0)
    accuracy_axis_min = next(limit for limit in (0.98, 0.9, 0.8, 0.5, 0) if limit <= min_accuracy)
    epsilons = [round_view.epsilon for round_view in job.rounds]
    if job.rounds_announced > len(job.rounds):
        epsilons.append(job.epsilon)
    epsilon_axis_max = charts.round_up_axis_limit(max([0.001, *epsilons]))
    update_counts = [round_view.updates for round_view in job.rounds]
    update_axis_max = charts.round_up_axis_limit(max(2, job.gateways))
    return {
        "Public rows right": charts.build_line_chart(accuracies, round_count, accuracy_axis_min, 1, "{:.0%}".format),
        "Privacy spent, ε": charts.build_line_chart({"ε": epsilons}, round_count, 0, epsilon_axis_max, "{:g}".format),
        "Updates merged": charts.build_line_chart(
            {"updates": update_counts}, round_count, 0, update_axis_max, "{:,.0f}".format
        ),
    }


@router.get("/models")
async def show_models(request: Request, status: StatusDep, params: Annotated[PaginationParams, Query()]) -> Response:
    soc_status = status.get_status()
    views = build_model_views(soc_status, params.limit + 1, params.before)
    return render_page(
        request,
        "models",
        auto_refresh=True,
        models=views[: params.limit],
        next_url=params.build_next_url("/models", [model.version for model in views]),
        active_model=build_model_views(soc_status, 1)[0],
    )


@router.post("/models/{version}/rollback")
async def roll_back_model(models: ModelsDep, version: int) -> Response:
    models.roll_back_model(version)
    return redirect_locally("/models")
