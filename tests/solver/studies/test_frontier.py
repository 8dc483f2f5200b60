import csv
import io
import random
from itertools import pairwise

import pytest

from meshplan import InputError
from meshplan.report.frontier import frontier_csv
from meshplan.report.page import frontier_page
from meshplan.schemas.plan import Answer
from meshplan.schemas.summary import Baseline, Peak
from meshplan.solver import solve
from meshplan.solver.studies.frontier import UNLIMITED_BYTES, FrontierStudy, frontier_of
from meshplan.solver.studies.study import run_study
from tests.report.plans import HOSTILE_NAMES
from tests.report.test_page import Page
from tests.service.canned import canned_plan, canned_summary
from tests.solver.graphs import chain, mlp, request

GRAPH = mlp()
FIRST = request(GRAPH, memory=UNLIMITED_BYTES)


def traced(first, answer, solves=12, graph=GRAPH):
    def solved(graph, asked, start):
        summary = answer(asked, start and start.summary)
        plan = canned_plan(asked).model_copy(update={"summary": summary})
        return Answer(summary, plan if summary.plan_id else None)

    study = FrontierStudy(first, solves)
    attempts, _ = run_study(study, graph, solved)
    return study.result(attempts), [attempt.summary for attempt in attempts]


def summary_of(asked, time_s, peak_bytes, **figures):
    summary = canned_plan(asked, step_time_s=time_s, peak_bytes=peak_bytes).summary
    return summary.model_copy(update=figures)


def test_each_point_is_what_a_solve_of_its_own_finds():
    graph = chain(8)

    def answer(asked, start):
        return solve(graph, asked, workers=1).summary

    first = request(graph, memory=UNLIMITED_BYTES, deep=False)
    frontier, _ = traced(first, answer, graph=graph)
    assert len(frontier.points) >= 3
    for point in frontier.points:
        alone = request(graph, memory=point.memory_budget_bytes, deep=False)
        assert solve(graph, alone, workers=1).summary.step_time_s == pytest.approx(
            point.step_time_s, rel=2e-3
        )
    below = request(graph, memory=int(0.98 * frontier.min_memory_bytes), deep=False)
    assert solve(graph, below, workers=1).plan is None


@pytest.mark.parametrize("seed", range(20))
def test_time_falls_along_the_frontier_however_erratic_the_solves(seed):
    rng = random.Random(seed)

    def answer(asked, start):
        if asked.options.objective == "memory":
            return summary_of(asked, 9.0, 1000)
        budget = min(asked.memory_budget_bytes, 9000)
        if start and rng.random() < 0.2:
            return canned_summary(asked, "unknown")
        assert start is None or start.peak_bytes <= budget
        time_s = 9000 / budget * rng.uniform(1, 1.6)
        return summary_of(asked, time_s, rng.randint(1000, budget), lower_bound_s=9000 / budget)

    frontier, done = traced(FIRST, answer)
    budgets = [summary.memory_budget_bytes for summary in done[1:]]
    assert len(set(budgets)) == len(budgets) < 12
    for left, right in pairwise(frontier.points):
        assert left.memory_budget_bytes < right.memory_budget_bytes
        assert left.step_time_s > right.step_time_s
    for found in (summary for summary in done if summary.plan_id):
        within = (p.step_time_s for p in frontier.points if p.peak_bytes <= found.peak_bytes)
        assert min(within) <= found.step_time_s * 1.002


def test_the_frontier_ends_where_more_memory_stops_helping():
    def answer(asked, start):
        if asked.options.objective == "memory":
            return summary_of(asked, 2.0, 1000)
        budget = min(asked.memory_budget_bytes, 64_000)
        return summary_of(asked, 1.0 if budget >= 2000 else 2.0, budget)

    points = traced(FIRST, answer)[0].points
    assert [point.step_time_s for point in points] == [2.0, 1.0]
    assert 2000 <= points[-1].memory_budget_bytes < 2050


def test_a_request_that_the_solver_refuses_is_an_error_and_no_empty_frontier():
    def answer(asked, start):
        raise InputError("The pin matches nothing.")

    with pytest.raises(InputError, match="matches nothing"):
        traced(FIRST, answer)


def test_a_recipe_is_a_point_unless_it_may_break_a_pin():
    recipe = Baseline(name="ddp/half", step_time_s=1.5, peak_bytes=5, fits=True, settings="")
    done = [summary_of(FIRST, 1.0, 9, baselines=(recipe,))]
    assert [point.recipe for point in frontier_of(FIRST, done, True).points] == ["ddp/half", None]
    pinned = request(mlp(), pins=[{"op": "*", "recompute": "never"}])
    assert [point.recipe for point in frontier_of(pinned, done, True).points] == [None]


@pytest.mark.parametrize("name", [*HOSTILE_NAMES, 'a,"b"\n', " @x"])
def test_users_text_stays_text(name):
    peak = Peak(step=0, phase="forward", at=name, bytes_by_kind={}, largest=())
    frontier = frontier_of(FIRST, [summary_of(FIRST, 1.0, 9, peak=peak)], True)
    (row,) = csv.DictReader(io.StringIO(frontier_csv(frontier).decode(), newline=""))
    assert row["peak_at"] == (f"'{name}" if name in ("=1+1", " @x") else name)
    page = Page(frontier_page(frontier, name))
    assert (page.text.count(name.strip()), "script" in page.tags) == (3, False)
