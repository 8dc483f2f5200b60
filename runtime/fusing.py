"""Runs each chain of a plan's light ops as compiled code."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from meshplan.runtime import inductor
from meshplan.runtime.assembler import Assembler
from meshplan.runtime.chains import Assembled, Chain, Chains
from meshplan.runtime.frame import Frame, Instruction
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Run
from meshplan.simulator.fusion import touched_operands

Fuse = Callable[[Sequence[Assembled]], list[Instruction]]


def fusing(assembler: Assembler, graph: Graph) -> Fuse:
    """The ops that fuse are those that the option `fused` prices so."""
    chains = Chains(assembler, touched_operands(graph))
    return lambda steps: [
        FusedChain(part, assembler) if isinstance(part, Chain) else part.instruction
        for part in chains.among(steps)
    ]


class FusedChain:
    """Compiled when it first runs. If the code would not fit, the ops run one by one."""

    def __init__(self, chain: Chain, assembler: Assembler) -> None:
        self._chain, self._runs = chain, _needed(chain)
        self._calls = [
            assembler.local_call(assembler.calls[r.op], r.model_copy(update={"overwrites": None}))
            for r in self._runs
        ]
        made = {value for run in self._runs for value in run.outputs}
        self._inputs = list(dict.fromkeys(v for r in self._runs for v in r.inputs if v not in made))
        owners = [assembler.owner(value) for value in self._inputs]
        # Memory that is read through two views cannot be written: the compiler sees two tensors.
        self._donors = {
            result: owners.index(donor)
            for result, donor in chain.results.items()
            if donor is not None and owners.count(donor) == 1
        }
        self._spent = [value for owner in chain.ended for value in assembler.sharing(owner)]
        self._views = [
            instruction
            for _, step, instruction in chain.steps
            if isinstance(step, Run) and step.do == "view"
            if assembler.owner(step.inputs[0]) not in chain.ended
        ]
        self._by_strides: dict[Hashable, Callable[..., Sequence[Tensor]] | None] = {}

    def __call__(self, frame: Frame) -> None:
        values = frame.values
        strides = tuple([values[value].stride() for value in self._inputs])
        if strides not in self._by_strides:
            code = inductor.compiled(self._function, [values[value] for value in self._inputs])
            fits = code.allocated_bytes <= self._chain.room_bytes
            self._by_strides[strides] = code.run if fits else None
        if (run := self._by_strides[strides]) is None:
            for step in self._chain.steps:
                step.instruction(frame)
            return
        results = run(*[values[value] for value in self._inputs])
        for value, tensor in zip(self._chain.results, results, strict=True):
            values[value] = tensor
        for value in self._spent:
            values[value] = None
        for view in self._views:
            view(frame)

    def _function(self, *inputs: Tensor) -> list[Tensor]:
        values: dict[int, Any] = dict(zip(self._inputs, inputs, strict=True))
        for run, call in zip(self._runs, self._calls, strict=True):
            values.update(zip(run.outputs, call([values[v] for v in run.inputs]), strict=True))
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
