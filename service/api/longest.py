"""Seeks the longest sequence that fits, by a capture and a search at each length.

As in any study, a turn goes through the earlier ones again, whose captures and jobs have ended.
"""

from functools import partial
from typing import NamedTuple

from anyio.to_thread import run_sync

from meshplan.schemas.capture import CaptureJob
from meshplan.schemas.studies import LongestSearch, SetupRequest, SetupSearch
from meshplan.service.api.state import AppState
from meshplan.service.jobs.captures import capture_document
from meshplan.service.jobs.configs import LongestTurn
from meshplan.solver.studies.longest import LengthSearch, answering_length, is_as_fast


class _Captured(NamedTuple):
    job: CaptureJob
    graph_hash: str
    """As the request's runtime would run it."""


async def longest_turn(service: AppState, project: str, turn: LongestTurn) -> LongestSearch:
    studies, asked = service.studies, turn.asked
    lengths = LengthSearch(asked, turn.capture.seq, turn.is_models_limit, turn.rows)
    tried: dict[int, SetupSearch] = {}
    captured: dict[int, _Captured] = {}
    jobs: dict[str, None] = {}

    async def searched(request: SetupRequest, length: int) -> SetupSearch:
        request = request.model_copy(update={"graph": captured[length].graph_hash})
        search = await studies.search(project, request, turn.jobs, is_answer=False)
        jobs.update(dict.fromkeys(search.jobs))
        return search

    def reply(capture: CaptureJob, search: SetupSearch | None = None) -> LongestSearch:
        ended = search.ended if search else capture.ended
        return LongestSearch(ended=ended, capture=capture, search=search, jobs=tuple(jobs))

    while length := lengths.next_length(tried):
        at_length = turn.capture.model_copy(update={"seq": length, "batch": lengths.captured_rows})
        job = capture_document(await run_sync(service.captures.submit, project, at_length))
        if job.graph_hash is None:
            return reply(job)
        graph_hash = await studies.restated(project, job.graph_hash, asked.options.runtime)
        captured[length] = _Captured(job, graph_hash)
        key, make = (length, lengths.lean.to_bytes()), partial(lengths.check, length)
        search = await searched(await studies.from_graph(project, graph_hash, key, make), length)
        if not search.ended:
            return reply(job, search)
        tried[length] = search
    length = answering_length(tried)
    search, job = tried[length], captured[length].job
    if last := lengths.last_search(tried):
        free = await searched(last, length)
        if not free.ended:
            return reply(job, free)
        search = free if is_as_fast(free, search) else search
    await studies.list_answer(project, search)
    return reply(job, lengths.concluded(tried, search))
