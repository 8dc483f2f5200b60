"""Step time against memory."""

from http import HTTPStatus

import anyio.to_thread
from fastapi import APIRouter, Request, Response

from meshplan.schemas.studies import Frontier
from meshplan.service.api.bodies import documented_body
from meshplan.service.api.context import Project, Service
from meshplan.service.api.frontiers import advance
from meshplan.service.jobs.intake import read_frontier_turn

router = APIRouter(prefix="/v1", tags=["searches"])


@router.post(
    "/frontier",
    status_code=HTTPStatus.ACCEPTED,
    response_description="The last of `jobs` is under way. Wait for it, and ask again with `jobs`.",
    responses={200: {"model": Frontier, "description": "The frontier has ended."}},
    openapi_extra=documented_body("FrontierRequest"),
)
async def trace_frontier(
    request: Request, response: Response, service: Service, project: Project
) -> Frontier:
    """Solves for budgets from the least to where more stops helping, each as an ordinary job."""
    turn = await service.bodies.read(request, project, read_frontier_turn)
    if turn.first.graph is not None:
        await anyio.to_thread.run_sync(service.store.add_graph, project, turn.first.graph)
    found = await anyio.to_thread.run_sync(advance, service.jobs, project, *turn)
    if found.ended:
        response.status_code = HTTPStatus.OK
    return found
