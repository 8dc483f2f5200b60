"""Fits the presets' five free constants to measured step times."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.plan import Plan, Run
from meshplan.simulator.cost.prices import Prices
from meshplan.simulator.cost.strategies import Strategy

ROUNDS = 12
NUDGE = 1e-3
# An error in the logarithm beyond this counts linearly, so that a disturbed run pulls little.
USUAL_ERROR = 0.03


class Constants(NamedTuple):
    a100_flops_per_s: float = 250e12
    h100_flops_per_s: float = 700e12
    a100_attention_efficiency: float = 0.6
    h100_attention_efficiency: float = 0.6
    unhidden_share: float = 0.5

    def applied(self, devices: Devices) -> Devices:
        family = devices.name[:4]
        rates = devices.flops_per_s | {"bfloat16": getattr(self, f"{family}_flops_per_s")}
        return devices.model_copy(
            update={
                "flops_per_s": rates,
                "attention_efficiency": getattr(self, f"{family}_attention_efficiency"),
                "unhidden_share": self.unhidden_share,
            }
        )


class Work:
    """A plan's distinct kernels, to price again. Its exposed communication stays as it is."""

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
        self._rest_s = (plan.summary.step_time_s or 0.0) - self._kernels_s(plan.request.devices)

    def step_time_s(self, constants: Constants) -> float:
        return self._rest_s + self._kernels_s(constants.applied(self._request.devices))

    def _kernels_s(self, devices: Devices) -> float:
        prices = Prices(self._request.model_copy(update={"devices": devices}))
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
