"""Values that the model's Python reads on several ranks. Each rank computes them whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch.program import OpCall, SsaValue, generator_of
from meshplan.adapters.pytorch.record.evaluation import StepEvaluator, on_real_tensors
from meshplan.adapters.pytorch.record.interception import UnplannableError
from meshplan.runtime.distributed.collectives.mesh import RankMesh


def new_seed(generator: torch.Generator = torch.default_generator) -> int:
    """Every rank draws, so that generators that were in step stay so."""
    return int(torch.randint(2**62, (), device=generator.device, generator=generator))


class RankEvaluator(StepEvaluator):
    """A draw takes one seed from its generator. The first rank's seeds count."""

    def __init__(
        self, room_bytes: Callable[[], float], ranks: RankMesh, meet: Callable[[Any], Any]
    ):
        super().__init__(room_bytes)
        self._ranks, self._meet = ranks, meet
        self._by_seed: dict[int, OpCall] = {}

    def __call__(self, value: SsaValue) -> Tensor:
        with on_real_tensors():
            self._meet((len(self.tape.calls), len(self.states), value.shape))
            share_seeds(self.states, self._ranks)
        return super().__call__(value)

    def drawn(self, call: OpCall) -> None:
        assert call.draw is not None
        if call.phase != "forward":
            return
        with on_real_tensors():
            self.states[call.draw] = seed = new_seed(generator_of(call))
        # Two draws from a rewound generator must be equal, however the plan splits each.
        if (twin := self._by_seed.setdefault(seed, call)) is not call and not call.inputs:
            for value in twin.outputs + call.outputs:
                self(value)

    def _call(self, call: OpCall, known: dict[SsaValue, Tensor]) -> list[Any]:
        """Shards would draw other numbers than were read, so a draw becomes a constant."""
        if call.random and call.inputs:
            raise UnplannableError(
                f"On several ranks, the model's Python reads a value that depends on {call.kind}"
                "{}\nShards draw their own numbers. Return or store the tensor, and read it "
                "after the forward pass."
            )
        results = super()._call(call, known)
        if call.random:
            self.tape.calls.remove(call)
            for value, tensor in zip(call.outputs, results, strict=True):
                value.maker, self.tensors[value] = None, tensor
        return results


def share_seeds(seeds: dict[int, Any], ranks: RankMesh) -> None:
    if seeds:
        firsts = [by_rank[0] for by_rank in ranks.exchange(*seeds.values())]
        seeds.update(zip(list(seeds), firsts, strict=True))
