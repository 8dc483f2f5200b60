"""The baseline for captured graphs: the joint model, unreduced, under CP-SAT's default settings.

    python -m benchmarks.baselines.plain_joint GRAPH DEVICES SECONDS [MEMORY]

No blocks are tied or counted, and there is no start, relaxation or repair. Memory rows are still
added as solutions break them, since a row for every step could not be written in the time.
Prints the seconds per step of a plan that fits, or nothing.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort, Style, minimise
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.search.refine import violated_peaks
from meshplan.solver.space.space import Space

# For starting and for CP-SAT's soft limit. Building the model cannot be interrupted from within.
GRACE_S = 3


def plain_step_time_s(graph: Path, devices: str, seconds: float, memory: str | None) -> float:
    """Runs this baseline in a process of its own. The time is infinite if it found no plan."""
    command = [
        sys.executable,
        "-m",
        __name__,
        graph,
        devices,
        str(seconds),
        *filter(None, [memory]),
    ]
    root = Path(__file__).parents[2]
    try:
        printed = subprocess.check_output(command, cwd=root, timeout=seconds + GRACE_S)
    except subprocess.TimeoutExpired:
        return math.inf
    return float(printed or math.inf)


def step_time_s(graph: Graph, request: Request, clock: Clock) -> float | None:
    space, budget_bytes = Space(graph, request, ties_blocks=False), request.memory_budget_bytes
    model = JointModel(space, Subspace.everything(space), space.least_compute_s(), budget_bytes)
    objective, effort = model.time, Effort(clock, len(os.sched_getaffinity(0)), style=Style.DEFAULT)
    while not clock.is_up:
        rows = model.memory_within(budget_bytes // model.unit_bytes)
        solutions = minimise(model.program, objective, rows, effort).solutions
        schedules = [Schedule(space, model.variables.decode(values)) for values in solutions]
        if fitting := [s.time_s for s in schedules if s.needed_bytes <= budget_bytes]:
            return min(fitting)
        peaks = violated_peaks(schedules[-1].loads, budget_bytes) if schedules else []
        if not sum(map(model.add_cut, peaks[: Parameters.cuts_per_round])):
            break
    return None


def main(path: str, devices: str, seconds: str, memory: str | None = None) -> None:
    clock = Clock.start(float(seconds))
    graph = Graph.load(path)
    request = resolve_request(graph.hash, devices, memory, float(seconds))
    if found_s := step_time_s(graph, request, clock):
        print(found_s)


if __name__ == "__main__":
    main(*sys.argv[1:])
