"""Reads and writes lists of buffers in CSV, with the columns of `google/minimalloc`."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.units import text_cell
from meshplan.solver.contests.problems import BufferList, ListedBuffer
from meshplan.solver.engines import MOST_TOTAL_BYTES

COLUMNS = ListedBuffer._fields
SEPARATORS = ",;\t|"
MOST_TITLE_ROWS = 20
# MiniMalloc gives these a meaning, so passing over them in silence would mislead.
UNSUPPORTED_COLUMNS = ("alignment", "gaps", "offset")
# Three digits after a point or a comma could be a group of thousands.
NUMBER = re.compile(r"[+-]?[0-9]{1,18}(?![.,][0-9]{3}$)([.,][0-9]+)?([eE][+-]?[0-9]{1,2})?")


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells]


def read_buffer_list(data: bytes) -> BufferList:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"This is not JSON, and line {line} is not UTF-8 text. Save a buffer list as CSV UTF-8."
        ) from None
    separator, header = _find_header(text)
    places = [header.names.index(name) for name in COLUMNS]
    buffers, line_of = [], dict[str, int]()
    for row in _rows(text, separator):
        if row.line <= header.line or row.names == header.names:
            continue
        if len(row.cells) <= max(places) or any(row.names[len(header.cells) :]):
            cause = f"it has {len(row.cells)} cells, and the header {len(header.cells)}"
            raise _bad(
                row.line, cause, f"Give it one per column, and quote any that holds {separator!r}"
            )
        buffer = _buffer(row, *(row.cells[place] for place in places))
        if line_of.setdefault(buffer.id, row.line) != row.line:
            cause = f"the id {buffer.id!r:.60} is also on line {line_of[buffer.id]}"
            raise _bad(row.line, cause, "Give each buffer its own")
        buffers.append(buffer)
    if not buffers:
        raise _bad(header.line, "no rows follow the header", "Add one per buffer")
    total, last = sum(buffer.size for buffer in buffers), buffers[-1]
    if 2 * last.size == total and re.search(r"\b(totals?|sum)\b", last.id.lower()):
        cause = f"{last.id!r:.60} looks like the sum of the rows above"
        raise _bad(line_of[last.id], cause, "Delete it, or rename it if it is a buffer")
    if total > MOST_TOTAL_BYTES:
        raise InputError("Bad buffer list: the sizes add up to over 2**60. Use a larger unit.")
    for name in UNSUPPORTED_COLUMNS:
        if name in header.names:
            warnings.warn(f"The column {name!r} is ignored.", stacklevel=2)
    return BufferList(tuple(buffers))


def write_offsets(problem: BufferList, offsets: Sequence[int]) -> str:
    """The answer as CSV, with the rows in the order in which they were read."""
    if any(text_cell(buffer.id) != buffer.id for buffer in problem.buffers):
        warnings.warn("Ids that begin like a formula are saved after an apostrophe.", stacklevel=2)
    text, pairs = io.StringIO(), zip(problem.buffers, offsets, strict=True)
    rows = ((text_cell(buffer.id), *buffer[1:], offset) for buffer, offset in pairs)
    csv.writer(text, lineterminator="\n").writerows([(*COLUMNS, "offset"), *rows])
    return text.getvalue()


def _rows(text: str, separator: str) -> Iterator[_CsvRow]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    try:
        yield from (_CsvRow(reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise InputError(
            f"This is not JSON, and as CSV it fails at line {reader.line_num}: {error}. "
            "Look for an unclosed quote."
        ) from None


def _find_header(text: str) -> tuple[str, _CsvRow]:
    """The separator and the row that name the most columns."""
    candidates = [
        (separator, row)
        for separator in SEPARATORS
        for row in islice(_rows(text, separator), MOST_TITLE_ROWS + 1)
        if not set(COLUMNS).isdisjoint(row.names)
    ]
    if not candidates:
        raise InputError(
            "This is not JSON, nor a buffer list, whose header is id,lower,upper,size. "
            "Give a graph from `meshplan capture`, or a public problem."
        )
    separator, header = max(candidates, key=lambda pair: len({*COLUMNS} & {*pair[1].names}))
    for name in COLUMNS:
        if (times := header.names.count(name)) != 1:
            cause = f"the header has {times or 'no'} columns named {name!r}"
            raise _bad(header.line, cause, "Name each of id, lower, upper and size once")
    return separator, header


def _buffer(row: _CsvRow, name: str, *cells: str) -> ListedBuffer:
    if not name.strip():
        raise _bad(row.line, "the id is empty", "Name the buffer, or delete the row")
    numbers = []
    for column, cell in zip(COLUMNS[1:], cells, strict=True):
        if (number := _whole_number(cell.strip())) is None:
            cure = "Write a whole number in full, in up to 18 digits, with no separators or unit"
            raise _bad(row.line, f"{column} is {cell!r:.40}", cure)
        numbers.append(number)
    buffer = ListedBuffer(name, *numbers)
    if buffer.size < 0:
        raise _bad(row.line, f"size is {buffer.size}", "Write 0 or more")
    if buffer.upper <= buffer.lower:
        cause = f"upper is {buffer.upper} and lower is {buffer.lower}"
        raise _bad(row.line, cause, "Make upper the first moment at which the buffer is dead")
    return buffer


def _whole_number(text: str) -> int | None:
    """A cell's number, unless a spreadsheet may have dropped digits, as from 1.05E+06."""
    if not NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    is_in_full = int(number.as_tuple().exponent) <= 0
    return int(number) if is_in_full and number == int(number) and abs(number) < 10**18 else None


def _bad(line: int, cause: str, cure: str) -> InputError:
    return InputError(f"Bad buffer list, line {line}: {cause}. {cure}.")
