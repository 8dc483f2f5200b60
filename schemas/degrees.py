"""The degrees of parallelism, the mesh that they need, and the role of each of its axes.

The dense layers divide a stage's devices as data x context x tensor. The experts divide the same
devices as data x expert x tensor. The last factor is innermost, and so on the fastest links.
"""

import math
from itertools import product
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from meshplan.schemas.document import Record
from meshplan.schemas.errors import InputError

Degree = Annotated[int, Field(ge=1, le=2**20)]
AxisRole = Literal["data", "context", "tensor", "expert"]


class Roles(NamedTuple):
    """What one mesh axis is for: in the dense layers, and in the experts."""

    dense: AxisRole
    experts: AxisRole


class Degrees(Record):
    """The ranks of each kind of parallelism; also written as text, as in `tp=4,pp=4`.

    Data parallelism takes the devices that remain.
    """

    tp: Degree | None = Field(None, description="The ranks that split each dense matmul.")
    pp: Degree | None = Field(None, description="The ranks of the pipeline.")
    vpp: Degree | None = Field(None, description="The stages on each rank of the pipeline.")
    cp: Degree | None = Field(None, description="The ranks that split each sequence.")
    ep: Degree | None = Field(None, description="The ranks that share out the experts.")
    etp: Degree | None = Field(
        None, description="The ranks that split each expert's matmuls; by default tp."
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, content: object) -> object:
        return _pairs(content) if isinstance(content, str) else content

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads text such as `tp=4,pp=4`, or raises `InputError`."""
        try:
            return cls(**_pairs(text))
        except ValueError as error:
            raise InputError(f"Bad degrees: {error}") from None

    def __str__(self) -> str:
        return ",".join(f"{name}={degree}" for name, degree in self if degree is not None)

    def within_stage(self) -> "Degrees":
        """The four degrees of one stage, each as a number, and without the pipeline's."""
        tp = self.tp or 1
        return Degrees(tp=tp, cp=self.cp or 1, ep=self.ep or 1, etp=self.etp or tp)

    def data_ranks(self, devices: int) -> int:
        """The ranks among a stage's devices that each take other rows of the batch."""
        return self._factors(devices)[0]["data"]

    def mesh(self, devices: int) -> tuple[int, ...]:
        """The fewest axes, outermost first, on which a stage's devices have these degrees.

        Raises:
            InputError: If the degrees do not divide the devices.
        """
        dense, experts = self._factors(devices)
        sizes = []
        for first, second in product(dense, experts):
            size = math.gcd(dense[first], experts[second])
            dense[first] //= size
            experts[second] //= size
            sizes.append(size)
        return tuple(size for size in reversed(sizes) if size > 1)

    def roles(self, mesh: tuple[int, ...]) -> tuple[Roles, ...]:
        """The roles of the axes of `self.mesh`, or of a mesh that divides those axes further.

        Raises:
            InputError: If the mesh is neither.
        """
        sides, roles = self._factors(math.prod(mesh)), []
        for size in reversed(mesh):
            found = [next((r for r, left in s.items() if left % size == 0), None) for s in sides]
            if not (found[0] and found[1]):
                raise InputError(
                    f"The degrees {self} do not lie on the mesh {_show(mesh)}. "
                    f"Use the mesh {_show(self.mesh(math.prod(mesh)))}."
                )
            roles.append(Roles(found[0], found[1]))
            for side, role in zip(sides, roles[-1], strict=True):
                side[role] //= size
        return tuple(reversed(roles))

    def _factors(self, devices: int) -> list[dict[AxisRole, int]]:
        """The ranks of each role, innermost first: for the dense layers, and for the experts."""
        tp = self.tp or 1
        sides: list[dict[AxisRole, int]] = [
            {"tensor": tp, "context": self.cp or 1},
            {"tensor": self.etp or tp, "expert": self.ep or 1},
        ]
        for side, names in zip(sides, ("tp x cp", "etp x ep"), strict=True):
            ranks = math.prod(side.values())
            if devices % ranks:
                raise InputError(
                    f"With the degrees {self}, {names} is {ranks}, which does not divide the "
                    f"{devices} devices of a stage. Change one of the two."
                )
            side["data"] = devices // ranks
        return sides


def _pairs(text: str) -> dict[str, int]:
    pairs: dict[str, int] = {}
    for part in filter(str.strip, text.lower().split(",")):
        name, _, number = map(str.strip, part.partition("="))
        is_count = number.isascii() and number.isdigit() and 1 <= int(number) <= 2**20
        if name not in Degrees.model_fields or name in pairs or not is_count:
            raise ValueError(
                f"cannot use {part.strip()!r}. Give any of {', '.join(Degrees.model_fields)} once, "
                "each with a count from 1, as in tp=4,pp=2."
            )
        pairs[name] = int(number)
    return pairs


def _show(mesh: tuple[int, ...]) -> str:
    return "x".join(map(str, mesh)) or "1"
