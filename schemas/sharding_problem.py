"""A sharding problem given as explicit tables, as XLA's auto-sharding pass exports it."""

from dataclasses import dataclass

Table = list[int | None]
"""Costs, with None for what is forbidden."""


@dataclass(frozen=True)
class ShardingProblem:
    """Choose one strategy per node, at the least cost, with usage never above `usage_limit`.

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
