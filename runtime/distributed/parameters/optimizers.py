"""Optimizers that were made before a model's parameters became DTensors."""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from meshplan.adapters.pytorch import internals
from meshplan.schemas.errors import InputError

_replaced = WeakIdKeyDictionary()
"""The name of each parameter that a DTensor has replaced, while something still holds it."""


class Place(NamedTuple):
    optimizer: Optimizer
    parameters: list[Tensor]
    """Of one of its groups."""
    at: int


class EarlyOptimizers:
    """The optimizers in this process that hold some of these parameters."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        wanted = set(map(id, parameters))
        self._places = _places(wanted)
        if self._places:  # One that is garbage may be gone on another rank already.
            self._places = {}
            gc.collect()
            self._places = _places(wanted)

    def states(self, parameter: Tensor) -> list[dict[str, object]]:
        """Of each optimizer that has any for this parameter."""
        found = (
            place.optimizer.state.get(parameter) for place in self._places.get(id(parameter), ())
        )
        return [state for state in found if state]

    def replace(
        self, name: str, old: Tensor, new: Tensor, moved: Callable[[Tensor], Tensor]
    ) -> None:
        """Has the optimizers train `new`, with their state for `old` as `moved` gives it."""
        for optimizer, parameters, at in self._places.pop(id(old), ()):
            parameters[at] = new
            if state := optimizer.state.pop(old, None):
                optimizer.state[new] = {
                    key: moved(entry) if isinstance(entry, Tensor) and key != "step" else entry
                    for key, entry in state.items()
                }
        _replaced[old] = name
        _watch_steps()


def _places(wanted: set[int]) -> dict[int, list[Place]]:
    # A Parameter cannot become a DTensor in place.
    places: defaultdict[int, list[Place]] = defaultdict(list)
    for optimizer in sorted(internals.live_optimizers(), key=lambda each: type(each).__name__):
        # A wrapper, such as Accelerate's, has no groups of its own.
        for group in vars(optimizer).get("param_groups", ()):
            for at, parameter in enumerate(group["params"]):
                if id(parameter) in wanted:
                    places[id(parameter)].append(Place(optimizer, group["params"], at))
    return places


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimizer: Optimizer, *_: object) -> None:
    """An optimizer can still be made later from a list of the old parameters."""
    for group in optimizer.param_groups if len(_replaced) else ():
        for parameter in group["params"]:
            if parameter.grad is None and parameter in _replaced:
                raise InputError(
                    f"The optimizer holds {_replaced[parameter]!r} as it was before meshplan made "
                    "it a DTensor, so it would never train it. Make the optimizer from "
                    "model.parameters() after optimize or apply."
                )
