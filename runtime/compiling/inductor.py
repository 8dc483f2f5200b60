"""Compiles a function of tensors with Inductor, and takes Inductor's own account of its memory.

The function is traced, so the generated code holds ATen's ops and their numbers, and no name.
Inductor takes seconds to import, so it is imported on first use.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx

from meshplan.adapters.pytorch import internals

_OPTIONS = {
    "comprehensive_padding": False,  # padded strides are not those of which the plan takes views
    "size_asserts": False,  # the code is chosen by its inputs' sizes and strides
    "memory_planning": False,  # its pools are not in the account
    "graph_partition": False,  # nor are the buffers of subgraphs
    "triton.mix_order_reduction": False,  # nor is the result of such a sum
    "triton.cudagraphs": False,
    "max_autotune": False,  # it tries kernels on tensors that no plan has counted
    "max_autotune_gemm": False,
}
_PEAK = "meshplan_peak_bytes"
"""Inductor's cache on disk keeps its counters with the code, so the account is one of them."""
_ACCOUNT_VERSION = 1

Run = Callable[[list[Tensor]], Sequence[Tensor]]


class Input(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_spent: bool
    """The code may free it, or write over it."""

    @classmethod
    def like(cls, tensor: Tensor, is_spent: bool) -> Self:
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        is_spent &= tensor.permute(order).is_contiguous()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, is_spent)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Function:
    """What is compiled. Two with equal keys and inputs share their code."""

    key: Hashable
    build: Callable[[], Callable[..., Sequence[Tensor]]] = field(compare=False)
    inputs: tuple[Input, ...]
    workspace_bytes: int = 0
    """What a matmul takes while it runs."""


class Compiled(NamedTuple):
    run: Run | None
    """It empties the list of inputs. None if there was no room for it, so that it was not built."""
    peak_bytes: float
    """The most that it holds beyond what it found; infinite if Inductor does not know."""


FAILED = Compiled(None, math.inf)
_compiled: dict[Hashable, Compiled] = {}


class _NoRoomError(Exception):
    """Ends a compilation before its slow part, the building of the kernels."""


def compiled(function: Function, room_bytes: float) -> Compiled:
    key = (function, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
    known = _compiled.get(key)
    if known is None or (known.run is None and known.peak_bytes <= room_bytes):
        with internals.real_tensors(), internals.collector_paused():
            known = _compiled[key] = _compile(function, room_bytes)
    return known


def _compile(function: Function, room_bytes: float) -> Compiled:
    from torch._dynamo.utils import counters
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    plan_memory, refused = PythonWrapperCodegen.run_wrapper_ir_passes, list[float]()

    def plan_and_count(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        plan_memory(wrapper, *args, **kwargs)
        peak_bytes = _peak_bytes(wrapper.lines, function)
        if peak_bytes > room_bytes or math.isinf(peak_bytes):
            refused.append(peak_bytes)
            raise _NoRoomError
        counters["inductor"][_PEAK] += int(peak_bytes) + 1  # a count of 0 is not kept

    try:
        with internals.replaced(PythonWrapperCodegen, "run_wrapper_ir_passes", plan_and_count):
            code = _built(function)
        return Compiled(code.current_callable, dict(code.counter_deltas)[_PEAK] - 1)
    except Exception as error:  # Inductor has faults of its own, and raises them as many types.
        if refused:
            return Compiled(None, refused[0])
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"Inductor failed on a part of the step ({cause}), so its ops run one by one. The "
            "results and the budget are unchanged.",
            stacklevel=2,
        )
        return FAILED


def _built(function: Function) -> Any:
    """AOTAutograd is left out: the plan has its backward pass, and its own recomputes."""
    from torch._inductor import compile_fx, config, graph
    from torch._inductor.virtualized import V

    spent = [place for place, own in enumerate(function.inputs) if own.is_spent]
    tag = f"meshplan {_ACCOUNT_VERSION} {spent} {function.workspace_bytes}"
    settings: Any = torch.compiler.config
    with (
        internals.compiler_fakes() as mode,
        V.set_fake_mode(mode),
        config.patch({name: own for name, own in _OPTIONS.items() if hasattr(config, name)}),
        settings.patch(cache_key_tag=settings.cache_key_tag + tag),
        internals.replaced(graph, "get_donated_idxs", lambda: spent),
    ):
        with mode:
            fakes = [
                torch.empty_strided(own.shape, own.stride, dtype=own.dtype, device=own.device)
                for own in function.inputs
            ]
            traced = _traced(function, fakes)
        # Only a backward pass may write over its inputs.
        return compile_fx.compile_fx_inner(traced, fakes, is_backward=True)


def _traced(function: Function, fakes: Sequence[Tensor]) -> fx.GraphModule:
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    functional = torch.func.functionalize(function.build())
    with internals.symbolic_shape_functions():
        traced: fx.GraphModule = make_fx(functional, select_decomp_table())(*fakes)
    traced.graph.eliminate_dead_code()
    traced.graph.set_codegen(fx.graph.CodeGen())
    placeholders = traced.graph.find_nodes(op="placeholder")
    for place, (node, own) in enumerate(zip(placeholders, function.inputs, strict=True)):
        # The scheduler tells by its name whether an input's last reader frees it.
        node.name = node.target = f"spent_{place}" if own.is_spent else f"primals_{place}"
    (output,) = traced.graph.find_nodes(op="output")
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
    traced.recompile()
    return traced


def _peak_bytes(lines: Sequence[object], function: Function) -> float:
    """Replays the allocations, reuses and frees that Inductor has planned around its kernels."""
    from torch._inductor.codegen import wrapper
    from torch._inductor.virtualized import V

    inputs = zip(V.graph.graph_inputs, function.inputs, strict=True)
    memory = _Memory({name: own.size_bytes for name, own in inputs if own.is_spent})
    self_allocating = tuple(
        getattr(wrapper, f"{kind}Line", wrapper.ExternKernelAllocLine)
        for kind in ("ExternKernelMultiOut", "IndexPutFallback", "ScatterFallback", "EnterSubgraph")
    )
    peak_bytes = 0
    for line in lines:
        match line:
            case wrapper.AllocateLine(node=node):
                count = int(V.graph.get_allocation_storage_size(node))
                memory.allocate(node.get_name(), count * node.get_dtype().itemsize)
            case wrapper.ReuseLine() | wrapper.ReinterpretLine():
                memory.alias(line.reused_as.get_name(), line.node.get_name())
                if getattr(line, "delete_old", False):
                    memory.free(line.node.get_name())
            case wrapper.FreeLine() | wrapper.FreeIfNotReusedLine(is_reused=False):
                memory.free(line.node.get_name())
            case wrapper.ExternKernelOutLine():
                peak_bytes = max(peak_bytes, memory.added_bytes + function.workspace_bytes)
            case _ if isinstance(line, (wrapper.ExternKernelAllocLine, *self_allocating)):
                return math.inf
        peak_bytes = max(peak_bytes, memory.added_bytes)
    results = {
        out.get_name(): int(out.get_numel()) * out.get_dtype().itemsize
        for out in V.graph.graph_outputs
    }
    is_apart = len(results) == len(V.graph.graph_outputs) and memory.are_owners(results)
    return peak_bytes if is_apart else math.inf


class _Memory:
    """Named buffers. A block of memory lives for as long as any name refers to it."""

    def __init__(self, found: Mapping[str, int]) -> None:
        self._sizes = dict(found)
        self._blocks = {name: name for name in found}
        self._references = Counter(self._blocks.values())
        self.added_bytes = 0

    def allocate(self, name: str, size_bytes: int) -> None:
        self._sizes[name], self._blocks[name], self._references[name] = size_bytes, name, 1
        self.added_bytes += size_bytes

    def alias(self, name: str, other: str) -> None:
        if other in self._blocks:
            self._blocks[name] = self._blocks[other]
            self._references[self._blocks[name]] += 1

    def free(self, name: str) -> None:
        if block := self._blocks.pop(name, None):
            self._references[block] -= 1
            self.added_bytes -= 0 if self._references[block] else self._sizes[block]

    def are_owners(self, sizes: Mapping[str, int]) -> bool:
        """Whether each has a block to itself, of just its size, as later steps assume."""
        blocks = {self._blocks.get(name, ""): size for name, size in sizes.items()}
        return len(blocks) == len(sizes) and all(self._sizes.get(b) == n for b, n in blocks.items())
