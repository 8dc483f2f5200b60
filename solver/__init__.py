"""A request in, a verified plan out. OR-Tools is imported only when a solve begins.

Each folder imports only those before it:

    engines      general methods: the integer program, its LP, branching, CP-SAT, the clock
    choose       labels with pairwise costs under a memory limit
    space        what may be chosen, and its price
    schedule     choices as timed events, with their memory, buckets and arena
    model        the joint model: variables, constraints, objective
    heuristics   functions that return candidates
    emit         the plan document
    search       parameters, the incumbent, and the list of stages
    process      the supervised child
    studies      series of solves
    contests     the public problem formats
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshplan.solver.search.outcome import Outcome
    from meshplan.solver.search.solve import solve


__all__ = ["PLANNER_VERSION", "Outcome", "solve"]

PLANNER_VERSION = "6"
"""Part of every cache key. Raise it when the search space or the cost model changes."""


def __getattr__(name: str) -> Any:
    if name not in ("Outcome", "solve"):
        raise AttributeError(name)
    return getattr(import_module("meshplan.solver.search.solve"), name)
