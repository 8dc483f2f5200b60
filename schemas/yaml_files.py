"""YAML, in which people write devices and pins."""

import re
from typing import Any

import yaml

from meshplan.schemas.errors import InputError

MOST_BYTES = 2**20
MOST_DIGITS = 400
MOST_BRACKETS = 64


class _Loader(yaml.SafeLoader):
    """Counts what aliases expand to, since a few lines of them can stand for gigabytes."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._size = 0
        self._sizes: dict[int, int] = {}

    def fetch_flow_collection_start(self, TokenClass: type) -> None:
        """The scanner looks at every open bracket for each token, so deep ones take seconds."""
        if self.flow_level >= MOST_BRACKETS:
            raise ValueError(f"line {self.line + 1} is within over {MOST_BRACKETS} brackets")
        super().fetch_flow_collection_start(TokenClass)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        before, is_alias = self._size, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:
            self._size += self._sizes.get(id(node), MOST_BYTES)
        else:
            self._size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[id(node)] = self._size - before
        if self._size > MOST_BYTES:
            raise InputError("The YAML's aliases expand to over 1 MiB. Use fewer of them.")
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        return node


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    """PyYAML would keep the last, so two pins with a dash between them missing would be one."""
    seen = set()
    for key, _ in (pair for pair in mapping.value if isinstance(pair[0], yaml.ScalarNode)):
        if key.value in seen:
            raise InputError(
                f"Line {key.start_mark.line + 1} gives {key.value!r:.40} a second time. "
                "Keep one, or begin a new item with a dash."
            )
        seen.add(key.value)


def _construct_int(loader: _Loader, node: yaml.ScalarNode) -> int:
    """Python limits only decimal digits, and a long number in base 60 would take minutes."""
    if len(loader.construct_scalar(node)) > MOST_DIGITS:
        raise ValueError(
            f"line {node.start_mark.line + 1} has a number of over {MOST_DIGITS} digits"
        )
    return loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)
# YAML 1.1 reads 80e9 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[0-9][0-9_]*(\.[0-9]*)?[eE][-+]?[0-9]+$"), "0123456789"
)


def decode_yaml(data: bytes) -> Any:
    if len(data) > MOST_BYTES:
        raise InputError("YAML is read up to 1 MiB. Write this much as JSON.")
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        cure = " Put a pattern that begins with * in quotes." if "alias" in str(error) else ""
        cure += " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"This is neither JSON nor YAML: {place}{error.problem}.{cure}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise InputError(f"Line {line} is not text ({error.reason}). Save it as UTF-8.") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"The YAML cannot be read ({error}). Write plain values.") from None
