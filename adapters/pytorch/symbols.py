"""Numbers that differ from call to call: sizes, counters, and floats that the loop anneals.

While a step is traced they are PyTorch's symbols. In a finished program each is a slot: it acts as
the number that it had in one call, and generated code reads it from that call's list of numbers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental import symbolic_shapes as shapes
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Numbers = Sequence[Any]
"""What the slots of a program hold in one call."""


class Slot:
    """An argument that is no number, such as a hook or a generator."""

    index: int

    @staticmethod
    def of(held: Any, index: int) -> "Slot":
        kind = float if isinstance(held, float) else int if isinstance(held, int) else None
        slot = Slot() if kind is None else (_FloatSlot if kind is float else _IntSlot)(held)
        slot.index = index
        return slot


class _IntSlot(int, Slot):
    pass


class _FloatSlot(float, Slot):
    pass


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def are_equal(first: Any, second: Any) -> bool:
    """In every call, and not just in the one that is traced."""
    return shapes.statically_known_true(first == second)


class Symbols:
    """The symbols of one trace, what it assumed of them, and the numbers that it derived."""

    def __init__(self) -> None:
        self.shape_env = shapes.ShapeEnv(
            allow_scalar_outputs=False,
            allow_dynamic_output_shape_ops=False,
            duck_shape=False,
            should_record_events=False,
        )
        self._own: list[Any] = []
        self._slots: dict[Any, int] = {}

    def new(self, hint: int | float, *, is_size: bool = False) -> Any:
        """A size is at least 2, since PyTorch traces 0 and 1 apart."""
        env, source = self.shape_env, ConstantSource(f"number{len(self._own)}")
        create = env.create_symbol if is_size else env.create_unspecified_symbol
        symbol = create(hint, source, shapes.DimDynamic.DYNAMIC)
        self._own.append(symbol)
        if isinstance(hint, float):
            return env.create_symfloatnode(symbol, hint=hint)
        return env.create_symintnode(symbol, hint=hint)

    def integer(self, formula: Any, hint: int) -> Any:
        return self.shape_env.create_symintnode(formula, hint=hint)

    def place(self, number: Any) -> int | None:
        """Among the symbols, if the number is one of them."""
        return self._own.index(own) if (own := expression(number)) in self._own else None

    def slot(self, given: Any, *_: object) -> Any:
        """What stands for an argument in the finished program."""
        if not isinstance(given, SYMBOLIC):
            return given
        formula, hint = given.node.expr, given.node.hint
        if not formula.free_symbols:
            return hint
        return Slot.of(hint, self._slots.setdefault(formula, len(self._slots)))

    def compiled(self) -> Callable[..., Numbers | None]:
        """From the symbols' values to the slots', or to None if the trace does not hold there."""
        show = PythonPrinter().doprint
        guards = dict.fromkeys(f"({show(guard.expr)})" for guard in self.shape_env.guards)
        numbers = "".join(f"{show(formula)}, " for formula in self._slots)
        names = ", ".join(map(str, self._own))
        source = f"lambda {names}: ({numbers}) if {' and '.join(guards) or True} else None"
        known = {**shapes.SYMPY_INTERP, "math": math, "torch": torch}
        function: Callable[..., Numbers | None] = eval(source, known)
        return function
