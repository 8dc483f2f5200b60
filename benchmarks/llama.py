"""Large language models through the real command, against the targets for gap, time and memory.

    python -m benchmarks.llama [8b 8b-warm 8b-hosts 70b qwen mixtral 405b 320-layers] [--baseline]

Seconds run from the start of the command to its end, with the graph already captured. Memory is
that of the command and its solver together. Step times are predicted. A case's target is also its
time limit, but the deep model has the default one, and so shows how long its proof takes. A warm
case asks a worker's solver that has just planned the graph for another budget.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.baselines.plain_joint import plain_step_time_s
from benchmarks.public import DEFAULT_DATA, Row, table
from meshplan.schemas.graph import Graph
from meshplan.schemas.summary import Summary
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.collector import patient_collector
from meshplan.solver.process.supervisor import SolverProcess

COMMAND = [sys.executable, "-m", "meshplan.cli"]
GIB = 2**30
MOST_GROWTH = 4


class Step(NamedTuple):
    title: str
    config: str
    batch: int
    seq: int
    layers: int | None = None


class Case(NamedTuple):
    """`grows_from` is a case of whose time this one may take `MOST_GROWTH` times."""

    name: str
    step: Step
    devices: str
    budget_gib: int | None
    gap: float
    seconds: float
    most_gib: int | None = None
    grows_from: "Case | None" = None
    is_warm: bool = False

    @property
    def title(self) -> str:
        budget = f", {self.budget_gib} GiB" if self.budget_gib else ""
        where = f"`{self.devices}`{budget}" + ", warm" * self.is_warm
        return f"{self.step.title}, {self.step.batch} x {self.step.seq}, {where}"


class Run(NamedTuple):
    summary: Summary
    seconds: float
    used_gib: float


EIGHT = Step("Llama-3-8B", "llama-3-8b", 8, 8192)
DEEP = EIGHT._replace(title="Llama-3-8B with 320 layers", layers=320)
FIRST = {gib: Case("8b", EIGHT, "h100:8", gib, 0.005, 2.5) for gib in (32, 40, 50, 60, 70)}
CASES = [
    *FIRST.values(),
    *(case._replace(name="8b-warm", seconds=1, is_warm=True) for case in FIRST.values()),
    Case("8b-hosts", EIGHT._replace(batch=64, seq=4096), "h100:8x8", 20, 0.01, 8),
    Case("70b", Step("Llama-3-70B", "llama-3-70b", 256, 8192), "h100:32x8", None, 0.01, 15),
    Case("qwen", Step("Qwen3-30B-A3B", "qwen3-30b-a3b", 16, 4096), "h100:2x8", None, 0.01, 10),
    Case("mixtral", Step("Mixtral", "mixtral-8x7b", 64, 4096), "h100:8x8", None, 0.02, 60),
    Case(
        "405b", Step("Llama-3-405B", "llama-3-405b", 1024, 8192), "h100:128x8", None, 0.03, 120, 4
    ),
    Case("320-layers", DEEP, "h100:8", 400, 0.005, 60, grows_from=FIRST[40]),
]
NAMES = list(dict.fromkeys(case.name for case in CASES))


def rows(
    data: Path = DEFAULT_DATA,
    only: Sequence[str] = (),
    *,
    graphs: Path | None = None,
    baseline: bool = False,
    baseline_s: float | None = None,
) -> Iterator[Row]:
    """`graphs` is a folder that keeps the captures. `baseline_s` caps the baseline's limit."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, runs = graphs or Path(scratch), {}

        def run(case: Case) -> Run:
            if case not in runs:
                graph = _captured(case.step, data, folder)
                runs[case] = (
                    _ask_warm(case, graph) if case.is_warm else _plan(case, graph, Path(scratch))
                )
            return runs[case]

        for case in (case for case in CASES if not only or case.name in only):
            smaller = case.grows_from and run(case.grows_from)
            row = _row(case, run(case), smaller)
            if baseline and not case.is_warm:
                seconds = min(case.seconds, baseline_s or case.seconds)
                graph = _captured(case.step, data, folder)
                row = row._replace(baseline=_baseline(case, graph, seconds))
            yield row


def _captured(step: Step, data: Path, folder: Path) -> Path:
    graph = folder / f"{step.config}-{step.layers or 'all'}-{step.batch}x{step.seq}.json"
    if not graph.exists():
        content = json.loads((data / f"models/{step.config}.json").read_text())
        config = graph.with_suffix(".config.json")
        config.write_text(
            json.dumps(content | ({"num_hidden_layers": step.layers} if step.layers else {}))
        )
        flags = ["--batch", str(step.batch), "--seq", str(step.seq), "-o", graph]
        subprocess.run(
            [*COMMAND, "capture", f"hf:{config}", *flags], check=True, capture_output=True
        )
    return graph


def _plan(case: Case, graph: Path, scratch: Path) -> Run:
    flags = ["--devices", case.devices, "--time-limit", str(case.seconds), "--json"]
    flags += ["--memory", f"{case.budget_gib}GiB"] if case.budget_gib else []
    command = [*COMMAND, "plan", graph, *flags, "-o", scratch / "plan.json"]
    start, used_bytes = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                printed, _ = process.communicate(timeout=0.1)
                break
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children()]
                used_bytes = max(used_bytes, sum(each.memory_info().rss for each in family))
    return Run(Summary.from_bytes(printed), time.perf_counter() - start, used_bytes / GIB)


def _ask_warm(case: Case, path: Path) -> Run:
    graph_json = path.read_bytes()
    graph_hash = Graph.from_bytes(graph_json).hash
    asked = resolve_request(graph_hash, case.devices, f"{case.budget_gib}GiB", case.seconds)
    with SolverProcess() as solver, patient_collector():
        solver.solve(graph_json, resolve_request(graph_hash, case.devices, "45GiB", 4))
        time.sleep(1)  # It tidies up after its answer.
        start = time.perf_counter()
        summary = solver.solve(graph_json, asked).summary
        seconds = time.perf_counter() - start
        used_bytes = sum(each.memory_info().rss for each in psutil.Process().children())
    return Run(summary, seconds, used_bytes / GIB)


def _row(case: Case, run: Run, smaller: Run | None) -> Row:
    summary, seconds, most_gib = run.summary, case.seconds, case.most_gib
    target = f"gap {case.gap:.1%} in {seconds} s" + (f" and {most_gib} GiB" if most_gib else "")
    if summary.gap is None:
        return Row(case.title, target, f"{summary.status} after {run.seconds:.1f} s", False)
    result = f"gap {summary.gap:.2%} in {run.seconds:.1f} s and {run.used_gib:.1f} GiB"
    if smaller:
        seconds = MOST_GROWTH * smaller.seconds
        target = f"gap {case.gap:.1%} in {MOST_GROWTH} times the time of 32 layers"
        result += f" ({run.seconds / smaller.seconds:.1f} times)"
    result += f"; step {summary.step_time_s * 1e3:,.0f} ms"
    if fitting := [recipe for recipe in summary.baselines if recipe.fits]:
        recipe = min(fitting, key=lambda recipe: recipe.step_time_s)
        result += f"; `{recipe.name}` {recipe.step_time_s / summary.step_time_s - 1:+.1%}"
    result += f"; arena {summary.arena_peak_bytes / summary.peak_bytes - 1:+.2%}"
    is_within = run.seconds <= seconds and run.used_gib <= (most_gib or run.used_gib)
    return Row(case.title, target, result, is_within and summary.gap <= case.gap)


def _baseline(case: Case, graph: Path, seconds: float) -> str:
    memory = f"{case.budget_gib}GiB" if case.budget_gib else None
    time_s = plain_step_time_s(graph, case.devices, seconds, memory)
    return f"step {time_s * 1e3:,.0f} ms" if time_s < math.inf else f"no answer in {seconds:g} s"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, help="default: ../shared/data")
    parser.add_argument("--graphs", type=Path, help="a folder that keeps the captured graphs")
    parser.add_argument("--baseline", action="store_true", help="also run plain CP-SAT")
    asked = parser.parse_args(arguments)
    for name in set(asked.only).difference(NAMES):
        parser.error(f"there is no case {name!r}; choose from {', '.join(NAMES)}")
    for line in table(rows(asked.data, asked.only, graphs=asked.graphs, baseline=asked.baseline)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
