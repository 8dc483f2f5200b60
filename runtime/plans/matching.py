"""Whether a plan is for this model and these inputs, and if not, where they differ."""

from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from meshplan.adapters.pytorch.describe.graph import CONSTANT, dtype_name
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan, Run

_Form = tuple[tuple[int, ...], str]
_INCIDENTAL = frozenset({"_to_copy", "clone", "copy_as", "snapshot", "write_back"})


def parameter_mismatch(model: nn.Module, plan: Plan) -> str | None:
    """What can be told before the model is first called."""
    found = {n: (tuple(p.shape), dtype_name(p.dtype)) for n, p in model.named_parameters()}
    planned = {n: (t.shape, t.dtype) for n, t in plan.tensors.items() if t.role == "parameter"}
    for name, form in found.items():
        if name not in planned:
            return f"the plan has no parameter {name!r}"
        if planned[name] != form:
            return _difference("parameter", name, form, planned[name])
    return next((f"the plan's parameter {n!r} is missing" for n in planned if n not in found), None)


def larger_input(graph: Graph, plan: Plan) -> str | None:
    """Names an input that the plan has too, but smaller in some dim or of another kind."""
    for tensor in graph.tensors:
        planned = plan.tensors.get(tensor.name)
        if tensor.role == "input" and planned and not tensor.name.startswith(CONSTANT):
            is_alike = (len(tensor.shape), tensor.dtype) == (len(planned.shape), planned.dtype)
            if not is_alike or any(map(int.__gt__, tensor.shape, planned.shape)):
                forms = (tensor.shape, tensor.dtype), (planned.shape, planned.dtype)
                return _difference("input", tensor.name, *forms)
    return None


def replaced_module(graph: Graph, plan: Plan, model: nn.Module) -> str | None:
    """Finds a PyTorch activation layer that shares no kind of op with its namesake in the plan."""
    forward = (step for step in plan.phases[0].steps if isinstance(step, Run))
    planned = _kinds(step.op for step in forward if step.do != "view")
    found = _kinds(op.name for op in graph.ops if op.phase == "forward" and not op.view)
    for scope, module in model.named_modules():
        is_activation = type(module).__module__ == nn.ReLU.__module__ and not [*module.children()]
        if is_activation and found[scope] and planned[scope] and not found[scope] & planned[scope]:
            return f"the plan has no op '{scope}/{min(found[scope])}'"
    return None


def _kinds(ops: Iterable[str]) -> defaultdict[str, set[str]]:
    kinds = defaultdict(set)
    for scope, _, kind in (name.partition("#")[0].rpartition("/") for name in ops):
        if kind not in _INCIDENTAL:
            kinds[scope].add(kind)
    return kinds


def _difference(role: str, name: str, here: _Form, there: _Form) -> str:
    shown = [f"{dtype} {list(shape)}" for shape, dtype in (here, there)]
    return f"the {role} {name!r} is {shown[0]} here but {shown[1]} in the plan"
