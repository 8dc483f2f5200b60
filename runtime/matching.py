"""Whether a plan is for this model and these inputs, and if not, where they differ."""

from collections.abc import Iterator, Mapping

from torch import nn

from meshplan.adapters.pytorch.describe import dtype_name
from meshplan.schemas.graph import GIVEN_ROLES, Graph, Role
from meshplan.schemas.plan import Plan, Run

_Form = tuple[tuple[int, ...], str]
_TELLING_FIRST: tuple[Role, ...] = (
    "input", "parameter", "buffer", "output", "gradient", "state", "activation",
)  # fmt: skip


def parameter_mismatch(model: nn.Module, plan: Plan) -> str | None:
    """What can be told before the model is first called."""
    found = {n: (tuple(p.shape), dtype_name(p.dtype)) for n, p in model.named_parameters()}
    return next(_differences("parameter", found, _planned(plan, "parameter")), None)


def mismatch(graph: Graph, plan: Plan) -> str | None:
    """Compares ops, shapes and dtypes.

    The hash may differ where the plan still holds: in a dropout rate, say, or in FLOPs that
    another release counts otherwise.
    """
    if graph.hash == plan.summary.graph_hash:
        return None
    for role in _TELLING_FIRST:
        found = {t.name: (t.shape, t.dtype) for t in graph.tensors if t.role == role}
        if difference := next(_differences(role, found, _planned(plan, role)), None):
            return difference
    return next(_step_differences(graph, plan), None)


def _planned(plan: Plan, role: Role) -> dict[str, _Form]:
    return {name: (t.shape, t.dtype) for name, t in plan.tensors.items() if t.role == role}


def _differences(
    role: Role, found: Mapping[str, _Form], planned: Mapping[str, _Form]
) -> Iterator[str]:
    for name, form in found.items():
        if name not in planned:
            yield f"the plan has no {role} {name!r}"
        elif planned[name] != form:
            here, there = _show(form), _show(planned[name])
            yield f"the {role} {name!r} is {here} here but {there} in the plan"
    yield from (f"the plan's {role} {name!r} is missing" for name in planned if name not in found)


def _show(form: _Form) -> str:
    return f"{form[1]} {list(form[0])}"


def _step_differences(graph: Graph, plan: Plan) -> Iterator[str]:
    ops = {op.name: op for op in graph.ops}
    runs = [step for phase in plan.phases for step in phase.steps if isinstance(step, Run)]
    names = dict(enumerate(value.tensor for value in plan.values))
    for run in runs:
        op = ops.get(run.op)
        operands = tuple(names.get(value) for value in run.inputs + run.outputs)
        if op is None or operands != op.inputs + op.outputs or op.view != (run.do == "view"):
            yield f"the plan's op {run.op!r} works on other tensors"
        elif run.overwrites is not None and run.overwrites not in op.overwrites:
            yield f"the op {run.op!r} cannot work in place here"
        elif run.do == "recompute" and op.impure:
            yield f"the op {run.op!r} cannot be recomputed here"
    done = {run.op for run in runs}
    yield from (f"the plan has no op {n!r}" for n, op in ops.items() if not (op.view or n in done))
    given = (tensor.name for tensor in graph.tensors if tensor.role in GIVEN_ROLES)
    yield from (f"the plan is not given {name!r}" for name in given if name not in plan.given)
