"""Learns an optimizer's state, temporaries and work, by stepping its twin on meta tensors."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.describe.graph import dtype_name
from meshplan.adapters.pytorch.describe.optimizer_meter import (
    FLOAT_BYTES,
    OPAQUE_COPIES,
    Allocation,
    Change,
    KernelRun,
    Meter,
    plain_tensors,
)
from meshplan.adapters.pytorch.describe.optimizer_twins import (
    Twins,
    copies_of,
    made_by,
    parameters_of,
    stand_in,
    unwrapped,
)
from meshplan.adapters.pytorch.quantized.products import library
from meshplan.adapters.pytorch.settings import CaptureSettings, LearntOptimizer
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import DTYPE_BYTES, State, Tensor, Update

OptimizerChoice = str | Optimizer | Sequence[Optimizer] | Callable[..., Any]

_FACTORIES: dict[str, Callable[..., Optimizer]] = {
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adamw-foreach": partial(torch.optim.AdamW, foreach=True),
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
    "muon": torch.optim.Muon,
}
_LATE_STEP = 1000
"""The count that the second step reads, since some optimizers do less in their first steps."""
_LEAST_8BIT_ELEMENTS, _8BIT_BLOCK, _8BIT_CODES = 4096, 256, 256


class _Temporaries(NamedTuple):
    alone_bytes: Counter[str | None]
    """The most during each parameter's update, with what the one before has left behind."""
    held_bytes: Counter[str | None]
    """Each parameter's part of the whole step's peak."""


def chosen_optimizer(given: OptimizerChoice, model: nn.Module) -> str | LearntOptimizer:
    """The names of the optimizers that `optimizers.py` describes by itself stay as they are."""
    if isinstance(given, str):
        if given in _FACTORIES:
            return LearntOptimizer(given, partial(_learn, made_by(_FACTORIES[given], model)))
        return LearntOptimizer(given, _adam_8bit) if given == "adamw-8bit" else given
    several: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if several and all(isinstance(each, Optimizer) for each in several):
        optimizers = [unwrapped(each) for each in several]
        with _explained():
            twins = copies_of(optimizers, model)
        _warn_of_unheld(optimizers, model)
        name = "+".join(type(each).__name__ for each in optimizers)
        return LearntOptimizer(name, partial(_learn, twins))
    if not callable(given):
        raise InputError(
            f"optimizer= cannot be a {type(given).__name__} like this. Give a name, an optimizer, "
            "a list of optimizers, or a class or function that makes one from parameters."
        )
    name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
    return LearntOptimizer(name, partial(_learn, made_by(given, model)))


def named_optimizers(name: str, model: nn.Module) -> list[Optimizer]:
    """The real ones, for the model's trained parameters, that a capture's record names."""
    trained = {path: own for path, own in model.named_parameters() if own.requires_grad}
    plain = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
    factory = (_FACTORIES | plain).get(name) or vars(torch.optim).get(name)
    if name == "none" or not trained:
        return []
    if name == "adamw-8bit":
        factory = library().optim.AdamW8bit
    if not callable(factory):
        raise InputError(
            f"The plan is for the optimizer {name}, which meshplan cannot make. Plan with one "
            "that --optimizer names."
        )
    return made_by(factory, model)(trained)


def _warn_of_unheld(optimizers: Sequence[Optimizer], model: nn.Module) -> None:
    held = {id(p) for each in optimizers for p in parameters_of(each)}
    if names := [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in held]:
        warnings.warn(
            f"No optimizer holds {len(names)} of the trained parameters, such as {names[0]!r}, so "
            "no state is counted for them. Freeze them, or give all your optimizers in a list.",
            stacklevel=4,
        )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The optimizer could not be stepped on meta tensors ({error!r}). "
            "Give one that needs as much memory, such as optimizer='adamw-fused'."
        ) from error


def _learn(twins: Twins, trained: Sequence[Tensor], settings: CaptureSettings) -> list[Update]:
    """Where the step asks whether something holds, the answer that takes more memory counts."""
    trials, failure = [], None
    for truth in (False, True):
        meter = Meter(settings)
        meter.truth = truth
        try:
            with _explained():
                trials.append(_trial(twins, trained, meter, settings.target))
        except InputError as error:
            failure = error
        if not meter.has_asked_truth:
            break
    if failure and not trials:
        raise failure
    return max(trials, key=lambda own: sum(u.held_bytes + u.moved_bytes for u in own))


def _trial(twins: Twins, trained: Sequence[Tensor], meter: Meter, target: str) -> list[Update]:
    with (
        internals.real_tensors(),
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        internals.meta_stepped_as(target),
        internals.compilers_off(),
        internals.replaced(torch, "compile", meter.compile),
    ):
        parameters = {t.name: stand_in(t.shape, getattr(torch, t.dtype)) for t in trained}
        gradients = {name: torch.empty_like(p) for name, p in parameters.items()}
        optimizers = twins(parameters)
        for group in (group for each in optimizers for group in each.param_groups):
            if group.get("capturable"):  # it insists on a GPU, and changes only where counts lie
                group["capturable"], group["lr"] = False, 1e-3
        for meter.number in (1, _LATE_STEP):
            for name, parameter in parameters.items():
                parameter.grad = gradients[name]
                for _, tensor in plain_tensors(
                    [parameter, parameter.grad, *_states(optimizers, parameter)]
                ):
                    meter.allocation(tensor).owner = name
            meter.moved_bytes.clear()
            meter.matmuls.clear()
            with meter:
                for optimizer in optimizers:
                    internals.step_without_hooks(optimizer)()
        return _updates(optimizers, parameters, gradients, meter)


def _states(optimizers: Sequence[Optimizer], parameter: nn.Parameter) -> list[object]:
    return [each.state[parameter] for each in optimizers if parameter in each.state]


def _updates(
    optimizers: Sequence[Optimizer],
    parameters: Mapping[str, nn.Parameter],
    gradients: Mapping[str, torch.Tensor],
    meter: Meter,
) -> list[Update]:
    kinds = {id(p): type(each) for each in optimizers for p in parameters_of(each)}
    seen: set[Allocation] = set()
    states: dict[str, list[State]] = {}
    for name, parameter in parameters.items():
        seen |= {meter.allocation(parameter), meter.allocation(gradients[name])}
        states[name] = []
        for keys, tensor in plain_tensors(_states(optimizers, parameter)):
            own = meter.allocation(tensor)
            if own not in seen and own.size_bytes:
                seen.add(own)
                own.owner = name
                states[name].append(_state("_".join(map(str, keys[1:])), tensor, own))
    # What an optimizer keeps outside its `state`, such as a list of master weights.
    other_bytes: Counter[str | None] = Counter()
    for event in meter.events:
        if isinstance(event, Change) and event.allocation not in seen:
            other_bytes[event.allocation.owner] += event.size_bytes
    temporaries = _temporaries(meter.events)
    flops: defaultdict[str | None, Counter[torch.dtype]] = defaultdict(Counter)
    for matmul in meter.matmuls:
        flops[matmul.owner][matmul.dtype] += matmul.flops
    return [
        Update(
            parameters=(name,),
            kind=kind.__name__.lower() if kind else "none",
            # Only PyTorch's own are known to give the same result one parameter at a time.
            needs_state=not (kind and kind.step.__module__.startswith("torch.optim.")),
            states=(
                *states[name],
                *(State(key="other", shape=(n,), dtype="uint8") for n in [other_bytes[name]] if n),
            ),
            moved_bytes=meter.moved_bytes[name],
            workspace_bytes=temporaries.alone_bytes[name],
            held_bytes=temporaries.held_bytes[name],
            matmul_flops=flops[name].total(),
            matmul_dtype=dtype_name(flops[name].most_common(1)[0][0]) if flops[name] else "float32",
        )
        for name, parameter in parameters.items()
        for kind in [kinds.get(id(parameter))]
    ]


def _state(key: str, tensor: torch.Tensor, allocation: Allocation) -> State:
    if tensor.nbytes != allocation.size_bytes:
        return State(key=key, shape=(allocation.size_bytes,), dtype="uint8")
    return State(key=key, shape=tuple(tensor.shape), dtype=dtype_name(tensor.dtype))


def _temporaries(events: Sequence[Change | KernelRun]) -> _Temporaries:
    """A parameter's temporaries are what it holds beyond what it still holds after the steps."""
    beyond: Counter[str | None] = Counter()
    for event in events:
        if isinstance(event, Change):
            beyond[event.allocation.owner] -= event.size_bytes
    last_first = dict.fromkeys(run.owner for run in reversed(events) if isinstance(run, KernelRun))
    before = dict(pairwise(last_first))
    alone: Counter[str | None] = Counter()
    held: Counter[str | None] = Counter()
    total_bytes = peak_bytes = 0
    for event in events:
        if isinstance(event, Change):
            owner = event.allocation.owner
            total_bytes += max(beyond[owner] + event.size_bytes, 0) - max(beyond[owner], 0)
            beyond[owner] += event.size_bytes
            continue
        owner = event.owner
        own_bytes = max(beyond[owner], 0) + event.workspace_bytes
        left_bytes = max(beyond[before[owner]], 0) if owner in before else 0
        alone[owner] = max(alone[owner], own_bytes + left_bytes)
        if total_bytes + event.workspace_bytes > peak_bytes:
            peak_bytes, held = total_bytes + event.workspace_bytes, +beyond
            held[owner] = own_bytes
            held[owner or next(filter(None, last_first), None)] += held.pop(None, 0)
    return _Temporaries(alone, held)


def _adam_8bit(trained: Sequence[Tensor], settings: CaptureSettings) -> list[Update]:
    """As bitsandbytes has it, which need not be installed: a byte per moment, scaled by blocks."""
    updates = []
    for at, parameter in enumerate(trained):
        is_small = parameter.elements < _LEAST_8BIT_ELEMENTS
        blocks = (math.ceil(parameter.elements / _8BIT_BLOCK),)
        states = [
            State(key=key, shape=parameter.shape, dtype="float32" if is_small else "uint8")
            for key in ("state1", "state2")
        ]
        states += [State(key=key, shape=blocks) for key in ("absmax1", "absmax2") if not is_small]
        states += [State(key=key, shape=(_8BIT_CODES,)) for key in ("qmap1", "qmap2") if not at]
        state_bytes = sum(math.prod(state.shape) * DTYPE_BYTES[state.dtype] for state in states)
        copies = OPAQUE_COPIES * (settings.target == "cpu")
        updates.append(
            Update(
                parameters=(parameter.name,),
                kind="adamw8bit",
                needs_state=True,
                states=tuple(states),
                moved_bytes=3 * parameter.size_bytes + 2 * state_bytes,
                workspace_bytes=copies * FLOAT_BYTES * parameter.elements,
            )
        )
    return updates
