"""Pipelined plans with given degrees, cuts and schedule."""

from itertools import pairwise

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.pipeline import in_flight_by_stage
from meshplan.schemas.request import Options
from meshplan.simulator.pipeline.course import Timetable
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from meshplan.solver.studies.pipelines import assembly
from meshplan.solver.studies.rewriting import Rewriter
from meshplan.solver.studies.study import Trial


def pipelined(graph, devices, degrees, schedule, micro_batches, cuts=None, memory=None, **options):
    """A verified plan for a graph that has the rows of one micro-batch on all data ranks.

    `cuts` gives the first unit of each stage, and then the number of units; by default the blocks
    are shared out evenly. Each stage is solved with the whole budget.
    """
    rewriter = Rewriter(graph)
    chain, degrees = rewriter.chain, Degrees.parse(degrees)
    whole = resolve_request(graph.hash, devices, memory, 20, Options(**options))
    count, blocks = degrees.pp * (degrees.vpp or 1), len(chain) - 2
    cuts = cuts or (0, *(1 + blocks * at // count for at in range(1, count)), len(chain))
    table = Timetable(whole.devices, schedule, degrees.pp, count, micro_batches)
    plans = []
    for at, ends in enumerate(pairwise(cuts)):
        stage, shared = rewriter.rewritten(None, ends)
        in_flight = in_flight_by_stage(table.actions(at % degrees.pp))[at]
        budget_bytes = whole.memory_budget_bytes
        request = assembly.stage_request(whole, degrees, micro_batches, in_flight, budget_bytes)
        request = Trial(request).request_for(stage.hash, shared)
        plans.append(solve(stage, request, workers=1).plan)
    ties = assembly.ties_of(assembly.tied_parameters(chain), cuts, request)
    summaries = [plan.summary for plan in plans]
    summary = assembly.pipeline_summary(whole, table, degrees, cuts, summaries, ties)
    return assembly.pipeline_plan(chain, summary, cuts, cuts[:-1], plans)
