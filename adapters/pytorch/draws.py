"""The generator from which a call draws, and how to make it draw the same numbers again."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from meshplan.adapters.pytorch.program import Call


def generator_of(call: Call) -> torch.Generator:
    own: torch.Generator | None = call.get("generator")
    return default_generator(call) if own is None else own


def default_generator(call: Call) -> torch.Generator:
    device = next((value.device for value in call.outputs + call.inputs), torch.device("cpu"))
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator


@contextmanager
def rewound(generator: torch.Generator, earlier: torch.Generator | int) -> Iterator[None]:
    """Draws from an earlier state, or from a seed, and then puts the present state back."""
    present = generator.clone_state()
    if isinstance(earlier, int):
        generator.manual_seed(earlier)
    else:
        generator.set_state(earlier.get_state())
    try:
        yield
    finally:
        generator.set_state(present.get_state())
