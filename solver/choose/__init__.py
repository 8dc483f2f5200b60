"""The choose engine: one label per node, under pairwise costs and a memory limit."""

from meshplan.solver.choose.problem import Choice, Problem
from meshplan.solver.choose.search import choose

__all__ = ["Choice", "Problem", "choose"]
