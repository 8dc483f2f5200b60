"""Which op may run when and how often, and which runs must agree on their layouts."""

from collections import defaultdict
from itertools import filterfalse

from meshplan.schemas.graph import Graph, Op, PhaseName, once_per_graph
from meshplan.schemas.layout import Layout
from meshplan.schemas.plan import Plan
from meshplan.simulator.cost.host import given_on_host, lone_updates
from meshplan.simulator.cost.parallel import experts
from meshplan.simulator.cost.strategies import Strategy, exchanging_axes
from meshplan.simulator.pins import Pinned
from meshplan.simulator.seeds import Redraw, redraws
from meshplan.simulator.verifier.verdicts import Traits, traits_of
from meshplan.simulator.verifier.violations import Violation, require


class Turns:
    """The runs of ops so far."""

    def __init__(self, graph: Graph, plan: Plan, pinned: Pinned) -> None:
        self.ops, self.traits = graph.op_by_name, graph.per_op(traits_of)
        self.single_run = pinned.single_run
        self.is_deep = plan.request.options.deep or graph.mode == "infer"
        self.computed: set[str] = set()
        self.recomputed: set[str] = set()
        self.dense_count = self.dense_left = sum([own.is_dense for own in self.traits.values()])
        self.lone_updates = lone_updates(graph, given_on_host(plan))
        """They keep their order only for their own parameter, which its versions check."""
        self.effects = filterfalse(self.lone_updates.__contains__, _effects(graph))
        self.drawn_in: dict[str, Strategy] = {}
        self.expert_axes = experts.expert_axes(plan.request.roles)
        self.dispatched_in: dict[str, Layout] = {}
        self.redraws: defaultdict[str, list[Redraw]] = defaultdict(list)
        for redraw in redraws(graph) if plan.request.mesh else ():
            self.redraws[redraw.again.name].append(redraw)

    def take(self, name: str, traits: Traits, do: str, phase: PhaseName) -> None:
        if traits.is_view != (do == "view"):
            raise Violation.view_mismatch.error(name, do)
        if do == "compute":
            if name in self.computed:
                raise Violation.computed_twice.error(name)
            if traits.phase != phase:
                raise Violation.wrong_phase.error(name)
            if traits.has_effects and name not in self.lone_updates and name != next(self.effects):
                raise Violation.effect_order.error(name)
            self.computed.add(name)
            self.dense_left -= traits.is_dense
        elif do == "recompute":
            require(name in self.computed, Violation.early_recompute, name)
            require(traits.phase == "forward", Violation.recompute_not_forward, name)
            require(not (self.ops[name].impure or traits.updates), Violation.recompute_impure, name)
            require(name not in self.single_run, Violation.recompute_forbidden, name)
            is_plain = name not in self.recomputed and phase == "backward"
            may_repeat = is_plain or self.is_deep
            require(may_repeat, Violation.recompute_deep, name)
            self.recomputed.add(name)

    def check_draws(self, op: Op, strategy: Strategy) -> None:
        """Checks that random numbers are drawn again on the same shards, or they would differ."""
        if op.random:
            is_same = self.drawn_in.setdefault(op.name, strategy) == strategy
            require(is_same, Violation.random_layout, op.name)
        for redraw in self.redraws.get(op.name, ()):
            require(
                redraw.agrees(self.drawn_in[redraw.first.name], strategy),
                Violation.seed_layout,
                op.name,
                redraw.first.name,
            )

    def check_exchange(self, op: Op, strategy: Strategy) -> None:
        """Checks that rows come back from their experts by the way that they went."""
        if matrices := self.traits[op.name].sharding.matrices:
            is_placed = set(exchanging_axes(strategy, matrices)) <= set(self.expert_axes)
            require(is_placed, Violation.exchange_axis, op.name)
        elif self.expert_axes:
            name, layout = op.inputs[experts.CHOICES], strategy[experts.CHOICES]
            is_same = self.dispatched_in.setdefault(name, layout) == layout
            require(is_same, Violation.exchange_layout, op.name)

    def finish(self) -> None:
        for name, traits in self.traits.items():
            if not (traits.is_view or name in self.computed):
                raise Violation.never_runs.error(name)


@once_per_graph
def _effects(graph: Graph) -> list[str]:
    """The ops that must keep their order."""
    traits = graph.per_op(traits_of)
    return [op.name for op in graph.ordered_ops if traits[op.name].has_effects]
