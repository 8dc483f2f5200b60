"""Reads an ONNX model as a graph for inference. The `onnx` package is imported on first use.

Each node is one kernel with no workspace. Arithmetic on shapes and small constants is folded, and a
type of less than a byte takes a byte.
"""

import re
from collections.abc import Iterable, Mapping

from meshplan.schemas.errors import InputError, require_extra
from meshplan.schemas.graph import Graph

__all__ = ["is_onnx", "parse_dims", "read_onnx"]

# A model begins with field 1, the version of the format. No text does.
_START = re.compile(rb"\x08[\x01-\x1f]")


def is_onnx(data: bytes) -> bool:
    return _START.match(data) is not None


def parse_dims(settings: Iterable[str]) -> dict[str, int]:
    """From texts such as `batch=8` or `batch=8, sequence=128`."""
    dims: dict[str, int] = {}
    for setting in (part for text in settings for part in text.split(",") if part.strip()):
        match = re.fullmatch(r"([^=]+)=\s*([0-9]{1,15})", setting.strip())
        if not match:
            raise InputError(f"{setting!r} sets no dimension. Write NAME=SIZE, as in batch=8.")
        if dims.setdefault(match[1].strip(), int(match[2])) != int(match[2]):
            raise InputError(f"The dimension {match[1]!r} is given two sizes. Keep one.")
    return dims


def read_onnx(data: bytes, dims: Mapping[str, int] | None = None, title: str = "") -> Graph:
    """`dims` gives the sizes of named dimensions. No other file is opened, whatever it names."""
    require_extra("onnx")
    from meshplan.adapters.onnx.describe import describe
    from meshplan.adapters.onnx.shapes import read_model

    return describe(read_model(data, dims or {}), title)
