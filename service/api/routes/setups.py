"""The search over set-ups."""

from http import HTTPStatus

from fastapi import APIRouter, Request, Response

from meshplan.schemas.studies import SetupSearch
from meshplan.service.api.bodies import documented_body
from meshplan.service.api.context import Project, Service
from meshplan.service.jobs.intake import read_turn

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
    """Tries meshes and batches per pass for a global batch, each as an ordinary job."""
    turn = await service.bodies.read(request, project, read_turn)
    search = await service.setups.advance(project, turn)
    if search.ended:
        response.status_code = HTTPStatus.OK
    return search
