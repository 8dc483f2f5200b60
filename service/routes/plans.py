"""Plans, by id and by graph."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from meshplan.schemas.errors import InputError
from meshplan.schemas.job import PlanList
from meshplan.schemas.plan import Plan
from meshplan.service.bodies import stored_response
from meshplan.service.problems import ProblemError
from meshplan.service.routes.context import Project, Service
from meshplan.service.routes.graphs import unknown_graph
from meshplan.simulator.presets import preset_devices
from meshplan.simulator.resolve import resolve_budget

router = APIRouter(prefix="/v1", tags=["plans"])


@router.get("/graphs/{hash}/plans")
def list_plans(
    hash: str,
    service: Service,
    project: Project,
    devices: Annotated[str | None, Query(description="A preset, or the devices' name.")] = None,
    memory: Annotated[str | None, Query(description="Only plans whose peak fits this.")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`.")] = None,
) -> PlanList:
    """The summaries of a graph's stored plans, newest first."""
    if not service.store.has_graph(project, hash):
        raise unknown_graph(hash)
    return service.store.list_plans(
        project,
        hash,
        devices=None if devices is None else _devices_name(devices),
        max_peak_bytes=None if memory is None else resolve_budget(memory),
        limit=limit,
        cursor=cursor,
    )


@router.get("/plans/{id}", response_model=Plan)
def get_plan(id: str, request: Request, service: Service, project: Project) -> Response:
    """The plan. An id always names the same plan."""
    content = service.store.plan(project, id)
    if content is None:
        raise ProblemError("not-found", f"No plan has the id {id}. Use a job's `plan_id`.")
    return stored_response(request, content)


def _devices_name(text: str) -> str:
    try:
        return preset_devices(text).name
    except InputError:
        return text
