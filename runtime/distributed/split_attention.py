"""Attention of a rank's own queries to all keys, by the traced kernel on pieces of both.

Each piece gives a result and the log of its softmax's sum, by which the results are merged. In
backward each piece is given the merged ones, so its gradients are terms of the true ones.
The buffers here are the workspace that `Prices` counts: change the two together.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import OpCall, SsaValue
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.distributed.collectives.position import Position
from meshplan.runtime.lowering.local_call import KernelCall
from meshplan.simulator.cost.parallel.context import SEQUENCE_DIM, Piece, causal_pieces
from meshplan.simulator.cost.strategies import Strategy

_BY_QUERY = ("query", "out", "grad_out", "grad_out_", "logsumexp")
_BY_KEY = ("key", "value")
_LOG_SUM_ALIGNMENT = 32
"""The memory-efficient kernel pads each row of its log sums to a multiple of this."""


class SplitAttention:
    """A `LocalCall` for attention, forward or backward, whose queries are split by sequence."""

    def __init__(self, call: OpCall, strategy: Strategy, position: Position) -> None:
        self._call, self._names = call, [name for name, _ in call.operands]
        layouts = zip(call.outputs, strategy[len(call.inputs) :], strict=True)
        self._results = [(value, position.shape(value.shape, layout)) for value, layout in layouts]
        query, keys = call.inputs[0].shape, int(call.get("key").shape[SEQUENCE_DIM])
        if call.get("is_causal"):
            pieces = causal_pieces(keys, position.ranges(strategy[0]))
        else:
            queries = position.shape(query, strategy[0])[SEQUENCE_DIM]
            pieces = [Piece(range(queries), range(keys), is_causal=False)]
        self._pieces = [(piece, KernelCall(call, self._arguments(piece))) for piece in pieces]

    def __call__(self, inputs: Sequence[Tensor], numbers: Numbers = (), /) -> Sequence[Tensor]:
        run = self._backward if self._call.kind.endswith("backward") else self._forward
        return run(inputs, numbers)

    def _forward(self, inputs: Sequence[Tensor], numbers: Numbers) -> Sequence[Tensor]:
        if not self._call.get("is_causal"):
            ((piece, kernel),) = self._pieces
            result, log_sums, *others = kernel(inputs, numbers)
            return [result, _rows(log_sums, piece.queries).contiguous(), *others]
        total = _zeros(*self._results[0], inputs[0].device, is_wide=True)
        log_sums = _zeros(*self._results[1], inputs[0].device).fill_(-torch.inf)
        for piece, kernel in self._pieces:
            part, part_sums, *others = kernel(self._operands(piece, inputs), numbers)
            by_row = (*part.shape[:-1], 1)
            own = _rows(log_sums, piece.queries).view(by_row)
            part_sums = _rows(part_sums, range(len(piece.queries))).reshape(by_row)
            weight = torch.sigmoid(part_sums - own)
            _rows(total, piece.queries).lerp_(part.to(total.dtype), weight)
            own.copy_(torch.logaddexp(own, part_sums))
            del part
        return [total.to(self._results[0][0].dtype), log_sums, *others]

    def _backward(self, inputs: Sequence[Tensor], numbers: Numbers) -> Sequence[Tensor]:
        if not self._call.get("is_causal"):
            ((piece, kernel),) = self._pieces
            return kernel(self._operands(piece, inputs), numbers)
        device = inputs[0].device
        of_query = _zeros(*self._results[0], device, is_wide=True)
        of_key, of_value = (_zeros(*result, device) for result in self._results[1:])
        for piece, kernel in self._pieces:
            terms = kernel(self._operands(piece, inputs), numbers)
            _rows(of_query, piece.queries).add_(terms[0])
            _rows(of_key, piece.keys).add_(terms[1])
            _rows(of_value, piece.keys).add_(terms[2])
            del terms
        return [of_query.to(self._results[0][0].dtype), of_key, of_value]

    def _arguments(self, piece: Piece) -> dict[str, Any]:
        given = self._call.arguments
        lengths = {"max_q": len(piece.queries), "max_k": len(piece.keys)}
        own = {name: length for name, length in lengths.items() if name in given}
        return given | own | {"is_causal": piece.is_causal}

    def _operands(self, piece: Piece, inputs: Sequence[Tensor]) -> list[Tensor]:
        operands = []
        for name, tensor in zip(self._names, inputs, strict=True):
            if name in _BY_QUERY or name in _BY_KEY:
                tensor = _rows(tensor, piece.queries if name in _BY_QUERY else piece.keys)
            if name == "logsumexp":
                tensor = tensor.contiguous()
                if "efficient" in self._call.kind:
                    padding = -len(piece.queries) % _LOG_SUM_ALIGNMENT
                    tensor = F.pad(tensor, (0, padding), value=torch.inf)
            operands.append(tensor)
        return operands


def _rows(tensor: Tensor, rows: range) -> Tensor:
    return tensor[:, :, rows.start : rows.stop : rows.step]


def _zeros(
    value: SsaValue, shape: Sequence[int], device: torch.device, is_wide: bool = False
) -> Tensor:
    """A result that lies as traced. Many terms are summed in at least float32."""
    dtype = torch.promote_types(value.dtype, torch.float32) if is_wide else value.dtype
    return kernels.full(shape, value.order, 0, dtype, device)
