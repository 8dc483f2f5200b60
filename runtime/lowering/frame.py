"""What the generated code of one pass exchanges with the code around it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import rewound
from meshplan.schemas.errors import InputError


@dataclass
class Frame:
    draws: dict[int, Any]
    """By the number of each draw, the generator as it found it; on several ranks, a seed."""
    writes: bool = True
    """False when forward runs again, and has changed its buffers already."""
    delivered: dict[str, Tensor] = field(default_factory=dict)
    """Outputs and gradients by name, until they are handed to autograd."""
    incoming: dict[str, Tensor] = field(default_factory=dict)
    """The gradients of the outputs by name, until their steps take them."""
    received: int = 0
    """A bit for each output at which backward can start, set if it does."""
    arriving: dict[int, Callable[[], Any]] = field(default_factory=dict)
    """For each value that is on its way in the background, what waits for it."""

    @contextmanager
    def drawing(self, draw: int, generator: torch.Generator) -> Iterator[None]:
        """A draw that is made again gives the numbers that it gave before."""
        if _is_captured(generator):
            if draw in self.draws:
                raise InputError(
                    "A CUDA graph cannot draw the same random numbers twice, and this step makes a "
                    "draw again in backward. Keep the draws, with pins such as "
                    "{'kind': '*dropout', 'recompute': 'never'} and the same for '*attention'."
                )
            self.draws[draw] = None
            yield
        elif draw in self.draws:
            with rewound(generator, self.draws[draw]):
                yield
        else:
            self.draws[draw] = generator.clone_state()
            yield


def _is_captured(generator: torch.Generator) -> bool:
    """While a CUDA graph is captured, a generator's state can be neither copied nor set."""
    return generator.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def laid_out(
    gradient: Tensor | None,
    shape: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """The gradient as it lay when it was traced, or zeros for none."""
    if gradient is not None and gradient.permute(list(order)).is_contiguous():
        return gradient
    made = kernels.empty(shape, order, dtype, device)
    return made.zero_() if gradient is None else made.copy_(gradient)
