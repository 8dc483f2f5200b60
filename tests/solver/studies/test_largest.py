import pytest

from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer
from meshplan.schemas.studies import SetupRequest
from meshplan.schemas.summary import Peak, Summary
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.search.solve import solve
from meshplan.solver.studies.largest import MOST_CHECKS, Check, Ladder
from meshplan.solver.studies.rebatch import rebatch
from meshplan.solver.studies.setups import search_setups
from tests.schemas.examples import mlp

REQUEST = resolve_request("0" * 64, "h100", 10**6)
FIXED_BYTES = 10**5
GROWTHS = {
    "linear": lambda size, edge: size / edge,
    "quadratic": lambda size, edge: (size / edge) ** 2,
    "nearly flat": lambda size, edge: 1 + 1e-3 * (size > edge),
    "unknown": lambda size, edge: None,
}


def checked(size, edge, growth):
    summary = Summary.unknown(REQUEST, "")
    if size <= edge:
        return Check(size, summary.model_copy(update={"step_time_s": 1.0}))
    share = growth(size, edge)
    peak = Peak.model_construct(bytes_by_kind={"parameters": FIXED_BYTES})
    least = share and round(FIXED_BYTES + share * (REQUEST.memory_budget_bytes - FIXED_BYTES))
    return Check(size, summary.model_copy(update={"min_memory_bytes": least, "peak": peak}))


@pytest.mark.parametrize("growth", GROWTHS)
@pytest.mark.parametrize("first", [64, 2**17])
def test_the_ladder_ends_at_the_largest_that_fits_however_memory_grows(growth, first):
    ladder = Ladder(64, 2**17, 5)
    for edge in (10, 64, 1000, 8192, 41_000, 2**17 - 1, 2**20):
        checks = []
        while size := ladder.next_size(checks, first):
            checks.append(checked(size, edge, GROWTHS[growth]))
        found = max((check.size for check in checks if check.fits), default=None)
        assert found == max((size for size in ladder.sizes if size <= edge), default=None)
        assert len(checks) <= (4 if (growth, first) == ("linear", 2**17) else MOST_CHECKS - 1)


def solved(graph, request, start=None):
    return Answer(*solve(graph, request, workers=1))


@pytest.mark.parametrize(("most", "limit"), [(None, "memory"), (1001, "asked")])
def test_the_largest_batch_fits_and_the_next_does_not(most, limit):
    job = JobRequest.of(mlp(), "h100:2", "8GiB", 30, {"recipe": "fsdp"})
    found = search_setups(
        mlp(), SetupRequest.around(job, largest="batch", global_batch=most), solved
    )
    largest = found.search.largest
    assert (largest.limit, found.search.global_batch) == (limit, largest.size)
    assert found.plan.request.graph_hash == rebatch(mlp(), largest.size).hash
    if most:
        assert largest.size == 1000
    else:
        larger = rebatch(mlp(), 2 * round(0.51 * largest.size))
        request = found.plan.request.model_copy(update={"graph_hash": larger.hash})
        assert solved(larger, request).plan is None
