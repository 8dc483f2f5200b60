"""What a plan does in each scope of the model, with repeated blocks folded into one row."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from meshplan.schemas.plan import LayoutText, Plan, Run

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class ScopeRow:
    """Layouts are counted in elements. Sets hold the scopes behind the pattern, one per block."""

    pattern: str
    scopes: set[str] = field(default_factory=set)
    resting_layouts: Counter[LayoutText] = field(default_factory=Counter)
    used_layouts: Counter[LayoutText] = field(default_factory=Counter)
    result_layouts: Counter[LayoutText] = field(default_factory=Counter)
    recomputed: set[str] = field(default_factory=set)
    resent: set[str] = field(default_factory=set)


def fold(scope: str) -> str:
    """`layers.12.mlp` becomes `layers.*.mlp`."""
    return _INDEX.sub("*", scope)


def scope_rows(plan: Plan) -> list[ScopeRow]:
    """In the order of the forward pass."""
    rows: dict[str, ScopeRow] = {}

    def row_of(scope: str) -> ScopeRow:
        row = rows.setdefault(fold(scope), ScopeRow(fold(scope)))
        row.scopes.add(scope)
        return row

    def elements(name: str) -> int:
        return math.prod(plan.tensors[name].shape)

    parameters = [name for name in plan.given if plan.tensors[name].role == "parameter"]
    # A cast or a transpose of a parameter is that parameter to the reader, and no result.
    weights = {name: plan.tensors[name].scope or name.rpartition(".")[0] for name in parameters}
    runs = [(p.name, step) for p in plan.phases for step in p.steps if isinstance(step, Run)]
    for phase, step in runs:
        inputs = [plan.values[index] for index in step.inputs]
        outputs = [plan.values[index] for index in step.outputs]
        if len(inputs) == 1 and inputs[0].tensor in weights:
            weights |= {value.tensor: weights[inputs[0].tensor] for value in outputs}
        elif step.do == "recompute":
            for scope in {plan.tensors[value.tensor].scope for value in outputs}:
                row_of(scope).recomputed.add(scope)
        elif step.do == "compute" and phase == "forward":
            for value in outputs:
                row = row_of(plan.tensors[value.tensor].scope)
                row.result_layouts[value.layout] += elements(value.tensor)
            for value in (value for value in inputs if value.tensor in weights):
                row_of(weights[value.tensor]).used_layouts[value.layout] += elements(value.tensor)
    for name in parameters:
        layout = plan.values[plan.given[name]].layout
        row_of(weights[name]).resting_layouts[layout] += elements(name)
    for copy in plan.choices.repeated:
        scope = weights.get(copy.tensor, plan.tensors[copy.tensor].scope)
        row_of(scope).resent.add(scope)
    return list(rows.values())
