"""Takes apart the names that people and drivers give to devices, such as `8x NVIDIA H100 80GB`."""

import re
from typing import NamedTuple

LONGEST_NAME = 200

_COUNTS = r"(?:(?P<hosts>[0-9]{1,9}) ?x ?)?(?P<count>[0-9]{1,9})"
_NAME = r"(?P<name>[a-z0-9][a-z0-9 _-]*?)"
_SPELLINGS = (
    rf"{_NAME} ?: ?{_COUNTS}",
    rf"{_COUNTS}(?: ?x ?| ){_NAME}",
    rf"{_NAME} ?x ?{_COUNTS}",
    _NAME,
)
_SIZE = re.compile(r"\b([0-9]{1,4}) ?g(?:i?b)?\b")
_RACK = re.compile(r"\bnvl ?(36|72)\b")
# These tell no two presets apart. A model with no other word is the one on an SXM board.
_NOISE = re.compile(r"\b(nvidia|geforce|tesla|amd|instinct|google|gpus?|oam)\b|rtx|sxm\d?|hbm\de?")


class Model(NamedTuple):
    """What a name says about one device."""

    words: tuple[str, ...]
    size_gb: int | None

    @property
    def key(self) -> str:
        """The same for all spellings of a model, whatever its memory."""
        return "".join(self.words)


class Reading(NamedTuple):
    """A model and its count: per host if there are `hosts`, and otherwise in all."""

    model: Model
    hosts: int | None
    devices: int


def model_of(name: str) -> Model:
    text = re.sub("[_-]", " ", name.lower())
    size = _SIZE.search(text)
    words = _NOISE.sub(" ", _RACK.sub(" ", _SIZE.sub(" ", text, count=1))).split()
    return Model(tuple(words), int(size[1]) if size else None)


def readings(text: str) -> list[Reading]:
    """The ways to read a name with a count. Only the presets can decide between those of 4090x2."""
    text = " ".join(re.sub("[\N{MULTIPLICATION SIGN}*]", "x", text.lower()).split())
    if len(text) > LONGEST_NAME:
        return []
    found = []
    for match in filter(None, (re.fullmatch(spelling, text) for spelling in _SPELLINGS)):
        hosts, count = map(match.groupdict().get, ("hosts", "count"))
        rack = _RACK.search(match["name"].replace("_", " "))
        devices = int(count or (rack[1] if rack else 1))
        found.append(Reading(model_of(match["name"]), int(hosts) if hosts else None, devices))
    return found
