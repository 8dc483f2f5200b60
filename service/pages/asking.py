"""The home page, and what becomes of its form: one job, or a question that takes several."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

from anyio.to_thread import run_sync
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from meshplan.adapters.models import bundled
from meshplan.schemas.capture import CaptureRequest
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.request import ANY_GRAPH
from meshplan.service.api.routes.jobs import found_job
from meshplan.service.api.state import AppState, Project, Service
from meshplan.service.db.questions import Asked, Course
from meshplan.service.jobs.captures import MISSING_EXTRA
from meshplan.service.jobs.configs import checked, stated_length
from meshplan.service.jobs.intake import (
    GraphReader,
    read_frontier_turn,
    read_setup_turn,
    read_submission,
)
from meshplan.service.jobs.packaged import (
    PACKAGED,
    USUAL_RANK,
    Packaged,
    bundled_request,
    packaged_for,
    ready_variants,
)
from meshplan.service.limits import Limits
from meshplan.service.pages import forms
from meshplan.service.pages.answering import answering, for_runtime, found_question, with_graph
from meshplan.service.pages.forms import Form
from meshplan.service.pages.listings import Name, listed_jobs, name_of
from meshplan.service.pages.views import page
from meshplan.service.problems import ProblemError, unknown_graph
from meshplan.simulator.cost.presets import presets
from meshplan.simulator.cost.runtimes import runtimes
from meshplan.solver.studies.setups import resolve_search

RECENT_ROWS = 6

router = APIRouter(include_in_schema=False)


class Checked(NamedTuple):
    """A form whose every field is sound."""

    kind: str
    body: dict[str, Any]
    devices: str
    capture: CaptureRequest | None
    packaged: Packaged | None


@router.get("/")
def home_page(
    request: Request, service: Service, project: Project, job: str = "", question: str = ""
) -> Response:
    """The form, filled in from a job or a question, and then from the query."""
    form = Form()
    if job:
        form = Form.of_request(found_job(job, service.jobs.get(project, job)).request)
    elif question:
        form = Form(**found_question(service.questions.get(project, question)).asked.form)
    return _home(request, service, project, form.with_texts(dict(request.query_params)))


@router.post("/ui/jobs")
async def submit_form(request: Request, service: Service, project: Project) -> Response:
    async with service.bodies.form(request, project) as sent:
        form = forms.typed(sent)
        try:
            # The files come first, so that a mistake in another field loses none of them.
            form = form.with_texts(await forms.texts_of_files(sent, service.settings))
            if form.source == "graph" and (upload := forms.file(sent, "graph")):
                reader = GraphReader((form.dims,), upload.filename or "")
                graph = await service.bodies.read_stream(forms.pieces(upload), project, reader)
                await run_sync(service.store.add_graph, project, graph)
                form = form.with_texts({"graph_hash": graph.hash, "dims": ""})
            address = await _ask(request, service, project, form, forms.text(sent, "do"))
        except (InputError, ProblemError) as error:
            status = error.problem.status if isinstance(error, ProblemError) else 422
            return await run_sync(_home, request, service, project, form, status, str(error))
    return RedirectResponse(address, HTTPStatus.SEE_OTHER)


def _home(
    request: Request,
    service: AppState,
    project: str,
    form: Form,
    status: int = 200,
    error: str = "",
) -> Response:
    models = (*(each.model for each in PACKAGED), *bundled())
    return page(
        request,
        "home.html",
        status,
        form=form,
        problem=error,
        models={model: ready_variants(model) for model in models},
        can_capture=service.captures.are_possible(),
        stored=form.graph_hash and name_of(service, project, form.graph_hash),
        presets=presets(),
        runtimes=runtimes(),
        tunings=[(name, words) for name, (words, _) in forms.TUNINGS.items()],
        choices=CaptureRequest.model_json_schema()["properties"],
        entries=listed_jobs(service, project, RECENT_ROWS, None)[0],
    )


async def _ask(request: Request, service: AppState, project: str, form: Form, do: str) -> str:
    """Starts on the form, and gives the address at which to watch."""
    reader = _FormReader(is_frontier=do == "frontier")
    kind, body, devices, capture, packaged = await service.bodies.read_stream(
        _once(form.model_dump_json().encode()), project, reader
    )
    course, graph_hash = Course(), None
    if packaged:
        found = await answering(request).store_packaged(project, packaged)
        course, graph_hash, capture = Course(capture=found.capture), found.graph.hash, None
    elif capture and kind == "longest":
        if not await run_sync(service.captures.are_possible):
            raise ProblemError("missing-extra", MISSING_EXTRA)
    elif capture:
        course = Course(capture_id=await run_sync(_submit_capture, service, project, capture, form))
    elif not await run_sync(service.store.has_graph, project, graph_hash := form.graph_hash):
        raise unknown_graph(graph_hash)
    if kind == "plan" and graph_hash:
        graph_hash = await for_runtime(service, project, graph_hash, body)
        asked = await run_sync(read_submission, with_graph(body, graph_hash), service.settings)
        job, is_new = await run_sync(service.jobs.submit, project, asked)
        service.metrics.count_submission(job.finished_at_s is not None, is_new)
        return f"/ui/jobs/{job.id}"
    if form.source == "graph":
        name = await run_sync(name_of, service, project, form.graph_hash)
    else:
        tuning = forms.TUNINGS[form.tuning][0].partition(",")[0] if form.tuning else ""
        length = f"length {form.seq}" if form.seq and kind != "longest" else ""
        shape = ", ".join(filter(None, [length, tuning]))
        name = Name(capture.name if capture else form.model, shape)
    question = Asked.model_validate(
        {"kind": kind, "title": str(name), "devices": devices, "body": body}
        | {"graph_hash": graph_hash, "capture": capture, "form": form.model_dump()}
    )
    question_id = await run_sync(service.questions.ask, project, question, course)
    answering(request).pursue(project, question_id)
    return f"/ui/questions/{question_id}"


def _submit_capture(service: AppState, project: str, capture: CaptureRequest, form: Form) -> str:
    try:
        return str(service.captures.submit(project, capture).id)
    except ProblemError as error:
        ready = ready_variants(form.model) if form.source == "bundled" else []
        if not ready or error.problem.status != HTTPStatus.NOT_IMPLEMENTED:
            raise
        known = f"{form.model} is ready at {', '.join(ready)}, with the usual precision, optimizer"
        raise ProblemError("missing-extra", f"{known} and rank ({USUAL_RANK}). {error}") from None


@dataclass(frozen=True)
class _FormReader:
    """Checks a form as a body is checked, so a large one is read in another process."""

    is_frontier: bool

    def __call__(self, content: bytes, limits: Limits) -> Checked:
        form = Form.model_validate_json(content)
        body, is_model = form.body(limits), form.source != "graph"
        if self.is_frontier and not is_model:
            kind = "frontier"
            request = read_frontier_turn(with_graph(body, ANY_GRAPH), limits).first.request
        elif is_model or form.graph_batch:
            kind, body = "search", body | form.search_fields()
            request = resolve_search(read_setup_turn(with_graph(body, ANY_GRAPH), limits).asked)
        else:
            kind, request = "plan", read_submission(with_graph(body, ANY_GRAPH), limits).request
        devices = request.devices.name or f"{request.devices.count} devices"
        capture, packaged = _model_of(form, request.devices, limits)
        if capture and form.longest:
            # The typed length is the most to try only where the model names no limit.
            own_limit = {"seq": None} if stated_length(capture.config) else {}
            return Checked("longest", body, devices, capture.model_copy(update=own_limit), None)
        return Checked(kind, body, devices, capture, packaged)


def _model_of(
    form: Form, devices: Devices, limits: Limits
) -> tuple[CaptureRequest | None, Packaged | None]:
    if form.source == "graph":
        if not form.graph_hash:
            raise InputError("There is no graph. Choose a graph's file, or an ONNX model.")
        return None, None
    flags = form.capture_flags(devices)
    if form.source == "config":
        pasted = {"config": form.pasted_config(limits), "name": form.name}
        return checked(CaptureRequest.parse(pasted | flags), limits), None
    if form.model not in bundled():
        raise InputError(f"No bundled model is called {form.model!r}. Choose one that is listed.")
    return checked(bundled_request(form.model, flags), limits), packaged_for(form.model, flags)


async def _once(content: bytes) -> AsyncIterator[bytes]:
    yield content
