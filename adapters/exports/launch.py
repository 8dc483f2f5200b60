"""A launch, and the ways in which its code and commands are written.

A user's text enters Python by `repr` and a command by `shell_path` or `shlex.quote`. It never
enters a comment.
"""

import math
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshplan.schemas.devices import Devices

INDENT = "    "
LINE_WIDTH = 88
GB200_GPUS_PER_MACHINE = 4
HOSTS_NOTE = "Run the command on each host, with MASTER_ADDR the first's and NODE_RANK from 0."


class Paste(NamedTuple):
    """Lines that a launch's file cannot hold. The title says what to do with them."""

    title: str
    language: Literal["python", "sh"]
    text: str


@dataclass(frozen=True)
class Launch:
    """The result of `meshplan.export`.

    Attributes:
        runtime: The runtime's name, as `--runtime` takes it.
        title: The framework, with the version for which this is written.
        file_name: The name by which the other lines know the file.
        text: The file's content.
        media_type: The file's type.
        pastes: What the file cannot hold, in the order of its use. The command is the last.
        notes: What to know before running it.
    """

    runtime: str
    title: str
    file_name: str
    text: str
    media_type: str
    pastes: tuple[Paste, ...] = ()
    notes: tuple[str, ...] = ()


class Hosts(NamedTuple):
    """How a launcher starts the ranks."""

    number: int
    ranks_each: int

    @classmethod
    def of(cls, devices: Devices) -> "Hosts":
        names = [level.name for level in devices.levels]
        first = names.index("hosts") + 1 if "hosts" in names else len(names) - 1
        ranks_each = math.prod(level.size for level in devices.levels[max(first, 0) :])
        if "gb200" in devices.name.lower():  # Its innermost level is a rack of such machines.
            ranks_each = math.gcd(ranks_each, GB200_GPUS_PER_MACHINE)
        return cls(devices.count // ranks_each, ranks_each)

    @property
    def torchrun(self) -> str:
        if self.number == 1:
            return f"torchrun --standalone --nnodes 1 --nproc-per-node {self.ranks_each}"
        return (
            f"torchrun --nnodes {self.number} --nproc-per-node {self.ranks_each} "
            '--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port 29500'
        )

    @property
    def notes(self) -> tuple[str, ...]:
        return (HOSTS_NOTE,) * (self.number > 1)


class Code(str):
    """An expression that `call` writes as it is. Only our own text may become one."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def call(function: str, *args: object, **keywords: object) -> Code:
    """A call in Python, on one line if that is short, and else with an argument on each."""
    return _bracketed(f"{function}(", [*map(repr, args), *_pairs(keywords)], ")")


def listed(items: Iterable[object]) -> Code:
    return _bracketed("[", list(map(repr, items)), "]")


def indented(text: str) -> str:
    return "\n".join(INDENT + line if line else line for line in text.split("\n"))


def shell_path(path: str) -> str:
    """One word of a command, which no program takes for a flag."""
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def _pairs(keywords: Mapping[str, object]) -> list[str]:
    return [f"{name}={value!r}" for name, value in keywords.items()]


def _bracketed(opening: str, parts: list[str], closing: str) -> Code:
    line = opening + ", ".join(parts) + closing
    if len(line) <= LINE_WIDTH - 3 * len(INDENT) and "\n" not in line:
        return Code(line)
    return Code("\n".join([opening, *(indented(part) + "," for part in parts), closing]))
