"""Problems in public formats that enter at one engine, and the summary of an answer to one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshplan.schemas.document import Record

Table = list[int | None]
"""Costs, with None for what is forbidden."""


@dataclass(frozen=True)
class ShardingProblem:
    """XLA's problem: one strategy per node, at the least cost, within `usage_limit`.

    `node_costs` and `usages` have an entry per node and strategy. A node holds its usage over its
    half-open interval. An edge's table is row-major, with a row per strategy of its first node.
    Most tables are repeats, so edge `e` names its own as `tables[edge_tables[e]]`.
    """

    node_costs: list[Table]
    usages: list[list[int]]
    intervals: list[tuple[int, int]]
    edges: list[tuple[int, int]]
    edge_tables: list[int]
    tables: list[Table]
    usage_limit: int | None = None


class ListedBuffer(NamedTuple):
    """A buffer that is alive from `lower` up to, but not at, `upper`."""

    id: str
    lower: int
    upper: int
    size: int


@dataclass(frozen=True)
class BufferList:
    """The problem of giving buffers offsets, so that those alive together do not overlap."""

    buffers: tuple[ListedBuffer, ...]


class RematNode(NamedTuple):
    """A node of a recomputation problem. `inputs` are places in the graph's `nodes`."""

    id: int | str
    cost: int | float
    size: int
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class RematGraph:
    """The problem of running every node at least once, at the least cost, within a budget.

    A result lives from the run that makes it through the last run that reads it. The nodes come in
    the file's order, with inputs before their readers.
    """

    nodes: tuple[RematNode, ...]


PublicProblem = ShardingProblem | RematGraph | BufferList
ProblemKind = Literal["sharding", "recomputation", "offsets"]


class ProblemSummary(Record):
    """An answer's summary: a plan's keys, in the file's units. A packing costs its height."""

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
