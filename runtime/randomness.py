"""Gives a recomputed op the random numbers that it drew the first time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from meshplan.adapters.pytorch.program import Call
from meshplan.runtime.frame import Frame, Instruction


def may_draw(call: Call) -> bool:
    """A user's op often draws without saying so."""
    return call.random or (call.op is not None and call.op.namespace != "aten")


def generator_of(call: Call, device: torch.device) -> torch.Generator:
    own: torch.Generator | None = call.get("generator")
    if own is not None:
        return own
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def remembering(run: Instruction, op: str, generator: torch.Generator) -> Instruction:
    def instruction(frame: Frame) -> None:
        frame.generators[op] = generator.clone_state()
        run(frame)

    return instruction


def repeating(run: Instruction, op: str, generator: torch.Generator) -> Instruction:
    def instruction(frame: Frame) -> None:
        with _rewound(generator, frame.generators[op]):
            run(frame)

    return instruction


@contextmanager
def seeded(generator: torch.Generator, seed: int) -> Iterator[None]:
    present = generator.clone_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(present.get_state())


@contextmanager
def _rewound(generator: torch.Generator, earlier: torch.Generator) -> Iterator[None]:
    present = generator.clone_state()
    generator.set_state(earlier.get_state())
    try:
        yield
    finally:
        generator.set_state(present.get_state())
