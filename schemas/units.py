"""Sizes, times and text as people write and read them."""

import re
from decimal import Decimal

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import MAX_BYTES

_NUMBER = r"(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:e[+-]?\d{1,3})?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(i)?)?(b|bytes?)?")
_PREFIXES = "kmgtp"
_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def parse_bytes(size: str | int | float) -> int:
    """Reads `8GiB` (binary), `8GB` or `8g` (decimal), or a bare number of bytes; rounds down."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        raise InputError(
            f"{size!r} is not a size. Write a positive number and a unit, with no commas, "
            "as in 40GiB (binary) or 1.5GB (decimal); a bare number is bytes."
        )
    number, prefix, binary, _ = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    size_bytes = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if size_bytes > MAX_BYTES:
        raise InputError(f"{size!r} is over the limit of {format_bytes(MAX_BYTES)}.")
    return size_bytes


def parse_length(length: str | int) -> int:
    """Reads a number of tokens, in which `8k` is 8,192."""
    match = re.fullmatch("([0-9]{1,9})(k?)", str(length).strip().lower())
    if not match or not int(match[1]):
        raise InputError(f"{length!r} is no length. Write a count from 1, as in 4096 or 8k.")
    return int(match[1]) * (1024 if match[2] else 1)


def format_bytes(size_bytes: int, *, round_up: bool = False) -> str:
    """Writes a size in binary units; with `round_up`, as a budget in which it fits."""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(_BINARY_UNITS) - 1)
    if power == 0:
        return f"{size_bytes} B"
    unit = 1024**power
    hundredths = (size_bytes * 100 + (unit - 1 if round_up else unit // 2)) // unit
    return f"{hundredths // 100}.{hundredths % 100:02} {_BINARY_UNITS[power]}"


def format_seconds(time_s: float) -> str:
    """Writes a time to four significant digits, in the unit that suits."""
    if time_s == 0:
        return "0 s"
    if time_s >= 1000:
        return f"{time_s:,.0f} s"
    for unit, scale in (("s", 1.0), ("ms", 1e3), ("us", 1e6)):
        if time_s * scale >= 0.99995:
            return f"{time_s * scale:#.4g} {unit}"
    return f"{time_s * 1e9:.4g} ns"


_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![0-9.]*$))")


def text_cell(text: str) -> str:
    """Users' text as a CSV cell, with an apostrophe before what would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
