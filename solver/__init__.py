"""A request in, a verified plan out. OR-Tools is imported only when a solve begins."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshplan.solver.search.solve import Outcome, solve

__all__ = ["PLANNER_VERSION", "Outcome", "solve"]

PLANNER_VERSION = "3"
"""Part of every cache key. Raise it when the search space or the cost model changes."""


def __getattr__(name: str) -> Any:
    if name not in ("Outcome", "solve"):
        raise AttributeError(name)
    from meshplan.solver.search import solve as search

    return getattr(search, name)
