"""Describes a program as a graph: names, rules, costs and traits."""

import math
from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any

import torch

from meshplan.adapters.ops import costs, rules
from meshplan.adapters.ops.fields import work_fields
from meshplan.adapters.pytorch import kernels, variants
from meshplan.adapters.pytorch.chunked_loss import chunked_loss
from meshplan.adapters.pytorch.describe.chunks import chunk_variants
from meshplan.adapters.pytorch.describe.optimizers import optimizer_step
from meshplan.adapters.pytorch.describe.rules import UserRules, entry_for
from meshplan.adapters.pytorch.describe.workspace import workspace_bytes
from meshplan.adapters.pytorch.program import Kernel, OpCall, SsaValue, TracedProgram
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import DTYPE_BYTES, PHASES, DType, Graph, Role, Tensor

CONSTANT = "constant/"
"""How the name begins of a tensor that is read, but is no parameter, buffer or argument."""
LOSS = "loss"
_LOOP_SCALARS = Tensor(name="loop/scalars", shape=(8,), role="buffer")
"""What a loop holds around the step: the seed of `backward()`, and a loss that it has scaled."""
_GIVEN_ROLES = ("input", "parameter", "buffer")
_ATTRIBUTES = frozenset({
    "dim", "dims", "dim0", "dim1", "keepdim", "start", "end", "step", "index", "other", "exponent",
    "value", "p", "dropout_p", "is_causal", "eps", "reduction", "ignore_index", "padding_idx",
    "padding", "dilation", "groups", "kernel_size", "k", "approximate", "accumulate",
})  # fmt: skip


def describe(
    program: TracedProgram, settings: CaptureSettings, title: str, trained: Collection[str]
) -> Graph:
    """Also gives the program's values and calls the names that they have in the graph.

    The parameters in `trained` have an optimizer's state even if this step gives them no gradient.
    """
    _name(program)
    user_rules = UserRules(settings.rules)
    tensors = _tensors(program)
    parameters = [value for value in program.given if value.role == "parameter"]
    pairs = [
        (tensors[parameter], tensors[program.gradients[parameter]])
        for parameter in parameters
        if parameter in program.gradients
    ]
    idle = [tensors[p] for p in parameters if p.name in trained and p not in program.gradients]
    states, updates = optimizer_step(pairs, idle, settings)
    if settings.mode == "train":
        states.append(_LOOP_SCALARS)
    known: dict[Hashable, dict[str, Any]] = {}
    ops = [_op(call, settings, known) | user_rules.fields_for(call) for call in program.calls]
    ops += updates
    used = {op["phase"] for op in ops}
    return Graph.parse(
        {
            "title": title,
            "mode": settings.mode,
            "target": settings.target,
            "phases": [{"name": phase} for phase in PHASES if phase in used],
            "tensors": [*tensors.values(), *states],
            "ops": ops,
            "capture": settings.record(program.device),
            "metadata": {"torch": str(torch.__version__), "precision": settings.precision},
        }
    )


def in_place_kernel(call: OpCall, index: int) -> Kernel | None:
    """The kernel that writes the call's result over input `index`, if there is one."""
    entry = entry_for(call)
    if entry is None or call.view or call.impure or call.kind in ("clone", "_to_copy"):
        return None
    is_elementwise = entry.rule is rules.elementwise and entry.on_shards is None
    return variants.in_place(call, index, is_elementwise)


def dtype_name(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    name = "float8" if name.startswith("float8") else name
    if name not in DTYPE_BYTES:
        raise InputError(f"The model uses {dtype}, which a graph cannot hold. Cast that tensor.")
    return name


def _name(program: TracedProgram) -> None:
    taken: Counter[str] = Counter()

    def unique(name: str) -> str:
        taken[name] += 1
        return name if taken[name] == 1 else f"{name}#{taken[name]}"

    def give(value: SsaValue, name: str, role: Role) -> None:
        if not value.name:
            value.name, value.role = unique(name), role

    taken.update(value.name for value in program.given)
    read = {value for call in program.calls for value in call.inputs} | {*program.gradients}
    constants = [value for value in program.given if not value.name and value in read]
    for index, value in enumerate(constants):
        give(value, f"{CONSTANT}{index}", "input" if value in program.leaves else "buffer")
    for path, value in program.outputs.items():
        give(value, LOSS if path == program.loss else path, "output")
    for given, value in program.snapshots.items():
        give(value, f"{given.name}/snapshot", "output")
    for leaf, gradient in program.gradients.items():
        give(gradient, f"{leaf.name}.grad", "gradient" if leaf.role == "parameter" else "output")
    for call in program.calls:
        phase = "backward/" if call.phase == "backward" else ""
        call.name = unique(f"{call.scope}/{phase}{call.kind}")
        for place, value in enumerate(call.outputs):
            value.name = value.name or call.name + (f":{place}" if len(call.outputs) > 1 else "")


def _tensors(program: TracedProgram) -> dict[SsaValue, Tensor]:
    given = [v for role in _GIVEN_ROLES for v in program.given if v.role == role]
    made = [value for call in program.calls for value in call.outputs]
    owners = {g: leaf.name for leaf, g in program.gradients.items() if leaf.role == "parameter"}
    batch = next((value.shape[0] for value in given if value.role == "input" and value.rank), None)
    return {
        value: Tensor(
            name=value.name,
            shape=value.shape,
            dtype=dtype_name(value.dtype),
            role=value.role,
            gradient_of=owners.get(value),
            batch_dim=0 if value.role == "input" and value.shape[:1] == (batch,) else None,
        )
        for value in (*given, *made)
    }


def _op(
    call: OpCall, settings: CaptureSettings, known: dict[Hashable, dict[str, Any]]
) -> dict[str, Any]:
    """`known` has the work of each form of call so far, which repeated blocks share."""
    inputs = call.inputs
    form = _form_of(call) if call.kernel is call.op else call
    if (work := known.get(form)) is None:
        work = known[form] = _work(call, settings)
    fields = work | {
        "name": call.name,
        "inputs": [value.name for value in inputs],
        "outputs": [value.name for value in call.outputs],
        "phase": call.phase,
        "scope": call.scope,
    }
    if call.view or call.kernel is chunked_loss:
        return fields
    is_update = call.kernel is kernels.write_back and inputs[0].role != "input"
    return fields | {
        "impure": call.impure,
        "updates": [0] if is_update else [],
        "overwrites": [i for i in range(len(inputs)) if in_place_kernel(call, i)],
    }


def _form_of(call: OpCall) -> Hashable:
    def form(given: Any) -> Hashable:
        if isinstance(given, SsaValue):
            return given.shape, given.stride, given.dtype
        return tuple(map(form, given)) if isinstance(given, list | tuple) else repr(given)

    return call.kernel, *call.arguments, form([*call.arguments.values(), *call.results])


def _work(call: OpCall, settings: CaptureSettings) -> dict[str, Any]:
    """The fields that follow from the kernel, its other arguments and its operands' layouts."""
    entry = entry_for(call)
    fields: dict[str, Any] = {
        "kind": call.kind,
        "attributes": _attributes(call),
        "rule": entry and ((not settings.exact and entry.inexact_rule) or entry.rule)(call),
    }
    if call.view:
        return fields | {"view": True}
    fields |= work_fields(call, entry)
    if call.kernel is chunked_loss:
        return fields | {"variants": chunk_variants(call, settings)}
    return fields | {
        "time_s": costs.serial_time_s(call, settings.target),
        "workspace_bytes": workspace_bytes(call, settings),
        "random": call.random,
    }


def _attributes(call: OpCall) -> dict[str, Any]:
    def plain(given: Any) -> Any:
        if isinstance(given, list):
            return given if all(isinstance(item, int) for item in given) else None
        if isinstance(given, float) and not math.isfinite(given):
            return str(given)
        if isinstance(given, int) and abs(given) > 2**53:  # "to the end", which JSON cannot hold
            return None
        return given if isinstance(given, int | float | str) else None

    found = {name: plain(given) for name, given in call.arguments.items() if name in _ATTRIBUTES}
    return {name: given for name, given in found.items() if given is not None}
