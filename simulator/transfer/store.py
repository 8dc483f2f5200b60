"""Holds the instances that the steps so far have made, and brings them to their readers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import Graph, Op, PhaseName, Tensor
from meshplan.schemas.layout import Layout, Shard, format_layout
from meshplan.schemas.request import Request
from meshplan.simulator.cost.collectives import Hop, hop_between
from meshplan.simulator.cost.prices import Prices
from meshplan.simulator.cost.routes import Router
from meshplan.simulator.cost.strategies import Strategy
from meshplan.simulator.transfer.layouts import TaskLayouts
from meshplan.simulator.transfer.tasks import ViewedOperand
from meshplan.simulator.transfer.values import Action, Instance


class Routes:
    """The collectives between two layouts of a tensor."""

    def __init__(self, request: Request) -> None:
        self._prices, self._kinds = Prices(request), request.options.collectives
        self._routers: dict[object, Router] = {}

    def hops(
        self, tensor: Tensor, source: Layout, target: Layout, old: Sequence[Layout] = ()
    ) -> tuple[Hop, ...]:
        """The old route with its layouts resized, if that is legal, or else the quickest."""
        if old and (hops := self._following(tensor, source, target, old)):
            return hops
        cuts = sorted({cut for cut in source + target if isinstance(cut, Shard)})
        key = (tensor.shape, tensor.dtype, *cuts)
        if key not in self._routers:
            self._routers[key] = Router(self._prices, tensor, [cuts] * len(source), self._kinds)
        if not self._routers[key].connects(source, target):
            raise InvalidPlanError(
                f"The request's collectives cannot bring {tensor.name!r} to the layout "
                f"{list(format_layout(target, tensor.shape))}. Make a plan for this graph."
            )
        return self._routers[key].route(source, target).hops

    def _following(
        self, tensor: Tensor, source: Layout, target: Layout, old: Sequence[Layout]
    ) -> tuple[Hop, ...]:
        ends = zip(old[0] + old[-1], source + target, strict=True)
        resized = {was: now for was, now in ends if isinstance(was, Shard)}
        hops, shape = [], tensor.shape
        for layout in old[1:]:
            after = tuple(resized.get(p, p) if isinstance(p, Shard) else p for p in layout)
            cuts = [cut for cut in after if isinstance(cut, Shard)]
            fits = all(c.dim < len(shape) and shape[c.dim] % (c.outer * c.size) == 0 for c in cuts)
            hop = hop_between(source, after, self._prices.mesh) if fits else None
            if hop is None or hop.kind not in ("slice", "mask", *self._kinds):
                return ()
            hops.append(hop)
            source = after
        return tuple(hops) if source == target else ()


class Instances:
    """The instances of each tensor so far, and the actions that made them."""

    def __init__(self, graph: Graph, layouts: TaskLayouts, routes: Routes) -> None:
        self._tensors, self._views, self._routes = graph.tensor_by_name, layouts.views, routes
        self.actions: list[Action] = []
        self.phase: PhaseName = "forward"
        self.tick = 0
        self.given = {n: Instance(self._tensors[n], at, 0) for n, at in layouts.resting.items()}
        self.original: dict[str, Instance] = dict(self.given)
        """Each tensor as its writer last made it."""
        self.copies: defaultdict[str, list[Instance]] = defaultdict(list)
        self._arriving: dict[Instance, Action] = {}
        self._viewed: dict[tuple[Instance, str, Strategy], tuple[Instance, ...]] = {}

    def read(self, operand: ViewedOperand, wanted: Layout, held: Sequence[Instance]) -> Instance:
        """The operand in a layout, from the first of its base's `held` instances that suits."""
        layout, strategies = self._views.passage(operand, wanted)
        found = next((x for x in held if x.layout == layout), None)
        if found is None:
            found = self.start(min(held, key=lambda x: x.origin == "start"), layout)
            found.expired = self.tick
        self.wait(found)
        for view, strategy in zip(operand.views, strategies, strict=True):
            found = self._view(view.op, found, strategy)[view.output]
        if found.layout != wanted:
            found = self.start(found, wanted)
            self.wait(found)
        return found

    def start(self, source: Instance, layout: Layout, old: Sequence[Layout] = ()) -> Instance:
        """Appends the start of a copy; it blocks unless the caller marks that action."""
        self.wait(source)
        target = Instance(source.tensor, layout, self.tick, self.phase, "start")
        hops = self._routes.hops(source.tensor, source.layout, layout, old)
        action = Action("start", self.phase, self.tick, (source,), (target,), hops=hops)
        self.actions.append(action)
        self._arriving[target] = action
        if source.base is None:
            self.copies[source.tensor.name].append(target)
        return target

    def copy_with_host(self, source: Instance) -> Instance:
        """Appends the start of an offload; or of a reload, whose result later readers take."""
        self.wait(source)
        tensor, returns = source.tensor, source.on_host
        target = Instance(
            tensor, source.layout, self.tick, self.phase, "reload", on_host=not returns
        )
        action = Action(
            "reload" if returns else "offload", self.phase, self.tick, (source,), (target,)
        )
        self.actions.append(action)
        self._arriving[target] = action
        if returns:
            self.original[tensor.name] = target
        return target

    def wait(self, target: Instance) -> None:
        if start := self._arriving.pop(target, None):
            self.actions.append(Action("wait", self.phase, self.tick, start.inputs, start.outputs))

    def wait_for_all(self) -> None:
        for target in list(self._arriving):
            self.wait(target)

    def forget_copies(self, name: str) -> None:
        """Drops a tensor's copies, before it is updated or stands for another."""
        for copy in self.copies.pop(name, ()):
            self.wait(copy)

    def replace(self, instances: Mapping[str, Instance]) -> None:
        for name, instance in instances.items():
            self.forget_copies(name)
            self.original[name] = instance

    def _view(self, op: Op, source: Instance, strategy: Strategy) -> tuple[Instance, ...]:
        key = (source, op.name, strategy)
        if key not in self._viewed:
            outputs = self._viewed[key] = tuple(
                Instance(self._tensors[name], layout, self.tick, self.phase, "view", source.owner)
                for name, layout in zip(op.outputs, strategy[1:], strict=True)
            )
            self.actions.append(Action("view", self.phase, self.tick, (source,), outputs, op))
        return self._viewed[key]
