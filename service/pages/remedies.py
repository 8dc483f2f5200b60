"""What would fit, as a series of ordinary jobs. The caller names those so far.

Each turn repeats the search with the answers of those jobs, up to the first check that has none.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import anyio.to_thread

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.studies import MOST_SOLVES
from meshplan.schemas.summary import Summary
from meshplan.service.api.state import Parts
from meshplan.service.db.cache import cache_key
from meshplan.service.jobs.intake import Submission, pack
from meshplan.service.jobs.lifecycle import document
from meshplan.service.limits import Limits, check_layout_pairs, check_request, most_strategies
from meshplan.service.problems import unknown_graph
from meshplan.solver.studies.remedies import Remedies, find_remedies


class RemedySearch(NamedTuple):
    remedies: Remedies
    jobs: tuple[str, ...]
    ended: bool


async def advance(
    service: Parts, project: str, refused: Request, job_ids: Sequence[str]
) -> RemedySearch:
    names = [(project, job_id) for job_id in job_ids]
    rows = await anyio.to_thread.run_sync(service.jobs.with_ids, names)
    ended = [rows[name] for name in names if name in rows and rows[name].finished_at_s]
    content = await service.shared_read(service.store.graph, project, refused.graph_hash)
    if content is None:
        raise unknown_graph(refused.graph_hash)
    answers = {row.cache_key: document(row).summary for row in ended}
    repeat = functools.partial(_repeat, refused, answers)
    remedies, due = await service.bodies.read_stored(project, repeat, content)
    used = tuple(row.id for row in ended)
    if due is None or len(used) >= min(MOST_SOLVES, service.settings.max_search_solves):
        return RemedySearch(remedies, used, ended=True)
    if due.graph:
        await anyio.to_thread.run_sync(service.store.add_graph, project, due.graph)
    row, _ = await anyio.to_thread.run_sync(service.jobs.submit, project, due)
    return RemedySearch(remedies, (*used, row.id), ended=False)


def _repeat(
    refused: Request, answers: dict[str, Summary | None], content: bytes, limits: Limits
) -> tuple[Remedies, Submission | None]:
    graph, due = Graph.from_bytes(content), list[Submission]()
    strategies = most_strategies(graph)

    def solve(changed: Graph, request: Request) -> Summary:
        check_request(request, limits)
        check_layout_pairs(strategies, request, limits)
        if (key := cache_key(request)) not in answers:
            due.append(Submission(request, key, graph=None if changed is graph else pack(changed)))
        if (summary := answers.get(key)) is None:
            raise InputError("The check has failed, or is yet to run.")
        return summary

    found = find_remedies(graph, refused, solve, math.inf, should_stop=lambda: bool(due))
    return found, next(iter(due), None)
