"""An integer program on plain lists, which CP-SAT and the relaxation both read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)
Number = TypeVar("Number", int, float)
Witness = TypeVar("Witness")


class Sum:
    """A linear expression with integer coefficients. Treat it as immutable."""

    __slots__ = ("_key", "constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[int, int] | None = None) -> None:
        self.constant, self.terms = constant, terms or {}
        self._key: Hashable = None

    def __add__(self, other: Sum | int) -> Sum:
        return self._plus(1, other)

    def __sub__(self, other: Sum | int) -> Sum:
        return self._plus(-1, other)

    def _plus(self, sign: int, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return Sum(self.constant + sign * other, self.terms) if other else self
        if not other.terms:
            return self._plus(sign, other.constant) if other.constant else self
        terms = self.terms.copy()
        for variable, coefficient in other.terms.items():
            if merged := terms.get(variable, 0) + sign * coefficient:
                terms[variable] = merged
            else:
                del terms[variable]
        return Sum(self.constant + sign * other.constant, terms)

    def __rsub__(self, other: int) -> Sum:
        return Sum(other) - self

    def __mul__(self, factor: int) -> Sum:
        if factor in (0, 1):
            return self if factor else ZERO
        return Sum(factor * self.constant, {v: factor * c for v, c in self.terms.items()})

    def __bool__(self) -> bool:
        return bool(self.constant or self.terms)

    @property
    def key(self) -> Hashable:
        if self._key is None:
            self._key = (self.constant, frozenset(self.terms.items()))
        return self._key

    def at(self, values: Sequence[Number]) -> Number:
        return self.constant + sum([c * values[variable] for variable, c in self.terms.items()])


ZERO, ONE = Sum(0), Sum(1)


def weighted(parts: Iterable[tuple[int, Sum]]) -> Sum:
    constant = 0
    terms: dict[int, int] = {}
    for weight, part in parts:
        constant += weight * part.constant
        for variable, coefficient in part.terms.items():
            terms[variable] = terms.get(variable, 0) + weight * coefficient
    has_zeros = 0 in terms.values()
    return Sum(constant, {v: c for v, c in terms.items() if c} if has_zeros else terms)


def total(parts: Collection[Sum]) -> Sum:
    if len(parts) > 1:
        return weighted(zip(repeat(1), parts))
    return next(iter(parts), ZERO)


Meaning = Callable[[Sequence[int], Witness], int]
"""A variable's value for a given witness, from the values of the variables before it."""


class Row(NamedTuple):
    """A constraint: `expression` is at most zero, or equal to it."""

    expression: Sum
    is_equality: bool


class IntegerProgram(Generic[Witness]):
    """Whole variables from 0 to their upper limits, and linear rows over them.

    A variable has the name of its kind, and a meaning: its value for a witness, which is whatever
    a solution stands for. So any witness can be turned into a complete hint.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.upper: list[int] = []
        self.rows: list[Row] = []
        self._meanings: list[Meaning[Witness]] = []
        self._made: dict[Hashable, Sum] = {}
        self._shares: dict[Hashable, list[Sum]] = {}

    def variable(self, name: str, upper: int, meaning: Meaning[Witness]) -> Sum:
        self.names.append(name)
        self.upper.append(upper)
        self._meanings.append(meaning)
        return Sum(0, {len(self.upper) - 1: 1})

    def at_most(self, left: Sum, right: Sum | int) -> None:
        excess = left - right
        if self.highest(excess) > 0:
            self.rows.append(Row(excess, is_equality=False))

    def equal(self, left: Sum, right: Sum | int) -> None:
        if difference := left - right:
            self.rows.append(Row(difference, is_equality=True))

    def highest(self, expression: Sum) -> int:
        highest = expression.constant
        for variable, coefficient in expression.terms.items():
            if coefficient > 0:
                highest += coefficient * self.upper[variable]
        return highest

    def lowest(self, expression: Sum) -> int:
        lowest = expression.constant
        for variable, coefficient in expression.terms.items():
            if coefficient < 0:
                lowest += coefficient * self.upper[variable]
        return lowest

    def values_in(self, witness: Witness) -> list[int]:
        """The point of the program that stands for a witness."""
        values: list[int] = []
        for upper, meaning in zip(self.upper, self._meanings, strict=True):
            values.append(max(0, min(upper, meaning(values, witness))))
        return values

    def at_least(self, name: str, bounds: Iterable[Sum], upper: int) -> Sum:
        """A count v with v >= 0 and v >= each bound: their maximum, where less is better."""
        parts = [bound for bound in bounds if self.highest(bound) > 0]
        if not parts:
            return ZERO
        for part in parts:
            if not part.terms and part.constant >= upper:
                return Sum(upper)
        distinct = {part.key: part for part in parts}
        if len(distinct) == 1 and self.lowest(parts[0]) >= 0:
            return parts[0]
        key = ("at_least", frozenset(distinct), upper)
        if key not in self._made:
            count = self.variable(
                name, upper, lambda values, _: max([part.at(values) for part in parts])
            )
            self.rows += [Row(part - count, False) for part in distinct.values()]
            self._made[key] = count
        return self._made[key]

    def any_of(self, literals: Iterable[Sum]) -> Sum:
        """The disjunction v of expressions that are 0 or 1: each <= v <= their sum."""
        distinct = {literal.key: literal for literal in literals if literal}
        parts = list(distinct.values())
        if any(not part.terms for part in parts):
            return ONE
        if len(parts) <= 1:
            return total(parts)
        key = ("any_of", frozenset(distinct))
        if key not in self._made:
            result = self.variable(
                "or", 1, lambda values, _: max(part.at(values) for part in parts)
            )
            for part in parts:
                self.at_most(part, result)
            self.at_most(result, total(parts))
            self._made[key] = result
        return self._made[key]

    def both(self, first: Sum, second: Sum) -> Sum:
        """The conjunction of two expressions that are 0 or 1."""
        return 1 - self.any_of([1 - first, 1 - second])

    def spread(self, count: Sum, cases: Mapping[Key, Sum]) -> dict[Key, Sum]:
        """`count` under the one case that holds, and zero under the others.

        This is the product of a count and a one-hot choice, in its tightest linear form: a share
        per case, with share <= upper * case, and the shares adding up to the count.
        """
        if len(cases) == 1:
            return dict.fromkeys(cases, count)
        if not count.terms:
            return {name: case * count.constant for name, case in cases.items()}
        choice = tuple([case.key for case in cases.values()])
        parts = [(count.constant, list(cases.values()))]
        for variable, coefficient in count.terms.items():
            if (variable, choice) not in self._shares:
                self._shares[variable, choice] = self._share_out(variable, list(cases.values()))
            parts.append((coefficient, self._shares[variable, choice]))
        if len(parts) == 2 and (count.constant, parts[1][0]) == (0, 1):
            return dict(zip(cases, parts[1][1], strict=True))
        return {
            name: weighted([(weight, shares[index]) for weight, shares in parts])
            for index, name in enumerate(cases)
        }

    def under_first(self, count: Sum, upper: int, cases: Mapping[Key, Sum]) -> dict[Key, Sum]:
        """`count` under the first of the cases that hold, where earlier is better. Some must hold.

        share <= upper * case, and the shares add up to the count
        """

        def share(name: Key) -> Sum:
            def meaning(values: Sequence[int], _: Witness) -> int:
                first = next(key for key, case in cases.items() if case.at(values))
                return count.at(values) * (first == name)

            part = self.variable("share", upper, meaning)
            self.at_most(part, cases[name] * upper)
            return part

        if len(cases) == 1:
            return dict.fromkeys(cases, count)
        shares = {name: share(name) for name in cases}
        self.equal(total(shares.values()), count)
        return shares

    def _share_out(self, variable: int, cases: list[Sum]) -> list[Sum]:
        upper = self.upper[variable]

        def share(case: Sum) -> Sum:
            part = self.variable(
                "product", upper, lambda values, _: values[variable] * case.at(values)
            )
            self.rows.append(Row(part - case * upper, False))
            return part

        shares = [share(case) for case in cases]
        self.equal(total(shares), Sum(0, {variable: 1}))
        return shares
