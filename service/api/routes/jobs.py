"""Jobs: submit, list, wait, cancel."""

from http import HTTPStatus
from typing import Annotated, TypeVar

import anyio.to_thread
from fastapi import APIRouter, Query, Request, Response

from meshplan.schemas.job import Job, JobList, JobState
from meshplan.service import logs
from meshplan.service.api.bodies import documented_body
from meshplan.service.api.state import (
    AppState,
    Cursor,
    PageSize,
    Project,
    Service,
    project_of,
    state_of,
)
from meshplan.service.db.cache import JobRow
from meshplan.service.jobs.intake import Submission, read_submission
from meshplan.service.jobs.lifecycle import job_json
from meshplan.service.problems import ProblemError

T = TypeVar("T")

MAX_WAIT_S = 60.0
Wait = Annotated[
    float, Query(ge=0, description="Seconds to wait for the end; more than 60 counts as 60.")
]

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.post(
    "/jobs",
    status_code=HTTPStatus.ACCEPTED,
    response_model=Job,
    response_description="A job that is queued or running.",
    responses={200: {"model": Job, "description": "A job that has ended, from the cache."}},
    openapi_extra=documented_body("JobRequest"),
)
async def submit_job(request: Request) -> Response:
    """Asks for a plan. Equal requests share one job."""
    # The busiest routes do without FastAPI's dependencies and its check of the reply.
    service, project = state_of(request), project_of(request)
    asked = await service.bodies.read(request, project, read_submission)
    earlier = await service.jobs_by_key.get((project, asked.key))
    job, is_new = service.jobs.ready_answer(earlier or [], asked), False
    if job is None:
        job, is_new = await _submit_once(service, project, asked)
    logs.note(job_id=job.id)
    has_ended = job.finished_at_s is not None
    service.metrics.count_submission(has_ended, is_new)
    return Response(
        job_json(job),
        HTTPStatus.OK if has_ended else HTTPStatus.ACCEPTED,
        {"Location": f"/v1/jobs/{job.id}"},
        media_type="application/json",
    )


@router.get("/jobs")
def list_jobs(
    service: Service,
    project: Project,
    state: Annotated[JobState | None, Query(description="Only jobs in this state.")] = None,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> JobList:
    """The project's jobs, newest first."""
    return service.jobs.page(project, state, limit, cursor)


@router.get("/jobs/{id}", response_model=Job)
async def get_job(id: str, request: Request, wait: Wait = 0.0) -> Response:
    """The job, as soon as it has ended or the wait is over."""
    row = await state_of(request).waiting.job(project_of(request), id, min(wait, MAX_WAIT_S))
    return Response(job_json(found_job(id, row)), media_type="application/json")


@router.delete("/jobs/{id}")
def cancel_job(id: str, service: Service, project: Project) -> Job:
    """Cancels the job for all who share it. A job that has ended stays as it is."""
    return found_job(id, service.jobs.cancel(project, id))


async def _submit_once(service: AppState, project: str, asked: Submission) -> tuple[JobRow, bool]:
    """Submits once for all equal requests under way. The job is new for only one of them."""
    is_new = False

    def submit() -> JobRow:
        nonlocal is_new
        if asked.graph is not None:
            service.store.add_graph(project, asked.graph)
        job, is_new = service.jobs.submit(project, asked)
        return job

    name = (project, asked.key, asked.request.time_limit_s, asked.priority, asked.graph is None)
    job = await service.submissions.run(name, lambda: anyio.to_thread.run_sync(submit))
    return job, is_new


def found_job(job_id: str, job: T | None) -> T:
    if job is None:
        raise ProblemError("not-found", f"No job has the id {job_id}. Submit the request again.")
    logs.note(job_id=job_id)
    return job
