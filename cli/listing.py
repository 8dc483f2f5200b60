"""What the commands that list a service's things share."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import typer
from rich.cells import cell_len

from meshplan.cli.terminal import say
from meshplan.report import plain
from meshplan.schemas.document import Document
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_seconds

DEFAULT_SERVER = "http://127.0.0.1:8000"
DEFAULT_LIMIT = 50
SHORT_HASH = 12

Server = Annotated[str, typer.Option(metavar="URL", envvar="MESHPLAN_SERVER", help="The service.")]
Limit = Annotated[int, typer.Option(min=1, max=10**9, help="How many of the newest to list.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str) -> None:
    """A line a row, never wrapped or cut, so that ids can be copied and the lines filtered."""
    if not rows:
        return say(if_empty)
    lines = [[plain(cell.replace("\n", " ")).plain for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        print("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in cells).rstrip())


def print_json(content: Document | Sequence[Document]) -> None:
    print(json.dumps(content, indent=2, default=lambda part: part.model_dump(mode="json")))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def outcome_of(summary: Summary) -> str:
    if summary.step_time_s is None:
        return summary.status
    return f"{summary.status}, {format_seconds(summary.step_time_s)}"
