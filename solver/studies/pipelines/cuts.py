"""Where to cut a model's pieces into the stages of a set-up."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, combinations, pairwise

from meshplan.solver.studies.pipelines.assembly import Cuts
from meshplan.solver.studies.pipelines.candidates import Candidate, needs_equal_stages
from meshplan.solver.studies.pipelines.estimates import Estimates

# Where there are no more ways to cut than this, every one is offered.
FEW_CUTS = 6
BISECTIONS = 10

Caps = Mapping[int, int]
"""For some ranks, the most pieces that all their stages may have together."""


def every_cut(estimates: Estimates, candidate: Candidate) -> Iterator[Cuts]:
    """All the cuts that the runtime allows, which may be too many to list."""
    pieces, stages = len(estimates.outline), candidate.stages
    freedom = _freedom(estimates, candidate)
    if freedom == "any" or stages == 1:
        return ((0, *inner, pieces) for inner in combinations(range(1, pieces), stages - 1))
    return _with_equal_middle(pieces, stages, freedom == "ends")


def offered_cuts(estimates: Estimates, candidate: Candidate) -> list[tuple[float, Cuts]]:
    """The cuts that are worth a solve, each after its estimated step time, the fastest first."""
    pieces, stages = len(estimates.outline), candidate.stages
    is_free = _freedom(estimates, candidate) == "any"
    if stages == 1 or (is_free and math.comb(pieces - 1, stages - 1) <= FEW_CUTS):
        return _ranked(estimates, candidate, every_cut(estimates, candidate))
    if is_free:
        return _ranked(estimates, candidate, _balanced(estimates, candidate, {}))[:1]
    ways = _with_equal_middle(pieces, stages, _freedom(estimates, candidate) == "ends", True)
    return _ranked(estimates, candidate, ways)[:1]


def cuts_within(estimates: Estimates, candidate: Candidate, caps: Caps) -> Cuts | None:
    """The likeliest cuts that keep to the caps, if there are any."""
    if _freedom(estimates, candidate) == "any":
        ways = _balanced(estimates, candidate, caps)
    else:
        every = every_cut(estimates, candidate)
        ways = [cuts for cuts in every if _keeps_to(caps, pieces_by_rank(cuts, candidate.pp))]
        ways = sorted(ways, key=lambda cuts: estimates.bound_s(candidate, cuts))[:FEW_CUTS]
    return next((cuts for _, cuts in _ranked(estimates, candidate, ways)), None)


def pieces_by_rank(cuts: Cuts, ranks: int) -> list[int]:
    counts = [end - start for start, end in pairwise(cuts)]
    return [sum(counts[rank::ranks]) for rank in range(ranks)]


def _keeps_to(caps: Caps, counts: list[int]) -> bool:
    return all(counts[rank] <= most for rank, most in caps.items())


def _freedom(estimates: Estimates, candidate: Candidate) -> str:
    is_even = needs_equal_stages(estimates.request, candidate.shape.recipe)
    return "even" if is_even else estimates.request.runtime.setups.cuts


def _ranked(
    estimates: Estimates, candidate: Candidate, ways: Iterable[Cuts]
) -> list[tuple[float, Cuts]]:
    return sorted((estimates.step_s(candidate, cuts), cuts) for cuts in set(ways))


def _balanced(estimates: Estimates, candidate: Candidate, caps: Caps) -> list[Cuts]:
    pieces = len(estimates.outline)
    most = [caps.get(rank, pieces) for rank in range(candidate.pp)]
    if min(most) < candidate.vpp or sum(most) < pieces:
        return []
    ways = [_dealt(estimates, candidate, most)]
    if candidate.vpp == 1 or not caps:
        ways.append(_longest_least(estimates, candidate, most * candidate.vpp))
    return ways


def _longest_least(estimates: Estimates, candidate: Candidate, most: list[int]) -> Cuts:
    """Makes the slowest stage as fast as can be. The first, with most in flight, get the rest."""
    outline, shape = estimates.outline, candidate.shape
    in_flight = [estimates.in_flight(candidate, rank) for rank in range(candidate.pp)]

    def time_s(stage: int, start: int, end: int) -> float:
        costs = outline.costs(start, end)
        if candidate.vpp > 1:
            return estimates.least_pass_s(shape, costs)
        load = estimates.load(shape, costs, in_flight[stage])
        return load.pass_s + load.optimizer_s / shape.micro_batches

    best = _filled(len(outline), most, time_s, math.inf)
    assert best is not None
    low_s, high_s = 0.0, max(time_s(at, best[at], best[at + 1]) for at in range(candidate.stages))
    for _ in range(BISECTIONS + int(math.log2(candidate.stages))):
        limit_s = math.sqrt(low_s * high_s) or high_s / (2 * candidate.stages)
        if cuts := _filled(len(outline), most, time_s, limit_s):
            best, high_s = cuts, limit_s
        else:
            low_s = limit_s
    return best


def _filled(
    pieces: int, most: list[int], time_s: Callable[[int, int, int], float], limit_s: float
) -> Cuts | None:
    """Gives each stage, from the last on, as many pieces as keep it within both limits."""
    cuts = [pieces]
    for stage in reversed(range(len(most))):
        end = cuts[-1]
        start = end - 1 if stage else 0
        if end - start > most[stage] or time_s(stage, start, end) > limit_s:
            return None
        while start > max(stage, end - most[stage]) and time_s(stage, start - 1, end) <= limit_s:
            start -= 1
        cuts.append(start)
    return tuple(reversed(cuts))


def _dealt(estimates: Estimates, candidate: Candidate, most: list[int]) -> Cuts:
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
        free = (rank for rank in reversed(range(pp)) if sum(counts[rank::pp]) < most[rank])
        rank = min(free, key=lambda rank: round(of_rank[rank] / (block_s or 1), 6))
        stage = min(reversed(range(rank, stages, pp)), key=times.__getitem__)
        counts[stage] += 1
        times[stage] += block_s
        of_rank[rank] += block_s
    return tuple(accumulate(counts, initial=0))


def _with_equal_middle(
    pieces: int, stages: int, ends_may_differ: bool, is_balanced: bool = False
) -> Iterator[Cuts]:
    """Equally many blocks on every stage, or on all but the first and the last."""
    blocks = pieces - 2
    for length in range(1, blocks + 1):
        rest = blocks - length * (stages - 2)
        firsts = range(max(0, rest // 2 - 1), rest // 2 + 3) if is_balanced else range(rest + 1)
        is_open = stages > 2 and (not is_balanced or abs(length - blocks / stages) < 2)
        if is_open or length == max(1, blocks // stages):
            for first in firsts if ends_may_differ else [length]:
                if first <= rest and (ends_may_differ or rest == 2 * length):
                    counts = [1 + first, *[length] * (stages - 2), 1 + rest - first]
                    yield tuple(accumulate(counts, initial=0))
