"""Plans, by id and by graph."""

import contextlib
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from meshplan.schemas.errors import InputError
from meshplan.schemas.job import PlanList
from meshplan.schemas.plan import Plan
from meshplan.service.api.bodies import stored_response
from meshplan.service.api.state import (
    AppState,
    Cursor,
    PageSize,
    Project,
    Service,
    project_of,
    state_of,
)
from meshplan.service.db.store import PlanFilter
from meshplan.service.problems import unknown_graph, unknown_plan
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.resolve import resolve_budget

router = APIRouter(prefix="/v1", tags=["plans"])

DevicesFilter = Annotated[str | None, Query(description="A preset, or the devices' name.")]
MemoryFilter = Annotated[str | None, Query(description="Only plans whose peak fits this.")]


@router.get("/graphs/{hash}/plans")
def list_plans(
    hash: str,
    service: Service,
    project: Project,
    devices: DevicesFilter = None,
    memory: MemoryFilter = None,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> PlanList:
    """The summaries of a graph's stored plans, newest first."""
    if not service.store.has_graph(project, hash):
        raise unknown_graph(hash)
    return service.store.list_plans(project, _filter(hash, devices, memory), limit, cursor)


@router.get("/plans")
def list_all_plans(
    service: Service,
    project: Project,
    devices: DevicesFilter = None,
    memory: MemoryFilter = None,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> PlanList:
    """The summaries of the project's stored plans, newest first."""
    return service.store.list_plans(project, _filter(None, devices, memory), limit, cursor)


@router.get("/plans/{id}", response_model=Plan)
async def get_plan(id: str, request: Request) -> Response:
    """The plan. An id always names the same plan."""
    content = await stored_content(state_of(request), project_of(request), id)
    return await stored_response(request, content)


async def stored_content(service: AppState, project: str, plan_id: str) -> bytes:
    content = await service.shared_read(service.store.plan, project, plan_id)
    if content is None:
        raise unknown_plan(plan_id)
    return content


def _filter(graph_hash: str | None, devices: str | None, memory: str | None) -> PlanFilter:
    if devices is not None:
        with contextlib.suppress(InputError):
            devices = preset_devices(devices).name
    return PlanFilter(graph_hash, devices, None if memory is None else resolve_budget(memory))
