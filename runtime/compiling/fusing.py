"""Runs each region of a plan as compiled code, if that code keeps the plan's peak.

A region whose code would not is cut in two, and so on down to its ops, which run as planned.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.fused import in_order
from meshplan.adapters.pytorch.program import flatten
from meshplan.adapters.pytorch.symbols import Numbers, Slot
from meshplan.runtime.compiling import inductor
from meshplan.runtime.compiling.regions import Region, Regions
from meshplan.runtime.lowering.local_call import NUMBERS, KernelCall, Namespace, indented
from meshplan.runtime.lowering.steps import (
    LIMIT,
    Fuse,
    Lowered,
    Lowering,
    listed,
    released,
    variables,
)
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Deliver, Free, Run
from meshplan.simulator.cost.fusion import touched_operands

MOST_VARIANTS = 3
"""A region is compiled for so many shapes and numbers. For any others its ops run one by one."""


def fusing(lowering: Lowering, graph: Graph) -> Fuse:
    """The ops that fuse are those that the option `fused` prices so."""
    return _Writer(lowering, graph).lines


class _Writer:
    """Writes the lines that call the compiled regions of one plan."""

    def __init__(self, lowering: Lowering, graph: Graph) -> None:
        self.lowering, self._regions = lowering, Regions(lowering, touched_operands(graph))
        self.workspace_bytes = {op.name: op.workspace_bytes for op in graph.ops}
        steps = [step for phase in lowering.plan.phases for step in phase.steps]
        self._delivered = [step.value for step in steps if isinstance(step, Deliver)]
        self._received = [
            step.outputs[0]
            for step in steps
            if isinstance(step, Run) and (call := lowering.calls.get(step.op))
            if call.kernel is kernels.incoming_gradient
        ]

    @cached_property
    def shared(self) -> set[int]:
        """The values that the loop may hold too, and that therefore must not be written over."""
        return {*map(self.lowering.owner, self._delivered), *self._received}

    def lines(self, steps: Sequence[Lowered]) -> list[str]:
        return self._lines(self._regions.among(steps), None)

    def _lines(self, parts: Iterable[Region | Lowered], whole: "_Code | None") -> list[str]:
        return [
            line
            for part in parts
            for line in (
                self._region(part, whole) if isinstance(part, Region) else self._step(part)
            )
        ]

    def _step(self, own: Lowered) -> list[str]:
        return [line for step in [*self._regions.views_for(own.step), own] for line in step.lines]

    def _region(self, region: Region, whole: "_Code | None") -> list[str]:
        """The compiled code empties the list that it is given, and frees each input in time."""
        lowering, code = self.lowering, _Code(region, self, whole)
        compiled = [
            *released(value for owner in region.spent for value in lowering.sharing(owner)),
            f"{listed(variables(region.results))} = code(inputs)",
        ]
        delivered = set[int]()
        for own in region.steps:
            if isinstance(own.step, Deliver):
                delivered.add(lowering.owner(own.step.value))
                compiled += self._step(own)
            elif isinstance(own.step, Free) and not delivered.isdisjoint(own.step.values):
                compiled += own.lines
        return [
            f"inputs = {listed(variables(region.inputs))}",
            f"if code := {lowering.names.call(code.fitting, 'inputs', NUMBERS, LIMIT)}:",
            *indented(compiled),
            "else:",
            *indented(["inputs = None", *self._lines(self._regions.halves(region), code)]),
        ]


class _Code:
    """One region's compiled code, made when it is first asked for."""

    def __init__(self, region: Region, writer: _Writer, whole: "_Code | None") -> None:
        self._region, self._writer, self._whole = region, writer, whole
        self._variants: dict[tuple[Hashable, Hashable], inductor.Compiled] = {}
        self._is_given_up = False
        """Whether the present call runs all of its ops one by one."""

    def fitting(
        self, inputs: list[Tensor], numbers: Numbers, limit_bytes: int
    ) -> inductor.Run | None:
        """The code for these inputs, if the device then holds no more than the limit."""
        if self._whole and self._whole._is_given_up:
            self._is_given_up = True
            return None
        layouts = tuple([(tensor.shape, tensor.stride()) for tensor in inputs])
        key = layouts, tuple([numbers[slot] for slot in self._slots])
        code, room_bytes = self._variants.get(key), limit_bytes - self._region.held_bytes
        if code is None and len(self._variants) < MOST_VARIANTS:
            function = self._function(inputs, numbers)
            code = self._variants[key] = inductor.compiled(function, room_bytes)
        # If only a number keeps changing, the halves that do not read it are still compiled.
        is_new = code is None and all(layouts != known for known, _ in self._variants)
        self._is_given_up = is_new or code is inductor.FAILED
        return code.run if code and code.peak_bytes <= room_bytes else None

    @cached_property
    def _slots(self) -> list[int]:
        calls = (self._writer.lowering.calls[run.op] for run in self._region.runs)
        arguments = flatten([list(call.arguments.values()) for call in calls])
        return sorted({given.index for given in arguments if isinstance(given, Slot)})

    def _function(self, inputs: list[Tensor], numbers: Numbers) -> inductor.Function:
        """Its variables are numbered from 0, so the functions of equal blocks are equal."""
        region, writer, lowering = self._region, self._writer, self._writer.lowering
        names, lines, orders = _FixedNumbers(numbers), [], {}
        places = {value: f"t{place}" for place, value in enumerate(region.inputs)}
        parameters = ", ".join(places.values())
        for run in region.runs:
            call = lowering.calls[run.op]
            local = lowering.local_call(call, run.model_copy(update={"overwrites": None}))
            assert isinstance(local, KernelCall)
            for value, whole in zip(run.outputs, call.outputs, strict=True):
                places[value], orders[value] = f"t{len(places)}", whole.order
            operands = ([places[value] for value in side] for side in (run.inputs, run.outputs))
            lines.append(local.statement(names, *operands))
        results = [names.call(in_order, places[v], names.text(orders[v])) for v in region.results]
        lines.append(f"return {listed(results)}")
        spent = set(region.spent) - writer.shared
        return inductor.Function(
            key=(*lines, *names.objects),
            build=lambda: names.function(parameters, lines),
            inputs=tuple(
                inductor.Input.like(t, v in spent)
                for t, v in zip(inputs, region.inputs, strict=True)
            ),
            workspace_bytes=max((writer.workspace_bytes[op] for op in region.matmuls), default=0),
        )


class _FixedNumbers(Namespace):
    """Writes the numbers of one call in place of their slots."""

    def __init__(self, numbers: Numbers) -> None:
        super().__init__()
        self._numbers = numbers
        self.objects: list[Hashable] = []
        """What the names stand for."""

    def text(self, given: Any) -> str:
        given = self._numbers[given.index] if isinstance(given, Slot) else given
        if isinstance(given, float):  # its name would depend on which floats are one object
            return f"float({repr(float(given))!r})"
        if type(given) not in (list, tuple, bool, int):
            self.objects.append(given)
        return super().text(given)
