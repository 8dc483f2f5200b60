"""One joint solve beside the methods of compiler passes, all under one cost model.

    python -m benchmarks.passes [--models gpt2 llama] [--devices h100:8] [--time-limit 10]

Every time and size is predicted, so no GPU is needed. Each model is captured with `bf16-mixed` and
AdamW. Its budgets lie between the least memory that we find without `deep` and the peak of our
fastest plan. All are thus tight and within our reach, which raises the baselines' failures.

A baseline starts from data parallelism with no recompute and no reuse, and runs the passes of
`baselines/sequential.py` in the order that its name gives. Both sides get the buckets that the
budget allows, and the budget binds live bytes. The baselines have no time limit, and may borrow
layouts that our other solves found; both favour them. Each of our solves starts from nothing.

A gain is 1 - our time / the baseline's, where both fit. A loss is a baseline that is faster by
more than 0.01%. The time limit is wall-clock time, so a lost case is tried again with `--retry`.

Each solve has one core. Plain CP-SAT gets the same core and time for each case.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import permutations, product, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from benchmarks.baselines.plain_joint import plain_step_time_s
from benchmarks.baselines.sequential import Labels, Passes, State, greedy_reuse_bytes
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort
from meshplan.solver.heuristics.recipes import priced_recipes
from meshplan.solver.search.context import StageReport
from meshplan.solver.search.stages import STAGE_NAMES
from meshplan.solver.space.space import Space


class Model(NamedTuple):
    config: dict[str, Any]
    batch_per_device: int
    seq: int | None = None


LLAMA = json.loads((Path(__file__).parents[1] / "examples/models/llama-3-8b.json").read_text())
MODELS = {
    "gpt2": Model({"model_type": "gpt2", "n_layer": 4, "n_embd": 1024, "n_head": 16}, 2, 1024),
    "llama": Model(LLAMA | {"num_hidden_layers": 4, "vocab_size": 32000}, 1, 4096),
    "vit": Model({"model_type": "vit", "num_hidden_layers": 4}, 32),
    "resnet": Model({"model_type": "resnet", "depths": [1, 1, 1, 1]}, 32),
}
DEVICES = ("h100:2", "h100:8", "h100:2x4")
# From the least memory (0) to the peak of the fastest plan (1).
BUDGET_SHARES = (1.0, 0.75, 0.5, 0.25, 0.05)
TARGET_GAP = 0.03
UNLIMITED_BYTES = 2**50
RECIPE_S = 5.0
BEST = "the best of all these, case by case"
CASE_HEADER = (
    "| case | budget, GiB | ours, ms | best baseline, ms | plain CP-SAT, ms | our gap |\n"
    "|---|---|---|---|---|---|"
)


class Case(NamedTuple):
    """A time is infinite where the method found nothing that fits."""

    name: str
    graph: Graph
    request: Request
    plan: Plan | None
    baselines_s: dict[str, float]
    stages: list[StageReport]
    plain_s: float = math.inf

    @property
    def time_s(self) -> float:
        return (self.plan and self.plan.summary.step_time_s) or math.inf

    def is_lost_to(self, baseline: str) -> bool:
        """By more than the gap at which a solve stops."""
        return self.baselines_s[baseline] < self.time_s * (1 - OPTIMAL_GAP)


def capture(model: Model, devices: int) -> Graph:
    from meshplan.adapters.pytorch.api import capture_source

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(model.config))
        return capture_source(f"hf:{path}", batch=model.batch_per_device * devices, seq=model.seq)


def cases_of(name: str, graph: Graph, unlimited: Request) -> Iterator[Case]:
    fastest = solve(graph, unlimited).plan
    lean = unlimited.options.model_copy(update={"objective": "memory", "deep": False})
    leanest = solve(graph, unlimited.model_copy(update={"options": lean})).plan
    assert fastest and leanest
    low, high = sorted(max(plan.memory_bytes) for plan in (leanest, fastest))
    requests = [
        unlimited.model_copy(update={"memory_budget_bytes": low + int(share * (high - low))})
        for share in BUDGET_SHARES
    ]
    reports: list[list[StageReport]] = [[] for _ in requests]
    plans = [
        solve(graph, request, on_stage=stages.append).plan
        for request, stages in zip(requests, reports, strict=True)
    ]
    recipes = recipe_labels(graph, unlimited)
    # The sharding pass may take any layouts that we found, so a weak search cannot flatter us.
    found = [plan.choices.labels for plan in (fastest, leanest, *plans) if has_usual_order(plan)]
    passes = Passes(graph, unlimited, [*recipes.values(), *found])
    data_parallel, blind = State(recipes["ddp/none"]), State(fastest.choices.labels)
    for share, request, plan, stages in zip(BUDGET_SHARES, requests, plans, reports, strict=True):
        times_s = baseline_times_s(passes, data_parallel, blind, request.memory_budget_bytes)
        yield Case(f"{name} at {share:.0%}", graph, request, plan, times_s, stages)


def has_usual_order(plan: Plan | None) -> TypeGuard[Plan]:
    """Labels hold for one order of the ops only."""
    return plan is not None and "in the graph's order" in plan.summary.search_space


def recipe_labels(graph: Graph, request: Request) -> dict[str, Labels]:
    def effort() -> Effort:
        return Effort(Clock.start(RECIPE_S), 2, OPTIMAL_GAP / 4)

    recipes = priced_recipes(Space(graph, request), Clock.start(), effort)
    return {recipe.baseline.name: recipe.schedule.decisions.labels for recipe in recipes}


def baseline_times_s(
    passes: Passes, data_parallel: State, blind: State, budget_bytes: int
) -> dict[str, float]:
    def after(state: State, *order: Callable[[State, int], State]) -> float:
        for decide in order:
            state = decide(state, budget_bytes)
        return passes.time_s(state, budget_bytes)

    times_s = {
        "greedy reuse alone": after(data_parallel, passes.reuse),
        "threshold search, reuse": after(data_parallel, passes.split, passes.reuse),
        "memory-blind sharding, reuse": after(blind, passes.reuse),
        "memory-blind sharding, split, reuse": after(blind, passes.split, passes.reuse),
    }
    for order in permutations((passes.shard, passes.split, passes.reuse)):
        times_s[", ".join(decide.__name__ for decide in order)] = after(data_parallel, *order)
    return times_s | {BEST: min(times_s.values())}


def summary_rows(cases: list[Case]) -> Iterator[str]:
    ours = [case for case in cases if case.plan]
    yield f"| baseline | fails in our {len(ours)} fits | median gain | largest gain | we lose |"
    yield "|---|---|---|---|---|"
    for name in cases[0].baselines_s:
        gains = [1 - c.time_s / c.baselines_s[name] for c in ours if c.baselines_s[name] < math.inf]
        shown = f"{statistics.median(gains):.1%} | {max(gains):.1%}" if gains else "- | -"
        losses = sum(case.is_lost_to(name) for case in cases)
        yield f"| {name} | {len(ours) - len(gains)} | {shown} | {losses} |"


def case_row(case: Case) -> str:
    times = (case.time_s, case.baselines_s[BEST], case.plain_s)
    shown = " | ".join(f"{time_s * 1e3:.2f}" if time_s < math.inf else "-" for time_s in times)
    gap = f"{case.plan.summary.gap:.1%}" if case.plan else "-"
    budget_gib = case.request.memory_budget_bytes / 2**30
    return f"| {case.name} | {budget_gib:.2f} | {shown} | {gap} |"


def stage_rows(cases: list[Case]) -> Iterator[str]:
    """Each stage's share of the gain over the first plan that fits, and of the bound's rise."""
    spent, gain, rise = Counter[str](), Counter[str](), Counter[str]()
    for case in (case for case in cases if case.plan):
        for stage, _, seconds, _, before, after in case.stages:
            spent[stage] += seconds
            if before.step_time_s < math.inf:
                gain[stage] += (before.step_time_s - after.step_time_s) / case.time_s
            if before.bound_s:
                rise[stage] += (after.bound_s - before.bound_s) / case.time_s
    yield "| stage | of the time | of the gain | of the bound |\n|---|---|---|---|"
    for stage in (stage for stage in STAGE_NAMES if spent[stage]):
        shares = (f"{part[stage] / (part.total() or 1):.1%}" for part in (spent, gain, rise))
        yield f"| `{stage}` | {' | '.join(shares)} |"


def gap_lines(cases: list[Case]) -> Iterator[str]:
    gaps = [case.plan.summary.gap if case.plan else 1.0 for case in cases]
    yield (
        f"Our gap is {statistics.median(gaps):.2%} at the median and {max(gaps):.1%} at most; "
        f"{sum(gap <= OPTIMAL_GAP for gap in gaps)} are optimal, and "
        f"{sum(gap > TARGET_GAP for gap in gaps)} are above the target of {TARGET_GAP:.0%}."
    )
    ratios = [case.plain_s / case.time_s for case in cases if case.plain_s < math.inf]
    if ratios:
        yield f"Plain CP-SAT finds a plan in {len(ratios)} of {len(cases)} cases."
        yield (
            f"Those take {statistics.median(ratios):.3f} times our plan's time at the median, "
            f"{min(ratios):.3f} at least and {max(ratios):.3f} at most."
        )


def report(cases: list[Case]) -> None:
    print("", *summary_rows(cases), "", *stage_rows(cases), "", *gap_lines(cases), sep="\n")
    plans = [case.plan for case in cases if case.plan]
    ratios = [greedy_reuse_bytes(p) / p.arena.size_bytes for p in plans if p.arena]
    print(
        f"\nGreedy reuse across ops takes {statistics.median(ratios):.2f} times our arena at the "
        f"median; {min(ratios):.2f} at least and {max(ratios):.2f} at most."
    )


def cases_on(model: str, devices: str, time_limit_s: float, runs_plain: bool) -> list[Case]:
    graph = capture(MODELS[model], preset_devices(devices).count)
    unlimited = resolve_request(graph.hash, devices, UNLIMITED_BYTES, time_limit_s)
    cases = list(cases_of(f"{model} on {devices}", graph, unlimited))
    if not runs_plain:
        return cases
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := Path(folder, "graph.json"))
        return [
            case._replace(
                plain_s=plain_step_time_s(
                    path, devices, time_limit_s, f"{case.request.memory_budget_bytes}B"
                )
            )
            for case in cases
        ]


def retried(case: Case, time_limit_s: float) -> Case:
    """Tells a search that ran out of time from one that cannot find the plan."""
    request = case.request.model_copy(update={"time_limit_s": time_limit_s})
    return case._replace(plan=solve(case.graph, request).plan)


def one_process_per_core() -> Executor:
    context = multiprocessing.get_context("spawn")
    cores, free = os.sched_getaffinity(0), context.Queue()
    for core in cores:
        free.put(core)
    return ProcessPoolExecutor(len(cores), context, _take_core, (free,))


def _take_core(free: "multiprocessing.Queue[int]") -> None:
    os.sched_setaffinity(0, {free.get()})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare with the methods of compiler passes.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--devices", nargs="+", default=DEVICES)
    parser.add_argument("--time-limit", type=float, default=10, help="Seconds per solve.")
    parser.add_argument("--retry", type=float, default=60, help="Seconds to retry a lost case.")
    parser.add_argument("--losses", type=Path, help="A folder for the cases that we lose.")
    parser.add_argument("--no-plain", action="store_true", help="Skip plain CP-SAT.")
    options = parser.parse_args(arguments)
    print(CASE_HEADER)
    cases: list[Case] = []
    with one_process_per_core() as pool:
        models, meshes = zip(*product(options.models, options.devices), strict=True)
        settings = repeat(options.time_limit), repeat(not options.no_plain)
        for found in pool.map(cases_on, models, meshes, *settings):
            cases += found
            print(*map(case_row, found), sep="\n", flush=True)
        report(cases)
        lost = [case for case in cases if case.is_lost_to(BEST)]
        for case in lost if options.losses else ():
            stem = options.losses / re.sub(r"\W+", "-", case.name).strip("-")
            options.losses.mkdir(parents=True, exist_ok=True)
            case.graph.save(f"{stem}.graph.json.gz")
            case.request.save(f"{stem}.request.json")
        if lost and options.retry:
            print(f"\nThe lost cases, with {options.retry:g} s:\n\n{CASE_HEADER}")
            for case in pool.map(retried, lost, repeat(options.retry)):
                print(case_row(case), flush=True)


if __name__ == "__main__":
    main()
