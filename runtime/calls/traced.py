"""One call of the model as a program, whether Dynamo or the model's own Python told of it."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from meshplan.adapters.pytorch.program import TracedProgram
from meshplan.adapters.pytorch.symbols import Numbers

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class Traced:
    key: Hashable
    """Calls with equal keys make the same ops, and differ only in their tensors and numbers."""
    given: list[Tensor | None]
    """For each given value of the program; None if it is not read."""
    numbers: Numbers
    program: Callable[[], TracedProgram]
    """Makes a new copy, at this call's sizes."""
    widened: Callable[[Collection[str]], "Traced"]
    """The same call, with a backward pass that also starts at these outputs."""
    enlarged: Callable[[Shapes], TracedProgram | None] = lambda _: None
    """As `program`, but with inputs of these shapes, if the trace holds for them."""
    draws: dict[int, Any] = field(default_factory=dict)
    """As in `Frame`."""
