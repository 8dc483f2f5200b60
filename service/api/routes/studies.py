"""Series of solves: the search over set-ups, and the frontier. Each call takes one turn."""

from http import HTTPStatus

from anyio.to_thread import run_sync
from fastapi import APIRouter, Request, Response

from meshplan.schemas.studies import Frontier, SetupSearch
from meshplan.service.api.bodies import documented_body
from meshplan.service.api.state import Project, Service
from meshplan.service.jobs.intake import read_frontier_turn, read_setup_turn
from meshplan.solver.studies.frontier import FrontierStudy

router = APIRouter(prefix="/v1", tags=["searches"])


@router.post(
    "/setups",
    status_code=HTTPStatus.ACCEPTED,
    response_description="Some set-ups are being solved. Ask again, naming their jobs.",
    responses={200: {"model": SetupSearch, "description": "The search has ended."}},
    openapi_extra=documented_body("SetupRequest"),
)
async def search_setups(
    request: Request, response: Response, service: Service, project: Project
) -> SetupSearch:
    """Tries set-ups for a global batch. Each solve, of a step or a stage, is an ordinary job."""
    asked, jobs, graph = await service.bodies.read(request, project, read_setup_turn)
    if graph:
        await run_sync(service.store.add_graph, project, graph)
    search = await service.studies.search(project, asked, jobs)
    if search.ended:
        response.status_code = HTTPStatus.OK
    return search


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
    first, solves, jobs = await service.bodies.read(request, project, read_frontier_turn)
    if first.graph:
        await run_sync(service.store.add_graph, project, first.graph)
    study = FrontierStudy(first.request, solves)
    frontier = study.result(await service.studies.advance(project, study, jobs, first.priority))
    if frontier.ended:
        response.status_code = HTTPStatus.OK
    return frontier
