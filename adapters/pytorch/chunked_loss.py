"""An output head and its cross-entropy as one kernel, which holds a chunk of the logits at a time.

The gradients are made together with the loss, while the chunk is there. They are those of the
summed loss, for backward to scale. All sums are in at least float32.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

aten = torch.ops.aten
_SUM = 2
"""ATen's code for that reduction of a loss."""
_ALIGNED_ROWS = 64
"""A GPU's fast matmuls need a block of a transposed matrix to start at an aligned address."""

Steps = Sequence[Sequence[Any]]
"""What is done to each logit, in order: `mul` or `div` with a number, `tanh`, or `to` a dtype."""


class SplitVocabulary(Protocol):
    """The classes of one rank, where others hold the rest."""

    def locate(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each class among this rank's, and where it is another rank's."""

    def joined(self, log_sums: Tensor) -> Tensor:
        """From each row's log-sum-exp over this rank's classes, that over all."""


class Scaling(NamedTuple):
    """The steps as `outer * tanh(inner * logits)`, or as `outer * logits` if there is no cap."""

    inner: float | None
    outer: float

    @property
    def factor(self) -> float:
        return self.outer if self.inner is None else self.outer * self.inner

    @classmethod
    def of(cls, steps: Steps) -> "Scaling":
        inner, outer = None, 1.0
        for kind, number in steps:
            if kind == "tanh":
                inner, outer = outer, 1.0
            elif kind != "to":
                outer = outer * number if kind == "mul" else outer / number
        return cls(inner, outer)


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scale: Tensor | None,
    steps: Steps,
    ignore_index: int,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    by_class: bool,
    pieces: int = 1,
    vocabulary: SplitVocabulary | None = None,
) -> list[Tensor | None]:
    """The summed loss of `hidden @ weight + bias`, the count of labels, and three gradients.

    Args:
        hidden: Of shape [rows, width].
        weight: Of shape [width, classes].
        bias: Of shape [classes].
        target: Each row's class.
        scale: Multiplies the logits' gradient before it is rounded, as float16 needs.
        steps: What lies between the head and the loss.
        ignore_index: The target of a row that has no label.
        dtype: Of the softmax and of every result.
        wanted: Whether to make the gradient of `hidden`, of `weight` and of `bias`.
        by_class: Give the weight's gradient transposed.
        pieces: The number of chunks.
        vocabulary: If the classes are split. The results for the rows are then partial sums.
    """
    (rows, width), classes = hidden.shape, weight.shape[1]
    shapes = (rows, width), (classes, width) if by_class else (width, classes), (classes,)
    of_hidden, of_weight, of_bias = (
        hidden.new_zeros(shape, dtype=dtype) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )
    total, count = (hidden.new_zeros((), dtype=dtype) for _ in range(2))
    size, scaling = max(-(-rows // pieces), 1), Scaling.of(steps)
    longest_row = width if by_class or of_weight is None else max(width, classes)
    chunk = _Chunk(hidden, size, classes, dtype, scaling, longest_row)
    for start in range(0, rows, size):
        own, labels = hidden[start : start + size], target[start : start + size]
        scores = chunk.scores(own, weight, bias)
        is_ignored = is_absent = labels == ignore_index
        if vocabulary is None:
            aten._log_softmax.out(scores, 1, False, out=scores)
        else:
            _split_log_softmax(scores, vocabulary.joined)
            labels, is_elsewhere = vocabulary.locate(labels)
            is_absent = is_elsewhere.logical_or_(is_ignored)
        # A label that is no class stays, and is refused by the kernel as in eager code.
        labels = labels.masked_fill(is_absent, skipped := torch.iinfo(torch.int32).min)
        terms = aten.nll_loss_forward.default(scores, labels, None, _SUM, skipped)
        total += terms[0]
        count += terms[1]
        if not any(wanted):
            continue
        ones = is_absent.to(dtype).sub_(1).unsqueeze(1)
        scores.exp_().scatter_add_(1, labels.masked_fill_(is_absent, 0).unsqueeze(1), ones)
        factors = is_ignored.logical_not().to(dtype).mul_(scaling.factor)
        gradient = chunk.gradient(scores, factors if scale is None else factors.mul_(scale))
        if of_bias is not None:
            of_bias += torch.mv(scores.T, ones.fill_(1).squeeze(1))
        if of_hidden is not None:
            chunk.add_product(of_hidden[start : start + size], gradient, weight.T)
        if of_weight is not None:
            chunk.add_product(of_weight, *((gradient.T, own) if by_class else (own.T, gradient)))
    return [total, count, of_hidden, of_weight, of_bias]


def whole_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, steps: Steps) -> Tensor:
    """The logits as eager code makes them, for a loop that reads them."""
    if bias is not None and bias.dtype == hidden.dtype:
        logits = torch.addmm(bias, hidden, weight)
    else:
        logits = hidden @ weight if bias is None else hidden @ weight + bias
    for kind, given in steps:
        if kind == "to":
            logits = logits.to(given)
        else:
            logits = logits.tanh_() if kind == "tanh" else getattr(logits, f"{kind}_")(given)
    return logits


class _Chunk:
    """The buffers that every chunk uses in turn. `describe/chunks.py` counts them."""

    def __init__(
        self,
        like: Tensor,
        rows: int,
        classes: int,
        dtype: torch.dtype,
        scaling: Scaling,
        longest_row: int,
    ) -> None:
        self._scaling, self._is_narrow = scaling, like.dtype != dtype
        least = 2 * longest_row * self._is_narrow
        self._scratch = like.new_empty(max(rows * classes, least), dtype=dtype)
        self._wide = self._scratch[: rows * classes].view(rows, classes)
        self._narrow = like.new_empty(rows, classes) if self._is_narrow else self._wide
        self._capped = None if scaling.inner is None else torch.empty_like(self._wide)

    def scores(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """What the softmax is taken of."""
        rows, (inner, outer) = len(hidden), self._scaling
        scores = product = self._narrow[:rows]
        if bias is not None and bias.dtype == hidden.dtype:
            torch.addmm(bias, hidden, weight, out=product)
            bias = None
        else:
            torch.mm(hidden, weight, out=product)
        if self._is_narrow:
            scores = self._wide[:rows].copy_(product)
        if bias is not None:
            scores += bias
        if self._capped is not None and inner is not None:
            capped = torch.mul(scores, inner, out=self._capped[:rows]).tanh_()
            return torch.mul(capped, outer, out=scores)
        return scores if outer == 1 else scores.mul_(outer)

    def gradient(self, scores: Tensor, factors: Tensor) -> Tensor:
        """Turns the scores' gradient into the logits', and gives it in the dtype of the head."""
        rows = len(scores)
        if self._capped is not None:
            aten.tanh_backward.grad_input(scores, self._capped[:rows], grad_input=scores)
        scores.mul_(factors.unsqueeze(1))
        return self._narrow[:rows].copy_(scores) if self._is_narrow else scores

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """A narrow product passes, some rows at a time, through the memory of the scores."""
        if not self._is_narrow:
            torch.addmm(total, left, right, out=total)
            return
        columns = total.shape[1]
        step = len(self._scratch) // (2 * columns)
        step = step - step % _ALIGNED_ROWS or step
        for sums, rows in zip(torch.split(total, step), torch.split(left, step), strict=True):
            wide = self._scratch[: sums.numel()].view(sums.shape)
            narrow = self._scratch[sums.numel() :].view(left.dtype)[: sums.numel()]
            product = torch.mm(rows, right, out=narrow.view(sums.shape))
            # To add two dtypes, the CPU would allocate a converted copy.
            sums.add_(product if sums.is_cuda else wide.copy_(product))


def _split_log_softmax(scores: Tensor, joined: Callable[[Tensor], Tensor]) -> None:
    # A bias may rule out every class of a rank.
    largest = scores.clamp_(min=torch.finfo(scores.dtype).min).amax(1)
    aten._log_softmax.out(scores, 1, False, out=scores)
    log_sums = largest.sub_(scores.amax(1))
    scores += log_sums.sub_(joined(log_sums)).unsqueeze(1)
