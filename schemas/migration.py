"""Derives the capture record of a plan that has none, from its tensors and its ops' names.

The first release wrote no record, and neither do hand-written or ONNX graphs. That release named
an op `SCOPE/KIND`, with `#2` and so on for repeats.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from meshplan.schemas.graph import Capture, DType, Precision

if TYPE_CHECKING:
    from meshplan.schemas.plan import Plan

_CAST = "_to_copy"
_HALVES: tuple[DType, ...] = ("bfloat16", "float16")
_FLOATS: tuple[DType, ...] = ("float64", "float32", *_HALVES)
_PRECISION_OF: dict[DType, Precision] = {"float32": "fp32", "bfloat16": "bf16"}
_HUB_INPUTS = ({"input_ids", "labels"}, {"pixel_values", "labels"})
"""Of the models that an `hf:` source built, which alone were captured for their loss only."""
_GPU_KINDS = ("cudnn", "miopen", "_thnn_fused", "_fused_rms_norm")
"""Parts of the names of kernels that a trace without a GPU never picks."""


class _ForwardOp(NamedTuple):
    """An op of the forward pass. `dtype` is that of its first result."""

    scope: str
    kind: str
    inputs: list[str]
    dtype: DType | None

    def casts_to(self, dtype: DType, scope: str) -> bool:
        return (self.kind, self.dtype, self.scope) == (_CAST, dtype, scope)


def derived_capture(plan: Plan) -> Capture:
    """The settings that give the plan's graph. `loss_fn` is true only where a name proves it."""
    calls, inputs = _forward_calls(plan), _named(plan, "input")
    precision, autocast = _Casts(plan, calls).settings()
    is_on_gpu = any(part in call.kind for call in calls for part in _GPU_KINDS)
    return Capture(
        mode="train" if any(phase.name == "backward" for phase in plan.phases) else "infer",
        optimizer=_optimizer(plan),
        precision=precision,
        autocast=autocast,
        loss_fn=any(name.startswith("loss_fn.") for name in inputs),
        loss_only=_named(plan, "output") == {"loss"} and inputs in _HUB_INPUTS,
        # CUDA's autocast has no effect on a trace without a GPU.
        portable=plan.target == "cuda" and not is_on_gpu and autocast is None,
        routes_experts=any(call.kind == "routed_matmul" for call in calls),
        exact=all(call.kind != "chunked_loss" for call in calls),
        derived=True,
    )


def _named(plan: Plan, role: str) -> set[str]:
    return {name for name, tensor in plan.tensors.items() if tensor.role == role}


def _optimizer(plan: Plan) -> str:
    """A plan that holds gradients back has the optimizer's phase even without an optimizer."""
    steps = (step for phase in plan.phases if phase.name == "optimizer" for step in phase.steps)
    if not any(step.do == "compute" for step in steps):
        return "none"
    return "adamw" if _named(plan, "state") else "sgd"


def _forward_calls(plan: Plan) -> list[_ForwardOp]:
    """Values that the plan lacks are passed over, for the verifier to refuse."""
    names = {at: v.tensor for at, v in enumerate(plan.values) if v.tensor in plan.tensors}
    calls = []
    for step in (step for phase in plan.phases if phase.name == "forward" for step in phase.steps):
        if step.do == "compute" or step.do == "view":
            scope, _, kind = step.op.rpartition("/")
            inputs = [names[value] for value in step.inputs if value in names]
            dtypes = (plan.tensors[names[value]].dtype for value in step.outputs if value in names)
            calls.append(_ForwardOp(scope, kind.partition("#")[0], inputs, next(dtypes, None)))
    return calls


class _Casts:
    """Tells precisions from autocast by who casts the parameters and the inputs.

    A precision casts each input outside every module. `bf16-mixed` also casts each parameter in
    its own module, except batch norm's. Autocast casts only for the ops that want it, beside them.
    """

    def __init__(self, plan: Plan, calls: list[_ForwardOp]) -> None:
        self._readers: defaultdict[str, list[_ForwardOp]] = defaultdict(list)
        for call in calls:
            for name in call.inputs:
                self._readers[name].append(call)
        floats = {n: t for n, t in plan.tensors.items() if t.dtype in _FLOATS and self._readers[n]}
        self._parameters = {n: t.dtype for n, t in floats.items() if t.role == "parameter"}
        self._inputs = {n: t.dtype for n, t in floats.items() if t.role == "input"}

    def settings(self) -> tuple[Precision | None, DType | None]:
        """The precision, and the dtype of autocast."""
        singles = (name for name, dtype in self._parameters.items() if dtype == "float32")
        casts = (call for name in singles for call in self._readers[name] if call.kind == _CAST)
        half = next((call.dtype for call in casts if call.dtype in _HALVES), None)
        if half is None:
            return self._plain_precision(), None
        return ("bf16-mixed", None) if self._is_mixed() else (None, half)

    def _is_mixed(self) -> bool:
        has_cast_parameters = all(
            call.casts_to("bfloat16", name.rpartition(".")[0]) or "batch_norm" in call.kind
            for name in self._parameters
            for call in self._readers[name]
        )
        # A loss function reads its targets as they are, but outside every module too.
        return has_cast_parameters and all(
            not call.scope
            for name, dtype in self._inputs.items()
            for call in self._readers[name]
            if dtype != "bfloat16"
        )

    def _plain_precision(self) -> Precision | None:
        """Shows only where it cast inputs to the one dtype of the parameters."""
        dtypes = set(self._parameters.values())
        if len(dtypes) != 1:
            return None
        dtype = dtypes.pop()
        others = (name for name, own in self._inputs.items() if own != dtype)
        calls = [call for name in others for call in self._readers[name]]
        are_cast = calls and all(call.casts_to(dtype, "") for call in calls)
        return _PRECISION_OF.get(dtype) if are_cast else None
