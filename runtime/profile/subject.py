"""The model and the batch of a trial: as planned, with made-up weights and tokens."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import internals, sources
from meshplan.adapters.pytorch.describe.graph import CONSTANT, dtype_name
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.quantized.layers import packed_ids, packings
from meshplan.adapters.pytorch.quantized.products import require_runnable
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.step import example_call
from meshplan.runtime.distributed.parameters.dtensors import local_part
from meshplan.runtime.pipelines.absent import Absent
from meshplan.runtime.pipelines.holdings import resting
from meshplan.runtime.plans.matching import parameter_mismatch
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Quantization
from meshplan.schemas.plan import Plan

SMALL_MODEL_BYTES = 2**30
"""Up to here a factory is called for real, and so gives its own weights, buffers and inputs."""
WEIGHT_SCALE = 0.02


class Subject(NamedTuple):
    model: nn.Module
    call: Invocation
    """With the whole batch of one call, on the CPU."""


def subject_of(source: str, plan: Plan) -> Subject:
    """The model is on the meta device, unless it is a small one from a factory."""
    record, shapes = plan.capture, _input_shapes(plan)
    assert record is not None
    settings = CaptureSettings.recorded(record, plan.target, None, {})
    first = next(iter(shapes.values()), ())
    sizes = (first[0] if first else None, first[-1] if first[1:] else None)
    is_hub = source.startswith("hf:")
    quantize = record.quantize if record.quantize in get_args(Quantization) else None
    tuning = (record.lora, quantize) if is_hub else (None, None)
    stages = range(len(plan.pipeline.stages)) if plan.pipeline else None
    whole = plan if stages is None else resting(plan, stages)

    # Nothing says whether a factory was given the sizes, or has its own.
    for batch, seq in [sizes] if is_hub else [(None, None), sizes]:
        with warnings.catch_warnings(action="ignore"):  # The capture has shown them.
            example = sources.load(source, batch, seq, settings, *tuning)
        _convert(example.model, whole)
        if not (problem := parameter_mismatch(example.model, whole)):
            break
    else:
        raise InputError(
            f"The plan is not for {source}: {problem}. Give the model that it was made for."
        )
    for packing in packings(example.model):
        require_runnable(packing.scheme)
    parameters = list(example.model.parameters())
    is_blank = any(own.is_meta for own in parameters)
    if is_blank and not is_hub and sum(own.nbytes for own in parameters) <= SMALL_MODEL_BYTES:
        torch.manual_seed(0)
        example = sources.load(source, batch, seq, settings, with_weights=True)
        _convert(example.model, whole)
    call, _ = example_call(example.model, example.args, example.kwargs, None)
    return Subject(example.model, _batch(call, shapes, example.model))


@torch.no_grad()
def fill(model: nn.Module, device: torch.device, seed: int) -> None:
    """Gives this rank's part of a model on the meta device memory, and values of usual sizes."""
    ties = [
        (table, key, id(own))
        for module in model.modules()
        for table in internals.own_tensors(module)
        for key, own in table.items()
        if own is not None
    ]
    model.to_empty(device=device)
    first: dict[int, Tensor] = {}
    for table, key, identity in ties:  # to_empty() unties plain parameters
        table[key] = first.setdefault(identity, table[key])
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, Absent):
            own = local_part(parameter)
            if not own.is_floating_point():
                own.random_(torch.iinfo(torch.int8).max)
            elif parameter.dim() < 2 and name.endswith("weight"):
                own.fill_(1)
            else:
                own.normal_(std=WEIGHT_SCALE)
    for buffer in model.buffers():
        buffer.fill_(WEIGHT_SCALE if buffer.is_floating_point() else buffer.dtype == torch.bool)


def _input_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Of one call, which under a pipeline has the rows of all its micro-batches."""
    shapes = dict(_inputs(plan))
    if plan.summary.pipeline is None or not shapes:
        return shapes
    rows, count = next(iter(shapes.values()))[:1], plan.summary.pipeline.micro_batches
    return {
        name: (shape[0] * count, *shape[1:]) if shape and shape[:1] == rows else shape
        for name, shape in shapes.items()
    }


def _inputs(plan: Plan) -> Iterator[tuple[str, tuple[int, ...]]]:
    pipeline = plan.pipeline
    for own in [pipeline.plans[stage.plan] for stage in pipeline.stages] if pipeline else [plan]:
        for name, tensor in own.tensors.items():
            if tensor.role == "input" and not name.startswith(CONSTANT):
                yield name, tensor.shape


def _convert(model: nn.Module, plan: Plan) -> None:
    """A capture counts parameters in its precision's dtypes, whatever the source builds."""
    packed = packed_ids(model)
    for name, parameter in model.named_parameters():
        planned = plan.tensors.get(name)
        if planned and planned.dtype != dtype_name(parameter.dtype) and id(parameter) not in packed:
            dtype: Any = getattr(torch, planned.dtype, parameter.dtype)
            if dtype.is_floating_point and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)


def _batch(call: Invocation, shapes: dict[str, tuple[int, ...]], model: nn.Module) -> Invocation:
    """The same on every rank. Tokens vary, so that experts are chosen as in training."""
    generator = torch.Generator().manual_seed(0)
    table = next((own for own in model.modules() if isinstance(own, nn.Embedding)), None)
    first = next(iter(call.tensors()), None)

    def made_up(path: str, example: Tensor) -> Tensor:
        shape = shapes.get(path, tuple(example.shape))
        if len(shape) != example.dim():
            raise InputError(
                f"The input {path!r} has {example.dim()} dims here, and {len(shape)} in the plan. "
                "Give the model that the plan was made for."
            )
        if not example.is_meta:
            tiled = example.detach().cpu()
            for dim, size in enumerate(shape):
                tiled = tiled.index_select(dim, torch.arange(size) % example.shape[dim])
            return tiled.requires_grad_(example.requires_grad)
        if example.is_floating_point():
            return torch.rand(shape, dtype=example.dtype, generator=generator)
        if path == first and table is not None:
            tokens = table.num_embeddings
            return torch.randint(tokens, shape, dtype=example.dtype, generator=generator)
        is_mask = example.dtype == torch.bool or "mask" in path
        return torch.full(shape, is_mask, dtype=example.dtype)

    return call.on(made_up)
