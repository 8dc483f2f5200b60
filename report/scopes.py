"""What a plan does in each scope of the model, with repeated blocks folded into one row."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from meshplan.report.weights import forward_uses, parameters_behind, scope_of_parameter
from meshplan.schemas.plan import LayoutText, Plan, Run

LAYOUTS_SHOWN = 2
_INDEX = re.compile(r"(?<![^.])\d+(?![^./])")


@dataclass
class ScopeRow:
    """What a plan does in the scopes of one pattern. Layouts are counted in elements."""

    pattern: str
    scopes: set[str] = field(default_factory=set)
    resting_layouts: Counter[LayoutText] = field(default_factory=Counter)
    used_layouts: Counter[LayoutText] = field(default_factory=Counter)
    result_layouts: Counter[LayoutText] = field(default_factory=Counter)
    recomputed: set[str] = field(default_factory=set)
    resent: set[str] = field(default_factory=set)


def fold(scope: str) -> str:
    """The pattern of a scope: `layers.12.mlp` becomes `layers.*.mlp`."""
    return _INDEX.sub("*", scope)


def split_at_block(scope: str) -> tuple[str, str]:
    """A scope's block, if any, and the rest: `layers.12` and `mlp.up`."""
    index = _INDEX.search(scope)
    return (scope[: index.end()], scope[index.end() + 1 :]) if index else ("", scope)


def layout_names(elements_by_layout: Counter[LayoutText]) -> list[str]:
    """Short names of the layouts, the commonest first, and then "…" if there are more."""
    names: Counter[str] = Counter()
    for layout, count in elements_by_layout.items():
        # A cut of a dim's outermost factor, such as S0:1x8, is near enough a cut of the dim.
        names[",".join(placement.partition(":1x")[0] for placement in layout)] += count
    shown = [name for name, _ in names.most_common(LAYOUTS_SHOWN)]
    return shown + ["…"] * (len(names) > LAYOUTS_SHOWN)


def scope_of(plan: Plan, tensor: str, behind: dict[str, str]) -> str:
    is_weight = tensor in behind
    return scope_of_parameter(plan, behind[tensor]) if is_weight else plan.tensors[tensor].scope


def scope_rows(plan: Plan) -> list[ScopeRow]:
    """A row for each pattern of scopes, in the order of the forward pass."""
    rows: dict[str, ScopeRow] = {}
    behind = parameters_behind(plan)

    def row_of(tensor: str) -> ScopeRow:
        scope = scope_of(plan, tensor, behind)
        pattern = fold(scope)
        row = rows.get(pattern) or rows.setdefault(pattern, ScopeRow(pattern))
        row.scopes.add(scope)
        return row

    def elements(name: str) -> int:
        return math.prod(plan.tensors[name].shape)

    runs = [(p.name, step) for p in plan.phases for step in p.steps if isinstance(step, Run)]
    for phase, step in runs:
        for value in (plan.values[index] for index in step.outputs):
            if value.tensor in behind:
                continue
            if step.do == "recompute":
                row_of(value.tensor).recomputed.add(plan.tensors[value.tensor].scope)
            elif step.do == "compute" and phase == "forward":
                row_of(value.tensor).result_layouts[value.layout] += elements(value.tensor)
    for use in forward_uses(plan, behind):
        row_of(use.parameter).used_layouts[use.value.layout] += elements(use.value.tensor)
    for name in (name for name in plan.given if name in behind):
        row_of(name).resting_layouts[plan.values[plan.given[name]].layout] += elements(name)
    for copy in plan.choices.repeated:
        row_of(copy.tensor).resent.add(scope_of(plan, copy.tensor, behind))
    return list(rows.values())
