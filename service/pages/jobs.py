"""The pages of jobs: their list, and each one as it runs."""

import contextlib
from http import HTTPStatus

from fastapi import APIRouter, BackgroundTasks, Request, Response
from fastapi.responses import RedirectResponse

from meshplan.schemas.errors import MeshplanError
from meshplan.service.api.routes.jobs import found_job
from meshplan.service.api.state import AppState, Cursor, Project, Service
from meshplan.service.db.connections import FAILURES
from meshplan.service.jobs.liveness import count_workers
from meshplan.service.pages.listings import listed_jobs, name_of
from meshplan.service.pages.plans import written
from meshplan.service.pages.views import convergence, page

PAGE_ROWS = 40

router = APIRouter(include_in_schema=False)


@router.get("/ui/jobs")
def jobs_page(
    request: Request, service: Service, project: Project, cursor: Cursor = None
) -> Response:
    entries, next_cursor = listed_jobs(service, project, PAGE_ROWS, cursor)
    return page(request, "jobs.html", entries=entries, next_cursor=next_cursor)


@router.get("/ui/jobs/{id}")
def job_page(
    id: str, request: Request, service: Service, project: Project, afterwards: BackgroundTasks
) -> Response:
    job = found_job(id, service.jobs.get(project, id))
    if job.plan_id:
        afterwards.add_task(_prepare_report, service, project, job.plan_id)
    return page(
        request,
        "job.html",
        job=job,
        name=name_of(service, project, job.request.graph_hash),
        chart=convergence(job),
        question=service.questions.naming(project, job.id),
        has_workers=job.state != "queued" or count_workers(service.engine) > 0,
    )


@router.post("/ui/jobs/{id}/cancel")
def cancel_form(id: str, service: Service, project: Project) -> Response:
    job = found_job(id, service.jobs.cancel(project, id))
    return RedirectResponse(f"/ui/jobs/{job.id}", HTTPStatus.SEE_OTHER)


async def _prepare_report(service: AppState, project: str, plan_id: str) -> None:
    """Writes a report ahead, so that its link opens at once. Following that tells of any fault."""
    with contextlib.suppress(MeshplanError, *FAILURES):
        await written(service, project, plan_id)
