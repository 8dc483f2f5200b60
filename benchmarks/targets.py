"""Measures the solver against every target, and writes the table in benchmarks/targets.md.

    python -m benchmarks.targets [8b 405b offsets xla-sharding/B ...] [--baseline-seconds 30]

The names are those of `benchmarks.llama` and `benchmarks.public`. Rows that are not run stay.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks import llama, public
from benchmarks.public import DEFAULT_DATA, ROOT, Row, table

PAGE = ROOT / "benchmarks/targets.md"
NOT_RUN = Row._field_defaults["baseline"]


def with_row(page: str, row: Row) -> str:
    """The page with this row in its table. A baseline that was not run keeps its last figure."""
    header, _, line = table([row])
    before, found, after = page.partition(f"{header}\n")
    if not found:
        raise SystemExit(f"{PAGE} has no table with the header {header}")
    body, gap, rest = after.partition("\n\n")
    lines = {text.split(" | ")[0]: text for text in body.splitlines()}
    key = line.split(" | ")[0]
    if row.baseline == NOT_RUN and key in lines:
        line = f"{line.rpartition(' | ')[0]} | {lines[key].rpartition(' | ')[2]}"
    return before + found + "\n".join((lines | {key: line}).values()) + (gap or "\n") + rest


def measured(asked: argparse.Namespace) -> Iterator[Row]:
    models = [name for name in asked.only if name in llama.NAMES]
    problems = [name for name in asked.only if name not in llama.NAMES]
    baseline = {"baseline": asked.baseline_seconds != 0, "baseline_s": asked.baseline_seconds}
    if models or not asked.only:
        yield from llama.rows(asked.data, models, graphs=asked.graphs, **baseline)
    if problems or not asked.only:
        yield from public.rows(asked.data, problems, **baseline)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, help="default: ../shared/data")
    parser.add_argument("--graphs", type=Path, help="a folder that keeps the captured graphs")
    parser.add_argument(
        "--baseline-seconds", type=float, help="default: each problem's limit; 0 skips the baseline"
    )
    for row in measured(parser.parse_args(arguments)):
        PAGE.write_text(with_row(PAGE.read_text(), row))
        print([*table([row])][-1], flush=True)


if __name__ == "__main__":
    main()
