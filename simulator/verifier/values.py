"""A plan's values, decoded once for all that differ in name alone."""

from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import Graph, Tensor
from meshplan.schemas.layout import Layout, parse_layout
from meshplan.schemas.plan import LayoutText, Plan
from meshplan.simulator.cost.layouts import is_legal, local_bytes
from meshplan.simulator.verifier.violations import Violation


@dataclass(eq=False, frozen=True, slots=True)
class Form:
    """A legal layout of like tensors, with their sizes and what a value states of itself.

    Equal forms are one object, so a verdict on forms holds for every step that has them.
    """

    layout: Layout
    whole_bytes: int
    local_bytes: int
    stated_bytes: int
    on_host: bool


class Values:
    """The tensor and the form of each value. A bad value is a fault only once a step names it."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._tensors, self._entries = graph.tensor_by_name, plan.values
        self._mesh = plan.request.mesh
        entries = [entry.__dict__ for entry in plan.values]
        names, *stated = (
            list(map(itemgetter(field), entries))
            for field in ("tensor", "layout", "size_bytes", "on_host")
        )
        self.names: list[str] = names
        forms = map(cache(self._form), map(graph.first_tensor_alike.get, names), *stated)
        self._forms = list(forms)

    def form(self, value: int, expected: str | None = None) -> Form:
        """The form of a value, which must be of the `expected` tensor if one is named."""
        form = self._forms[value] if value < len(self._forms) else None
        if form is None or expected not in (None, self.names[value]):
            raise self._fault(value, expected)
        return form

    def forms(self, values: tuple[int, ...], expected: tuple[str, ...]) -> tuple[Form, ...]:
        """The forms of as many values as there are tensors that they must be of."""
        try:
            forms: tuple[Any, ...] = tuple(map(self._forms.__getitem__, values))
            if None not in forms and tuple(map(self.names.__getitem__, values)) == expected:
                return forms
        except IndexError:
            pass
        return tuple(map(self.form, values, expected))

    def decode(self, value: int, expected: str | None = None) -> tuple[Tensor, Layout]:
        layout = self.form(value, expected).layout
        return self._tensors[self.names[value]], layout

    def parse(self, texts: LayoutText, tensor: Tensor) -> Layout:
        try:
            layout = parse_layout(texts, tensor.shape)
        except ValueError as error:
            raise Violation.bad_layout.error(tensor.name, error) from None
        if not is_legal(layout, self._mesh):
            raise Violation.illegal_layout.error(tensor.name, list(texts))
        return layout

    def _form(
        self, like: str | None, texts: LayoutText, stated_bytes: int, on_host: bool
    ) -> Form | None:
        if like is None:
            return None
        tensor = self._tensors[like]
        try:
            layout = self.parse(texts, tensor)
        except InvalidPlanError:
            return None
        size_bytes = local_bytes(tensor, layout, self._mesh)
        return Form(layout, tensor.size_bytes, size_bytes, stated_bytes, on_host)

    def _fault(self, value: int, expected: str | None) -> InvalidPlanError:
        if value >= len(self.names):
            return Violation.unknown_value.error(value)
        name = self.names[value]
        if name in self._tensors and expected in (None, name):
            self.parse(self._entries[value].layout, self._tensors[name])
        return Violation.wrong_tensor.error(value, name)
