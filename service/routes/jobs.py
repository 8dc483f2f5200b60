"""Jobs: submit, wait, cancel."""

from http import HTTPStatus
from typing import Annotated

import anyio.to_thread
from fastapi import APIRouter, Query, Request, Response

from meshplan.schemas.errors import InputError
from meshplan.schemas.job import Job
from meshplan.service.bodies import documented_body, read_body
from meshplan.service.intake import Submission, read_submission
from meshplan.service.problems import ProblemError
from meshplan.service.routes.context import Parts, Project, Service
from meshplan.service.routes.graphs import unknown_graph

MAX_WAIT_S = 60.0

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.post(
    "/jobs",
    status_code=HTTPStatus.ACCEPTED,
    response_description="A job that is queued or running.",
    responses={200: {"model": Job, "description": "A job that has ended, from the cache."}},
    openapi_extra=documented_body("JobRequest"),
)
async def submit_job(
    request: Request, response: Response, service: Service, project: Project
) -> Job:
    """Asks for a plan. Equal requests share one job."""
    submission = await read_body(request, read_submission, service.settings.max_body_bytes)
    job = await anyio.to_thread.run_sync(_submit, service, project, submission)
    response.status_code = HTTPStatus.OK if job.ended else HTTPStatus.ACCEPTED
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("/jobs/{id}")
async def get_job(
    id: str,
    service: Service,
    project: Project,
    wait: Annotated[
        float, Query(ge=0, description="Seconds to wait for the end; more than 60 counts as 60.")
    ] = 0.0,
) -> Job:
    """The job, as soon as it has ended or the wait is over."""
    return _found(id, await service.waiting.job(project, id, min(wait, MAX_WAIT_S)))


@router.delete("/jobs/{id}")
def cancel_job(id: str, service: Service, project: Project) -> Job:
    """Cancels the job for all who share it. A job that has ended stays as it is."""
    return _found(id, service.jobs.cancel(project, id))


def _submit(service: Parts, project: str, submission: Submission) -> Job:
    request, limit_s = submission.request, service.settings.max_time_limit_s
    if request.time_limit_s > limit_s:
        raise InputError(f"This service solves for at most {limit_s:g} s. Lower the time limit.")
    if not service.store.has_graph(project, request.graph_hash):
        if submission.graph is None:
            raise unknown_graph(request.graph_hash)
        service.store.add_graph(project, submission.graph)
    return service.jobs.submit(project, request, submission.priority)


def _found(job_id: str, job: Job | None) -> Job:
    if job is None:
        raise ProblemError("not-found", f"No job has the id {job_id}. Submit the request again.")
    return job
