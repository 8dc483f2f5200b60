"""The search over degrees, pipelines and micro-batches."""

import math
from functools import cache
from itertools import combinations, pairwise, product

import pytest

from meshplan import Graph, InputError, JobRequest, SetupRequest, verify
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.pipeline import objection
from meshplan.schemas.plan import Answer
from meshplan.schemas.request import Options, Request
from meshplan.schemas.runtime import SetupLimits
from meshplan.simulator.pipeline.course import Timetable
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from meshplan.solver.studies.pipelines import assembly
from meshplan.solver.studies.pipelines.cuts import offered_cuts
from meshplan.solver.studies.pipelines.outline import Outline
from meshplan.solver.studies.pipelines.search import DegreeSearch
from meshplan.solver.studies.rebatch import rebatch
from meshplan.solver.studies.rewriting import Rewriter
from meshplan.solver.studies.setups import resolve_search, search_setups
from meshplan.solver.studies.study import Trial
from tests.solver.graphs import devices, mlp

TINY = mlp(rows=4, width=16, hidden=32, blocks=2, optimizer=False)
DEEP = mlp(rows=4, width=16, hidden=64, blocks=8, optimizer=False)


@cache
def _solved(graph_json, request_json):
    return Answer(*solve(Graph.from_bytes(graph_json), Request.from_bytes(request_json), workers=1))


def solved(graph, request, start=None):
    return _solved(graph.to_bytes(), request.to_bytes())


def asking(graph, on, global_batch, memory=None, time_limit=None, options=None, **fields):
    job = JobRequest.of(graph, on, memory, time_limit, options or {})
    return SetupRequest.around(job, global_batch=global_batch, **fields)


def every_set_up(on, global_batch, memory):
    """The least step time of each set-up on two devices, over all cuts and with no pruning."""
    whole, rewriter, found = resolve_request(TINY.hash, on, memory, 60), Rewriter(TINY), {}
    sizes = [size for size in range(1, global_batch + 1) if global_batch % size == 0]
    for tp, size in product((1, 2), sizes):
        passes, rest = divmod(global_batch, rows := size * 2 // tp)
        if not rest:
            graph, options = rebatch(TINY, rows), Options(degrees=f"tp={tp}", accumulate=passes)
            summary = solved(graph, resolve_request(graph.hash, on, memory, 60, options)).summary
            found[tp, 1, size] = summary.step_time_s or math.inf
    for size, cut in product(sizes[:-1], combinations((1, 2, 3), 1)):
        degrees, passes, cuts, stages = Degrees(pp=2), global_batch // size, (0, *cut, 4), []
        for in_flight, units in zip((2, 1), pairwise(cuts), strict=True):
            graph, ends = rewriter.rewritten(size, units)
            budget_bytes = whole.memory_budget_bytes - 4 * size * 16 * 4
            request = assembly.stage_request(whole, degrees, passes, in_flight, budget_bytes)
            stages.append(solved(graph, Trial(request).request_for(graph.hash, ends)).summary)
        time_s = math.inf
        if all(stage.plan_id for stage in stages):
            table = Timetable(on, "1f1b", 2, 2, passes)
            time_s = assembly.pipeline_summary(whole, table, degrees, cuts, stages, ()).step_time_s
        found[1, 2, size] = min(time_s, found.get((1, 2, size), math.inf))
    return found


@pytest.mark.parametrize(
    ("link", "memory", "winning_pp"), [(2e4, None, 2), (1e7, None, 1), (2e4, 15_000, 2)]
)
def test_on_a_tiny_problem_the_search_equals_an_exhaustive_one(link, memory, winning_pp):
    on = devices(2, link=link)
    every = every_set_up(on, 4, memory)
    asked = asking(TINY, on, 4, memory, 60, {"degrees": "vpp=1"}, max_solves=64)
    found = search_setups(TINY, asked, solved)
    search = found.search
    assert search.best.step_time_s == pytest.approx(min(every.values()))
    assert search.best.degrees.pp == winning_pp
    assert verify(found.graph, found.plan).step_time_s == search.best.step_time_s
    listed = {(s.degrees.tp, s.degrees.pp, s.micro_batch): s for s in search.setups}
    assert listed.keys() == every.keys()
    for key, setup in listed.items():
        assert setup.bound_s <= every[key] * (1 + 1e-9)
        assert setup.state != "untried" and setup.verdict
    assert search.lower_bound_s <= min(every.values()) * (1 + 1e-9)


def test_like_stages_share_their_solves_and_early_ones_recompute_what_late_ones_keep():
    on, trials = devices(4), []
    fixed = {"options": {"degrees": "pp=4,vpp=1"}, "micro_batch": 32}

    def counting(graph, request, start):
        trials.append(graph.hash)
        return solved(graph, request)

    roomy = search_setups(DEEP, asking(DEEP, on, 256, **fixed), counting).plan
    assert len(set(trials)) == 3
    memory = int(0.8 * roomy.summary.peak_bytes)
    found = search_setups(DEEP, asking(DEEP, on, 256, memory, **fixed), solved)
    pipeline, summary = found.plan.pipeline, found.plan.summary
    recomputes = [len(pipeline.plans[stage.plan].choices.recomputed) for stage in pipeline.stages]
    assert recomputes[0] > recomputes[-1] == 0
    assert [rank.in_flight for rank in summary.pipeline.ranks] == [4, 3, 2, 1]
    assert verify(found.graph, found.plan).peak_bytes <= memory
    assert summary.lower_bound_s <= summary.step_time_s > roomy.summary.step_time_s


def test_the_stages_of_one_rank_share_its_memory():
    on, fixed = devices(2), {"options": {"degrees": "pp=2,vpp=4"}, "micro_batch": 32}
    roomy = search_setups(DEEP, asking(DEEP, on, 128, **fixed), solved).plan
    assert len(roomy.pipeline.plans) < len(roomy.pipeline.stages) == 8
    memory = int(0.85 * roomy.summary.peak_bytes)
    found = search_setups(DEEP, asking(DEEP, on, 128, memory, **fixed), solved, lanes=2)
    assert found.search.best.schedule == "interleaved-1f1b"
    assert 0.8 * memory < verify(found.graph, found.plan).peak_bytes <= memory
    assert found.plan.summary == found.search.best.summary
    refusal = search_setups(DEEP, asking(DEEP, on, 128, memory // 2, **fixed), solved)
    assert refusal.plan is None and "fit" in refusal.search.setups[0].verdict


@pytest.mark.parametrize("cuts", ["ends", "even"])
def test_a_runtime_narrows_the_set_ups_and_their_cuts(cuts):
    asked, rewriter = asking(DEEP, devices(6), 12), Rewriter(DEEP)
    limits = SetupLimits(degrees=("pp",), schedules=("gpipe",), cuts=cuts)
    request = resolve_search(asked)
    runtime = request.runtime.model_copy(update={"setups": limits})
    request = request.model_copy(update={"runtime": runtime})
    search = DegreeSearch(Outline(rewriter.chain, rewriter.dims, request, 12), request, asked)
    assert {each.pp for each in search.candidates} == ({1, 2, 3, 6} if cuts == "ends" else {1, 2})
    for each in (each for each in search.candidates if each.pp > 1):
        assert (each.shape.tp, each.vpp, each.schedule) == (1, 1, "gpipe")
        assert objection(*each.timetable(request)[1:]) is None
        ((_, found),) = offered_cuts(search.estimates, each)
        blocks = [min(end, 9) - max(start, 1) for start, end in pairwise(found)]
        assert len(set(blocks if cuts == "even" else blocks[1:-1])) <= 1 and sum(blocks) == 8


@pytest.mark.parametrize(
    ("options", "fields", "words"),
    [
        ({"degrees": "pp=3"}, {}, "pp=3 does not divide"),
        ({"degrees": "pp=4,vpp=2"}, {}, "at most 4 stages"),
        ({"degrees": "pp=1"}, {"schedule": "gpipe"}, "needs a pipeline"),
        ({"degrees": "pp=2,vpp=2"}, {"schedule": "1F1B"}, "one stage per rank"),
        ({"degrees": "pp=2,tp=1"}, {"micro_batch": 3}, "do not divide a global batch"),
        ({"degrees": "ep=2"}, {}, "0 experts"),
        ({"degrees": "pp=2", "runtime": "llm-foundry"}, {}, "has no pp"),
        ({"degrees": "pp=2", "in_flight": 2}, {}, "cannot take passes in flight"),
        ({}, {"schedule": "zigzag"}, "no schedule"),
    ],
)
def test_a_set_up_that_cannot_run_is_refused_with_the_cause(options, fields, words):
    with pytest.raises(InputError, match=words):
        search_setups(TINY, asking(TINY, devices(4), 8, options=options, **fields), solved)


@pytest.mark.parametrize("policy", ["half", "block"])
def test_the_estimate_of_a_checkpointing_recipe_counts_whole_blocks(policy):
    def times(recipe):
        asked = asking(DEEP, devices(1), 32, options={"recipe": recipe}, micro_batch=32)
        (setup,) = search_setups(DEEP, asked, solved).search.setups
        return setup.estimate_s, setup.step_time_s

    (guess_s, true_s), (plain_guess_s, plain_s) = times(f"ddp/{policy}"), times("ddp/none")
    assert guess_s - plain_guess_s == pytest.approx(true_s - plain_s, rel=0.25)
