"""Runs each chain of a plan's light ops as compiled code."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from meshplan.adapters.pytorch.program import flatten
from meshplan.adapters.pytorch.symbols import Numbers, Slot
from meshplan.runtime.compiling import inductor
from meshplan.runtime.compiling.chains import Chain, Chains
from meshplan.runtime.lowering.local_call import NUMBERS, indented
from meshplan.runtime.lowering.steps import Fuse, Lowering, listed, released, variables
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Run
from meshplan.simulator.cost.fusion import touched_operands

MOST_VARIANTS = 3
"""A chain is compiled for so many shapes and numbers. For any others its ops run one by one."""
_Code = Callable[..., Sequence[Tensor]]


def fusing(lowering: Lowering, graph: Graph) -> Fuse:
    """The ops that fuse are those that the option `fused` prices so."""
    chains = Chains(lowering, touched_operands(graph))
    return lambda steps: [
        line
        for part in chains.among(steps)
        for line in (FusedChain(part, lowering).lines if isinstance(part, Chain) else part.lines)
    ]


class FusedChain:
    """A chain that is compiled when it first runs. Code that would not fit is not used."""

    def __init__(self, chain: Chain, lowering: Lowering) -> None:
        self._chain, self._runs = chain, _needed(chain)
        calls = [lowering.calls[run.op] for run in self._runs]
        self._calls = [
            lowering.local_call(call, run.model_copy(update={"overwrites": None}))
            for call, run in zip(calls, self._runs, strict=True)
        ]
        arguments = flatten([list(call.arguments.values()) for call in calls])
        self._slots = sorted({given.index for given in arguments if isinstance(given, Slot)})
        made = {value for run in self._runs for value in run.outputs}
        self._inputs = list(dict.fromkeys(v for r in self._runs for v in r.inputs if v not in made))
        owners = [lowering.owner(value) for value in self._inputs]
        # Memory that is read through two views cannot be written: the compiler sees two tensors.
        self._donors = {
            result: owners.index(donor)
            for result, donor in chain.results.items()
            if donor is not None and owners.count(donor) == 1
        }
        self._variants: dict[Hashable, _Code | None] = {}
        self.lines = self._lines(lowering)

    def code_for(self, inputs: list[Tensor], numbers: Numbers) -> _Code | None:
        key = (*[(t.shape, t.stride()) for t in inputs], *[numbers[slot] for slot in self._slots])
        if key not in self._variants and len(self._variants) < MOST_VARIANTS:
            code = inductor.compiled(partial(self._function, numbers), inputs)
            fits = code.allocated_bytes <= self._chain.room_bytes
            self._variants[key] = code.run if fits else None
        return self._variants.get(key)

    def _lines(self, lowering: Lowering) -> list[str]:
        chain, inputs = self._chain, variables(self._inputs)
        fused = [f"{listed(variables(chain.results))} = code({', '.join(inputs)})"]
        fused += released(value for owner in chain.ended for value in lowering.sharing(owner))
        for _, step, lines in chain.steps:
            is_view = isinstance(step, Run) and step.do == "view"
            if is_view and lowering.owner(step.inputs[0]) not in chain.ended:  # type: ignore[union-attr]
                fused += lines
        return [
            f"if code := {lowering.names.call(self.code_for, listed(inputs), NUMBERS)}:",
            *indented(fused),
            "else:",
            *indented([line for own in chain.steps for line in own.lines]),
        ]

    def _function(self, numbers: Numbers, *inputs: Tensor) -> list[Tensor]:
        values: dict[int, Any] = dict(zip(self._inputs, inputs, strict=True))
        for run, call in zip(self._runs, self._calls, strict=True):
            results = call([values[value] for value in run.inputs], numbers)
            values.update(zip(run.outputs, results, strict=True))
        for result, place in self._donors.items():
            values[result] = _written_over(inputs[place], values[result])
        return [values[result] for result in self._chain.results]


def _needed(chain: Chain) -> list[Run]:
    """Leaves out the views that only later steps read, which would make like chains differ."""
    wanted, needed = set(chain.results), []
    for run in reversed(chain.runs):
        if not wanted.isdisjoint(run.outputs):
            wanted.update(run.inputs)
            needed.append(run)
    return needed[::-1]


def _written_over(donor: Tensor, result: Tensor) -> Tensor:
    if (donor.dtype, donor.numel()) != (result.dtype, result.numel()):
        return result
    if (donor.shape, donor.stride()) == (result.shape, result.stride()):
        return donor.copy_(result)
    if donor.is_contiguous() and result.is_contiguous():
        return donor.copy_(result.view(donor.shape)).view(result.shape)
    return result
