"""Fits the presets' five free constants to measured step times."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.plan import Plan, Run
from meshplan.schemas.request import Request
from meshplan.simulator.cost.prices import Prices
from meshplan.simulator.cost.strategies import Strategy

ROUNDS = 12
NUDGE = 1e-3
# An error in the logarithm beyond this counts linearly, so that a disturbed run pulls little.
USUAL_ERROR = 0.03


class Constants(NamedTuple):
    """Two figures of the devices, and three shares of theirs that llm-foundry's kernels reach."""

    a100_flops_per_s: float = 250e12
    unhidden_share: float = 0.5
    hopper_matmul: float = 1.0
    hopper_attention: float = 0.5
    ampere_attention: float = 0.5

    def applied(self, request: Request) -> Request:
        rates, kernels = request.devices.flops_per_s, request.runtime.kernels
        if request.devices.architecture == "hopper":
            shares = {"matmul": self.hopper_matmul, "attention": {"flash": self.hopper_attention}}
        else:
            shares = {"attention": {"flash": self.ampere_attention}}
            rates = rates | {"bfloat16": self.a100_flops_per_s}
        figures = {"flops_per_s": rates, "unhidden_share": self.unhidden_share}
        runtime = request.runtime.model_copy(update={"kernels": kernels.model_copy(update=shares)})
        devices = request.devices.model_copy(update=figures)
        return request.model_copy(update={"devices": devices, "runtime": runtime})


class Work:
    """A plan's distinct kernels, to price again. Its waits stay as they are."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._request, prices = plan.request, Prices(plan.request)
        ops, tensors = {op.name: op for op in graph.ops}, graph.tensor_by_name
        self._counts: Counter[Hashable] = Counter()
        self._kernels: dict[Hashable, tuple[Op, Strategy]] = {}
        for phase in plan.phases:
            for step in phase.steps:
                if isinstance(step, Run) and step.do != "view":
                    values = [plan.values[value] for value in step.inputs + step.outputs]
                    operands = [(tensors[value.tensor], value.layout) for value in values]
                    strategy = tuple(parse_layout(text, t.shape) for t, text in operands)
                    key = (prices.likeness(graph, ops[step.op]), strategy)
                    self._counts[key] += phase.repeat
                    self._kernels.setdefault(key, (ops[step.op], strategy))
        kept = tuple(op for op, _ in self._kernels.values())
        used = {name for op in kept for name in op.inputs + op.outputs}
        self._graph = graph.model_copy(
            update={"ops": kept, "tensors": tuple(tensors[name] for name in used)}
        )
        self._rest_s = (plan.summary.step_time_s or 0.0) - self._kernels_s(plan.request)

    def step_time_s(self, constants: Constants) -> float:
        return self._rest_s + self._kernels_s(constants.applied(self._request))

    def _kernels_s(self, request: Request) -> float:
        prices = Prices(request)
        return sum(
            self._counts[key] * prices.op(self._graph, *kernel).time_s
            for key, kernel in self._kernels.items()
        )


def fit(works: Sequence[Work], measured_s: Sequence[float]) -> Constants:
    """Gauss-Newton on logarithms, with Huber's weights."""

    def errors(logarithms: np.ndarray) -> np.ndarray:
        constants = Constants(*np.exp(logarithms))
        return np.log([work.step_time_s(constants) for work in works]) - np.log(measured_s)

    point = np.log(Constants())
    for _ in range(ROUNDS):
        found = errors(point)
        slopes = np.stack([errors(point + NUDGE * axis) - found for axis in np.eye(len(point))], 1)
        weights = np.sqrt(USUAL_ERROR / np.maximum(np.abs(found), USUAL_ERROR))
        step = np.linalg.lstsq(slopes / NUDGE * weights[:, None], -found * weights, rcond=None)[0]
        point += np.clip(step, -0.5, 0.5)
    return Constants(*np.exp(point).tolist())
