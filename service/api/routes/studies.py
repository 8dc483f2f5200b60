"""Series of solves: set-ups, the longest sequence and the frontier. Each call takes one turn."""

from http import HTTPStatus

from anyio.to_thread import run_sync
from fastapi import APIRouter, Request, Response

from meshplan.schemas.studies import Frontier, LongestSearch, SetupSearch
from meshplan.service.api.bodies import documented_body
from meshplan.service.api.longest import longest_turn
from meshplan.service.api.state import Project, Service
from meshplan.service.jobs.configs import read_longest_turn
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
    "/longest",
    status_code=HTTPStatus.ACCEPTED,
    response_description="Its capture or some set-ups are under way. Ask again with `jobs`.",
    responses={200: {"model": LongestSearch, "description": "The search has ended."}},
    openapi_extra=documented_body("LongestRequest"),
)
async def seek_longest(
    request: Request, response: Response, service: Service, project: Project
) -> LongestSearch:
    """Captures a Hugging Face config.json at several lengths, to find the longest that fits."""
    turn = await service.bodies.read(request, project, read_longest_turn)
    found = await longest_turn(service, project, turn)
    if found.ended:
        response.status_code = HTTPStatus.OK
    return found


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
