"""Makes the graph that a trial is for: at another batch, or one stage of it."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Tensor
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.request import Pin, Request
from meshplan.simulator.cost.dense import attention_of
from meshplan.simulator.cost.layouts import can_rest
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.stages import RECEIVE, SEND, batch_dim_of, stage_graph
from meshplan.solver.studies.rebatch import BatchDims, batch_of, rebatch

REPLICATING_RECIPES = ("ddp", "zero1")


class Ends(NamedTuple):
    """What a stage shares with others: the tensor of each op that sends or receives, and so on."""

    rows: int
    travelling: dict[str, Tensor]
    tied: list[Tensor]
    is_causal: bool

    def pins(self, request: Request) -> tuple[Pin, ...]:
        """Fixes the layouts on which the stages must agree."""
        if not request.mesh:
            return ()
        sent = (
            Pin(op=name, layout=tuple(self._travelling(tensor, request)))
            for name, tensor in self.travelling.items()
        )
        return *sent, *(Pin(tensor=t.name, layout=tied_layout(t, request)) for t in self.tied)

    def _travelling(self, tensor: Tensor, request: Request) -> Iterator[str]:
        """Data axes cut the batch, and the others the sequence, so that no byte is sent twice."""
        ranks = dict.fromkeys(("data", "context", "tensor"), 1)
        for size, role in zip(request.mesh, request.roles, strict=True):
            ranks[role.dense] *= size
        cuts: dict[str, str] = {}
        if (dim := batch_dim_of(tensor, self.rows)) is not None:
            if self.rows % ranks["data"] == 0:
                cuts["data"] = f"S{dim}:1x{self.rows}"
            outer, length = self.rows, tensor.shape[dim] // self.rows
            if length == 1 and (others := set(range(len(tensor.shape) - 1)) - {dim}):
                dim = max(sorted(others), key=tensor.shape.__getitem__)
                outer, length = 1, tensor.shape[dim]
            context = ranks["context"] if length % ranks["context"] == 0 else 1
            rest = length // context
            # Under causal attention the context's ranks take the tokens in turn.
            if context > 1:
                cuts["context"] = f"S{dim}:{outer * rest if self.is_causal else outer}x{context}"
            if rest % ranks["tensor"] == 0:
                cuts["tensor"] = f"S{dim}:{outer if self.is_causal else outer * context}x{rest}"
        return (cuts.get(role.dense, "R") for role in request.roles)


def tied_layout(parameter: Tensor, request: Request) -> tuple[str, ...]:
    """Cut along its rows on every axis that the recipes allow, as far as they go round."""
    names = {recipe.partition("/")[0] for recipe in request.recipes}
    may_shard, layout = (
        not names or names.difference(REPLICATING_RECIPES),
        ["R"] * len(request.mesh),
    )
    for axis, role in reversed(list(enumerate(request.roles if parameter.shape else ()))):
        tried = parse_layout((*layout[:axis], "S0", *layout[axis + 1 :]), parameter.shape)
        if (may_shard or role.dense == "tensor") and can_rest(tried, parameter.shape, request.mesh):
            layout[axis] = "S0"
    return tuple(layout)


class Rewriter:
    """Rewrites one graph many times, and analyses it once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def chain(self) -> Chain:
        return Chain(self.graph)

    @cached_property
    def dims(self) -> BatchDims:
        return BatchDims(self.graph)

    @cached_property
    def _is_causal(self) -> bool:
        return any(found.is_causal for op in self.graph.ops if (found := attention_of(op)))

    def rewritten(
        self, batch: int | None, units: tuple[int, int] | None
    ) -> tuple[Graph, Ends | None]:
        """The graph with so many rows; with `units`, that of those units, and its ends."""
        rows = batch or batch_of(self.graph) if units else batch
        if rows is None or (units is None and rows == batch_of(self.graph)):
            return self.graph, None
        if units is None:
            return rebatch(self.graph, rows, self.dims), None
        resizing = None if rows == batch_of(self.graph) else self.dims.at(rows)
        stage = stage_graph(self.chain, *units, resizing)
        tensors = stage.tensor_by_name
        travelling = {o.name: tensors[o.outputs[0]] for o in stage.ops if o.kind in (SEND, RECEIVE)}
        tied = [tensors[name] for name in self.chain.sums if name in tensors]
        return stage, Ends(rows, travelling, tied, self._is_causal)
