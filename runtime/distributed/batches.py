"""The inputs of a call: the whole batch on every rank, or each rank's own rows."""

from collections.abc import Mapping, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.mesh import RankMesh, digest, require_equal
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import Shard
from meshplan.simulator.cost.layouts import local_shape

_TABLE_WIDTH = 509  # A prime, so that the rows of a batch do not line up with the table's.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WHOLE_OR_LOCAL = (
    "Give every rank the whole batch, or pass inputs='local' and give each its own rows."
)
_OTHER_TENSORS = (
    "The call on {} has other tensors than that on rank 0. Call the model alike on every rank."
)


def joined(invocation: Invocation, ranks: RankMesh) -> Invocation:
    """The call on the whole batch, in which each rank's rows have become a DTensor.

    An input has rows if on every rank it is as long as the first input.
    """
    plain = {
        path: tensor
        for path, tensor in invocation.tensors().items()
        if tensor.dim() and not isinstance(tensor, DTensor)
    }
    own_rows = next(map(len, plain.values()), 0)
    rows, counts = ranks.exchange(own_rows, len(plain))
    if not any(counts) or len(set(counts)) > 1:  # the check of the call then names the ranks
        return invocation
    has_rows = ranks.exchange(*(len(tensor) == own_rows for tensor in plain.values()))
    batched = {path for path, by_rank in zip(plain, has_rows, strict=True) if all(by_rank)}
    total, mesh = sum(rows), ranks.position.mesh
    layout = (Shard(0, 1, total),) * len(mesh)
    due = [local_shape((total,), layout, mesh, place)[0] for place in product(*map(range, mesh))]
    if rows != due or not all(rows):
        raise InputError(
            f"The ranks hold {rows} rows, but a batch of {total} is dealt out as {due}, and no "
            "rank may be empty. Give every rank equally many, as with drop_last=True."
        )

    def join(path: str, tensor: Tensor) -> Tensor:
        if path not in batched:
            return tensor
        is_last = SsaValue.like(tensor).is_channels_last and not tensor.is_contiguous()
        tensor = tensor if is_last else tensor.contiguous()
        order = [0, *range(2, tensor.dim()), 1] if is_last else range(tensor.dim())
        whole = kernels.empty((total, *tensor.shape[1:]), order, tensor.dtype, torch.device("meta"))
        return dtensors.wrapped(ranks, tensor, SsaValue.like(whole), layout)

    return invocation.on(join)


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """A number to exchange, which is the same on ranks whose plain tensors have the same bits."""
    return _Sums(tensors).digest()


class Checksums:
    """The checksum of each call in turn. With `lags`, after the first, that of the call before.

    A GPU has that one ready, so the host need not wait for the work that it has queued.
    """

    def __init__(self, lags: bool) -> None:
        self._lags = lags
        self._latest: _Sums | None = None

    def __call__(self, tensors: Mapping[str, Tensor]) -> int:
        if not self._lags:
            return checksum(tensors)
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            return 0
        own = _Sums(tensors)
        due, self._latest = self._latest or own, own
        return due.digest()


class _Sums:
    """The sums of plain tensors, on their way to the host."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        plain = _plain(tensors)
        self._words = [
            (name, tensor.shape, _words(tensor).to("cpu", non_blocking=True, copy=True))
            for name, tensor in plain.items()
        ]
        gpus = {tensor.device for tensor in plain.values() if tensor.is_cuda}
        self._arrivals = [torch.cuda.current_stream(device).record_event() for device in gpus]

    def digest(self) -> int:
        for arrival in self._arrivals:
            arrival.synchronize()
        return digest([(name, shape, words.tolist()) for name, shape, words in self._words])


def require_replicated(
    tensors: Mapping[str, Tensor], ranks: RankMesh, checksums: Sequence[int]
) -> None:
    """A plain tensor that differs between ranks would give a wrong result and no error.

    `checksums` has each rank's, from `Checksums`. Ranks that agree exchange nothing.
    """
    if len(set(checksums)) == 1:
        return
    plain = _plain(tensors)
    ranks.require_same(list(plain), _OTHER_TENSORS)
    for name, tensor in plain.items():
        ranks.require_same(
            checksum({name: tensor}),
            f"The input {name!r} is not the same on {{}} as on rank 0. {_WHOLE_OR_LOCAL}",
        )
    problem = "The inputs of the call before this one were not the same on {} as on rank 0."
    require_equal(checksums, f"{problem} {_WHOLE_OR_LOCAL}")


def _plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {n: t for n, t in tensors.items() if not (isinstance(t, DTensor) or t.is_meta)}


def _words(tensor: Tensor) -> Tensor:
    """The wrapping sums of the rows and columns of a table of the tensor's bits.

    They are taken on its device with no copy of a dense tensor, and show a change of order too.
    """
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS[min(tensor.element_size(), 8)])
    if len(words) > 2 * _TABLE_WIDTH:
        end = len(words) - len(words) % _TABLE_WIDTH
        table = words[:end].view(-1, _TABLE_WIDTH)
        words = torch.cat([*(table.sum(dim, dtype=words.dtype) for dim in (0, 1)), words[end:]])
    return words
