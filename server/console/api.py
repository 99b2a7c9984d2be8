"""The JSON API.

The names, path parameters and docstrings of the handlers are published in /api/openapi.json: a handler's name is part
of its `operationId`.
"""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BeforeValidator

from common.federation.job_config import JobConfig
from server.console.authentication import REQUIRE_SESSION_OR_TOKEN
from server.console.csv_export import stream_incidents_csv
from server.console.dependencies import IncidentsDep, JobsDep, ModelsDep, StatusDep
from server.console.openapi import build_public_schema
from server.console.overview import Overview, build_overview
from server.console.query_params import GatewayQueryParams, IncidentQueryParams, PaginationParams
from server.console.schemas import (
    GatewayView,
    IncidentDetail,
    IncidentView,
    JobDetail,
    JobView,
    ModelView,
    NewVerdict,
    Page,
    build_gateway_views,
    build_job_detail,
    build_model_views,
)
from server.console.templating import build_url

router = APIRouter(prefix="/api", dependencies=[REQUIRE_SESSION_OR_TOKEN])


def _validate_job_body(body: Any) -> Any:
    """FastAPI's own validation would also accept Python field names as keys."""
    return JobConfig.model_validate(body, by_name=False) if isinstance(body, dict) else body


@router.get("/overview")
async def get_overview(status: StatusDep) -> Overview:
    return build_overview(status)


@router.get("/incidents")
async def list_incidents(
    incidents: IncidentsDep, params: Annotated[IncidentQueryParams, Query()]
) -> Page[IncidentView]:
    """Newest first."""
    keys = incidents.search_keys(params.to_incident_query(), params.limit + 1, params.before)
    items = [IncidentView.from_record(record) for record in incidents.get_incidents(keys[: params.limit])]
    return Page(items=items, next=params.build_next_url("/api/incidents", keys))


@router.get("/incidents.csv", response_class=StreamingResponse)
async def export_incidents(
    incidents: IncidentsDep, params: Annotated[IncidentQueryParams, Query()]
) -> StreamingResponse:
    """Every incident that matches, with no paging."""
    query = params.to_incident_query()
    query.build_match_expression()  # raises for an invalid query, while the status can still be set
    headers = {"Content-Disposition": 'attachment; filename="incidents.csv"'}
    return StreamingResponse(stream_incidents_csv(incidents, query), headers=headers, media_type="text/csv")


@router.get("/incidents/{gateway}/{id}")
async def get_incident(incidents: IncidentsDep, gateway: str, id: str) -> IncidentDetail:
    return IncidentDetail.from_history(incidents.get_incident(gateway, id))


@router.post("/incidents/{gateway}/{id}/verdict")
async def give_verdict(incidents: IncidentsDep, gateway: str, id: str, verdict: NewVerdict) -> IncidentDetail:
    incidents.get_incident(gateway, id)  # raises the error that maps to 404
    incidents.record_verdict(gateway, id, verdict.action, verdict.label)
    return IncidentDetail.from_history(incidents.get_incident(gateway, id))


@router.get("/gateways")
async def list_gateways(status: StatusDep, params: Annotated[GatewayQueryParams, Query()]) -> Page[GatewayView]:
    """By name."""
    soc_status = status.get_status()
    matches = params.filter_gateways(soc_status.gateways)
    end = params.offset + params.limit
    next_url = build_url("/api/gateways", params.to_query_params(), offset=end) if len(matches) > end else None
    return Page(items=build_gateway_views(soc_status, matches[params.offset : end]), next=next_url)


@router.get("/jobs")
async def list_jobs(jobs: JobsDep, params: Annotated[PaginationParams, Query()]) -> Page[JobView]:
    """Newest first."""
    views = [JobView.from_progress(progress) for progress in jobs.list_jobs(params.limit + 1, params.before)]
    return Page(items=views[: params.limit], next=params.build_next_url("/api/jobs", [job.number for job in views]))


@router.post("/jobs", status_code=201)
async def start_job(jobs: JobsDep, job: Annotated[JobConfig, BeforeValidator(_validate_job_body), Body()]) -> JobDetail:
    """The body has the fields of a job file. `{}` is the default job."""
    return build_job_detail(jobs, jobs.submit_job(job))


@router.get("/jobs/{number}")
async def get_job(jobs: JobsDep, number: int) -> JobDetail:
    return build_job_detail(jobs, number)


@router.post("/jobs/{number}/cancel")
async def cancel_job(jobs: JobsDep, number: int) -> JobDetail:
    jobs.cancel_job(number)
    return build_job_detail(jobs, number)


@router.get("/models")
async def list_models(status: StatusDep, params: Annotated[PaginationParams, Query()]) -> Page[ModelView]:
    """Newest first."""
    views = build_model_views(status.get_status(), params.limit + 1, params.before)
    next_url = params.build_next_url("/api/models", [model.version for model in views])
    return Page(items=views[: params.limit], next=next_url)


@router.post("/models/{version}/rollback")
async def restore_model(models: ModelsDep, status: StatusDep, version: int) -> ModelView:
    """Releases that version's model again, under a new version."""
    record = models.roll_back_model(version)
    return ModelView.from_record(record, status.get_status())


@router.get("/openapi.json", include_in_schema=False)
async def get_openapi_schema(request: Request) -> dict[str, Any]:
    return build_public_schema(request.app.openapi())
