"""Where to cut a model's pieces into the stages of a set-up."""

import math
from collections.abc import Callable
from itertools import accumulate, combinations

from meshplan.solver.studies.pipelines.assembly import Cuts
from meshplan.solver.studies.pipelines.candidates import Candidate, needs_equal_stages
from meshplan.solver.studies.pipelines.estimates import Estimates

# Where there are no more ways to cut than this, every one is offered.
FEW_CUTS = 6
BISECTIONS = 10


def offered_cuts(estimates: Estimates, candidate: Candidate) -> list[tuple[float, Cuts]]:
    """The cuts that are worth a solve, each after its estimated step time, the fastest first."""
    pieces, stages = len(estimates.outline), candidate.stages
    freedom = estimates.request.runtime.setups.cuts
    if needs_equal_stages(estimates.request, candidate.shape.recipe):
        freedom = "even"
    is_few = freedom == "any" and math.comb(pieces - 1, stages - 1) <= FEW_CUTS
    if is_few or stages == 1:
        ways = [(0, *inner, pieces) for inner in combinations(range(1, pieces), stages - 1)]
    elif freedom == "any":
        ways = [_longest_least(estimates, candidate), _dealt(estimates, candidate)]
    else:
        ways = _with_equal_middle(pieces, stages, freedom == "ends")
    ranked = sorted((estimates.step_s(candidate, cuts), cuts) for cuts in set(ways))
    return ranked if is_few else ranked[:1]


def _longest_least(estimates: Estimates, candidate: Candidate) -> Cuts:
    """Makes the slowest stage as fast as can be. The first, with most in flight, get the rest."""
    outline, shape = estimates.outline, candidate.shape
    in_flight = [estimates.in_flight(candidate, rank) for rank in range(candidate.pp)]

    def time_s(stage: int, start: int, end: int) -> float:
        costs = outline.costs(start, end)
        if candidate.vpp > 1:
            return estimates.least_pass_s(shape, costs)
        load = estimates.load(shape, costs, in_flight[stage])
        return load.pass_s + load.optimizer_s / shape.micro_batches

    best = _filled(len(outline), candidate.stages, time_s, math.inf)
    assert best is not None
    low_s, high_s = 0.0, max(time_s(at, best[at], best[at + 1]) for at in range(candidate.stages))
    for _ in range(BISECTIONS + int(math.log2(candidate.stages))):
        limit_s = math.sqrt(low_s * high_s) or high_s / (2 * candidate.stages)
        if cuts := _filled(len(outline), candidate.stages, time_s, limit_s):
            best, high_s = cuts, limit_s
        else:
            low_s = limit_s
    return best


def _filled(
    pieces: int, stages: int, time_s: Callable[[int, int, int], float], limit_s: float
) -> Cuts | None:
    """Gives each stage, from the last on, as many pieces as keep it within the limit."""
    cuts = [pieces]
    for stage in reversed(range(stages)):
        end = cuts[-1]
        start = end - 1 if stage else 0
        if time_s(stage, start, end) > limit_s:
            return None
        while start > stage and time_s(stage, start - 1, end) <= limit_s:
            start -= 1
        cuts.append(start)
    return tuple(reversed(cuts))


def _dealt(estimates: Estimates, candidate: Candidate) -> Cuts:
    """Deals the blocks one by one to the rank that has least, as if they were all alike."""
    outline, pp, stages = estimates.outline, candidate.pp, candidate.stages
    pieces = len(outline)
    first_s, middle_s, last_s = (
        estimates.least_pass_s(candidate.shape, outline.costs(*ends))
        for ends in ((0, 1), (1, pieces - 1), (pieces - 1, pieces))
    )
    block_s = middle_s / (pieces - 2)
    counts, times = [1] * stages, [first_s, *[block_s] * (stages - 2), last_s]
    of_rank = [sum(times[rank::pp]) for rank in range(pp)]
    for _ in range(pieces - stages):
        rank = min(reversed(range(pp)), key=lambda rank: round(of_rank[rank] / (block_s or 1), 6))
        stage = min(reversed(range(rank, stages, pp)), key=times.__getitem__)
        counts[stage] += 1
        times[stage] += block_s
        of_rank[rank] += block_s
    return tuple(accumulate(counts, initial=0))


def _with_equal_middle(pieces: int, stages: int, ends_may_differ: bool) -> list[Cuts]:
    """Equally many blocks on every stage, or on all but the first and the last."""
    blocks, ways = pieces - 2, []
    for length in range(1, blocks + 1):
        rest = blocks - length * (stages - 2)
        firsts = range(max(0, rest // 2 - 1), rest // 2 + 3) if ends_may_differ else [length]
        is_near = stages > 2 and abs(length - blocks / stages) < 2
        for first in firsts if is_near or length == max(1, blocks // stages) else ():
            if 0 <= first <= rest and (ends_may_differ or rest == 2 * length):
                counts = [1 + first, *[length] * (stages - 2), 1 + rest - first]
                ways.append(tuple(accumulate(counts, initial=0)))
    return ways
