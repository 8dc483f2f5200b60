"""Users' text in CSV."""

import re

_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![0-9.]*$))")


def text_cell(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{text}" if _FORMULA.match(text) else text
