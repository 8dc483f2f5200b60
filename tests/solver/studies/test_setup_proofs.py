"""What the search over degrees says that it has proved, against plans found in other ways."""

from itertools import combinations, pairwise

import pytest

from meshplan import verify
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.plan import Answer
from meshplan.schemas.request import Options
from meshplan.simulator.pipeline.course import Timetable
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.engines import UnsoundBoundWarning
from meshplan.solver.studies.pipelines import assembly
from meshplan.solver.studies.pipelines.cuts import cuts_within, every_cut, pieces_by_rank
from meshplan.solver.studies.pipelines.estimates import Estimates
from meshplan.solver.studies.pipelines.outline import Outline
from meshplan.solver.studies.pipelines.search import DegreeSearch
from meshplan.solver.studies.pipelines.sharing import Sharing
from meshplan.solver.studies.rebatch import rebatch
from meshplan.solver.studies.rewriting import Rewriter
from meshplan.solver.studies.setups import resolve_search, search_setups
from meshplan.solver.studies.study import Trial
from tests.solver.graphs import Builder, devices, mlp
from tests.solver.studies.test_pipelines import DEEP, TINY, asking, solved

TWO = devices(2)


def searched(graph, degrees, memory=None):
    """The search of one pipeline, with 8 micro-batches of 32 rows."""
    asked = asking(graph, TWO, 256, memory, options={"degrees": degrees}, micro_batch=32)
    return search_setups(graph, asked, solved)


def with_wide_head(blocks):
    """Stages that are balanced in time leave the first, which has most in flight, every block."""
    build = Builder()
    x = build.linear(build.input(4, 16), 16)
    for block in range(blocks):
        build.scope = f"layers.{block}"
        x = build.add(x, build.linear(build.activation(build.linear(x, 64), in_place=True), 16))
    build.scope = "head"
    return build.finish(build.linear(x, 256))


def time_of_every_cut(graph, memory):
    """For two stages under 1F1B, as `searched` has them."""
    whole, rewriter = resolve_request(graph.hash, TWO, memory, 60), Rewriter(graph)
    degrees, units, times = Degrees(pp=2), len(rewriter.chain), []
    for cuts in ((0, cut, units) for cut in rewriter.chain.cuts):
        stages = []
        for in_flight, span in zip((2, 1), pairwise(cuts), strict=True):
            stage, ends = rewriter.rewritten(32, span)
            request = assembly.stage_request(whole, degrees, 8, in_flight, memory - 4 * 32 * 16 * 4)
            stages.append(solved(stage, Trial(request).request_for(stage.hash, ends)).summary)
        if all(stage.plan_id for stage in stages):
            table = Timetable(TWO, "1f1b", 2, 2, 8)
            summary = assembly.pipeline_summary(whole, table, degrees, cuts, stages, ())
            times.append(summary.step_time_s)
    return times


def test_the_bound_holds_for_stages_that_lend_each_other_memory():
    graph = mlp(rows=4, width=16, hidden=64, blocks=6, optimizer=False)
    tight, roomy = (searched(graph, "pp=2,vpp=2", memory) for memory in (154_000, 158_000))
    other, summary = verify(roomy.graph, roomy.plan), tight.plan.summary
    assert other.peak_bytes <= 154_000
    assert summary.pipeline.blocks == roomy.plan.summary.pipeline.blocks
    assert 0.9 * other.step_time_s < summary.lower_bound_s <= other.step_time_s


@pytest.mark.parametrize(("owner", "name"), [(Sharing, "_bound_s"), (Estimates, "bound_s")])
def test_a_bound_above_a_plan_is_reported_and_discarded(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1e3)
    with pytest.warns(UnsoundBoundWarning):
        found = searched(TINY, "pp=2,vpp=2")
    summary = found.plan.summary
    assert (summary.status, summary.lower_bound_s) == ("feasible", 0)
    assert "fault in meshplan" in summary.warnings[-1]
    assert found.search.lower_bound_s < 0.99 * summary.step_time_s


def test_blocks_move_off_a_stage_that_does_not_fit():
    found = searched(with_wide_head(6), "pp=2,vpp=1", 140_000)
    assert verify(found.graph, found.plan).peak_bytes <= 140_000


@pytest.mark.thorough
def test_with_blocks_moved_the_search_equals_an_exhaustive_one():
    graph = with_wide_head(6)
    found, times = searched(graph, "pp=2,vpp=1", 140_000), time_of_every_cut(graph, 140_000)
    assert found.plan.summary.step_time_s == pytest.approx(min(times))
    assert found.search.lower_bound_s <= min(times)


def test_the_gap_over_all_set_ups_covers_the_cuts_that_were_not_tried(monkeypatch):
    monkeypatch.setattr(
        "meshplan.solver.studies.pipelines.settling.offered_cuts", lambda *_: [(1.0, (0, 1, 4))]
    )
    found, times = searched(TINY, "pp=2,vpp=1", 200_000), time_of_every_cut(TINY, 200_000)
    assert found.search.lower_bound_s <= min(times) < found.plan.summary.lower_bound_s


@pytest.mark.parametrize(
    ("blocks", "memory", "status"),
    [pytest.param(2, 70_000, "infeasible", marks=pytest.mark.thorough), (6, 120_000, "unknown")],
)
def test_a_set_up_is_infeasible_only_once_every_cut_is_refused(blocks, memory, status):
    search = searched(with_wide_head(blocks), "pp=2,vpp=1", memory).search
    assert search.setups[0].summary.status == status
    assert search.is_refused == (status == "infeasible")
    assert not (search.is_refused and time_of_every_cut(with_wide_head(blocks), memory))


@pytest.mark.parametrize("freedom", ["any", "ends", "even"])
def test_bounds_and_capped_cuts_agree_with_a_list_of_all_that_the_runtime_allows(freedom):
    asked, rewriter = asking(DEEP, devices(4), 16, micro_batch=1), Rewriter(DEEP)
    request = resolve_search(asked)
    limits = request.runtime.setups.model_copy(update={"degrees": ("pp", "vpp"), "cuts": freedom})
    runtime = request.runtime.model_copy(update={"setups": limits})
    request = request.model_copy(update={"runtime": runtime})
    search = DegreeSearch(Outline(rewriter.chain, rewriter.dims, request, 16), request, asked)

    def is_allowed(cuts):
        blocks = [min(end, 9) - max(start, 1) for start, end in pairwise(cuts)]
        return len(set({"any": [], "ends": blocks[1:-1], "even": blocks}[freedom])) <= 1

    for each in (each for each in search.candidates if each.pp > 1):
        ways = ((0, *inner, 10) for inner in combinations(range(1, 10), each.stages - 1))
        allowed = set(filter(is_allowed, ways))
        assert set(every_cut(search.estimates, each)) == allowed
        least_s = min(search.estimates.bound_s(each, cuts) for cuts in allowed)
        assert search.estimates.bound_s(each) <= least_s * (1 + 1e-9)
        for rank, most in ((rank, most) for rank in range(each.pp) for most in range(6)):
            within = {cuts for cuts in allowed if pieces_by_rank(cuts, each.pp)[rank] <= most}
            assert cuts_within(search.estimates, each, {rank: most}) in (within or {None})


@pytest.mark.parametrize("spare_bytes", [-1, 0])
def test_a_refusal_rules_out_larger_micro_batches_so_that_the_search_can_decide(spare_bytes):
    one, options = devices(1), {"runtime": "accelerate"}
    roomy = search_setups(TINY, asking(TINY, one, 16, options=options), solved).search.setups
    peaks = []
    for setup in roomy:
        graph = rebatch(TINY, setup.batch)
        own = Options(**options, recipe=setup.recipe, accumulate=setup.accumulate)
        request = resolve_request(graph.hash, one, None, 60, own)
        peaks.append(solved(graph, request).summary.peak_bytes)
    asked = asking(TINY, one, 16, min(peaks) + spare_bytes, options=options)
    search = search_setups(TINY, asked, solved).search
    assert len(search.setups) > asked.max_solves
    assert (search.is_refused, search.best is None) == (spare_bytes < 0,) * 2
    assert search.best or any("smaller micro-batch" in each.verdict for each in search.setups)


def with_frozen_table(readers):
    """Three blocks between an embedding and a head. Those in `readers` read one frozen weight."""
    build = Builder()
    table, x = build.tensor([16, 16], "parameter"), build.input(4, 16)
    for part, scope in enumerate(["embed", "layers.0", "layers.1", "layers.2", "head"]):
        build.scope = scope
        x = build.linear(x, 16)
        if part in readers:
            y = build.op("mm", [x, table], [4, 16], "m k, k n -> m n", flops=2048)

            def backward(dy, x=x):
                rule = "m n, k n -> m k"
                return {x: build.op("mm", [dy, table], [4, 16], rule, "backward", flops=2048)}

            x = build._record(y, backward)
    return build.finish(x)


@pytest.mark.parametrize("readers", [(0, 4), (1, 2, 3)], ids=["ends", "blocks"])
def test_a_frozen_weight_that_several_blocks_read_counts_once(readers):
    graph = with_frozen_table(readers)
    rewriter, weights = Rewriter(graph), [t for t in graph.tensors if t.role == "parameter"]
    outline = Outline(rewriter.chain, rewriter.dims, resolve_search(asking(graph, TWO, 2)), 2)
    assert len(outline) == 5
    assert outline.costs(0, 5).dense_bytes == sum(tensor.size_bytes for tensor in weights)


def test_under_a_work_limit_the_seconds_of_the_solves_decide_nothing():
    def requests(seconds):
        asked = []

        def solve(graph, request, start):
            asked.append(request)
            found = solved(graph, request)
            return Answer(found.summary.model_copy(update={"solve_time_s": seconds}), found.plan)

        search_setups(TINY, asking(TINY, TWO, 4, 15_000, options={"work_limit": 5}), solve)
        return asked

    quick = requests(0.0)
    assert quick == requests(50.0)
    assert all(each.time_limit_s >= 10 * each.options.work_limit for each in quick)
