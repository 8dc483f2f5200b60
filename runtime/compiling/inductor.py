"""Compiles a function of tensors with Inductor, and reads what the result allocates.

The function is traced, so the generated code holds ATen's ops and their numbers, and no name.
"""

import math
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals

# Padded strides would not be those of which the plan takes views.
_OPTIONS = {"comprehensive_padding": False}
_ALLOCATION = re.compile(r"= empty_strided_\w+\(\(([\d, ]*)\), \([\d, ]*\), torch\.(\w+)\)")
_ANY_ALLOCATION = re.compile(r"= empty\w*\(")
_OUTSIDE_KERNEL = re.compile(r"^[^#\n]*\b(?:extern_kernels|aten)\.[\w.]+\(", re.MULTILINE)


class Compiled(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    allocated_bytes: float
    """All that one run allocates, results included; infinite if the code does not show it."""


_compiled: dict[Hashable, Compiled] = {}


def compiled(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Compiled:
    """For inputs that lie as these do. Like functions, as of like layers, are compiled once."""
    from torch.fx.experimental.proxy_tensor import make_fx

    layouts = tuple((tuple(t.shape), t.stride(), t.dtype, t.device) for t in inputs)
    with internals.real_tensors(), internals.compiler_fakes() as mode:
        with mode:
            fakes = [torch.empty_strided(s, at, dtype=t, device=d) for s, at, t, d in layouts]
            traced = make_fx(function)(*fakes)
        key = (traced.code, layouts, torch.get_num_threads())
        if key not in _compiled:
            _compiled[key] = _compile(traced, fakes)
    return _compiled[key]


def _compile(traced: torch.fx.GraphModule, fakes: Sequence[Tensor]) -> Compiled:
    from torch._inductor import compile  # which takes seconds to import

    try:
        with internals.generated_code() as sources:
            run = compile(traced, list(fakes), _OPTIONS)
    except Exception as error:  # Inductor has faults of its own, and raises them as many types.
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"Inductor failed on a chain of ops ({cause}), so they run one by one. The results "
            "and the budget are unchanged.",
            stacklevel=2,
        )
        return Compiled(traced, math.inf)
    return Compiled(run, _allocated_bytes(sources))


def _allocated_bytes(sources: Sequence[str]) -> float:
    source = "".join(text.partition("def get_args")[0] for text in sources)
    source = source.partition("def benchmark_compiled_module")[0]
    found = _ALLOCATION.findall(source)
    is_shown = len(sources) == 1 and len(found) == len(_ANY_ALLOCATION.findall(source))
    if not is_shown or _OUTSIDE_KERNEL.search(source):
        return math.inf
    return sum(
        math.prod(map(int, shape.replace(",", " ").split())) * int(getattr(torch, dtype).itemsize)
        for shape, dtype in found
    )
