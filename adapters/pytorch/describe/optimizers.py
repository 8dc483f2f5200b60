"""The optimizer's step as ops: as learnt, or else as PyTorch's default kernels run it."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshplan.adapters.pytorch.describe.workspace import NUMBER_BYTES
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.schemas.graph import DTYPE_BYTES, Tensor, Update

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
    if not isinstance(settings.optimizer, str):
        parameters = [*(parameter for parameter, _ in trained), *idle]
        return _learnt_step(trained, idle, settings.optimizer.by_parameter(parameters, settings))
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


def _learnt_step(
    trained: Sequence[tuple[Tensor, Tensor]], idle: Sequence[Tensor], updates: Mapping[str, Update]
) -> tuple[list[Tensor], list[Fields]]:
    """Each parameter's update alone, and then the moment at which the step holds the most."""
    tensors = [state for p in idle for state in _learnt_states(p, updates[p.name])]
    ops, holding, releasing = [], [], []
    for parameter, gradient in trained:
        update = updates[parameter.name]
        if update.kind == "none":
            continue
        states, held = _learnt_states(parameter, update), _held(parameter, update)
        tensors += states + held
        operands = [parameter, gradient, *states]
        op = _op(update.kind, parameter, operands, (0, *range(2, len(operands))), passes=0)
        op["moved_bytes"] = update.moved_bytes
        if update.needs_state:
            op["attributes"] = {"needs_state": True}
        if update.matmul_flops:
            token = Tensor(name=f"{parameter.name}/product", shape=(), dtype=update.matmul_dtype)
            tensors.append(token)
            ops += [op, _matmuls(parameter, update, token)]
        else:
            ops.append(op | {"workspace_bytes": update.workspace_bytes})
        if held:
            is_free = {"time_s": 0.0}
            holding.append(_op("hold", parameter, [parameter], (0,), 0, *held) | is_free)
            releasing.append(_op("release", parameter, [parameter, *held], (0,), 0) | is_free)
    parameters = [*(parameter for parameter, _ in trained), *idle]
    counts = (state for p in parameters for state in updates[p.name].states if not state.shape)
    if count_bytes := sum(DTYPE_BYTES[state.dtype] for state in counts):
        tensors.append(
            Tensor(name=STEP_COUNTERS, shape=(count_bytes,), dtype="uint8", role="buffer")
        )
    return tensors, ops + holding + releasing


def _learnt_states(parameter: Tensor, update: Update) -> list[Tensor]:
    """Each is named `PARAMETER.KEY`, with no dot in the key."""
    taken, states = {"grad"}, []
    for state in filter(lambda state: state.shape, update.states):
        key = state.key.replace(".", "_")
        while key in taken:
            key += "_"
        taken.add(key)
        fields = state.model_dump(exclude={"key"})
        states.append(
            Tensor(name=f"{parameter.name}.{key}", role="state", state_of=parameter.name, **fields)
        )
    return states


def _held(parameter: Tensor, update: Update) -> list[Tensor]:
    """The bytes per element, which are sharded as the parameter is, and the rest."""
    is_sharded = parameter.elements and not update.matmul_flops
    each_bytes = update.held_bytes // parameter.elements if is_sharded else 0
    shapes = {
        "temporaries": (*parameter.shape, each_bytes),
        "whole_temporaries": (1, update.held_bytes - each_bytes * parameter.elements),
    }
    return [
        Tensor(name=f"{parameter.name}/{name}", shape=shape, dtype="uint8")
        for name, shape in shapes.items()
        if shape[-1]
    ]


def _matmuls(parameter: Tensor, update: Update, token: Tensor) -> Fields:
    """Every rank is taken to multiply whole matrices. The token gives their dtype.

    As a variant's, the FLOPs are priced, but are not taken for work that can hide a collective.
    """
    variant = {"pieces": 1, "flops": update.matmul_flops, "workspace_bytes": update.workspace_bytes}
    return _op(f"{update.kind}_matmuls", parameter, [], (), 0, token) | {"variants": [variant]}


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
    *outputs: Tensor,
) -> Fields:
    def dims(tensor: Tensor) -> str:
        shared = len(parameter.shape) * _is_laid_like(tensor, parameter)
        sizes = enumerate(tensor.shape)
        return " ".join(chr(97 + d) if size > 1 and d < shared else "_" for d, size in sizes)

    return {
        "name": f"{parameter.name}/{kind}",
        "kind": kind,
        "inputs": [tensor.name for tensor in inputs],
        "outputs": [tensor.name for tensor in outputs],
        "phase": "optimizer",
        "scope": parameter.name.rpartition(".")[0],
        "flops": parameter.elements * sum(tensor.shape == parameter.shape for tensor in inputs),
        "moved_bytes": passes * parameter.size_bytes,
        "impure": True,
        "updates": updates,
        "rule": f"{', '.join(map(dims, inputs))} -> {', '.join(map(dims, outputs))}",
    }


def _is_laid_like(tensor: Tensor, parameter: Tensor) -> bool:
    """State of another shape, such as Adafactor's factors, is whole on every rank."""
    is_per_element = tensor.role == "activation" and tensor.shape[:-1] == parameter.shape
    return tensor.shape == parameter.shape or is_per_element
