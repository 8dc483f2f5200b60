"""Sizes, times and text as people write and read them."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import MAX_BYTES

MAX_LENGTH, MAX_TOKENS = 2**30, 10**18

_NUMBER = r"(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:e[+-]?\d{1,3})?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(i)?)?(b|bytes?)?")
_DURATION = re.compile(
    rf"({_NUMBER})\s*(?:(ms)|(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?))\s*"
)
_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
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
    """Reads the length of a sequence, in which `8k` is 8,192 and `1M` is 1,048,576."""
    if (tokens := _whole_number(length, {"k": 2**10, "m": 2**20})) and tokens <= MAX_LENGTH:
        return tokens
    raise InputError(f"{length!r} is no length. Write a count from 1, as in 4096 or 8k.")


def parse_tokens(tokens: str | int | float) -> int:
    """Reads the size of a data set, in which `300M`, `1.5B` and `15T` are decimal."""
    scales = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
    if (count := _whole_number(tokens, scales)) and count <= MAX_TOKENS:
        return count
    raise InputError(f"{tokens!r} is no count of tokens. Write one such as 300M, 1.5B or 15T.")


def _whole_number(given: str | int | float, scales: dict[str, int]) -> int | None:
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(given).strip().lower())
    if not (match := re.fullmatch(rf"({_NUMBER})\s*([{''.join(scales)}]?)", text)):
        return None
    number = Decimal(match[1]) * scales.get(match[2], 1)
    return int(number) if number == int(number) else None


def parse_seconds(duration: str | int | float) -> float:
    """Reads `30s`, `2m`, `1h30m` or a bare number of seconds."""
    text = str(duration).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = list(_DURATION.finditer(text[:100]))
    if not parts or "".join(part[0] for part in parts) != text:
        raise InputError(f"{duration!r} is no duration. Write one such as 30s, 2m or 1h30m.")
    return sum(float(part[1]) * _SECONDS[part[2] or part[3][0]] for part in parts)


def parse_price(price: str | int | float) -> float:
    """Reads `2.50` or `$2.50`."""
    if not (match := re.fullmatch(rf"[$€£]?\s*({_NUMBER})", str(price).strip().lower())):
        raise InputError(f"{price!r} is no price. Write that of one device's hour, as in 2.50.")
    return float(match[1])


def _from_text(parse: Callable[[str], float], number: type) -> BeforeValidator:
    """Lets a field of numbers also take them as people write them."""

    def read(value: object) -> object:
        try:
            return parse(value) if isinstance(value, str) else value
        except InputError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(read, json_schema_input_type=number | str)


Duration = Annotated[float, Field(gt=0), _from_text(parse_seconds, float)]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH), _from_text(parse_length, int)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS), _from_text(parse_tokens, int)]
Price = Annotated[float, Field(ge=0, le=1e9), _from_text(parse_price, float)]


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
