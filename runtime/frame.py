"""The state of one forward and backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Frame:
    values: list[Any]
    """The local tensor of each of the plan's values; None while it is not alive."""
    delivered: dict[str, Tensor] = field(default_factory=dict)
    """Outputs and gradients by name, until they are handed to autograd."""
    incoming: dict[str, Tensor] = field(default_factory=dict)
    """The gradients of the outputs by name, until their steps take them."""
    generators: dict[str, torch.Generator] = field(default_factory=dict)
    """The generator as each random op found it, for those that are recomputed."""
    arriving: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    """For each value that is on its way in the background, what waits for it."""
    seed: int = 0
    """On several ranks, the source of all the pass's random numbers."""

    def clear(self) -> None:
        for held in (self.values, self.delivered, self.incoming, self.generators, self.arriving):
            held.clear()


Instruction = Callable[[Frame], None]
