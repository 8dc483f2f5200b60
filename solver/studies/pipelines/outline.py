"""What the search keeps of a graph: a few figures for each piece between two cuts.

Like blocks are looked at once. Times are those of one device that has all the work.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import accumulate, pairwise
from typing import NamedTuple

from meshplan.schemas.graph import GIVEN_ROLES, Graph, Op
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Throughput
from meshplan.simulator.cost.dense import attention_of, is_dense
from meshplan.simulator.cost.frameworks import traits_of
from meshplan.simulator.cost.parallel.experts import MATRICES, dispatched_ops
from meshplan.simulator.cost.prices import Prices, weight_tensors
from meshplan.simulator.cost.throughput import throughput
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.stages import RECEIVE, SEND, stage_graph, stage_parts
from meshplan.solver.studies.pipelines.assembly import tied_parameters
from meshplan.solver.studies.rebatch import BatchDims, batch_of


class Costs(NamedTuple):
    """The figures of some pieces, which add up. Those with `row` are for each row of a pass.

    `weights_s` is what a pass takes whatever its rows, and `summing_s` adds up its gradients.
    `key_row_bytes` and `routed_row_bytes` are what context and expert ranks exchange.
    """

    row_s: float = 0.0
    weights_s: float = 0.0
    summing_s: float = 0.0
    launches_s: float = 0.0
    optimizer_s: float = 0.0
    dense_bytes: float = 0.0
    expert_bytes: float = 0.0
    gradient_bytes: float = 0.0
    state_bytes: float = 0.0
    kept_row_bytes: float = 0.0
    stream_row_bytes: float = 0.0
    key_row_bytes: float = 0.0
    routed_row_bytes: float = 0.0

    def plus(self, other: "Costs", sign: int = 1) -> "Costs":
        return Costs(*[a + sign * b for a, b in zip(self, other, strict=True)])


class Piece(NamedTuple):
    """The units between two neighbouring cuts.

    `remaking` has, for its results from the cheapest on, the share of its kept bytes that they
    have together, and the share of its time that it takes to make them again.
    """

    costs: Costs
    sent_row_bytes: float
    returned_row_bytes: float
    passing_row_bytes: float
    weight_bytes: int
    remaking: tuple[tuple[float, float], ...]
    key_heads: int
    length: int
    experts: int
    scratch_row_bytes: float
    """The least workspace of its ops that have variants, such as the loss."""


class Outline:
    """A graph as a row of pieces. Piece `n` has the units from `units[n]` to `units[n + 1]`."""

    def __init__(self, chain: Chain, dims: BatchDims, request: Request, most_rows: int) -> None:
        graph = chain.graph
        self.units = (0, *chain.cuts, len(chain))
        self.rows, self.tied = batch_of(graph), tied_parameters(chain)
        self._rates = throughput(graph, request, 1.0)
        spans = list(pairwise(self.units))
        self.kinds, self._pair_kinds = _kinds(chain, spans)
        borrowed = [_borrowed(chain, span) for span in spans]
        self.traits = traits_of(graph)._replace(is_tied=bool(self.tied) or any(borrowed))
        found: dict[tuple[int, frozenset[str]], Piece] = {}
        for kind, others, span in zip(self.kinds, borrowed, spans, strict=True):
            if (kind, others) not in found:
                few, many = (stage_graph(chain, *span, dims.at(n)) for n in (1, max(2, most_rows)))
                found[kind, others] = _piece(chain, others, few, many, max(2, most_rows), request)
        self.pieces = [found[key] for key in zip(self.kinds, borrowed, strict=True)]
        self._sums = list(accumulate((p.costs for p in self.pieces), Costs.plus, initial=Costs()))
        self._ops = list(accumulate(map(len, chain.ops_of), initial=0))
        self.ops = len(graph.ops)
        counts = Counter(self.kinds)
        self.typical = max(
            range(len(spans)), key=lambda at: counts[self.kinds[at]] * self.pieces[at].costs.row_s
        )
        self.key_heads = math.gcd(*(piece.key_heads for piece in found.values()))
        self.length = math.gcd(*(piece.length for piece in found.values()))
        self.experts = math.gcd(*(piece.experts for piece in found.values()))

    def __len__(self) -> int:
        return len(self.pieces)

    def costs(self, start: int, end: int) -> Costs:
        return self._sums[end].plus(self._sums[start], -1)

    def ops_in(self, start: int, end: int) -> int:
        """About how many ops the graph of these pieces has."""
        own = self._ops[self.units[end]] - self._ops[self.units[start]]
        return self.ops * own // self._ops[-1]

    def throughput(self, global_batch: int, step_time_s: float) -> Throughput | None:
        if not (self._rates and step_time_s):
            return None
        scale = global_batch / self.rows / step_time_s
        return Throughput(**{name: rate and rate * scale for name, rate in self._rates})

    def first_alike(self, start: int, end: int) -> tuple[int, int]:
        """The earliest pieces that differ from these in names alone."""
        count, own = end - start, (self.kinds[start:end], self._pair_kinds[start : end - 1])
        first = next(
            at
            for at in range(start + 1)
            if (self.kinds[at : at + count], self._pair_kinds[at : at + count - 1]) == own
        )
        return first, first + count


def _kinds(chain: Chain, spans: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
    """Numbers the like pieces, and the like pairs of neighbours."""
    graph, numbers = chain.graph, dict[Hashable, int]()
    parts = [stage_parts(chain, *span) for span in spans]
    users = Counter(t.name for part in parts for t in part.tensors)
    kinds = []
    for part in parts:
        own = {*part.received["forward"], *part.received["backward"]}
        own |= {*part.sent["forward"], *part.sent["backward"]}
        shared = frozenset(t.name for t in part.tensors if users[t.name] > 2 and t.name not in own)
        kinds.append(numbers.setdefault((part.likeness(graph), shared), len(numbers)))
    pairs = (stage_parts(chain, low[0], high[1]).likeness(graph) for low, high in pairwise(spans))
    return kinds, [numbers.setdefault(pair, len(numbers)) for pair in pairs]


def _borrowed(chain: Chain, span: tuple[int, int]) -> frozenset[str]:
    """The parameters, trained or frozen, that these units share with earlier ones."""
    return frozenset(
        name
        for name, units in chain.units_of_parameter.items()
        if len(units) > 1 and min(units) < span[0] and not units.isdisjoint(range(*span))
    )


def _piece(
    chain: Chain, others: frozenset[str], few: Graph, many: Graph, rows: int, request: Request
) -> Piece:
    """The figures of a piece, from its graphs for one row and for many.

    No time is more than the piece takes at any batch between them, so that they give a bound.
    The parameters `others` count in the first piece that has them.
    """
    prices, launch_s = Prices(_lone_device(request)), request.devices.launch_s
    tensors, base, weights = few.tensor_by_name, few.base_of_view, weight_tensors(few)
    own = [t for t in few.tensors if (t.gradient_of or t.state_of or t.name) not in others]
    of_others = {op.name for name in others for op in chain.optimizer_ops.get(name, ())}
    total, row_s = defaultdict[str, float](float), dict[str, float]()
    for op, large in zip(few.ops, many.ops, strict=True):
        is_cast = bool(op.inputs) and weights.issuperset(op.inputs)
        is_own = op.name in chain.unit_of or (op.phase == "optimizer" and op.name not in of_others)
        if op.view or not (is_own or (is_cast and others.isdisjoint(chain.roots(op.outputs[0])))):
            continue
        least_s = _least_s(prices, few, op)
        if op.phase == "optimizer":
            total["optimizer_s"] += least_s
            continue
        total["launches_s"] += launch_s * (op.time_s is None and not request.options.fused)
        if few.shapes(op.inputs + op.outputs) == many.shapes(op.inputs + op.outputs):
            total["weights_s"] += least_s
        else:
            row_s[op.name] = min(least_s, _least_s(prices, many, large) / rows)
    routed = [op for op in few.ops if op.phase == "forward" and _experts_of(few, op)]
    for tensor in own:
        if tensor.role == "parameter":
            total["expert_bytes" if routed and len(tensor.shape) >= 3 else "dense_bytes"] += (
                tensor.size_bytes
            )
        elif tensor.role in ("gradient", "state"):
            total[f"{tensor.role}_bytes"] += tensor.size_bytes
            total["summing_s"] += prices.accumulation_s(tensor, ()) * (tensor.role == "gradient")

    def size(names: tuple[str, ...]) -> int:
        """What each row adds to those that are not given."""
        found = (tensors[base.get(name, name)] for name in set(names))
        made = (tensor for tensor in found if tensor.role not in GIVEN_ROLES)
        return sum(many.tensor_by_name[t.name].size_bytes - t.size_bytes for t in made) // (
            rows - 1
        )

    saved = {base.get(n, n) for op in few.ops if op.phase == "backward" for n in op.inputs}
    forward = [op for op in few.ops if op.phase == "forward" and op.name in row_s]
    kept = [(row_s[op.name], size(tuple(saved.intersection(op.outputs)))) for op in forward]
    ends = [size(op.outputs) for op in few.ops if op.kind in (SEND, RECEIVE)]
    attentions = [few.shapes(op.inputs) for op in forward if attention_of(op)]
    keys = [op.inputs[1:3] for op in forward if attention_of(op)]
    # Tensor ranks gather and scatter the stream around each pair of matmuls, both ways.
    matmuls = [op for op in forward if is_dense(few, op) and not weights.isdisjoint(op.inputs)]
    streams = {base.get(name, name) for op in matmuls for name in op.inputs if name not in weights}
    costs = Costs(
        row_s=sum(row_s.values()),
        kept_row_bytes=sum(size_bytes for _, size_bytes in kept),
        stream_row_bytes=2 * len(streams) * max(ends, default=0),
        key_row_bytes=3 * sum(map(size, keys)),
        routed_row_bytes=4 * min((size(op.outputs[:1]) for op in routed), default=0),
        **total,
    )
    return Piece(
        costs,
        sum(size(op.outputs) for op in few.ops if (op.kind, op.phase) == (SEND, "forward")),
        sum(size(op.outputs) for op in few.ops if (op.kind, op.phase) == (SEND, "backward")),
        max(size(op.inputs + op.outputs) for op in few.ops if op.phase != "optimizer"),
        max((t.size_bytes for t in own if t.role == "parameter"), default=0),
        _remaking(kept, costs),
        math.gcd(*(shapes[1][1] for shapes in attentions if len(shapes[1:] and shapes[1]) == 4)),
        math.gcd(*(shapes[0][2] for shapes in attentions if len(shapes[0]) == 4)),
        math.gcd(*(_experts_of(few, op) for op in routed)) if dispatched_ops(few) else 0,
        max(map(_least_workspace_bytes, many.ops)) / rows,
    )


def _least_workspace_bytes(op: Op) -> int:
    return min((variant.workspace_bytes for variant in op.variants), default=0)


def _experts_of(graph: Graph, op: Op) -> int:
    """How many matrices an op picks from for each row, if it is a matmul of experts."""
    if op.kind not in MATRICES:
        return 0
    return graph.shapes(op.inputs + op.outputs)[MATRICES[op.kind]][0]


def _remaking(kept: list[tuple[float, int]], costs: Costs) -> tuple[tuple[float, float], ...]:
    ordered = sorted((each for each in kept if each[1]), key=lambda each: each[0] / each[1])
    sizes = accumulate(size_bytes / costs.kept_row_bytes for _, size_bytes in ordered)
    times = accumulate(time_s / (costs.row_s or 1.0) for time_s, _ in ordered)
    return ((0.0, 0.0), *zip(sizes, times, strict=True))


def _least_s(prices: Prices, graph: Graph, op: Op) -> float:
    whole = ((),) * len(op.inputs + op.outputs)
    return min(prices.op(graph, op, whole, each).time_s for each in op.variants or (None,))


def _lone_device(request: Request) -> Request:
    """One device without the costs that do not shrink when its work is shared."""
    devices = request.devices.model_copy(update={"levels": (), "launch_s": 0.0, "matmul_tile": 1})
    options = request.options.model_copy(update={"mesh": (), "degrees": None})
    return request.model_copy(update={"devices": devices, "options": options})
