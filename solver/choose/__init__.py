"""The choose engine: one label per node, under pairwise costs and a memory limit.

`search` turns a `problem` into a `network` and shrinks that once, keeping the optimum (`pruning`,
`contraction`). Then two kinds of search run side by side in `lanes`, until they meet.

`proving` raises the bound by `dual` ascent: message passing, with Lagrange `multipliers` on the
memory rows that break. CP-SAT (`exact`) searches the labels and pairs of least reduced cost, and
twice as many each time it finishes; once all within the gap are searched, the answer is optimal.

`improving` dives from the dual to labels, anneals them with `moves` on random trees, and lets CP-
SAT mix the latest results with the best. Every answer is scored again in whole numbers.
"""

from meshplan.solver.choose.problem import Choice, Problem
from meshplan.solver.choose.search import choose

__all__ = ["Choice", "Problem", "choose"]
