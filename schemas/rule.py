"""Sharding rules in the manner of einsum, such as `m k, k n -> m n`.

k      a factor; if an output lacks it, splitting it makes that output a partial sum
k!     a factor that is never split
(b s)  a dim that is a product of factors, outermost first
h:4    a factor with its size, where the shapes leave it open
3, _   an unnamed factor that is never split: of that size, or of whatever size is there
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache

Shape = tuple[int, ...]
Dim = tuple[str, ...]
Operand = tuple[Dim, ...]

_DIM = re.compile(r"\(([^()]*)\)|([^\s()]+)|(\S)")
_FACTOR = re.compile(r"(?:([A-Za-z]\w*)(?::(\d{1,18}))?(!)?|(\d{1,18})|_)", re.ASCII)


@dataclass(frozen=True, eq=False)
class Rule:
    """A rule bound to shapes. Equal rules on equal shapes are usually one cached object."""

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    sizes: dict[str, int]
    never_split: frozenset[str]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs


@lru_cache(maxsize=8192)
def normalise(text: str) -> str:
    """One spelling per rule, so that spacing does not change a hash."""
    text = re.sub(r"([(),]|->)", r" \1 ", text)
    return " ".join(text.split()).replace("( ", "(").replace(" )", ")").replace(" ,", ",")


@lru_cache(maxsize=8192)
def bind(text: str, inputs: tuple[Shape, ...], outputs: tuple[Shape, ...]) -> Rule:
    """Parses a rule and finds its factors' sizes. Raises `ValueError` with the cause."""
    sides = text.split("->")
    if len(sides) != 2:
        raise ValueError("it needs exactly one '->', as in 'm k, k n -> m n'")
    parser = _Parser()
    rule_inputs = parser.side(sides[0], inputs, "input")
    rule_outputs = parser.side(sides[1], outputs, "output")
    parser.infer_sizes()
    return Rule(rule_inputs, rule_outputs, parser.sizes, frozenset(parser.never_split))


class _Parser:
    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.never_split: set[str] = set()
        self.dims: list[tuple[Dim, int, str]] = []

    def side(self, text: str, shapes: tuple[Shape, ...], word: str) -> tuple[Operand, ...]:
        parts = text.split(",") if shapes or text.strip() else []
        if len(parts) != len(shapes):
            raise ValueError(f"it lists {len(parts)} {word}s but the op has {len(shapes)}")
        return tuple(
            self._operand(part, shape, f"{word} {index}")
            for index, (part, shape) in enumerate(zip(parts, shapes, strict=True))
        )

    def _operand(self, text: str, shape: Shape, place: str) -> Operand:
        dims = []
        for product, single, stray in _DIM.findall(text):
            if stray:
                raise ValueError(f"{place} has an unmatched or nested {stray!r}")
            dims.append(tuple(self._factor(word) for word in (product or single).split()))
        if len(dims) != len(shape):
            raise ValueError(f"it gives {place} {len(dims)} dims but its shape is {list(shape)}")
        names = [name for dim in dims for name in dim]
        if len(set(names)) != len(names):
            raise ValueError(f"{place} uses a factor twice; write '_' for a dim that stays whole")
        for index, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            self.dims.append((dim, size, f"dim {index} of {place}"))
        return tuple(dims)

    def _factor(self, word: str) -> str:
        match = _FACTOR.fullmatch(word)
        if not match:
            raise ValueError(f"{word!r} is not a factor; write k, k!, k:4, a number or _")
        name, size, marked, literal = match.groups()
        if marked or not name:
            name = name or f"_{len(self.never_split)}"
            self.never_split.add(name)
        if (given := size or literal) and self.sizes.setdefault(name, int(given)) != int(given):
            raise ValueError(f"it gives factor {name!r} two sizes")
        return name

    def infer_sizes(self) -> None:
        pending = sorted(self.dims, key=lambda entry: len(entry[0]))
        while pending:
            left = [entry for entry in pending if not self._settle(*entry)]
            if len(left) == len(pending):
                raise ValueError(f"the factors of {left[0][2]} are open; give a size, as in h:4")
            pending = left

    def _settle(self, dim: Dim, size: int, place: str) -> bool:
        unknown = [name for name in dim if name not in self.sizes]
        if len(unknown) > 1:
            return False
        known = math.prod(self.sizes[name] for name in dim if name in self.sizes)
        if unknown and known and size % known == 0:
            self.sizes[unknown[0]] = size // known
        elif unknown or known != size:
            raise ValueError(f"{place} has size {size}, but {' '.join(dim)!r} needs {known}")
        return True
