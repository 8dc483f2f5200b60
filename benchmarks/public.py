"""The three public problem sets, through the real command, with every answer scored by the judge.

    python -m benchmarks.public
    python -m benchmarks.public offsets remat/unet xla-sharding/B --baseline

Times are measured from the start of the command. The problems are not part of this project:
`--data` names their folder, and the judge is `tools/judge.py` beside that folder.

The folder holds `xla-sharding/`, `remat/` and `offsets/`. A recomputation search gets 30 s, or
Moccasin's time if that is less. Moccasin and MiniMalloc were timed beforehand, on a like machine.
`--baseline` adds CP-SAT with its default settings on one unreduced model: `NoOverlap2D` for
offsets, and for recomputation a cumulative constraint on nodes that run in order, at most twice.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.records import CAPACITY, CONTEST, MINIMALLOC_S, MOCCASIN, Contest, Moccasin
from meshplan.solver.contests.problems import ProblemSummary

ROOT = Path(__file__).parents[1]
DEFAULT_DATA = ROOT.parent / "shared/data"
TIME_LIMIT_S, CONTEST_MARGIN = 30, 1.01
# CP-SAT's own limit is soft, so a baseline is killed this long after it.
BASELINE_GRACE_S = 15


class Row(NamedTuple):
    problem: str
    target: str
    result: str
    met: bool
    baseline: str = "not run"


class Score(NamedTuple):
    """What the judge says of a valid answer. A packing costs its height."""

    cost: float
    extra_percent: float | None


class Outcome(NamedTuple):
    summary: ProblemSummary
    score: Score | None
    seconds: float


class Case(NamedTuple):
    """`kind` is the judge's name for the rules. A sharding problem holds its own budget."""

    name: str
    kind: str
    path: Path
    budget: int | None
    time_limit_s: float
    target: str
    is_met: Callable[[Outcome], bool]
    describe: Callable[[Score], str]


def rows(
    data: Path = DEFAULT_DATA,
    only: Sequence[str] = (),
    *,
    baseline: bool = False,
    baseline_s: float | None = None,
) -> Iterator[Row]:
    """`only` names sets, or problems as `SET/NAME`. `baseline_s` replaces each one's limit."""
    judge = data.parent / "tools/judge.py"
    for case in _cases(data, judge, only):
        outcome = _plan(case, judge)
        row = Row(case.name, case.target, _result(case, outcome), case.is_met(outcome))
        if baseline:
            row = row._replace(baseline=_baseline(case, judge, baseline_s or case.time_limit_s))
        yield row


def table(rows: Iterable[Row]) -> Iterator[str]:
    yield "| problem | target | result | met | plain CP-SAT |"
    yield "|---|---|---|---|---|"
    for row in rows:
        met = "yes" if row.met else "**no**"
        yield f"| {row.problem} | {row.target} | {row.result} | {met} | {row.baseline} |"


def _cases(data: Path, judge: Path, only: Sequence[str]) -> list[Case]:
    sets = {"xla-sharding": CONTEST, "remat": MOCCASIN, "offsets": MINIMALLOC_S}
    known = [f"{folder}/{name}" for folder, names in sets.items() for name in names]
    for unknown in set(only).difference(sets, known):
        sys.exit(f"There is no problem {unknown!r}. Choose from {', '.join([*sets, *known])}.")
    if not judge.is_file():
        sys.exit(f"There is no judge at {judge}. Name the problems' folder with --data.")

    def chosen(folder: str) -> list[str]:
        return [n for n in sets[folder] if not only or {folder, f"{folder}/{n}"} & {*only}]

    cases = [
        _sharding(name, data / f"xla-sharding/{name}.json.gz", CONTEST[name])
        for name in chosen("xla-sharding")
    ]
    for name in chosen("remat"):
        path = data / f"remat/{name}.json"
        peak = _ask(judge, "peak", path)["peak"]
        for percent, record in MOCCASIN[name].items():
            cases.append(_remat(f"`{name}` at {percent}%", path, peak * percent // 100, record))
    return cases + [
        _offsets(name, data / f"offsets/{name}.{CAPACITY}.csv", MINIMALLOC_S[name])
        for name in chosen("offsets")
    ]


def _sharding(name: str, path: Path, record: Contest) -> Case:
    def is_met(outcome: Outcome) -> bool:
        is_close = _is_within(outcome, record.time_limit_s, CONTEST_MARGIN * record.best_cost)
        return is_close and (outcome.summary.status == "optimal" or not record.is_provable)

    def describe(score: Score) -> str:
        return f"{score.cost:,} ({score.cost / record.best_cost:.4f} of the contest's best)"

    target = f"within 1% of {record.best_cost:,} in {record.time_limit_s} s"
    target += ", proved optimal" if record.is_provable else ""
    name = f"XLA sharding {name}"
    return Case(name, "xla", path, None, record.time_limit_s, target, is_met, describe)


def _remat(name: str, path: Path, budget: int, record: Moccasin) -> Case:
    """A search gets no more time than Moccasin took, so whatever it finds is found sooner."""
    limit_s = min(TIME_LIMIT_S, record.seconds or TIME_LIMIT_S)

    def is_met(outcome: Outcome) -> bool:
        if record.is_impossible:
            is_refused = outcome.summary.status == "infeasible" and outcome.seconds <= limit_s
            return is_refused and bool(outcome.summary.min_memory_proved)
        if not _is_within(outcome, limit_s):
            return False
        return record.extra_percent is None or outcome.score.extra_percent <= record.extra_percent

    def describe(score: Score) -> str:
        return f"+{score.extra_percent:.3f}%"

    if record.is_impossible:
        target = "refused, with its minimum"
    elif record.extra_percent is None:
        target = f"a plan in {TIME_LIMIT_S} s; Moccasin found none"
    else:
        target = f"Moccasin: +{record.extra_percent:.3f}% in {record.seconds} s"
    return Case(f"Recomputation, {name}", "remat", path, budget, limit_s, target, is_met, describe)


def _offsets(name: str, path: Path, minimalloc_s: float) -> Case:
    def describe(score: Score) -> str:
        return f"{score.cost:,}"

    target = f"{CAPACITY:,} in {TIME_LIMIT_S} s; MiniMalloc: {minimalloc_s} s"
    is_met = partial(_is_within, seconds=TIME_LIMIT_S)
    return Case(
        f"Offsets {name}", "offsets", path, CAPACITY, TIME_LIMIT_S, target, is_met, describe
    )


def _is_within(outcome: Outcome, seconds: float, cost: float = float("inf")) -> bool:
    return outcome.score is not None and outcome.score.cost <= cost and outcome.seconds <= seconds


def _plan(case: Case, judge: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        flags = ["--time-limit", str(case.time_limit_s), "--answer", answer, "--json"]
        flags += [] if case.budget is None else ["--memory", str(case.budget)]
        command = [sys.executable, "-m", "meshplan.cli", "plan", case.path, *flags]
        start = time.perf_counter()
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if not run.stdout:
            sys.exit(f"{case.name} failed.\n{run.stderr}")
        summary = ProblemSummary.model_validate_json(run.stdout)
        return Outcome(summary, _score(case, judge, answer), seconds)


def _result(case: Case, outcome: Outcome) -> str:
    summary, took = outcome.summary, f"{outcome.seconds:.1f} s"
    if outcome.score is None:
        if summary.status != "infeasible":
            return f"no answer in {took}"
        least = summary.min_memory_bytes
        return f"refused in {took}" + ("" if least is None else f"; fits in {least:,}")
    figure = case.describe(outcome.score)
    if case.kind == "offsets":
        return f"{figure} in {took}"
    if summary.status == "optimal":
        return f"{figure}, proved optimal in {took}"
    return f"{figure} after {summary.found_after_s:.1f} s; gap {summary.gap:.2%} at {took}"


def _baseline(case: Case, judge: Path, seconds: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        module = "benchmarks.baselines." + (
            "plain_choose" if case.kind == "xla" else "plain_public"
        )
        command = [sys.executable, "-m", module, case.path.absolute(), str(seconds), answer]
        command += [] if case.budget is None else [str(case.budget)]
        start = time.time()
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                if process.wait(seconds + BASELINE_GRACE_S):
                    return f"failed with status {process.returncode}"
            except subprocess.TimeoutExpired:
                process.kill()
        if (score := _score(case, judge, answer)) is None:
            return f"no answer in {min(time.time() - start, seconds):.0f} s"
        return f"{case.describe(score)} after {answer.stat().st_mtime - start:.1f} s"


def _score(case: Case, judge: Path, answer: Path) -> Score | None:
    if not answer.exists():
        return None
    budget = [] if case.budget is None else [case.budget]
    verdict = _ask(judge, case.kind, case.path, answer, *budget)
    return Score(verdict.get("cost", verdict.get("height")), verdict.get("extra_percent"))


def _ask(judge: Path, *arguments: object) -> dict:
    command = [sys.executable, judge, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(f"The judge rejects {arguments[1]} or its answer: {run.stdout}{run.stderr}")
    return json.loads(run.stdout)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", metavar="SET[/NAME]", help="default: all")
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, help="default: ../shared/data")
    parser.add_argument("--baseline", action="store_true", help="also run plain CP-SAT")
    parser.add_argument("--baseline-seconds", type=float, help="default: each problem's limit")
    asked = parser.parse_args(arguments)
    baseline = asked.baseline or asked.baseline_seconds is not None
    found = rows(asked.data, asked.only, baseline=baseline, baseline_s=asked.baseline_seconds)
    for line in table(found):
        print(line, flush=True)


if __name__ == "__main__":
    main()
