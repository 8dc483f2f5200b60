"""The baseline for captured graphs: the joint model, unreduced, under CP-SAT's default settings.

    python -m benchmarks.plain_joint GRAPH DEVICES SECONDS [MEMORY]

No blocks are tied or counted, and there is no start, relaxation or repair. Memory rows are still
added as solutions break them, since a row for every step could not be written in the time.
Prints the step time of a plan that fits, or nothing.
"""

import math
import os
import sys
import time
from unittest.mock import patch

from ortools.sat.python import cp_model_helper as sat

from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.engines import cpsat
from meshplan.solver.engines.program import Row
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.scope import Scope
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.refine import ROWS_PER_ROUND, crests
from meshplan.solver.space import blocks
from meshplan.solver.space.space import Space


def default_parameters(effort: cpsat.Effort) -> sat.SatParameters:
    parameters = sat.SatParameters()
    parameters.max_time_in_seconds, parameters.num_workers = effort.seconds, effort.workers
    return parameters


@patch.object(blocks, "MIN_NODES_TO_TIE", math.inf)
@patch.object(cpsat, "_parameters", default_parameters)
def step_time_s(graph: Graph, request: Request, deadline: float) -> float | None:
    space, budget_bytes = Space(graph, request), request.memory_budget_bytes
    model = JointModel(space, Scope.everything(space), space.least_compute_s(), budget_bytes)
    objective, workers = model.time, len(os.sched_getaffinity(0))
    while (seconds := deadline - time.monotonic()) > 0:
        limit = budget_bytes // model.unit_bytes
        rows = [Row(held - limit, is_equality=False) for held in model.held.values()]
        result = cpsat.minimise(model.program, objective, rows, cpsat.Effort(seconds, workers, 0))
        schedules = [Schedule(space, model.decode(values)) for values in result.solutions]
        if fitting := [s.time_s for s in schedules if s.needed_bytes <= budget_bytes]:
            return min(fitting)
        broken = crests(schedules[-1].loads, budget_bytes) if schedules else []
        if not sum(map(model.watch, broken[:ROWS_PER_ROUND])):
            break
    return None


def main(path: str, devices: str, seconds: str, memory: str | None = None) -> None:
    deadline = time.monotonic() + float(seconds)
    graph = Graph.load(path)
    request = resolve_request(graph.hash, devices, memory, float(seconds))
    if found_s := step_time_s(graph, request, deadline):
        print(f"step {found_s * 1e3:,.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
