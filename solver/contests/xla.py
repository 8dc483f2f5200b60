"""Reads the sharding problems of XLA, in the JSON format of the `google/iopddl` contest."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from meshplan.schemas.document import decode_json
from meshplan.schemas.errors import InputError
from meshplan.solver.contests.problems import ShardingProblem, Table

FORBIDDEN_COST = 10**18
LARGEST = 2**63 - 1

_OPENING = re.compile(rb'\s*\{\s*"problem"')
# A long list of digits, or a string, or what the JSON decoder takes for a constant.
_PIECE = re.compile(rb'\[[0-9,\s]{100,}+\]|"(?:[^"\\]|\\.)*+"?|NaN|-?Infinity', re.DOTALL)


def decode_sharing_rows(data: bytes) -> Any:
    """Decodes JSON, but a problem's long rows, most of which repeat, only once each."""
    if not _OPENING.match(data):
        return decode_json(data)
    decode, rows = functools.cache(json.loads), []

    def set_aside(match: re.Match[bytes]) -> bytes:
        if (piece := match[0]).startswith(b'"'):
            return piece
        rows.append(decode(piece))
        return b"NaN"

    try:
        outline, pending = _PIECE.sub(set_aside, data), iter(rows)
        return json.loads(outline, parse_constant=lambda _: next(pending))
    except (ValueError, RecursionError):
        return decode_json(data)  # It says where in the file the fault is.


def is_xla(content: object) -> bool:
    """Whether decoded JSON is meant to be such a problem, well formed or not."""
    return isinstance(content, dict) and isinstance(content.get("problem"), dict)


def read_xla(content: Any) -> ShardingProblem:
    """Checks decoded JSON, or raises an `InputError` that says what to change."""
    if not is_xla(content):
        raise _bad("the top level has no object named 'problem'", "Put nodes and edges in one")
    problem = content["problem"]
    costs, usages, intervals = _columns(problem, "nodes", ("costs", "usages", "intervals"))
    ends, pair_costs = _columns(problem, "edges", ("nodes", "costs"))

    node_costs = [_table(row, f"nodes.costs[{node}]") for node, row in enumerate(costs)]
    for node, (row, usage) in enumerate(zip(costs, usages, strict=True)):
        if not row:
            raise _bad(f"nodes.costs[{node}] is empty", "Give every node a strategy")
        _check_length(usage, len(row), f"nodes.usages[{node}]", "one per strategy")
        _check_range(usage, 0, LARGEST, f"nodes.usages[{node}]")
    spans = _pairs(intervals, -LARGEST, LARGEST, "nodes.intervals", "a start and an end")
    edges = _pairs(ends, 0, len(costs) - 1, "edges.nodes", "the indices of two nodes")

    tables: list[Table] = []
    known: dict[tuple[object, ...], int] = {}
    seen: dict[int, int] = {}
    edge_tables = []
    for edge, ((tail, head), row) in enumerate(zip(edges, pair_costs, strict=True)):
        place = f"edges.costs[{edge}]"
        _check_length(row, len(costs[tail]) * len(costs[head]), place, "one per pair of strategies")
        try:
            if id(row) not in seen:
                seen[id(row)] = known.setdefault(tuple(row), len(tables))
            index = seen[id(row)]
        except TypeError:  # It holds a list or an object, which `_table` reports.
            index = len(tables)
        if index == len(tables):
            tables.append(_table(row, place))
        edge_tables.append(index)

    limit = problem.get("usage_limit")
    if limit is not None:
        _check_range([limit], 0, LARGEST, "usage_limit")
    return ShardingProblem(node_costs, usages, spans, edges, edge_tables, tables, limit)


def _bad(cause: str, cure: str) -> InputError:
    return InputError(f"Bad sharding problem: {cause}. {cure}.")


def _columns(problem: dict[str, Any], part: str, names: Sequence[str]) -> list[list[Any]]:
    """The lists under `part`, which must be equally long."""
    fields = problem.get(part)
    columns = []
    for name in names:
        column = fields.get(name) if isinstance(fields, dict) else None
        if not isinstance(column, list):
            raise _bad(
                f"{part}.{name} is missing or not a list",
                f"Give {part} the lists {', '.join(names)}",
            )
        columns.append(column)
        _check_length(column, len(columns[0]), f"{part}.{name}", f"as {part}.{names[0]} has")
    return columns


def _check_length(row: object, length: int, place: str, reason: str) -> None:
    if not isinstance(row, list) or len(row) != length:
        found = f"has {len(row)} entries" if isinstance(row, list) else "is not a list"
        raise _bad(f"{place} {found}", f"Give it {length}, {reason}")


def _check_whole(row: object, place: str) -> None:
    if not isinstance(row, list):
        raise _bad(f"{place} is not a list", "Write it as a list of whole numbers")
    if not set(map(type, row)) <= {int}:
        wrong = next(value for value in row if type(value) is not int)
        raise _bad(f"{place} holds {wrong!r:.40}", "Write whole numbers only")


def _check_range(row: list[Any], low: int, high: int, place: str) -> None:
    _check_whole(row, place)
    if min(row) < low or max(row) > high:
        wrong = min(row) if min(row) < low else max(row)
        raise _bad(f"{place} holds {wrong}", f"Use a number from {low} to {high}")


def _pairs(rows: list[Any], low: int, high: int, place: str, reason: str) -> list[tuple[int, int]]:
    for index, row in enumerate(rows):
        _check_length(row, 2, f"{place}[{index}]", reason)
        _check_range(row, low, high, f"{place}[{index}]")
    return [(first, second) for first, second in rows]


def _table(row: Any, place: str) -> Table:
    _check_whole(row, place)
    if min(row, default=0) <= -FORBIDDEN_COST:
        raise _bad(f"{place} holds {min(row)}", f"Use a cost above {-FORBIDDEN_COST}")
    return [cost if cost < FORBIDDEN_COST else None for cost in row]
