"""Repeats a recorded call without its Python and without guards, for a trial on made-up batches.

Recording takes a fraction of the time of Dynamo's trace, but holds only for calls that go alike.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.trace.tracing import OUTPUT, find_loss
from meshplan.runtime.calls.traced import Traced


class RepeatedCall:
    def __init__(self, first: Invocation, traced: Traced) -> None:
        paths = {id(tensor): path for path, tensor in first.tensors().items()}
        self._inputs = {at: paths[id(t)] for at, t in enumerate(traced.given) if id(t) in paths}
        self._traced = replace(traced, key=object())  # A recorded key is slow to hash.

    def on(self, invocation: Invocation) -> Traced:
        tensors, given = invocation.tensors(), list(self._traced.given)
        for place, path in self._inputs.items():
            given[place] = tensors[path]
        return replace(self._traced, given=given, draws=dict(self._traced.draws))


def bare_result(outputs: dict[str, Tensor]) -> Any:
    """In place of what the model would return: its loss, or else its outputs."""
    returned = {path: own for path, own in outputs.items() if path.startswith(OUTPUT)}
    loss = find_loss(returned)
    return {"loss": returned[loss]} if loss else list(returned.values())
