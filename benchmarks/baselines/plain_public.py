"""The baselines for recomputation and offsets: one plain CP-SAT model of the whole problem.

    python -m benchmarks.baselines.plain_public PROBLEM SECONDS ANSWER BUDGET

Each answer replaces the last in the file, so the process may be killed at any time.
"""

import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

from ortools.sat.python import cp_model

from meshplan.cli.inputs import read_input
from meshplan.solver.contests.buffer_list import write_offsets
from meshplan.solver.contests.problems import BufferList, RematGraph

Value = Callable[[cp_model.IntVar], int]
AnswerText = Callable[[Value], str]


def offsets_model(model: cp_model.CpModel, problem: BufferList, capacity: int) -> AnswerText:
    buffers = problem.buffers
    offsets = [model.new_int_var(0, capacity - b.size, "") for b in buffers]
    model.add_no_overlap_2d(
        [model.new_fixed_size_interval_var(b.lower, b.upper - b.lower, "") for b in buffers],
        [
            model.new_fixed_size_interval_var(offset, buffer.size, "")
            for offset, buffer in zip(offsets, buffers, strict=True)
        ],
    )
    return lambda value: write_offsets(problem, [value(offset) for offset in offsets])


def remat_model(model: cp_model.CpModel, graph: RematGraph, budget: int) -> AnswerText:
    """Nodes keep their order, and each may run once more, before a later node's first run."""
    nodes, count = graph.nodes, len(graph.nodes)
    horizon, unit = count * count, math.gcd(*(node.size for node in nodes))
    repeats = [model.new_bool_var("") for _ in nodes]
    starts, ends, intervals = [], [], []
    for index, repeat in enumerate(repeats):
        stages = range(index + 1, count + 1)
        again = cp_model.Domain.from_values([stage * count + index for stage in stages])
        starts.append((index * count + index, model.new_int_var_from_domain(again, "")))
        ends.append([model.new_int_var(0, horizon + count, "") for _ in range(2)])
        for start, end, runs in zip(starts[-1], ends[-1], (True, repeat), strict=True):
            length = model.new_int_var(1, horizon, "")
            intervals.append(model.new_optional_interval_var(start, length, end, runs, ""))
    model.add_cumulative(
        intervals, [n.size // unit for n in nodes for _ in range(2)], budget // unit
    )
    for index, node in enumerate(nodes):
        for start, runs in zip(starts[index], ([], [repeats[index]]), strict=True):
            for source in node.inputs:
                is_late = model.new_bool_var("")
                model.add_implication(is_late, repeats[source])
                model.add(starts[source][1] < start).only_enforce_if(is_late)
                model.add(starts[source][1] > start).only_enforce_if(
                    ~is_late, *runs, repeats[source]
                )
                model.add(ends[source][1] > start).only_enforce_if(is_late)
                model.add(ends[source][0] > start).only_enforce_if(~is_late, *runs)
    model.minimize(sum(node.cost * repeat for node, repeat in zip(nodes, repeats, strict=True)))

    def answer(value: Value) -> str:
        times = [first for first, _ in starts]
        times += [value(pair[1]) for pair, runs in zip(starts, repeats, strict=True) if value(runs)]
        return json.dumps([nodes[time % count].id for time in sorted(times)])

    return answer


class Saver(cp_model.CpSolverSolutionCallback):
    def __init__(self, answer: AnswerText, path: Path) -> None:
        super().__init__()
        self._answer, self._path = answer, path

    def on_solution_callback(self) -> None:
        draft = self._path.with_suffix(".draft")
        draft.write_text(self._answer(self.value), encoding="utf-8")
        draft.replace(self._path)


def main() -> None:
    path, seconds, answer_path, budget = sys.argv[1:]
    problem, model = read_input(Path(path)), cp_model.CpModel()
    build = offsets_model if isinstance(problem, BufferList) else remat_model
    answer = build(model, problem, int(budget))
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = float(seconds)
    solver.parameters.num_workers = len(os.sched_getaffinity(0))
    solver.solve(model, Saver(answer, Path(answer_path)))


if __name__ == "__main__":
    main()
