"""Has Dynamo watch a call of the model: it guards what the Python reads, and replays its writes.

This file holds every use of Dynamo's private API.
"""

import itertools
import logging
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx, nn
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.distributions import Distribution

from meshplan.adapters.pytorch import internals, routed
from meshplan.adapters.pytorch.invocation import Invocation, LossFunction
from meshplan.adapters.pytorch.quantized.products import quantized_linear
from meshplan.adapters.pytorch.trace.tracing import OUTPUT

MISS = object()
"""What a call gives if no trace holds for it. None of the model's Python has run then."""
Backend = Callable[[fx.GraphModule], Callable[..., Any]]
_DEEPEST_OUTPUT = 8
_IS_FLOAT = "meshplan_is_float"
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "trace_numpy": False,  # or NumPy's draws would come from another generator
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
    "rewrite_assert_with_torch_assert": False,
    "automatic_dynamic_local_pgo": False,
    "suppress_errors": False,
    "recompile_limit": 64,
}
_LISTS_ATTRIBUTES = hasattr(variables.dicts, "DunderDictVariable")
_serial_numbers = itertools.count()
_OPAQUE = [routed.routed_matmul, routed.dispatch, routed.combine, quantized_linear]
torch.compiler.allow_in_graph(_OPAQUE)  # type: ignore[no-untyped-call]


class UntraceableError(Exception):
    """This call is no single graph that can be planned ahead of its Python."""


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def returning(paths: list[tuple[str, bool]], tensors: list[Tensor]) -> None:
    """Marks in the graph what the model returns, and whether it lies in plain containers."""


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def unpacked(positions: Tensor) -> None:
    """Marks in the graph positions that were assumed to hold one sequence per row."""


def _step(forward: Any, loss_fn: Any, args: Any, kwargs: Any, targets: Any, named: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    output = forward(*args, **kwargs)
    if loss_fn is not None:
        output = loss_fn(output, *targets, **named)
    found: list[tuple[str, bool, Tensor]] = []
    _find_tensors(output, OUTPUT, True, _DEEPEST_OUTPUT, found)
    returning([(path, is_plain) for path, is_plain, _ in found], [own for _, _, own in found])
    return output


def _find_tensors(tree: Any, path: str, is_plain: bool, depth: int, found: list[Any]) -> None:
    """As `structure.leaves`, in the Python that Dynamo can trace."""
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(tree, Tensor):
        found.append((path, is_plain, tree))
    elif (
        tree is None or not depth or isinstance(tree, (int, float, str, torch.dtype, torch.device))
    ):
        pass
    elif isinstance(tree, Mapping):
        children = tree.items()
    elif isinstance(tree, (list, tuple)):
        children = zip(getattr(tree, "_fields", range(len(tree))), tree)  # noqa: B905
    elif not isinstance(tree, nn.Module) and not callable(tree) and hasattr(tree, "__dict__"):
        children = _attributes(tree)
        is_plain = is_plain and hasattr(type(tree), "__dataclass_fields__")
    for key, child in children:
        _find_tensors(child, f"{path}.{key}", is_plain, depth - 1, found)


def _attributes(tree: Any) -> Iterable[tuple[str, Any]]:
    if _LISTS_ATTRIBUTES:
        return tree.__dict__.items()  # type: ignore[no-any-return]
    names: list[str] = []
    comptime(_name_attributes)
    return [(name, tree.__dict__[name]) for name in names if name in tree.__dict__]


def _name_attributes(context: Any) -> None:
    """Fills `names` for a Dynamo that can look into a `__dict__`, but cannot list it."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tree, names = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("tree", "names")
    )
    assigned = tracer.output.side_effects.store_attr_mutations.get(tree, {})
    names.items.extend(map(variables.ConstantVariable.create, vars(tree.value) | assigned))


class Watcher:
    """The traces of one model. `backend` makes, of each, the function that stands for its graph."""

    def __init__(self, forward: Callable[..., Any], loss_fn: LossFunction | None, backend: Backend):
        self._forward, self._loss_fn = forward, loss_fn

        def compile_graph(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
            if InstructionTranslator.current_tx().output.random_calls:
                raise UntraceableError("it would draw from Python's generator out of order")
            for node in graph.graph.find_nodes(op="placeholder"):
                node.meta[_IS_FLOAT] = node.meta["grapharg"].pass_arg_as_tensor
            return backend(graph)

        # Dynamo keeps traces, and what it has seen vary, by the code and its name.
        name = f"step_{next(_serial_numbers)}"
        self._step = FunctionType(_step.__code__.replace(co_name=name), dict(_step.__globals__))
        self._look_up = torch._dynamo.run(self._step)
        # The first `torch.compile` of a process turns off every distribution's checks.
        with internals.replaced(Distribution, "_validate_args", Distribution._validate_args):
            self._compile = torch.compile(self._step, backend=compile_graph, fullgraph=True)

    def call(self, for_model: Invocation, for_loss: Invocation) -> Any:
        """Runs the trace whose guards hold, or gives `MISS`."""
        return self._look_up(*self._arguments(for_model, for_loss))

    def trace_and_call(self, for_model: Invocation, for_loss: Invocation) -> Any:
        inputs = [*for_model.tensors().values(), *for_loss.tensors().values()]
        once = (getattr(logging.Logger, name, None) for name in ("warning_once", "info_once"))
        settings = _SETTINGS | {_IGNORED_LOGS: set(filter(None, once))}
        with torch._dynamo.config.patch(settings), _varying(inputs), _quiet():
            return self._compile(*self._arguments(for_model, for_loss))

    def forget(self) -> None:
        torch._dynamo.eval_frame.remove_from_cache(self._step)

    def _arguments(self, for_model: Invocation, for_loss: Invocation) -> tuple[Any, ...]:
        return self._forward, self._loss_fn, *for_model.for_model(), *for_loss.for_loss()


_IGNORED_LOGS = next(
    name
    for name in ("ignore_logging_functions", "ignore_logger_methods")
    if hasattr(torch._dynamo.config, name)
)


@contextmanager
def _varying(inputs: Iterable[Tensor]) -> Iterator[None]:
    """Rows and lengths are symbols from the first trace on. An image's sides become so if they
    change, since their symbols take long to trace."""
    attributes = {tensor: dict(vars(tensor)) for tensor in inputs}
    for tensor in attributes:
        is_image = tensor.is_floating_point() and tensor.dim() > 3
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(1 if is_image else tensor.dim())))
    try:
        yield
    finally:
        for tensor, own in attributes.items():
            for name in vars(tensor).keys() - own.keys():
                delattr(tensor, name)


@contextmanager
def _quiet() -> Iterator[None]:
    """What Dynamo cannot trace still runs under a plan, so its advice would only mislead."""
    log = logging.getLogger("torch._dynamo")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.(_dynamo|_subclasses|fx)")
        level = log.level
        log.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            log.setLevel(level)


def example_of(node: fx.Node) -> Any:
    """The fake tensor or the symbol with which Dynamo traced an input of the graph."""
    return node.meta["example_value"]


def is_float(node: fx.Node) -> bool:
    """Dynamo hands over a float that varies as a tensor, and reads it with `item`."""
    return bool(node.meta[_IS_FLOAT])


def module_ids(node: fx.Node) -> list[int]:
    """Of the modules within whose forward the node was traced, from the outermost."""
    return [int(key.partition("@")[0]) for key in node.meta.get("nn_module_stack", ())]


def counts_up(node: fx.Node) -> bool:
    """Whether the node is a range plus a number, in any shape."""
    tensors = [own for own in node.all_input_nodes if isinstance(example_of(own), Tensor)]
    if node.target is torch.arange:
        return len(node.args) < 3 and "step" not in node.kwargs and not tensors
    is_shift = node.target in (operator.add, "unsqueeze", "expand", "to", "long")
    return (
        is_shift and len(tensors) == 1 and node.args.count(tensors[0]) == 1 and counts_up(*tensors)
    )


def is_checkpoint(op: object) -> bool:
    return isinstance(op, internals.HigherOrderOperator) and "checkpoint" in op.__name__
