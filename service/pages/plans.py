"""The pages of plans: their list, a report with its launch, and two side by side."""

from functools import partial
from typing import Annotated

from anyio.to_thread import run_sync
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse

from meshplan.schemas.errors import InputError
from meshplan.service.api.routes.captures import get_capture
from meshplan.service.api.routes.plans import stored_content
from meshplan.service.api.state import AppState, Cursor, Project, Service
from meshplan.service.db.questions import Question
from meshplan.service.jobs.reports import Naming, Written, write_report
from meshplan.service.pages.listings import (
    ORDERS,
    Name,
    PlanEntry,
    job_of_plan,
    listed_plans,
    stored_plan,
)
from meshplan.service.pages.views import attachment, file_stem, page
from meshplan.service.problems import unknown_plan

QuestionId = Annotated[
    str, Query(description="A question of the pages, whose model the launch is then for.")
]
CaptureId = Annotated[
    str, Query(description="A capture, whose model the launch is then for, among those of a shape.")
]

router = APIRouter(tags=["plans"])


@router.get("/ui/plans", include_in_schema=False)
def plans_page(
    request: Request,
    service: Service,
    project: Project,
    find: Annotated[str, Query(max_length=200)] = "",
    order: str = "newest",
    cursor: Cursor = None,
) -> Response:
    order = order if order in ORDERS else "newest"
    models, next_cursor = listed_plans(service, project, find, order, cursor)
    shown = {"find": find, "order": order, "orders": ORDERS}
    return page(request, "plans.html", models=models, next_cursor=next_cursor, **shown)


@router.get("/ui/compare", include_in_schema=False)
async def comparison_page(
    request: Request,
    service: Service,
    project: Project,
    plan: Annotated[tuple[str, ...], Query()] = (),
) -> Response:
    if len(plan) != 2:
        raise InputError(f"A comparison takes two plans, not {len(plan)}. Go back, and tick two.")
    entries = [await _entry(service, project, plan_id) for plan_id in plan]
    headlines = [(await written(service, project, plan_id)).report.headline for plan_id in plan]
    return page(request, "compare.html", entries=entries, headlines=headlines)


@router.get("/v1/plans/{id}/report", response_class=HTMLResponse)
async def get_report(
    id: str,
    request: Request,
    service: Service,
    project: Project,
    question: QuestionId = "",
    capture: CaptureId = "",
) -> Response:
    """The plan as one HTML page."""
    asked = await run_sync(service.questions.get, project, question) if question else None
    found, entry = (
        await written(service, project, id, asked, capture),
        await _entry(service, project, id, asked),
    )
    job_id = await run_sync(job_of_plan, service, project, entry)
    return page(
        request,
        "plan.html",
        report=found.report,
        entry=entry,
        job_id=job_id,
        question=asked or await run_sync(service.questions.naming, project, job_id or id),
        plan_file=_plan_file(entry),
        graph_file=f"{file_stem(str(entry.name))}.graph.json",
    )


@router.get("/v1/plans/{id}/launch", response_class=Response)
async def get_launch(
    id: str, service: Service, project: Project, question: QuestionId = "", capture: CaptureId = ""
) -> Response:
    """The file that `meshplan export` writes. The report has the lines that go with it."""
    asked = await run_sync(service.questions.get, project, question) if question else None
    launch = (await written(service, project, id, asked, capture)).launch
    if isinstance(launch, str):
        raise InputError(launch)
    return attachment(launch.text.encode(), launch.file_name, launch.media_type)


async def written(
    service: AppState,
    project: str,
    plan_id: str,
    question: Question | None = None,
    capture_id: str = "",
) -> Written:
    """A plan's report and launch. A large plan takes seconds to read, so another process does."""
    content = await stored_content(service, project, plan_id)
    entry = await _entry(service, project, plan_id, question)
    naming = Naming(str(entry.name), _plan_file(entry))
    if question and (capture := question.course.capture):
        naming = Naming(*naming[:2], capture.model_dump_json(), f"?question={question.id}")
    elif capture_id and (job := await get_capture(capture_id, service, project)).capture:
        naming = Naming(*naming[:2], job.capture.model_dump_json(), f"?capture={job.id}")
    write = partial(service.bodies.read_stored, project, partial(write_report, naming), content)
    return await service.reports.get((project, plan_id, naming), write)


async def _entry(
    service: AppState, project: str, plan_id: str, question: Question | None = None
) -> PlanEntry:
    """The stored plan; under the name of the question's model, if that had one."""
    if (entry := await run_sync(stored_plan, service, project, plan_id)) is None:
        raise unknown_plan(plan_id)
    if question and question.course.capture:
        return entry._replace(name=Name(Name.of(question.asked.title, "").model, entry.name.shape))
    return entry


def _plan_file(entry: PlanEntry) -> str:
    summary = entry.summary
    stem = file_stem(entry.name.model, summary.request.devices.name, (summary.plan_id or "")[:6])
    return f"{stem}.plan.json"
