"""Finds the runs of a plan's steps that may become one kernel without passing the plan's peak.

A chain ends at every heavy op, random draw, collective and delivery, so those stay where they are.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from meshplan.runtime.lowering.steps import Lowered, Lowering
from meshplan.schemas.plan import Free, Run, Step

MOST_STEPS = 256
LEAST_BYTES = 2**14
"""Smaller results would never repay the seconds that compiling takes."""
LEEWAY = 0.01
"""Over the plan's peak and within its budget, for such things as a row's sum."""
_OPAQUE_WORDS = ("embedding", "strided", "convolution")


@dataclass
class Chain:
    steps: Sequence[Lowered]
    room_bytes: int
    """What it may allocate while all that it found is still held."""
    results: dict[int, int | None]
    """Those that outlive it, each with the earlier value that the plan writes it over."""
    ended: list[int]
    """The values that it frees or overwrites."""

    @property
    def runs(self) -> list[Run]:
        return [own.step for own in self.steps if isinstance(own.step, Run)]


class Chains:
    def __init__(self, lowering: Lowering, fusing: Container[str]) -> None:
        self._lowering, self._plan, self._fusing = lowering, lowering.plan, fusing
        summary = self._plan.summary
        allowed_bytes = int(max(self._plan.memory_bytes) * (1 + LEEWAY))
        self._limit_bytes = min(allowed_bytes, summary.memory_budget_bytes)

    def among(self, steps: Sequence[Lowered]) -> Iterator[Chain | Lowered]:
        for may_join, group in groupby(steps, lambda own: self._may_join(own.step)):
            rest = list(group)
            while rest:
                chain = self._longest(rest) if may_join and _computes(rest[0].step) else None
                yield chain or rest[0]
                del rest[: len(chain.steps) if chain else 1]

    def _may_join(self, step: Step | None) -> bool:
        if not isinstance(step, Run):
            return isinstance(step, Free)
        call = self._lowering.calls[step.op]
        is_opaque = call.may_draw or any(word in call.kind for word in _OPAQUE_WORDS)
        if is_opaque or call.impure or self._lowering.is_conditional(call):
            return False
        is_on_device = all(v.device == self._lowering.program.device for v in call.inputs)
        return is_on_device and (call.view or step.op in self._fusing)

    def _longest(self, steps: Sequence[Lowered]) -> Chain | None:
        first, values = steps[0], self._plan.values
        assert isinstance(first.step, Run)
        made = first.step.outputs[first.step.overwrites is not None :]
        held_bytes = self._plan.memory_bytes[first.number] - sum(values[v].size_bytes for v in made)
        room_bytes = self._limit_bytes - held_bytes
        results: dict[int, int | None] = {}
        ended: list[int] = []
        best, computed = None, 0
        for length, (_, step, _) in enumerate(steps[:MOST_STEPS], 1):
            if isinstance(step, Free):
                for owner in map(self._lowering.owner, step.values):
                    results.pop(owner, None)
                    ended.append(owner)
            elif isinstance(step, Run) and _computes(step):
                computed += any(values[v].size_bytes >= LEAST_BYTES for v in step.outputs)
                results.update(dict.fromkeys(step.outputs))
                if step.overwrites is not None:
                    donor = step.inputs[step.overwrites]
                    ended.append(owner := self._lowering.owner(donor))
                    results[step.outputs[0]] = results.pop(owner, owner)
            new_bytes = sum(values[v].size_bytes for v, donor in results.items() if donor is None)
            if computed > 1 and results and new_bytes <= room_bytes:
                best = Chain(steps[:length], room_bytes, dict(results), list(ended))
        return best


def _computes(step: Step | None) -> bool:
    return isinstance(step, Run) and step.do != "view"
