"""Traces a graph from Dynamo, forward and backward, into a program whose sizes are symbols."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import SsaValue, TracedProgram
from meshplan.adapters.pytorch.record.evaluation import Evaluator, UnknownValueError
from meshplan.adapters.pytorch.settings import CaptureSettings, device_of
from meshplan.adapters.pytorch.symbols import SYMBOLIC, Numbers, Slot, Symbols, expression
from meshplan.adapters.pytorch.trace import dynamo
from meshplan.adapters.pytorch.trace.dynamo import UntraceableError
from meshplan.adapters.pytorch.trace.tracing import KEPT, Trace, find_loss
from meshplan.schemas.errors import InputError


class PackedPositionsError(UntraceableError):
    """Positions that were assumed to count up come from data."""


class Argument(NamedTuple):
    """A result of the graph that is one of its arguments."""

    place: int


@dataclass(eq=False)
class GraphTrace:
    """A program, and how to run it in place of the graph."""

    program: TracedProgram
    symbols: list[int]
    """The arguments of the graph that are the values of the symbols."""
    numbers: Callable[..., Numbers | None]
    sources: list[int | Tensor | None]
    """For each given value, an argument of the graph, a constant, or None if it is not read."""
    results: list[Any]
    """For each result of the graph, the path of an output, an argument, a slot or a constant."""
    dims: dict[int, tuple[str, int]]
    """For a symbol that is the size of an input, that input's path and the dim."""


def trace_graph(
    graph: fx.GraphModule,
    values: Sequence[Any],
    inputs: Mapping[str, Tensor],
    model: nn.Module,
    settings: CaptureSettings,
    starts: Collection[str],
) -> GraphTrace:
    """`values` are the graph's arguments, as real tensors, and `inputs` the model's, by path.

    Raises `UntraceableError` for all that only a run of the model's Python can do or explain.
    """
    for fixes_sizes in (False, True):  # some of PyTorch's composite ops take no symbols
        try:
            return _GraphTracer(graph, values, inputs, model, settings, fixes_sizes).run(starts)
        except UntraceableError:
            raise
        except Exception as error:
            failure = UntraceableError(f"{type(error).__name__}: {error}")
            if isinstance(error, UnknownValueError | InputError):
                break
    raise failure


class _NoValues(Evaluator):
    def folded(self, value: SsaValue) -> Tensor:
        raise UnknownValueError


class _GraphTracer:
    def __init__(
        self,
        graph: fx.GraphModule,
        values: Sequence[Any],
        inputs: Mapping[str, Tensor],
        model: nn.Module,
        settings: CaptureSettings,
        fixes_sizes: bool,
    ) -> None:
        self.fixes_sizes = fixes_sizes
        self.graph, self.values, self.inputs, self.model = graph, values, inputs, model
        self.nodes = graph.graph.find_nodes(op="placeholder")
        self.symbols, self.own, self.places = Symbols(), dict[Any, Any](), list[int]()
        device = device_of(model, *inputs.values())
        self.trace = Trace(settings, device, _NoValues(), self.symbols.shape_env)
        self.scopes = {id(module): name for name, module in model.named_modules()}
        self.paths: dict[int, tuple[str, bool]] = {}
        self.returned: list[Tensor] = []

    def run(self, starts: Collection[str]) -> GraphTrace:
        trace, recorder = self.trace, self.trace.recorder
        numbers = self._new_symbols()
        layouts = {
            id(self.values[index]): self._layout(node, self.values[index])
            for index, node in enumerate(self.nodes)
            if index not in numbers
        }
        with trace.recording():
            trace.give(self.model, self.inputs, layouts)
            fakes = [
                numbers[index] if index in numbers else self._fake(index, layouts)
                for index in range(len(self.nodes))
            ]
            results = self._outputs(fakes, _Interpreter(self.graph, self).run(*fakes))
            program = trace.program(starts)
        if recorder.assigned or recorder.tracked_writes():
            raise UntraceableError("it changes a tensor's data or its history")
        places = {id(value): index for index, value in enumerate(self.values)}
        tensors = recorder.evaluator.tensors
        sources = [places.get(id(t), None if v.name else t) for v, t in tensors.items()]
        dims = {
            place: (value.name, dim)
            for value in program.given
            for dim, size in enumerate(value.shape)
            if value.role == "input" and (place := self.symbols.place(size)) is not None
        }
        program = program.with_numbers(self.symbols.slot)
        results = [self.symbols.slot(result) for result in results]
        recorder.close()
        return GraphTrace(program, self.places, self.symbols.compiled(), sources, results, dims)

    def _new_symbols(self) -> dict[int, Any]:
        """By their places, the arguments that are numbers."""
        examples = list(map(dynamo.example_of, self.nodes))
        sizes = {expression(n) for own in examples if isinstance(own, Tensor) for n in own.shape}
        numbers: dict[int, Any] = {}
        for index, (node, example) in enumerate(zip(self.nodes, examples, strict=True)):
            given = self.values[index]
            if isinstance(example, Tensor) and dynamo.is_float(node):
                numbers[index] = self.symbols.new(given.item())
                self.places.append(index)
            elif isinstance(example, torch.SymInt):
                formula = expression(example)
                if formula.is_Symbol and formula not in self.own:
                    symbol = self.symbols.new(given, is_size=formula in sizes and given > 1)
                    self.own[formula] = expression(symbol)
                    self.places.append(index)
            elif not internals.is_fake(example):
                raise UntraceableError(f"it reads a {type(given).__name__}")
        for index, example in enumerate(examples):
            if isinstance(example, torch.SymInt):
                numbers[index] = self._own(example, self.values[index])
        return numbers

    def _own(self, number: Any, hint: int) -> Any:
        """One of Dynamo's symbolic integers, in the symbols of this trace."""
        if not isinstance(number, torch.SymInt) or not expression(number).free_symbols:
            return hint
        if not expression(number).free_symbols <= self.own.keys():
            raise UntraceableError("a size is no argument of the graph")
        own = self.symbols.integer(expression(number).xreplace(self.own), hint)
        return int(own) if self.fixes_sizes else own

    def _layout(self, node: fx.Node, tensor: Tensor) -> SsaValue:
        example = dynamo.example_of(node)
        shape = tuple(map(self._own, example.shape, tensor.shape))
        stride = tuple(map(self._own, example.stride(), tensor.stride()))
        return SsaValue(shape, stride, tensor.dtype, tensor.device)

    def _fake(self, index: int, layouts: Mapping[int, SsaValue]) -> Tensor:
        recorder, real = self.trace.recorder, self.values[index]
        if not recorder.knows(real):
            fake = recorder.blank(layouts[id(real)])
            with internals.functions_unintercepted():
                recorder.given(real, fake.requires_grad_(real.requires_grad))
        fake = recorder.fake_of(real)
        is_as_shown = fake.dtype == dynamo.example_of(self.nodes[index]).dtype
        return fake if is_as_shown else self.trace.uncast(real)

    def _outputs(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        recorder, settings = self.trace.recorder, self.trace.settings
        given = set(map(id, recorder.lasting.values()))
        # `self.count += 1` makes a result of the very tensor that the graph was given.
        passed = {
            id(own): Argument(place)
            for place, own in enumerate(arguments)
            if isinstance(own, Tensor)
        }
        tensors = {id(t): t for t in results if isinstance(t, Tensor) and id(t) not in passed}
        paths = {key: path for key, (path, _) in self.paths.items() if key in tensors}
        plain = [path for key, (path, is_plain) in self.paths.items() if is_plain and key in paths]
        loss = find_loss({path: tensors[key] for key, path in paths.items() if path in plain})
        if settings.loss_only and loss is not None:
            tensors = {k: t for k, t in tensors.items() if paths.get(k, loss) == loss}
            paths, plain = {k: path for k, path in paths.items() if path == loss}, [loss]
        for index, key in enumerate([key for key in tensors if key not in paths]):
            paths[key] = f"{KEPT}.{index}"
        with internals.functions_unintercepted():
            if any(id(recorder.alias(own).root) in given for own in tensors.values()):
                raise UntraceableError("it lets out a view of a tensor that it was given")
        self.trace.finish({path: tensors[key] for key, path in paths.items()}, plain)
        return [
            (paths | passed).get(id(own)) if isinstance(own, Tensor) else own for own in results
        ]


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, tracer: _GraphTracer, scope: str = "") -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._tracer, self._outer_scope = tracer, scope

    def run_node(self, n: fx.Node) -> Any:
        known = self._tracer.scopes
        scopes = [known[key] for key in dynamo.module_ids(n) if key in known]
        self._scope = scopes[-1] if scopes else self._outer_scope
        if n.target is dynamo.unpacked and not dynamo.counts_up(n.all_input_nodes[0]):
            raise PackedPositionsError
        with self._tracer.trace.scopes.inside(self._scope):
            return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is dynamo.returning:
            self._tracer.returned = list(args[1])  # so that no id is used twice
            for path, tensor in zip(*args, strict=True):
                self._tracer.paths.setdefault(id(tensor), path)
        if dynamo.is_checkpoint(target):  # what to recompute is the plan's choice
            return _Interpreter(args[0], self._tracer, self._scope).run(*args[1:])
        return super().call_function(target, args, kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "item" and isinstance(args[0], SYMBOLIC):
            return args[0]
        return super().call_method(target, args, kwargs)


def at_numbers(program: TracedProgram, numbers: Numbers) -> TracedProgram:
    """A copy whose slots act as these numbers."""
    return program.with_numbers(
        lambda own, _: Slot.of(numbers[own.index], own.index) if isinstance(own, Slot) else own
    )
