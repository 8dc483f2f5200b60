"""The pages for people: ask for a plan, watch its job, and browse what is stored."""

import contextlib
from collections.abc import Iterable
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import urlencode

import anyio.to_thread
from fastapi import APIRouter, BackgroundTasks, Query, Request, Response
from fastapi.responses import RedirectResponse

from meshplan.report.frontier import frontier_csv
from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.job import Job
from meshplan.schemas.studies import DEFAULT_SOLVES, MOST_SOLVES, Frontier
from meshplan.schemas.summary import Summary
from meshplan.service.api.routes.jobs import MAX_WAIT_S, found_job
from meshplan.service.api.routes.plans import get_report
from meshplan.service.api.state import Cursor, Project, Service
from meshplan.service.db.connections import FAILURES
from meshplan.service.db.store import PlanFilter
from meshplan.service.jobs.intake import Submission, read_frontier_turn, read_submission
from meshplan.service.jobs.lifecycle import document
from meshplan.service.limits import Limits
from meshplan.service.pages import forms
from meshplan.service.pages.views import convergence, page
from meshplan.simulator.cost.presets import presets
from meshplan.solver.studies.frontier import FrontierStudy
from meshplan.solver.studies.remedies import RemedyStudy

RECENT_ROWS, PAGE_ROWS = 6, 40

router = APIRouter(include_in_schema=False)


@router.get("/")
def home_page(request: Request, service: Service, project: Project) -> Response:
    """The form, which the query can fill in, and the latest jobs and plans."""
    jobs = service.jobs.page(project, None, RECENT_ROWS, None)
    plans = service.store.list_plans(project, PlanFilter(), RECENT_ROWS, None)
    titles = _titles(service, project, [*jobs.jobs, *plans.plans])
    form: dict[str, Any] = {"given": dict(request.query_params), "presets": presets()}
    return page(request, "home.html", **form, jobs=jobs, plans=plans, titles=titles)


@router.get("/ui/jobs")
def jobs_page(
    request: Request, service: Service, project: Project, cursor: Cursor = None
) -> Response:
    jobs = service.jobs.page(project, None, PAGE_ROWS, cursor)
    return page(request, "list.html", jobs=jobs, titles=_titles(service, project, jobs.jobs))


@router.get("/ui/plans")
def plans_page(
    request: Request, service: Service, project: Project, cursor: Cursor = None
) -> Response:
    plans = service.store.list_plans(project, PlanFilter(), PAGE_ROWS, cursor)
    return page(request, "list.html", plans=plans, titles=_titles(service, project, plans.plans))


@router.post("/ui/jobs")
async def submit_form(request: Request, service: Service, project: Project) -> Response:
    async with service.bodies.form(request, project) as form:
        given = {name: forms.text(form, name) for name in form}
        try:
            # After a mistake in another field, the graph need not be uploaded again.
            given["graph_hash"] = await forms.store_graph(form, service, project)
            body = await forms.job_body(form, given["graph_hash"], service, project)
            is_frontier = forms.text(form, "do") == "frontier"
            read = _first_of_frontier if is_frontier else read_submission
            asked = await anyio.to_thread.run_sync(read, body, service.settings)
            job, is_new = await anyio.to_thread.run_sync(service.jobs.submit, project, asked)
        except InputError as error:
            status = HTTPStatus.UNPROCESSABLE_ENTITY
            return page(request, "home.html", status, given=given, presets=presets(), error=error)
    service.metrics.count_submission(job.finished_at_s is not None, is_new)
    address = f"/ui/frontier?job={job.id}" if is_frontier else f"/ui/jobs/{job.id}"
    return RedirectResponse(address, HTTPStatus.SEE_OTHER)


@router.get("/ui/jobs/{id}")
def job_page(
    id: str, request: Request, service: Service, project: Project, afterwards: BackgroundTasks
) -> Response:
    job = found_job(id, service.jobs.get(project, id))
    if job.plan_id:
        afterwards.add_task(_prepare_report, job.plan_id, service, project)
    titles = _titles(service, project, [job])
    return page(request, "job.html", job=job, chart=convergence(job), titles=titles)


@router.get("/ui/jobs/{id}/what-fits")
async def remedies_page(
    id: str,
    request: Request,
    service: Service,
    project: Project,
    check: Annotated[tuple[str, ...], Query(max_length=MOST_SOLVES)] = (),
) -> Response:
    """What would fit. Each load waits for the last check, and starts the next."""
    job = document(found_job(id, await service.waiting.job(project, id, 0)))
    if job.summary is None or job.plan_id:
        return RedirectResponse(f"/ui/jobs/{job.id}", HTTPStatus.SEE_OTHER)
    if check:
        await service.waiting.job(project, check[-1], MAX_WAIT_S)
    most_checks = min(MOST_SOLVES, service.settings.max_search_solves)
    make = partial(RemedyStudy, refused=job.request, most_checks=most_checks)
    study = await service.studies.from_graph(project, job.request.graph_hash, job.id, make)
    attempts = await service.studies.advance(project, study, check)
    checks = [attempt.job_id for attempt in attempts if attempt.job_id]
    return page(
        request,
        "remedies.html",
        job=job,
        remedies=await anyio.to_thread.run_sync(study.result, attempts),
        checks=checks,
        ended=not any(attempt.is_open for attempt in attempts),
        address=f"/ui/jobs/{job.id}/what-fits?" + urlencode({"check": checks}, doseq=True),
        titles=await anyio.to_thread.run_sync(_titles, service, project, [job]),
    )


@router.post("/ui/jobs/{id}/cancel")
def cancel_form(id: str, service: Service, project: Project) -> Response:
    job = found_job(id, service.jobs.cancel(project, id))
    return RedirectResponse(f"/ui/jobs/{job.id}", HTTPStatus.SEE_OTHER)


@router.get("/ui/frontier")
async def frontier_page(
    request: Request,
    service: Service,
    project: Project,
    job: Annotated[list[str], Query(max_length=MOST_SOLVES)],
    csv: bool = False,
) -> Response:
    """A frontier. Each load starts the next solve; another site lacks the job's id for that."""
    first = document(found_job(job[0], await service.waiting.job(project, job[0], 0)))
    study = FrontierStudy(first.request, DEFAULT_SOLVES)
    found = study.result(await service.studies.advance(project, study, job))
    if csv:
        headers = {"Content-Disposition": 'attachment; filename="frontier.csv"'}
        return Response(frontier_csv(found), headers=headers, media_type="text/csv")
    address = "/ui/frontier?" + urlencode({"job": found.jobs}, doseq=True)
    titles = await anyio.to_thread.run_sync(_titles, service, project, [found])
    return page(
        request,
        "tracing.html",
        frontier=found,
        address=address,
        solves=DEFAULT_SOLVES,
        titles=titles,
    )


async def _prepare_report(plan_id: str, service: Service, project: str) -> None:
    """Writes a report ahead, so that its link opens at once. Following that tells of any fault."""
    with contextlib.suppress(MeshplanError, *FAILURES):
        await get_report(plan_id, service, project)


def _titles(
    service: Service, project: str, shown: Iterable[Job | Summary | Frontier]
) -> dict[str, str]:
    return service.store.titles(project, (each.request.graph_hash for each in shown))


def _first_of_frontier(body: bytes, limits: Limits) -> Submission:
    return read_frontier_turn(body, limits).first
