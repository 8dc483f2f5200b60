"""What a plan does in each scope of the model, with repeated blocks folded into one row."""

import re
from collections import Counter
from dataclasses import dataclass, field

from meshplan.schemas.plan import LayoutText, Plan, Run

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class ScopeRow:
    """The sets hold the scopes behind the pattern, such as each layer's."""

    pattern: str
    scopes: set[str] = field(default_factory=set)
    parameter_layouts: Counter[LayoutText] = field(default_factory=Counter)
    result_layouts: Counter[LayoutText] = field(default_factory=Counter)
    recomputed: set[str] = field(default_factory=set)
    moved_twice: set[str] = field(default_factory=set)


def fold(scope: str) -> str:
    """`layers.12.mlp` becomes `layers.*.mlp`."""
    return _INDEX.sub("*", scope)


def scope_rows(plan: Plan) -> list[ScopeRow]:
    """In the order of the forward pass. Layouts are weighted by their bytes on a device."""
    rows: dict[str, ScopeRow] = {}

    def row_of(scope: str) -> ScopeRow:
        row = rows.setdefault(fold(scope), ScopeRow(fold(scope)))
        row.scopes.add(scope)
        return row

    for phase in plan.phases:
        for step in phase.steps:
            if not isinstance(step, Run) or step.do == "view":
                continue
            for value in (plan.values[index] for index in step.outputs):
                scope = plan.tensors[value.tensor].scope
                if step.do == "recompute":
                    row_of(scope).recomputed.add(scope)
                elif phase.name == "forward":
                    row_of(scope).result_layouts[value.layout] += value.size_bytes
    for name, index in plan.given.items():
        if plan.tensors[name].role == "parameter":
            value = plan.values[index]
            row_of(_scope_of(plan, name)).parameter_layouts[value.layout] += value.size_bytes
    for copy in plan.choices.repeated:
        scope = _scope_of(plan, copy.tensor)
        row_of(scope).moved_twice.add(scope)
    return list(rows.values())


def _scope_of(plan: Plan, name: str) -> str:
    tensor = plan.tensors[name]
    if tensor.role == "parameter" and not tensor.scope:
        return name.rpartition(".")[0] or name
    return tensor.scope
