"""Captures: a Hugging Face configuration becomes a stored graph."""

from http import HTTPStatus

from anyio.to_thread import run_sync
from fastapi import APIRouter, Request, Response

from meshplan.schemas.capture import CaptureJob
from meshplan.service.api.bodies import documented_body
from meshplan.service.api.routes.jobs import MAX_WAIT_S, Wait, found_job
from meshplan.service.api.state import Project, Service
from meshplan.service.jobs.captures import capture_document
from meshplan.service.jobs.configs import read_capture

router = APIRouter(prefix="/v1", tags=["captures"])


@router.post(
    "/captures",
    status_code=HTTPStatus.ACCEPTED,
    response_description="A capture that is queued or running.",
    responses={200: {"model": CaptureJob, "description": "One that has ended, from the cache."}},
    openapi_extra=documented_body("CaptureRequest"),
)
async def submit_capture(
    request: Request, response: Response, service: Service, project: Project
) -> CaptureJob:
    """Asks for the graph of a Hugging Face config.json. Equal requests share one capture."""
    asked = await service.bodies.read(request, project, read_capture)
    job = capture_document(await run_sync(service.captures.submit, project, asked))
    response.headers["Location"] = f"/v1/captures/{job.id}"
    if job.ended:
        response.status_code = HTTPStatus.OK
    return job


@router.get("/captures/{id}")
async def get_capture(id: str, service: Service, project: Project, wait: Wait = 0.0) -> CaptureJob:
    """The capture, as soon as it has ended or the wait is over."""
    row = await service.waiting_for_captures.job(project, id, min(wait, MAX_WAIT_S))
    return capture_document(found_job(id, row))


@router.delete("/captures/{id}")
def cancel_capture(id: str, service: Service, project: Project) -> CaptureJob:
    """Cancels the capture for all who share it. One that has ended stays as it is."""
    return capture_document(found_job(id, service.captures.jobs.end_early(project, id)))
