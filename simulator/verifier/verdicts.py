"""The checks and prices that depend on kinds and forms alone, made once for repeated blocks."""

from dataclasses import dataclass
from typing import NamedTuple

from meshplan.schemas.graph import PHASES, Graph, Op, PhaseName, Tensor
from meshplan.schemas.plan import Start
from meshplan.schemas.request import NETWORK_KINDS, Request
from meshplan.simulator.cost.collectives import Hop, hop_between
from meshplan.simulator.cost.dense import is_dense
from meshplan.simulator.cost.parallel import experts
from meshplan.simulator.cost.prices import OpPrice, Prices, ReshardPrice
from meshplan.simulator.cost.strategies import Sharding, Strategy, allows, sharding_of
from meshplan.simulator.verifier.values import Form, Values
from meshplan.simulator.verifier.violations import Violation, require


@dataclass(frozen=True, slots=True)
class Traits:
    """What the verifier asks of every op that runs, and like ops share."""

    sharding: Sharding
    phase: PhaseName
    input_count: int
    updates: tuple[int, ...]
    is_view: bool
    is_dense: bool
    is_random: bool
    has_effects: bool
    may_exchange: bool


def traits_of(graph: Graph, op: Op) -> Traits:
    sharding = sharding_of(graph, op)
    return Traits(
        sharding=sharding,
        phase=op.phase,
        input_count=len(op.inputs),
        updates=op.updates,
        is_view=op.view,
        is_dense=is_dense(graph, op),
        is_random=op.random,
        has_effects=bool(op.random or op.impure or op.updates),
        may_exchange=bool(sharding.matrices) or op.kind in (experts.DISPATCH, experts.COMBINE),
    )


class LegalRun(NamedTuple):
    strategy: Strategy
    price: OpPrice


class LegalCopy(NamedTuple):
    hops: list[Hop]
    price: ReshardPrice
    uses_network: bool


class Verdicts:
    """Judges a run or a copy, unless one that differs in names alone has passed already."""

    def __init__(self, graph: Graph, request: Request, prices: Prices, values: Values) -> None:
        self._graph, self._request, self._prices, self._values = graph, request, prices, values
        self._kinds = prices.kinds(graph)
        self._runs: dict[tuple[int, int | None, tuple[Form, ...]], LegalRun] = {}
        self._copies: dict[object, LegalCopy] = {}

    def on_run(self, name: str, forms: tuple[Form, ...], pieces: int | None) -> LegalRun:
        """Checks that an op's rule allows its operands' layouts, and that it has the variant."""
        key = (self._kinds[name], pieces, forms)
        if (known := self._runs.get(key)) is None:
            known = self._runs[key] = self._judge_run(self._graph.op_by_name[name], forms, pieces)
        return known

    def on_copy(self, step: Start, phase: PhaseName) -> LegalCopy:
        """Checks that the collectives exist, and lead from the source's layout to the target's."""
        source, name = self._values.form(step.source), self._values.names[step.source]
        way = tuple([(each.kind, each.axis, each.layout) for each in step.collectives])
        key = (source, way, self._values.form(step.target, name), step.background, phase)
        if (known := self._copies.get(key)) is None:
            tensor = self._graph.tensor_by_name[name]
            known = self._copies[key] = self._judge_copy(step, tensor, phase)
        return known

    def _judge_run(self, op: Op, forms: tuple[Form, ...], pieces: int | None) -> LegalRun:
        strategy, variant = tuple(form.layout for form in forms), None
        is_allowed = allows(sharding_of(self._graph, op), strategy, self._request.mesh)
        require(is_allowed, Violation.illegal_strategy, op.name)
        if not op.view and (op.variants or pieces):
            variant = next((each for each in op.variants if each.pieces == pieces), None)
            require(variant, Violation.unknown_variant, op.name, pieces)
        return LegalRun(strategy, self._prices.op(self._graph, op, strategy, variant))

    def _judge_copy(self, step: Start, tensor: Tensor, phase: PhaseName) -> LegalCopy:
        layout, hops = self._values.form(step.source).layout, []
        for collective in step.collectives:
            after = self._values.parse(collective.layout, tensor)
            hop = hop_between(layout, after, self._request.mesh)
            if hop is None or (hop.kind, hop.axis) != (collective.kind, collective.axis):
                raise Violation.illegal_collective.error(collective.kind, tensor.name)
            hops.append(hop)
            layout = hop.after
        arrives = hops and layout == self._values.form(step.target).layout
        require(arrives, Violation.wrong_arrival, tensor.name)
        kinds = {hop.kind for hop in hops}.intersection(NETWORK_KINDS)
        for kind in sorted(kinds.difference(self._request.options.collectives)):
            raise Violation.unavailable_collective.error(kind)
        price = self._prices.reshard(tensor, hops)
        if not step.background:
            price = self._prices.blocking(price, PHASES.index(phase))
        return LegalCopy(hops, price, bool(kinds))
