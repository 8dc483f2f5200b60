"""A first look at a body, a piece at a time, so that a bomb costs little time and memory."""

import gzip
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from meshplan.adapters.onnx import is_onnx
from meshplan.schemas.document import GZIP_MAGIC
from meshplan.schemas.errors import InputError
from meshplan.schemas.units import format_bytes
from meshplan.service.limits import Limits
from meshplan.service.problems import ProblemError

PIECE_BYTES = 2**17
MOST_MARKS_PER_VALUE = 4
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b'[{]},"', b"\x01\x01\xff\xff\0\0")


def screen(body: IO[bytes], limits: Limits) -> None:
    """Checks the size after gzip and, but for ONNX, the nesting and the count of values."""
    size_bytes, shape, is_model = 0, JsonShape(), False
    for piece in _plain_pieces(body):
        if not size_bytes and piece.startswith(GZIP_MAGIC):  # Readers gunzip with no limit.
            raise InputError("The body is gzipped twice. Compress it once.")
        is_model = is_model if size_bytes else is_onnx(piece)
        size_bytes += len(piece)
        check_size(size_bytes, limits)
        if is_model:
            continue
        shape.read(piece)
        limits.require(
            "max_depth", shape.deepest, "The JSON is nested {} or more deep", "Flatten it."
        )
        limits.require("max_values", shape.values, "The JSON has {} values or more", "Send less.")
    if size_bytes > PIECE_BYTES and not (shape.deepest or is_model):  # Not worth reading.
        raise InputError("This is not JSON: the body has no object, in braces.")


def is_plainly_within(body: bytes, limits: Limits) -> bool:
    """Whether `screen` would pass the body wherever its brackets stand, as for most requests."""
    return (
        not body.startswith(GZIP_MAGIC)
        and len(body) <= min(limits.max_body_bytes, limits.max_values)
        and body.count(b"[") + body.count(b"{") <= limits.max_depth
    )


def check_size(size_bytes: int, limits: Limits) -> None:
    if size_bytes > limits.max_body_bytes:
        raise ProblemError(
            "too-large",
            f"The body is over the limit of {format_bytes(limits.max_body_bytes)}, before or "
            f"after gzip. {limits.advice('max_body_bytes')}",
        )


class JsonShape:
    """Follows the brackets and commas outside strings, with no loop in Python over the bytes."""

    def __init__(self) -> None:
        self.deepest = self.values = 0
        self._depth = 0
        self._is_in_string = False
        self._open_escape = b""

    def read(self, piece: bytes) -> None:
        if b"\0" in piece:  # UTF-16 and UTF-32, which JSON may also be in, pad with these.
            piece = piece.translate(None, b"\0")
        piece, self._open_escape = self._open_escape + piece, b""
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._open_escape = b"\\" if piece.endswith(b"\\") else b""
        if not (marks := piece.translate(None, _NOT_STRUCTURE)):
            return
        is_quote = np.frombuffer(marks, np.uint8) == ord('"')
        is_in_string = np.logical_xor.accumulate(is_quote) ^ self._is_in_string
        steps = np.frombuffer(marks.translate(_DEPTH_STEPS), np.int8) * ~is_in_string
        depths = np.cumsum(steps, dtype=np.int32)
        self.deepest = max(self.deepest, self._depth + int(depths.max()))
        self._depth += int(depths[-1])
        self._is_in_string = bool(is_in_string[-1])
        # Commas in strings count too, as do long runs of other marks, which bounds the work here.
        self.values += max(marks.count(b","), len(marks) // MOST_MARKS_PER_VALUE)


def _plain_pieces(body: IO[bytes]) -> Iterator[bytes]:
    body.seek(0)
    is_gzipped = body.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    body.seek(0)
    source = gzip.GzipFile(fileobj=body, mode="rb") if is_gzipped else body
    try:
        yield from iter(lambda: source.read(PIECE_BYTES), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The gzip data is damaged ({error}). Send it again.") from None
