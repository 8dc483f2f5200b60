"""The objects to which generated code refers. No name from a plan or a model enters the code."""

from collections.abc import Callable
from typing import Any

from meshplan.adapters.pytorch.symbols import Slot

NUMBERS = "n"
"""The variable that holds the numbers of the present call."""


class Namespace:
    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def text(self, given: Any) -> str:
        """An expression for a constant, a slot, or a list of them."""
        if isinstance(given, Slot):
            return f"{NUMBERS}[{given.index}]"
        if type(given) in (list, tuple):
            return f"[{', '.join(map(self.text, given))}]"
        if given is None or type(given) in (bool, int):
            return repr(given)
        name = self._names.setdefault(id(given), f"c{len(self._names)}")
        self._objects[name] = given
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.text(function)}({', '.join(arguments)})"

    def function(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        source = "\n".join([f"def generated({parameters}):", *indented(lines)])
        exec(compile(source, "<meshplan step>", "exec"), self._objects)
        function: Callable[..., Any] = self._objects.pop("generated")
        return function


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
