"""Writes sharding rules in one canonical spelling."""

import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshplan.adapters.ops.calls import CallLike, ValueLike


class Factor(NamedTuple):
    """One factor of a dim that has several. Without a name it is never split."""

    name: str | None
    size: int


DimFactors = str | tuple[Factor, ...] | None
"""A factor's name, a product of factors, or None for a dim that is never split."""
Dims = Sequence[DimFactors]


def spell(call: CallLike, inputs: Sequence[Dims | None], outputs: Sequence[Dims | None]) -> str:
    """The rule, with factors lettered in order of appearance. None is a whole operand."""
    letters: dict[str, str] = {}

    def letter(name: str) -> str:
        lap, place = divmod(len(letters), 26)
        return letters.setdefault(name, string.ascii_lowercase[place] + str(lap or ""))

    def word(dim: DimFactors, size: int) -> str:
        if dim is None or size <= 1:
            return "_"
        if isinstance(dim, str):
            return letter(dim)
        first, *rest = [factor for factor in dim if factor.size > 1]
        if not rest:
            return word(first.name, size)
        # The outermost size is left open where it can be, as it may be the batch.
        words = [letter(first.name) if first.name else str(first.size)]
        words += [f"{letter(f.name)}:{f.size}" if f.name else str(f.size) for f in rest]
        return f"({' '.join(words)})"

    def side(values: Sequence[ValueLike], operands: Sequence[Dims | None]) -> str:
        return ", ".join(
            " ".join(word(*pair) for pair in zip(dims or [None] * v.rank, v.shape, strict=True))
            for v, dims in zip(values, operands, strict=True)
        )

    return f"{side(call.inputs, inputs)} -> {side(call.outputs, outputs)}"


def spell_by_name(
    call: CallLike, inputs: Mapping[str, Dims], results: Sequence[Dims | None]
) -> str:
    """Inputs by argument, and results by their place in what the kernel returns."""
    outputs = [
        results[place] if place < len(results) else None
        for place, value in enumerate(call.results)
        if value is not None
    ]
    return spell(call, [inputs.get(name) for name, _ in call.operands], outputs)


def numbered(rank: int, whole: Sequence[int] = ()) -> list[DimFactors]:
    """A factor per dim, but for the `whole` ones. They count from the end, as broadcasting does."""
    kept = {dim % max(rank, 1) for dim in whole}
    return [None if dim in kept else f"d{rank - dim}" for dim in range(rank)]


def expand(pattern: str, rank: int) -> list[DimFactors]:
    """`...` is any number of shared dims and `*` of whole ones; missing dims are broadcast."""
    dims: list[DimFactors] = []
    words = pattern.split()
    for word in words:
        if word in ("...", "*"):
            count = max(rank - len(words) + 1, 0)
            dims += numbered(count) if word == "..." else [None] * count
        else:
            dims.append(None if word == "_" else word)
    return dims[len(dims) - rank :]
