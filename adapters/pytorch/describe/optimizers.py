"""The optimizer's step as ops, with the state and temporaries of PyTorch's default kernels."""

from collections.abc import Sequence
from typing import Any

from meshplan.adapters.pytorch.describe.workspace import NUMBER_BYTES
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.schemas.graph import Tensor

Fields = dict[str, Any]
ADAM_STATES = ("exp_avg", "exp_avg_sq")
DENOMINATOR = "denominator"
STEP_COUNTERS = "optimizer/steps"
_MOMENT_PASSES, _STEP_PASSES = 16, 4
"""Reads and writes of a parameter's size by AdamW's kernels: up to the denominator, and after."""


def optimizer_step(
    trained: Sequence[tuple[Tensor, Tensor]], idle: Sequence[Tensor], settings: CaptureSettings
) -> tuple[list[Tensor], list[Fields]]:
    """The tensors and ops that update these parameters from these gradients.

    The `idle` parameters have no gradient in this step, but keep their state.
    """
    if settings.optimizer == "none" or not trained:
        return [], []
    if settings.optimizer == "sgd":
        return [], [_op("sgd", p, [p, gradient], updates=(0,), passes=3) for p, gradient in trained]
    tensors, ops, last_ops = [state for p in idle for state in _states(p)], [], []
    previous_bytes = 0
    for parameter, gradient in trained:
        states = _states(parameter)
        tensors += states
        operands = [parameter, gradient, *states]
        if settings.target == "cpu":
            # The loop makes a root and a quotient while it still holds the last denominator.
            held = previous_bytes + 2 * parameter.size_bytes + NUMBER_BYTES
            op = _op("adamw", parameter, operands, (0, 2, 3), _MOMENT_PASSES + _STEP_PASSES)
            ops.append(op | {"workspace_bytes": held})
            previous_bytes = parameter.size_bytes
        else:
            # The foreach kernels hold every parameter's denominator at once.
            denominator = _like(parameter, DENOMINATOR)
            tensors.append(denominator)
            ops.append(
                _op("adamw_moments", parameter, operands, (0, 2, 3), _MOMENT_PASSES, denominator)
            )
            operands = [parameter, states[0], denominator]
            last_ops.append(_op("adamw_step", parameter, operands, (0,), _STEP_PASSES))
    if settings.target == "cpu":  # on CUDA the step counters stay on the host
        tensors.append(Tensor(name=STEP_COUNTERS, shape=(len(trained) + len(idle),), role="buffer"))
    return tensors, ops + last_ops


def _states(parameter: Tensor) -> list[Tensor]:
    return [_like(parameter, name, role="state", state_of=parameter.name) for name in ADAM_STATES]


def _like(parameter: Tensor, suffix: str, **fields: Any) -> Tensor:
    name = f"{parameter.name}.{suffix}"
    return Tensor(name=name, shape=parameter.shape, dtype=parameter.dtype, **fields)


def _op(
    kind: str,
    parameter: Tensor,
    inputs: Sequence[Tensor],
    updates: tuple[int, ...],
    passes: int,
    output: Tensor | None = None,
) -> Fields:
    dims = " ".join(chr(97 + d) if size > 1 else "_" for d, size in enumerate(parameter.shape))
    return {
        "name": f"{parameter.name}/{kind}",
        "kind": kind,
        "inputs": [tensor.name for tensor in inputs],
        "outputs": [output.name] if output else [],
        "phase": "optimizer",
        "scope": parameter.name.rpartition(".")[0],
        "flops": parameter.elements * len(inputs),
        "moved_bytes": passes * parameter.size_bytes,
        "impure": True,
        "updates": updates,
        "rule": f"{', '.join([dims] * len(inputs))} -> {dims if output else ''}",
    }
