"""How the given tensors may lie between steps, and what the optimizer's ops then pay."""

from functools import cache

from meshplan.schemas.graph import Graph, Op, Tensor
from meshplan.schemas.layout import PARTIAL, Layout
from meshplan.schemas.plan import Plan
from meshplan.simulator.cost import layouts
from meshplan.simulator.cost.parallel.states import first_states, last_updates, regathering
from meshplan.simulator.cost.prices import OpPrice, Prices
from meshplan.simulator.verifier.values import Values


class Resting:
    """The layouts of a plan's given tensors."""

    def __init__(self, graph: Graph, plan: Plan, prices: Prices, values: Values) -> None:
        self.graph, self.given, self.options = graph, plan.given, plan.request.options
        self.prices, self.mesh, self.values = prices, prices.mesh, values
        self.states, self.last_updates = first_states(graph), last_updates(graph)
        self._regathering = cache(regathering)

    def allows(self, tensor: Tensor, layout: Layout) -> bool:
        if tensor.role == "parameter":
            return layouts.can_rest(layout, tensor.shape, self.mesh)
        if (
            tensor.role == "input"
            and self.options.inputs == "local"
            and tensor.batch_dim is not None
        ):
            return layouts.holds_own_rows(layout, tensor, self.mesh)
        if tensor.gradient_of and self.options.may_hold_gradients:
            pairs = zip(layout, self.state_layout(tensor.gradient_of), strict=True)
            return all(placement in (resting, PARTIAL) for placement, resting in pairs)
        owner = tensor.state_of or tensor.gradient_of
        if owner and self.graph.tensor_by_name[owner].shape == tensor.shape:
            hops = self._regathering(layout, self.layout(owner), tensor.shape, self.mesh)
            may_gather = hops == [] or (hops and self.options.may_shard_state)
            return bool(may_gather) and layout == self.state_layout(owner)
        return layout == layouts.replicated(self.mesh)

    def layout(self, name: str) -> Layout:
        return self.values.form(self.given[name]).layout

    def state_layout(self, parameter: str) -> Layout:
        """How its state and its reduced gradient lie: as it does itself, unless under ZeRO-1."""
        return self.layout(self.states.get(parameter, parameter))

    def stepped(self, op: Op) -> dict[int, str]:
        """By slot, the parameters that an op of the optimizer updates on their state's shards."""
        slots, names = op.updates if op.phase == "optimizer" else (), op.inputs
        return {slot: names[slot] for slot in slots if names[slot] in self.states}

    def with_gathers(self, price: OpPrice, name: str, stepped: dict[int, str]) -> OpPrice:
        """Under ZeRO-1, the op that updates a parameter last also gathers it."""
        for parameter in stepped.values():
            state, resting = self.state_layout(parameter), self.layout(parameter)
            if state != resting and self.last_updates[parameter] == name:
                tensor = self.graph.tensor_by_name[parameter]
                price = price.plus(self.prices.regathering(tensor, state, resting))
        return price
