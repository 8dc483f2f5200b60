"""The two ways to capture: from a model, and from the name of one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals, sources
from meshplan.adapters.pytorch.describe.optimizer_learning import OptimizerChoice, chosen_optimizer
from meshplan.adapters.pytorch.huggingface.origin import with_origin
from meshplan.adapters.pytorch.invocation import LossFunction
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.step import capture_step, example_call, remember
from meshplan.adapters.pytorch.timing import with_timed_ops
from meshplan.schemas.graph import Graph, Quantization


def capture(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: LossFunction | None = None,
    rules: Mapping[Any, Any] | None = None,
    optimizer: OptimizerChoice = "adamw",
    precision: str | None = None,
    mode: str = "train",
    target: str | None = None,
    exact: bool = False,
    fused: bool = False,
    time_ops: bool = False,
) -> Graph:
    """Traces one step of a model into a graph, on tensors without data.

    It allocates no weights or activations and needs no GPU. Only the inputs' shapes count, unless
    the model's Python reads a value. Two captures of one model give one hash, in any process.

    Args:
        model: Any module, on the CPU, a GPU or the meta device.
        args: Positional inputs: the largest batch. Dim 0 of the first is taken for the batch.
        kwargs: Keyword inputs.
        loss_fn: `loss_fn(output, *targets)`, for a loss that the model does not compute. Its
            targets are the keyword arguments that it names, or else the last of `args`. Without
            it, backward starts at a scalar output, at the field `loss`, or else at every output.
        rules: For your own ops, by op or name: a sharding rule, or a dict with any of `rule`,
            `flops`, `moved_bytes`, `workspace_bytes`, `linear`, `addends`, `random` and `impure`.
            A field that is a function is called with the shape of each tensor input.
        optimizer: Your optimizer, a list of them, or a class or function that makes one from
            parameters. A copy is stepped on meta tensors, to learn its state and temporaries. Or
            a name: `adamw`, `adamw-fused`, `adamw-foreach`, `adamw-8bit`, `sgd`, `sgd-momentum`,
            `adafactor`, `muon` (with AdamW for all but the hidden matrices) or `none`.
        precision: `fp32`, `bf16`, `bf16-mixed` or `fp16-mixed`. Default: the model's dtypes and any
            autocast, which follows the model's device. Under a mixed one, batch norm stays in
            float32, and a frozen half-precision weight gets no copy in float32.
        mode: `train` or `infer`.
        target: `cuda` or `cpu`. Default: the model's device, and `cuda` for the meta device. A
            model that is not on a GPU gets the kernels that CUDA would choose.
        exact: Keep eager's bits. Without it, the output head and the loss may run in chunks, and
            results may differ by rounding.
        fused: For a step that will be compiled. Elementwise ops move into the ops that read them,
            so results that never leave a kernel take no memory in a plan.
        time_ops: Run each distinct op alone on the target, and price it by its median time. The
            hash then differs between captures, and a timed op is never priced as fused.

    Returns:
        The graph, for `meshplan.plan`.

    Raises:
        InputError: The model fails on these inputs, or does what cannot be planned.
    """
    invocation, own_target = example_call(model, args, kwargs, loss_fn)
    choices: dict[str, Any] = {"target": target or own_target, "mode": mode, "rules": rules or {}}
    choices |= {"optimizer": chosen_optimizer(optimizer, model), "fused": fused}
    settings = CaptureSettings(precision=precision, exact=exact, loss_fn=loss_fn, **choices)
    step, _ = capture_step(model, invocation, settings)
    step = with_timed_ops(step) if time_ops else step
    step.warn()
    remember(model, step)
    return with_origin(step.graph, model)


def capture_source(
    source: str,
    *,
    batch: int | None = None,
    seq: int | None = None,
    precision: str | None = "bf16-mixed",
    optimizer: str = "adamw",
    mode: str = "train",
    target: str = "cuda",
    exact: bool = False,
    time_ops: bool = False,
    lora: int | None = None,
    quantize: Quantization | None = None,
) -> Graph:
    """Captures `hf:NAME_OR_CONFIG.json` or `py:MODULE:FACTORY`. The latter runs the user's code.

    With `lora`, peft freezes an `hf:` model and adapts all its linear layers at that rank. With
    `quantize`, their weights are stored as bitsandbytes stores them.
    """
    choices: dict[str, Any] = {"target": target, "mode": mode}
    loss_only = source.startswith("hf:") and mode == "train"
    settings = CaptureSettings(
        optimizer=optimizer, precision=precision, exact=exact, loss_only=loss_only, **choices
    )
    with internals.collector_paused():
        example = sources.load(source, batch, seq, settings, lora, quantize)
        settings = replace(settings, optimizer=chosen_optimizer(optimizer, example.model))
        invocation, _ = example_call(example.model, example.args, example.kwargs, None)
        step, _ = capture_step(example.model, invocation, settings)
    step = with_timed_ops(step) if time_ops else step
    step.warn(loss_cure="Have the factory return a model that computes its loss.")
    graph = with_origin(step.graph, example.model, source)
    return graph.model_copy(update={"title": example.title})
