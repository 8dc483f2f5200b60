"""The two ways to capture: from a model, and from the name of one."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from meshplan.adapters.pytorch import sources
from meshplan.adapters.pytorch.invocation import LossFunction
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.step import capture_step, example_call, remember
from meshplan.adapters.pytorch.timing import with_timed_ops
from meshplan.schemas.graph import Graph


def capture(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: LossFunction | None = None,
    rules: Mapping[Any, Any] | None = None,
    optimizer: str = "adamw",
    precision: str | None = None,
    mode: str = "train",
    target: str | None = None,
    time_ops: bool = False,
) -> Graph:
    """Traces `model(*args, **kwargs)` and its backward pass. Only the inputs' shapes are read.

    Args:
        loss_fn: `loss_fn(output, *targets)`, for a loss that the model does not compute. Its
            targets are the keyword arguments that it names, or else the last of `args`.
        rules: For the user's own ops: a sharding rule, or a dict with `rule` and `flops`.
        optimizer: `adamw`, `sgd` or `none`.
        precision: `fp32`, `bf16` or `bf16-mixed`. Default: the model's dtypes and any autocast.
        mode: `train` or `infer`.
        target: `cuda` or `cpu`. Default: the model's device, and `cuda` for the meta device.
        time_ops: Run each distinct op on this machine, and price it by its time.
    """
    invocation, own_target = example_call(model, args, kwargs, loss_fn)
    choices: dict[str, Any] = {"target": target or own_target, "mode": mode, "rules": rules or {}}
    settings = CaptureSettings(optimizer=optimizer, precision=precision, loss_fn=loss_fn, **choices)
    step, _ = capture_step(model, invocation, settings)
    step = with_timed_ops(step) if time_ops else step
    step.warn()
    remember(model, step)
    return step.graph


def capture_source(
    source: str,
    *,
    batch: int | None = None,
    seq: int | None = None,
    precision: str | None = "bf16-mixed",
    optimizer: str = "adamw",
    mode: str = "train",
    target: str = "cuda",
    time_ops: bool = False,
) -> Graph:
    """Captures `hf:NAME_OR_CONFIG.json` or `py:MODULE:FACTORY`. The latter runs the user's code."""
    choices: dict[str, Any] = {"target": target, "mode": mode}
    loss_only = source.startswith("hf:") and mode == "train"
    settings = CaptureSettings(
        optimizer=optimizer, precision=precision, loss_only=loss_only, **choices
    )
    example = sources.load(source, batch, seq, settings)
    invocation, _ = example_call(example.model, example.args, example.kwargs, None)
    step, _ = capture_step(example.model, invocation, settings)
    step = with_timed_ops(step) if time_ops else step
    step.warn(loss_cure="Have the factory return a model that computes its loss.")
    return step.graph.model_copy(update={"title": example.title})
