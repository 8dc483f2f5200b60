"""The search for better labels: dives, annealing and fusion in turn, each time for longer."""

from meshplan.solver.choose.annealing import anneal
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.diving import dive
from meshplan.solver.choose.dual import Ascent, Dual, first_dual
from meshplan.solver.choose.fusing import fuse
from meshplan.solver.choose.lanes import Lane, Report, Search

GROWTH = 1.25


def improve(core: Core, lane: Lane) -> Search:
    network = core.network
    effort = 0.005 + 1e-7 * network.size
    ascent = Ascent(core, first_dual(core))
    yield from ascent.cool(lane, 0.01, 0.01, 4)
    yield from ascent.settle(2)
    yield Report(0.0, bound=ascent.bound)
    own_dual = Dual(ascent.messages, ascent.prices)
    walked = yield from anneal(core, lane, ascent.labels, ascent.prices, 0.01, effort)
    while True:
        effort *= GROWTH
        if lane.labels is None:
            walked = yield from anneal(core, lane, walked.labels, walked.prices, 0.01, effort)
        ascent = yield from dive(core, lane, lane.dual or own_dual, effort)
        prices = ascent.prices.dearest(network, 0.01)
        fresh = yield from anneal(core, lane, ascent.labels, prices, 0.1, effort)
        if lane.labels is not None:
            heat = 10 ** lane.random.uniform(-1.5, 0.5)
            walked = yield from anneal(core, lane, lane.labels, prices, heat, effort)
            parents = (lane.labels, fresh.labels, walked.labels)
            yield from fuse(core, lane, parents, walked.prices.rows, effort / 2)
