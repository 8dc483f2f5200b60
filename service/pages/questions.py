"""The page of a question: a search, the longest sequence, a frontier, or what else would fit."""

from http import HTTPStatus
from typing import Any

from anyio.to_thread import run_sync
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from meshplan.report.frontier import frontier_csv
from meshplan.schemas.studies import DEFAULT_SOLVES
from meshplan.service.api.routes.jobs import found_job
from meshplan.service.api.state import AppState, Project, Service
from meshplan.service.db.questions import Asked, Course, Question
from meshplan.service.jobs.lifecycle import document
from meshplan.service.jobs.liveness import count_workers
from meshplan.service.pages.answering import answering, found_question
from meshplan.service.pages.listings import Name, name_of
from meshplan.service.pages.plans import written
from meshplan.service.pages.views import attachment, file_stem, page
from meshplan.service.problems import ProblemError

router = APIRouter(include_in_schema=False)


@router.get("/ui/questions/{id}")
async def question_page(id: str, request: Request, service: Service, project: Project) -> Response:
    question = found_question(await run_sync(service.questions.get, project, id))
    course, report = question.course, None
    if course.state == "open":
        answering(request).pursue(project, id)
    best = course.search and course.search.best
    if course.state == "done" and best and best.summary and best.summary.plan_id:
        report = (await written(service, project, best.summary.plan_id, question)).report
    parts = await run_sync(_jobs_of, service, project, question)
    known = {"question": question, "report": report, "solves": DEFAULT_SOLVES}
    return page(request, f"questions/{question.asked.kind}.html", **known, **parts)


@router.get("/ui/questions/{id}/csv")
def frontier_sheet(id: str, service: Service, project: Project) -> Response:
    question = found_question(service.questions.get(project, id))
    if question.course.frontier is None:
        raise ProblemError("not-found", "This question has no frontier. Trace one first.")
    name = f"{file_stem(question.asked.title, question.asked.devices)}-frontier.csv"
    return attachment(frontier_csv(question.course.frontier), name, "text/csv")


@router.post("/ui/questions/{id}/stop")
def stop_question(id: str, request: Request, project: Project) -> Response:
    answering(request).stop(project, id)
    return RedirectResponse(f"/ui/questions/{id}", HTTPStatus.SEE_OTHER)


@router.post("/ui/jobs/{id}/what-fits")
def ask_what_fits(id: str, service: Service, project: Project) -> Response:
    job = found_job(id, service.jobs.get(project, id))
    if job.summary is None or job.plan_id:
        return RedirectResponse(f"/ui/jobs/{job.id}", HTTPStatus.SEE_OTHER)
    graph_hash, devices = job.request.graph_hash, job.request.devices
    asked = Asked(
        kind="what-fits",
        title=str(name_of(service, project, graph_hash)),
        devices=devices.name or f"{devices.count} devices",
        refused_job=job.id,
    )
    question_id = service.questions.ask(project, asked, Course(graph_hash=graph_hash))
    return RedirectResponse(f"/ui/questions/{question_id}", HTTPStatus.SEE_OTHER)


def _jobs_of(service: AppState, project: str, question: Question) -> dict[str, Any]:
    rows = service.jobs.with_ids([(project, job_id) for job_id in question.course.jobs])
    hashes, refused = {row.graph_hash for row in rows.values()}, question.asked.refused_job
    titles = service.store.titles(project, hashes)
    return {
        "shapes": {each: Name.of(titles.get(each), each).shape for each in hashes},
        "checks": [
            document(row) for row in sorted(rows.values(), key=lambda row: row.created_at_s)
        ],
        "refused": refused and service.jobs.get(project, refused),
        "has_workers": question.course.state != "open" or count_workers(service.engine) > 0,
    }
