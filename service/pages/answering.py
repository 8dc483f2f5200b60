"""Takes the turns of the pages' questions, in the background of an API process.

Each turn is recorded, so any process can take the next. After a restart, a question goes on as
soon as its page is looked at.
"""

import asyncio
import json
import logging
import time
from functools import partial
from http import HTTPStatus
from typing import Any

from anyio.to_thread import run_sync
from fastapi import Request

from meshplan.schemas.capture import CaptureJob, CaptureRequest
from meshplan.schemas.errors import MeshplanError
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import MOST_SOLVES, LongestRequest, Setup, SetupSearch
from meshplan.service import logs
from meshplan.service.api.coalescing import Memo
from meshplan.service.api.longest import longest_turn
from meshplan.service.api.routes.jobs import MAX_WAIT_S, found_job
from meshplan.service.api.state import AppState
from meshplan.service.db.connections import FAILURES
from meshplan.service.db.questions import Asked, Course, Question
from meshplan.service.jobs.captures import capture_document
from meshplan.service.jobs.configs import longest_turn_of
from meshplan.service.jobs.intake import read_frontier_turn, read_setup_turn
from meshplan.service.jobs.packaged import PACKAGED, Packaged, Unpacked, unpack
from meshplan.service.problems import ProblemError
from meshplan.solver.studies.frontier import FrontierStudy
from meshplan.solver.studies.remedies import RemedyStudy

LONGEST_PURSUIT_S = 3600.0
PAUSE_S = 0.05
_PASSING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

log = logging.getLogger("meshplan.questions")


class Answering:
    """The questions that this process is working on."""

    def __init__(self, service: AppState) -> None:
        self._service = service
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._packaged: Memo[Packaged, Unpacked] = Memo(len(PACKAGED))

    def pursue(self, project: str, question_id: str) -> None:
        """Goes on with a question until it has ended, unless this process does so already."""
        if (key := (project, question_id)) not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._pursue(*key))
            self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))

    def stop(self, project: str, question_id: str) -> None:
        """Ends a question, and the open jobs that nobody has asked for themselves."""
        service = self._service
        while (
            question := found_question(service.questions.get(project, question_id))
        ).course.state == "open":
            course = question.course
            if service.questions.record(project, question, _with(course, state="stopped")):
                if course.capture_id:
                    service.captures.jobs.end_early(project, course.capture_id)
                for row in service.jobs.with_ids([(project, job) for job in course.jobs]).values():
                    if row.kind == "check" and row.finished_at_s is None:
                        service.jobs.end_early(project, row.id)

    async def store_packaged(self, project: str, packaged: Packaged) -> Unpacked:
        service = self._service
        read = partial(service.bodies.read_stored, project, unpack, packaged.content())
        found = await self._packaged.get(packaged, read)
        await run_sync(service.store.add_graph, project, found.graph)
        return found

    async def _pursue(self, project: str, question_id: str) -> None:
        questions, deadline = self._service.questions, time.monotonic() + LONGEST_PURSUIT_S
        with logs.context(project=project, question_id=question_id):
            while time.monotonic() < deadline:
                try:
                    question = await run_sync(questions.get, project, question_id)
                    if question is None or question.course.state != "open":
                        return
                    course = await self._turn_or_failure(project, question)
                    if await run_sync(questions.record, project, question, course):
                        await self._wait(project, course)
                except (ProblemError, *FAILURES) as error:  # The page's next look tries again.
                    return log.warning("The question must wait: %s", type(error).__name__)
                await asyncio.sleep(PAUSE_S)

    async def _turn_or_failure(self, project: str, question: Question) -> Course:
        try:
            return await self._turn(project, question.asked, question.course)
        except FAILURES:
            raise
        except MeshplanError as error:
            if isinstance(error, ProblemError) and error.problem.status in _PASSING:
                raise
            cause = str(error).encode(errors="backslashreplace").decode()
        except Exception:
            log.exception("The question met a bug.")
            cause = "The service failed; its log has the cause."
        return _with(question.course, state="failed", error=cause)

    async def _turn(self, project: str, asked: Asked, course: Course) -> Course:
        if asked.kind == "longest":
            return await self._longest(project, asked, course)
        if course.graph_hash is None:
            return await self._get_graph(project, asked, course)
        studies, limits = self._service.studies, self._service.settings
        body = with_graph(asked.body, course.graph_hash)
        if asked.kind == "search":
            turn = await run_sync(read_setup_turn, body, limits)
            search = await studies.search(project, turn.asked, course.jobs)
            return _with(
                course, jobs=search.jobs, search=_brief(search), state=_state(search.ended)
            )
        if asked.kind == "frontier":
            first, solves, _ = await run_sync(read_frontier_turn, body, limits)
            tracing = FrontierStudy(first.request, solves)
            found = tracing.result(await studies.advance(project, tracing, course.jobs))
            return _with(course, jobs=found.jobs, frontier=found, state=_state(found.ended))
        job_id = asked.refused_job or ""
        job = found_job(job_id, await run_sync(self._service.jobs.get, project, job_id))
        most_checks = min(MOST_SOLVES, limits.max_search_solves)
        make = partial(RemedyStudy, refused=job.request, most_checks=most_checks)
        study = await studies.from_graph(project, course.graph_hash, job_id, make)
        attempts = await studies.advance(project, study, course.jobs)
        remedies = await run_sync(study.result, attempts)
        return _with(
            course,
            jobs=tuple(attempt.job_id for attempt in attempts if attempt.job_id),
            remedies=remedies.found,
            fruitless=remedies.fruitless,
            state=_state(not any(attempt.is_open for attempt in attempts)),
        )

    async def _get_graph(self, project: str, asked: Asked, course: Course) -> Course:
        service, graph_hash = self._service, asked.graph_hash
        if asked.capture:
            row = await service.waiting_for_captures.job(project, course.capture_id or "", 0)
            job = capture_document(
                row or await run_sync(service.captures.submit, project, asked.capture)
            )
            course, graph_hash = _with_capture(course, job), job.graph_hash
        if graph_hash is None:
            return course
        return _with(course, graph_hash=await for_runtime(service, project, graph_hash, asked.body))

    async def _longest(self, project: str, asked: Asked, course: Course) -> Course:
        service = self._service
        row = await service.waiting_for_captures.job(project, course.capture_id or "", 0)
        if row and row.state == "cancelled":
            return _with(course, state="stopped")
        assert asked.capture
        # The form asks for no batch of the capture, but a stored question has every field.
        capture = CaptureRequest.parse(asked.capture.model_dump(exclude={"batch"}))
        whole = LongestRequest(capture=capture, search=asked.body, jobs=course.jobs)
        turn = await run_sync(longest_turn_of, whole, service.settings)
        found = await longest_turn(service, project, turn)
        course = _with(
            course,
            length=found.capture.request.seq,
            graph_hash=found.capture.graph_hash,
            jobs=found.jobs,
            search=found.search and _brief(found.search),
            state=_state(found.ended),
        )
        return _with_capture(course, found.capture)

    async def _wait(self, project: str, course: Course) -> None:
        """Returns when any of the course's open jobs has ended."""
        service = self._service
        if course.state != "open":
            return
        if course.graph_hash is None:
            await service.waiting_for_captures.job(project, course.capture_id or "", MAX_WAIT_S)
            return
        names = await run_sync(service.jobs.still_open, [(project, job) for job in course.jobs])
        if waits := [asyncio.create_task(service.waiting.job(*name, MAX_WAIT_S)) for name in names]:
            try:
                await next(asyncio.as_completed(waits))
            finally:
                for wait in waits:
                    wait.cancel()


def answering(request: Request) -> Answering:
    found: Answering = request.app.state.answering
    return found


def found_question(question: Question | None) -> Question:
    if question is None:
        raise ProblemError("not-found", "There is no such question, or it has expired. Ask again.")
    return question


def with_graph(body: dict[str, Any], graph_hash: str) -> bytes:
    return json.dumps(body | {"graph": graph_hash}).encode()


async def for_runtime(
    service: AppState, project: str, graph_hash: str, body: dict[str, Any]
) -> str:
    """The stored graph that the request's runtime would run in place of this one."""
    runtime = body.get("options", {}).get("runtime", OWN_RUNTIME)
    return await service.studies.restated(project, graph_hash, runtime)


def _with(course: Course, **changes: object) -> Course:
    return course.model_copy(update=changes)


def _with_capture(course: Course, job: CaptureJob) -> Course:
    course = _with(course, capture_id=job.id, capture=job.capture, warnings=job.warnings)
    if job.error:
        return _with(course, state="failed", error=job.error.detail)
    return _with(course, state="stopped") if job.state == "cancelled" else course


def _state(has_ended: bool) -> str:
    return "done" if has_ended else "open"


def _brief(search: SetupSearch) -> SetupSearch:
    """The search without what no page shows, which is most of its size."""

    def lean(setup: Setup) -> Setup:
        summary = setup.summary and setup.summary.model_copy(update={"baselines": (), "peak": None})
        return setup.model_copy(update={"summary": summary})

    return search.model_copy(update={"setups": tuple(map(lean, search.setups))})
