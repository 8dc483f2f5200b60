"""The bound of a pipeline, against every way to give its stages their plans."""

import math
import random
from itertools import product

import pytest

from meshplan import Plan, verify
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.devices import Allocator
from meshplan.schemas.summary import StageFigures
from meshplan.simulator.pipeline.course import Timetable, buffer_bytes, course, rank_peak
from meshplan.simulator.pipeline.placement import transfer_s
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.studies.pipelines import assembly, proofs, sharing
from meshplan.solver.studies.pipelines.paths import Corner, StageBound, least_step_s, warmed_up
from meshplan.solver.studies.rewriting import Rewriter
from meshplan.solver.studies.setups import search_setups
from meshplan.solver.studies.study import Trial
from tests.solver.graphs import Builder, devices, host
from tests.solver.studies.test_pipelines import asking, solved

SENT_BYTES = 10_000
TIMETABLES = [
    ("1f1b", 3, 3, 3),
    ("1f1b", 2, 2, 9),
    ("gpipe", 3, 3, 2),
    ("interleaved-1f1b", 2, 6, 2),
    ("interleaved-1f1b", 2, 4, 10),
    ("interleaved-1f1b", 3, 6, 2),
    ("interleaved-1f1b", 3, 6, 4),
    ("looped-bfs", 2, 4, 3),
]


def fitting(table, menus, budget_bytes, rank):
    ways = product(*menus[rank :: table.ranks])
    return [own for own in ways if rank_peak(table, rank, own).size_bytes <= budget_bytes]


def fastest_s(table, menus, budget_bytes):
    by_rank = [fitting(table, menus, budget_bytes, rank) for rank in range(table.ranks)]
    ways = ([each for lap in zip(*way, strict=True) for each in lap] for way in product(*by_rank))
    return min((course(table, stages).step_time_s for stages in ways), default=math.inf)


def figures(forward_s, backward_s, optimizer_s, standing_bytes, kept_bytes):
    return StageFigures(
        forward_s=forward_s, backward_s=backward_s, optimizer_s=optimizer_s,
        standing_bytes=standing_bytes, kept_bytes=kept_bytes, forward_bytes=kept_bytes,
        backward_bytes=kept_bytes, optimizer_bytes=0,
        sent_forward_bytes=SENT_BYTES, sent_backward_bytes=SENT_BYTES,
    )  # fmt: skip


def bound_s(table, menus, budget_bytes):
    stages, ranks = [], table.ranks
    for at, menu in enumerate(menus):
        live = warmed_up(table, at % ranks)[at]
        corners = [
            Corner(
                own.standing_bytes + live * own.kept_bytes,
                table.micro_batches * (own.forward_s + own.backward_s) + own.optimizer_s,
            )
            for own in menu
        ]
        sending_s = transfer_s(table.devices, ranks, at % ranks, (at + 1) % ranks, SENT_BYTES)
        pass_s = min(own.forward_s + own.backward_s for own in menu)
        stages.append(StageBound(pass_s, corners, 2 * sending_s))
    rooms = [budget_bytes - buffer_bytes(table, rank, menus[rank]) for rank in range(ranks)]
    return least_step_s(table, stages, rooms)


@pytest.mark.parametrize("timetable", TIMETABLES, ids=str)
def test_no_choice_of_plans_is_faster_than_the_longest_path(timetable):
    table, rng, ratios = Timetable(devices(timetable[1]), *timetable), random.Random(0), []

    def plan():
        times = (rng.expovariate(1) for _ in range(3))
        return figures(*times, rng.randrange(10**6), rng.randrange(10**6))

    while len(ratios) < 12:
        menus = [[plan(), plan()] for _ in range(table.stages)]
        own = [rng.choice(menu) for menu in menus[:: table.ranks]]
        budget_bytes = rank_peak(table, 0, own).size_bytes
        if (time_s := fastest_s(table, menus, budget_bytes)) < math.inf:
            ratios.append(bound_s(table, menus, budget_bytes) / time_s)
    assert 0.8 < max(ratios) <= 1 + 1e-9


@pytest.mark.parametrize("timetable", [("gpipe", 3, 3, 4), ("interleaved-1f1b", 4, 12, 4)], ids=str)
def test_with_equal_stages_the_bound_has_the_whole_bubble_and_every_transfer(timetable):
    table = Timetable(devices(timetable[1]), *timetable)
    menus = [[figures(1.0, 2.0, 0.5, 0, 0)]] * table.stages
    assert bound_s(table, menus, 2**40) == pytest.approx(fastest_s(table, menus, 2**40), rel=1e-5)


def with_dear_activations(blocks, width=8, **finish):
    """Each block keeps the results of a few activations, or pays to make them again."""
    build = Builder()
    x = build.linear(build.input(4, 8), width)
    for block in range(blocks):
        build.scope = f"layers.{block}"
        h = build.linear(x, 32)
        for _ in range(3):
            h = build.activation(h, flops=4096)
        x = build.add(x, build.linear(h, width))
    return build.finish(x, **finish)


def interleaved(share):
    graph = with_dear_activations(4, 32, optimizer=True)
    on = devices(2, link=1e7, host=host(1e6, 2**18))
    fixed = {"options": {"degrees": "pp=2,vpp=3"}, "micro_batch": 8, "schedule": "interleaved-1f1b"}
    roomy = search_setups(graph, asking(graph, on, 256, **fixed), solved).plan.summary
    asked = asking(graph, on, 256, int(share * roomy.peak_bytes), **fixed)
    return search_setups(graph, asked, solved)


def test_stages_take_the_plans_that_were_found_for_the_bound(monkeypatch):
    found = interleaved(0.86)
    plan = Plan.from_bytes(found.plan.to_bytes())
    assert verify(found.graph, plan).step_time_s == found.search.best.step_time_s
    assert all(own.request.options.like_stages <= 3 for own in plan.pipeline.plans)
    monkeypatch.setattr(assembly, "under_request_of", lambda like, stage: None)
    assert plan.summary.step_time_s < 0.9 * interleaved(0.86).plan.summary.step_time_s


def test_a_plan_for_many_passes_is_rewritten_with_the_allocators_waste_for_few():
    graph, degrees = with_dear_activations(4), Degrees.parse("pp=2,vpp=3")
    on = devices(2).model_copy(update={"allocator": Allocator(page_bytes=2**21)})
    whole = resolve_request(graph.hash, on, None, 60)
    stage, ends = Rewriter(graph).rewritten(4096, (1, 2))

    def plan(in_flight, copies):
        request = assembly.stage_request(whole, degrees, 2, in_flight, 2**40, copies)
        return solved(stage, Trial(request).request_for(stage.hash, ends)).plan

    like, many = plan(6, 2).summary, plan(1024, 512)
    found = verify(stage, assembly.rewritten_for(like.request, stage, many)).stage
    assert found == assembly.under_request_of(like, many.summary).stage
    assert found.reserve_bytes < many.summary.stage.reserve_bytes


@pytest.mark.parametrize("repairs", [sharing.MOST_REPAIRS, 0])
def test_a_rank_whose_optimizers_overfill_it_gets_leaner_plans(monkeypatch, repairs):
    """Either by its repairs, or as the last resort."""
    monkeypatch.setattr(sharing, "MOST_REPAIRS", repairs)
    monkeypatch.setattr(sharing, "QUICK_S", 0 if repairs else math.inf)
    found = interleaved(0.8)
    assert verify(found.graph, found.plan).peak_bytes <= found.plan.summary.memory_budget_bytes


def test_a_rank_whose_repairs_end_early_is_not_called_infeasible(monkeypatch):
    monkeypatch.setattr(sharing, "MOST_REPAIRS", 0)
    monkeypatch.setattr(sharing, "QUICK_S", 0)
    search = interleaved(0.8).search
    assert search.nearest.status == "unknown" and not search.is_refused


def test_a_solve_bounds_only_plans_with_as_much_state_on_the_host():
    """A late stage fits on its device by recomputing, but an early one's plan is faster."""
    graph, on = (
        with_dear_activations(6, 32, optimizer=True),
        devices(6, link=1e7, host=host(1e6, 2**16)),
    )
    fixed = {"options": {"degrees": "pp=6,vpp=1"}, "micro_batch": 8, "schedule": "1f1b"}
    roomy = search_setups(graph, asking(graph, on, 1024, **fixed), solved).plan.summary
    asked = asking(graph, on, 1024, int(0.612 * roomy.peak_bytes), **fixed)
    summary = search_setups(graph, asked, solved).plan.summary
    assert summary.host_bytes and not summary.warnings
    assert 0 < summary.lower_bound_s <= summary.step_time_s
    assert "state on the host as this plan has" in summary.search_space


@pytest.mark.parametrize(
    "share", [0.6, *(pytest.param(each, marks=pytest.mark.thorough) for each in (0.55, 0.7))]
)
def test_the_bound_counts_what_the_stages_of_a_rank_pay_to_fit_and_no_more(monkeypatch, share):
    graph, on, degrees = with_dear_activations(4), devices(2), "pp=2,vpp=3"

    def searched(memory):
        asked = asking(graph, on, 64, memory, options={"degrees": degrees}, micro_batch=32)
        return search_setups(graph, asked, solved).plan.summary

    roomy = searched(None)
    memory = int(share * roomy.peak_bytes)
    whole, rewriter, menus = resolve_request(graph.hash, on, memory, 60), Rewriter(graph), []
    for units in [(0, 1), (1, 2), (5, 6)]:
        stage, ends = rewriter.rewritten(32, units)
        menus.append([])
        budget_bytes = 2**30
        # With so many passes in flight, each budget asks for a plan that keeps less.
        while True:
            request = assembly.stage_request(whole, Degrees.parse(degrees), 2, 64, budget_bytes)
            found = solved(stage, Trial(request).request_for(stage.hash, ends)).summary
            if not found.stage:
                break
            menus[-1].append(found.stage)
            budget_bytes = 63 * found.stage.kept_bytes + found.stage.standing_bytes
    table = Timetable(on, "interleaved-1f1b", 2, 6, 2)
    menus = [menus[0], *[menus[1]] * 4, menus[2]]
    least_s = fastest_s(table, menus, memory)
    claims = []
    monkeypatch.setattr(proofs, "least_step_s", lambda *a: claims.append(a[1]) or least_step_s(*a))
    assert roomy.step_time_s < searched(memory).lower_bound_s <= least_s < math.inf
    usable = {
        (at, way[at // 2]) for at in range(6) for way in fitting(table, menus, memory, at % 2)
    }
    for at, own in usable:
        size_bytes = own.standing_bytes + warmed_up(table, at % 2)[at] * own.kept_bytes
        time_s = (2 * (own.forward_s + own.backward_s) + own.optimizer_s) * (1 + 1e-9)
        assert any(
            c.size_bytes <= size_bytes and c.time_s <= time_s for c in claims[-1][at].corners
        )
