"""Cuts a plan's steps into the regions that are compiled, each of up to one block of the model.

A region has light ops and the matmuls between them. It ends at every collective, copy to the host,
random draw and write to a buffer, so those stay where they are, and at ops that no compiler would
fuse, such as attention.
"""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.fused import Fused, is_quicker_alone
from meshplan.adapters.pytorch.program import OpCall
from meshplan.runtime.lowering.local_call import KernelCall
from meshplan.runtime.lowering.steps import Lowered, Lowering, read_by
from meshplan.schemas.plan import Deliver, Free, Run, Step

MOST_OPS = 256
LEAST_BYTES = 2**14
"""Smaller results would never repay the seconds that compiling takes."""
_MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_OPAQUE = re.compile("embedding|strided|convolution|scatter|index_(put|add|copy)|sort|topk|nll_")
"""For these Inductor calls a library too, or reads memory outside the operand."""
_BLOCK = re.compile(r"(.*?(^|\.)\d+)(\.|$)", re.DOTALL)


@dataclass
class Region:
    steps: Sequence[Lowered]
    runs: list[Run]
    """Its ops, each after the views that it reads."""
    matmuls: list[str]
    inputs: list[int]
    """Like the results, these own their memory, so no two of them overlap."""
    results: list[int]
    """What it makes that is delivered, or outlives it."""
    spent: list[int]
    """The earlier values whose life it ends."""
    held_bytes: int
    """What the plan holds as it begins."""


class Regions:
    """The regions of one plan. `light` has the names of the ops that can fuse."""

    def __init__(self, lowering: Lowering, light: Container[str]) -> None:
        self._lowering, self._plan, self._light = lowering, lowering.plan, light
        self._views: dict[int, Lowered] = {}

    def among(self, steps: Sequence[Lowered]) -> Iterator[Region | Lowered]:
        """In order, and without the views, which each reader takes for itself."""
        rest = []
        for own in steps:
            if isinstance(own.step, Run) and own.step.do == "view":
                self._views.update(dict.fromkeys(own.step.outputs, own))
            elif own.step is not None:
                rest.append(own)
        for may_join, group in groupby(rest, lambda own: self._may_join(own.step)):
            if may_join:
                for block in self._blocks(list(group)):
                    yield from self._trimmed(block)
            else:
                yield from group

    def halves(self, region: Region) -> Iterator[Region | Lowered]:
        """What to run if the whole would not fit. The cut is at a matmul, if there is one."""
        steps = region.steps
        runs = [place for place, own in enumerate(steps) if isinstance(own.step, Run)]
        cuts = [place for place in runs if self._is_matmul(steps[place].step)] or runs[1:]
        if not cuts:
            yield from steps
            return
        cut = min(cuts, key=lambda place: abs(2 * place - len(steps)))
        yield from self._trimmed(steps[:cut])
        yield from self._trimmed(steps[cut:])

    def views_for(self, step: Step | None) -> list[Lowered]:
        """The views that lead from the owners of memory to what the step reads."""
        found: dict[int, Lowered] = {}
        for value in read_by(step):
            if view := self._views.get(value):
                found |= {own.number: own for own in [*self.views_for(view.step), view]}
        return list(found.values())

    def _may_join(self, step: Step | None) -> bool:
        if not isinstance(step, Run):
            return isinstance(step, Free | Deliver)
        if step.pieces or not (step.op in self._light or self._is_matmul(step)):
            return False
        views = [own.step for own in self.views_for(step) if isinstance(own.step, Run)]
        return all(map(self._is_traceable, [step, *views]))

    def _is_traceable(self, run: Run) -> bool:
        lowering, call = self._lowering, self._lowering.calls[run.op]
        if call.may_draw or call.impure or _is_opaque(call) or lowering.is_conditional(call):
            return False
        if is_quicker_alone(call, lowering.plan.target):
            return False
        values = call.inputs + call.outputs
        is_real = all(
            v.device == lowering.program.device and not v.dtype.is_complex for v in values
        )
        return is_real and isinstance(lowering.local_call(call, run), KernelCall)

    def _is_matmul(self, step: Step | None) -> bool:
        return isinstance(step, Run) and self._lowering.calls[step.op].kind in _MATMULS

    def _blocks(self, steps: Sequence[Lowered]) -> Iterator[list[Lowered]]:
        """A block begins with its first matmul, so the light ops between two stay together."""
        block, current, count = list[Lowered](), None, 0
        for own in steps:
            if isinstance(own.step, Run):
                scope = current
                if self._is_matmul(own.step):
                    numbered = _BLOCK.match(self._lowering.calls[own.step.op].scope)
                    scope = numbered[1] if numbered else ""
                if count == MOST_OPS or current not in (None, scope):
                    yield block
                    block, count = [], 0
                current, count = scope, count + 1
            block.append(own)
        yield block

    def _trimmed(self, steps: Sequence[Lowered]) -> Iterator[Region | Lowered]:
        """The steps from the first light op to the last as a region, if that can gain anything."""
        light = {
            place: own.step
            for place, own in enumerate(steps)
            if isinstance(own.step, Run) and not self._is_matmul(own.step)
        }
        if sum(map(self._large_ops, light.values())) < 2:
            yield from steps
            return
        start, end = min(light), max(light) + 1
        while end < len(steps) and isinstance(steps[end].step, Free):
            end += 1
        yield from steps[:start]
        yield self._region(steps[start:end])
        yield from steps[end:]

    def _large_ops(self, run: Run) -> int:
        owners = map(self._lowering.owner, run.inputs + run.outputs)
        if all(self._plan.values[owner].size_bytes < LEAST_BYTES for owner in owners):
            return 0
        kernel = self._lowering.calls[run.op].kernel
        return len(kernel.ops) if isinstance(kernel, Fused) else 1

    def _region(self, steps: Sequence[Lowered]) -> Region:
        owner, values = self._lowering.owner, self._plan.values
        runs: dict[int, Run] = {}
        ended, delivered = list[int](), set[int]()
        for own in steps:
            match step := own.step:
                case Run():
                    needed = [*self.views_for(step), own]
                    runs |= {n: run for n, run, _ in needed if isinstance(run, Run)}
                    if step.overwrites is not None:
                        ended.append(owner(step.inputs[step.overwrites]))
                case Free():
                    ended += map(owner, step.values)
                case Deliver():
                    delivered.add(owner(step.value))
        made = dict.fromkeys(value for run in runs.values() for value in run.outputs)
        inputs = dict.fromkeys(v for run in runs.values() for v in run.inputs if v not in made)
        gone = set(ended) - delivered
        results = [value for value in made if owner(value) == value and value not in gone]
        number, first, _ = steps[0]
        assert isinstance(first, Run)
        new_bytes = sum(values[v].size_bytes for v in first.outputs[first.overwrites is not None :])
        spent = [value for value in ended if value in gone and value not in made]
        held_bytes = self._plan.memory_bytes[number] - new_bytes
        matmuls = [run.op for run in runs.values() if self._is_matmul(run)]
        return Region(steps, list(runs.values()), matmuls, list(inputs), results, spent, held_bytes)


def _is_opaque(call: OpCall) -> bool:
    is_foreign = call.op is not None and call.op.namespace != "aten"
    return is_foreign or call.kernel is kernels.incoming_gradient or bool(_OPAQUE.search(call.kind))
