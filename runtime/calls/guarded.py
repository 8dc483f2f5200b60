"""Runs a call without its Python, for as long as Dynamo's guards say that it would go the same way.

Dynamo is shown plain tensors of whole shapes. Where the real ones are shards, or are cast by the
plan, it gets placeholders that have no memory.
"""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.huggingface import patches
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.program import TracedProgram
from meshplan.adapters.pytorch.quantized.layers import as_stand_ins
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.swapping import swapped, uncast_ids
from meshplan.adapters.pytorch.symbols import Slot
from meshplan.adapters.pytorch.trace import dynamo
from meshplan.adapters.pytorch.trace.dynamo import MISS, UntraceableError, Watcher
from meshplan.adapters.pytorch.trace.graph_tracing import (
    Argument,
    GraphTrace,
    PackedPositionsError,
    at_numbers,
    trace_graph,
)
from meshplan.runtime.calls.traced import Shapes, Traced

FIRST_TRACES = 6
CALLS_PER_TRACE = 16


class GuardedModel(Protocol):
    """What guarded calls need of the model's runner."""

    model: nn.Module
    starts: frozenset[str]
    shares_memory: bool

    @property
    def settings(self) -> CaptureSettings: ...

    def tracing_for(self, invocation: Invocation) -> tuple[CaptureSettings, torch.device]: ...

    def run(self, traced: Traced) -> dict[str, Tensor]: ...

    def plain(self, tensor: Tensor) -> Tensor: ...


class TraceQuota:
    """A limit on traces, which take seconds, so that what keeps changing is not traced for ever."""

    def __init__(self) -> None:
        self._traces, self._period, self._calls = FIRST_TRACES, CALLS_PER_TRACE, 0

    def tick(self) -> None:
        self._calls += 1
        if self._calls >= self._period and self._traces < FIRST_TRACES:
            self._traces, self._calls = self._traces + 1, 0

    def take(self) -> bool:
        if not self._traces:
            return False
        self._traces -= 1
        if not self._traces:
            self.exhaust()
        return True

    def exhaust(self) -> None:
        self._traces, self._calls, self._period = 0, 0, self._period * 2


class GuardedCalls:
    """A model's calls as Dynamo sees them, with a trace for each set of guards."""

    def __init__(self, host: GuardedModel, forward: Callable[..., Any]) -> None:
        self._host: GuardedModel = weakref.proxy(host)
        self._quota = TraceQuota()
        own: Any = weakref.proxy(self)  # Dynamo holds its backends for as long as their code
        self._watcher = Watcher(forward, host.settings.loss_fn, partial(_Graph, own))
        weakref.finalize(self, self._watcher.forget).atexit = False
        self._assumes_unpacked = True
        self._invocation: Invocation | None = None
        self._originals: dict[int, Tensor] = {}
        self._swap = ExitStack()
        self._has_run = self._is_tracing = False
        self.obstacle = ""
        """Why the latest attempt to trace failed."""

    def __call__(self, invocation: Invocation) -> Any:
        """What the model returns, or `MISS` if its Python must run."""
        self._quota.tick()
        self._invocation, self._has_run = invocation, False
        try:
            with self._as_traced():
                if self._host.shares_memory:
                    return self._call(invocation, invocation)
                return self._call_on_placeholders(invocation)
        except PackedPositionsError:
            self._assumes_unpacked = False
            return self(invocation)
        finally:
            self._invocation = None

    def run_graph(self, own: "_Graph", values: Sequence[Any]) -> list[Any]:
        self._swap.close()  # Dynamo has read the parameters
        traced, trace = self._traced(own, values)
        self._has_run = True
        outputs = self._host.run(traced)
        if not self._host.shares_memory:
            outputs |= {p: self._host.plain(t) for p, t in outputs.items() if p.startswith("kept")}

        def value_of(result: Any) -> Any:
            if isinstance(result, Argument):
                return values[result.place]
            if isinstance(result, Slot):
                return traced.numbers[result.index]
            return outputs[result] if isinstance(result, str) else result

        return list(map(value_of, trace.results))

    def _call(self, for_model: Invocation, for_loss: Invocation) -> Any:
        try:
            result = self._watcher.call(for_model, for_loss)
            if result is MISS and self._quota.take():
                self._is_tracing = True
                result = self._watcher.trace_and_call(for_model, for_loss)
        except PackedPositionsError:
            raise
        except Exception as error:
            if self._has_run:
                raise
            # Dynamo fails in many ways, but before any effect. The Python will show a true fault.
            if self._is_tracing:
                self.obstacle = str(error)
                self._quota.exhaust()
            return MISS
        finally:
            self._is_tracing = False
        return result

    @contextmanager
    def _as_traced(self) -> Iterator[None]:
        settings = self._host.settings
        with ExitStack() as stack:
            assume = dynamo.unpacked if self._assumes_unpacked else None
            stack.enter_context(patches.causal_under_dynamo(assume))
            stack.enter_context(as_stand_ins(self._host.model, settings.target))
            if settings.routes_experts:
                stack.enter_context(patches.routed_experts(settings.exact))
            if settings.loss_only:
                stack.enter_context(patches.without_cache(self._host.model))
            if settings.mode == "infer":
                stack.enter_context(torch.no_grad())
            yield

    def _call_on_placeholders(self, invocation: Invocation) -> Any:
        model, originals = self._host.model, self._originals
        computing = self._host.settings.computing_dtype
        in_full, made = uncast_ids(model) if computing else (), []

        def placeholder(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
            is_cast = dtype and tensor.is_floating_point() and id(tensor) not in in_full
            dtype = dtype if dtype and is_cast else tensor.dtype
            if dtype == tensor.dtype and type(tensor) in (Tensor, nn.Parameter):
                return tensor
            new = internals.without_memory(tensor.shape, tensor.stride(), dtype, tensor.device)
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
                vars(new).update({k: v for k, v in vars(tensor).items() if not k.startswith("_")})
            originals[id(new)] = tensor
            made.append((weakref.ref(new), tensor))
            return new.requires_grad_(tensor.requires_grad)

        try:
            with self._swap as swap:
                parameters = model.parameters()
                swap.enter_context(
                    swapped(model, {id(p): placeholder(p, computing) for p in parameters})
                )
                for_model = invocation.on(lambda _, tensor: placeholder(tensor, computing))
                for_loss = (
                    invocation.on(lambda _, t: placeholder(t, None)) if computing else for_model
                )
                result = self._call(for_model, for_loss)
        finally:
            originals.clear()
        del for_model, for_loss
        self._fill([(reference, real) for reference, real in made if reference() is not None])
        return result

    def _fill(self, survivors: list[tuple[weakref.ref[Tensor], Tensor]]) -> None:
        """A placeholder that the model has stored or returned must hold what it stood for."""
        if survivors:
            gc.collect()
        for reference, real in survivors:
            if (placeholder := reference()) is not None:
                whole = self._host.plain(real).to(placeholder.dtype)
                internals.exchange(placeholder, whole.view_as(whole))

    def _traced(self, own: "_Graph", values: Sequence[Any]) -> tuple[Traced, GraphTrace]:
        assert self._invocation is not None
        call = _Call(own, self._host, self._invocation, values, self._originals)
        if (found := call.known(self._host.starts)) is None:
            if own.failure is not None:
                raise type(own.failure)(*own.failure.args)
            if own.traces and not self._quota.take():
                raise UntraceableError("a number that the trace depends on keeps changing")
            try:
                found = call.new(self._host.starts)
            except UntraceableError as error:
                own.failure, self.obstacle = type(error)(*error.args), str(error)
                raise
        return found


class _Graph:
    """Stands for one of Dynamo's graphs."""

    def __init__(self, calls: GuardedCalls, graph: fx.GraphModule) -> None:
        self.graph, self._calls = graph, calls
        self.traces: list[tuple[frozenset[str], GraphTrace]] = []
        self.failure: UntraceableError | None = None

    def __call__(self, *values: Any) -> list[Any]:
        return self._calls.run_graph(self, values)


class _Call:
    """One call of a graph. It holds no placeholder, since it outlives the call."""

    def __init__(
        self,
        graph: _Graph,
        host: GuardedModel,
        invocation: Invocation,
        values: Sequence[Any],
        originals: dict[int, Tensor],
    ) -> None:
        self._graph, self._host, self._invocation = graph, host, invocation
        self._values = [originals.get(id(v), v) for v in values] if originals else values
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        ]

    def known(self, starts: frozenset[str]) -> tuple[Traced, GraphTrace] | None:
        for own_starts, trace in reversed(self._graph.traces):
            if starts <= own_starts and (traced := self._under(trace)) is not None:
                return traced, trace
        return None

    def new(self, starts: frozenset[str]) -> tuple[Traced, GraphTrace]:
        host = self._host
        settings, _ = host.tracing_for(self._invocation)
        graph, inputs = self._graph.graph, self._invocation.tensors()
        with ExitStack() as stack:
            for kind, dtype, is_enabled in self._autocast:
                if is_enabled != torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            trace = trace_graph(graph, self._values, inputs, host.model, settings, starts)
        self._graph.traces.append((starts, trace))
        if (traced := self._under(trace)) is None:
            raise UntraceableError("its guards do not hold for the call that was traced")
        return traced, trace

    def _under(self, trace: GraphTrace) -> Traced | None:
        values = self._values
        symbols = [values[place] for place in trace.symbols]
        symbols = [own.item() if isinstance(own, Tensor) else own for own in symbols]
        if (numbers := trace.numbers(*symbols)) is None:
            return None
        given: list[Any] = [values[own] if type(own) is int else own for own in trace.sources]
        program = partial(at_numbers, trace.program, numbers)
        return Traced(
            trace, given, numbers, program, self._widened, partial(_enlarged, trace, symbols)
        )

    def _widened(self, starts: Collection[str]) -> Traced:
        return (self.known(frozenset(starts)) or self.new(frozenset(starts)))[0]


def _enlarged(trace: GraphTrace, symbols: list[Any], shapes: Shapes) -> TracedProgram | None:
    """A length that fills a table of positions is traced apart, so one less is tried as well."""
    for shortfall in (0, 1):
        larger = list(symbols)
        for place, (path, dim) in trace.dims.items():
            if dim < len(shapes.get(path, ())):
                larger[place] = max(shapes[path][dim] - shortfall * (dim > 0), symbols[place])
        if (numbers := trace.numbers(*larger)) is not None:
            return at_numbers(trace.program, numbers)
    return None
