"""Problems in public formats that enter at one engine, and the summary of an answer to one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshplan.schemas.document import Record
from meshplan.schemas.sharding_problem import ShardingProblem

MOST_TOTAL_BYTES = 2**60
"""Of all the sizes in a problem, so that the engines' sums fit in 64 bits."""


class Buffer(NamedTuple):
    """Alive from `lower` up to, but not at, `upper`."""

    id: str
    lower: int
    upper: int
    size: int


@dataclass(frozen=True)
class BufferList:
    """Give each buffer an offset, so that those alive together do not overlap."""

    buffers: tuple[Buffer, ...]


class RematNode(NamedTuple):
    """`inputs` are places in the graph's `nodes`."""

    id: int | str
    cost: int | float
    size: int
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class RematGraph:
    """Run every node at least once, at the least cost, with the peak within a budget.

    A result lives from the run that makes it through the last run that reads it. The nodes come
    in the file's order, with inputs before their readers.
    """

    nodes: tuple[RematNode, ...]


PublicProblem = ShardingProblem | RematGraph | BufferList
ProblemKind = Literal["sharding", "recomputation", "offsets"]


class ProblemSummary(Record):
    """Has the keys of a plan's summary, in the file's own units. A packing costs its height."""

    format: Literal["meshplan.problem-summary/1"] = "meshplan.problem-summary/1"
    problem: ProblemKind
    status: Literal["optimal", "feasible", "infeasible", "unknown"]
    step_time_s: int | float | None = None
    lower_bound_s: int | float | None = None
    gap: float | None = None
    peak_bytes: int | None = None
    memory_budget_bytes: int | None = None
    min_memory_bytes: int | None = None
    min_memory_proved: bool | None = None
    found_after_s: float | None = None
    solve_time_s: float = 0.0
