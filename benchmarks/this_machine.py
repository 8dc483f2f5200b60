"""Step times predicted from a profile of this machine, against the same plans really run.

    python -m benchmarks.this_machine [--threads 1] [--profiles 5] [--rounds 2] [--chart FILE.svg]

A step is forward, backward and AdamW, in float32 on the CPU. Each plan is priced twice: from the
profile alone, and with the ops that capture timed. A shared machine has slow spells, so profiles
and rounds of all the plans take turns, and both times of a plan are medians.

No constant is fitted to these steps, but the profile's probes were designed with these models in
view. Ops are timed only once, so their prices feel any drift in the machine's speed. The rank
correlation is over all models and sizes; one model's plans often differ by less than the noise.
On a CPU the cost model prices `tanh` and its like by their bytes, and leaves out page faults.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import meshplan
from benchmarks.peers import CONFIGS, LanguageModelLoss, Step, times_in_turns_s
from meshplan.runtime.profile.machine import profile
from meshplan.schemas.request import CHECKPOINT_RECIPES, Options
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.verifier.replay import replay
from meshplan.solver import solve

STILL = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
MODELS = {
    "gpt2": CONFIGS["gpt2"] | STILL | {"n_layer": 4},
    "gpt2, dropout": CONFIGS["gpt2"] | {"n_layer": 2},
    "llama": CONFIGS["llama"] | {"num_hidden_layers": 4},
}
BATCHES = ((2, 128), (3, 256))


class Case(NamedTuple):
    name: str
    step: Step
    plan: meshplan.Plan
    graph: meshplan.Graph
    timed_graph: meshplan.Graph


def training_step(model: nn.Module, tokens: Tensor, optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def cases_of(name: str, batch: tuple[int, int]) -> Iterator[Case]:
    torch.manual_seed(0)
    model = LanguageModelLoss(MODELS[name]).train()
    tokens = torch.randint(MODELS[name]["vocab_size"], batch)
    graph, timed = (meshplan.capture(model, tokens, time_ops=times) for times in (False, True))
    plans: dict[str, meshplan.Plan] = {}
    for recipe in CHECKPOINT_RECIPES:
        request = resolve_request(graph.hash, "cpu", None, 60, Options(recipe=f"ddp/{recipe}"))
        plan = solve(graph, request).plan
        assert plan is not None
        if all(plan.phases != other.phases for other in plans.values()):
            plans[recipe] = plan
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for recipe, plan in plans.items():
        step = training_step(meshplan.apply(model, plan), tokens, optimizer)
        step()
        label = f"{name}, {batch[0]} x {batch[1]}, {recipe}"
        yield Case(label, step, plan, graph, timed)


def priced_s(graph: meshplan.Graph, plan: meshplan.Plan, devices: meshplan.Devices) -> float:
    """The plan's time with a graph and devices that differ from its own in prices only."""
    request = plan.request.model_copy(update={"graph_hash": graph.hash, "devices": devices})
    summary = plan.summary.model_copy(update={"graph_hash": graph.hash, "request": request})
    return replay(graph, plan.model_copy(update={"summary": summary})).step_time_s


def verdict(measured_s: list[float], predicted_s: list[float]) -> str:
    errors = [abs(ours / real - 1) for ours, real in zip(predicted_s, measured_s, strict=True)]
    correlation = np.corrcoef(np.argsort(np.argsort([measured_s, predicted_s])))[0, 1]
    return (
        f"{len(errors)} plans, median error {statistics.median(errors):.1%}, "
        f"worst {max(errors):.1%}, rank correlation {correlation:.3f}"
    )


def draw(measured_s: list[float], series: dict[str, list[float]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    ends = np.array([0, 1.1e3 * np.max([measured_s, *series.values()])])
    for axes, (title, predicted_s) in zip(figure.subplots(1, 2), series.items(), strict=True):
        axes.fill_between(ends, 0.85 * ends, 1.15 * ends, color="0.92", label="within 15%")
        axes.plot(ends, ends, color="0.5", linewidth=0.8)
        axes.plot(*np.array([measured_s, predicted_s]) * 1e3, "o", ms=4, label="a plan")
        axes.set(xlim=ends, ylim=ends, xlabel="measured ms", ylabel="predicted ms", title=title)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    with rc_context({"svg.hashsalt": "meshplan"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Hold a profile's predictions against real steps.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--profiles", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2, help="Steps of each plan per profile.")
    parser.add_argument("--chart", type=Path, help="where to draw predicted against measured")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    cases = [case for name in MODELS for batch in BATCHES for case in cases_of(name, batch)]
    profiles, times_s = [], []
    for _ in range(options.profiles):
        profiles.append(profile("cpu").devices)
        print(profiles[-1].to_bytes().decode(), flush=True)
        times_s.append(times_in_turns_s([case.step for case in cases], options.rounds))
    measured_s = np.median(times_s, axis=(0, 2)).tolist()

    def median_s(graph: meshplan.Graph, plan: meshplan.Plan) -> float:
        return statistics.median(priced_s(graph, plan, devices) for devices in profiles)

    series = {
        "From the profile": [median_s(case.graph, case.plan) for case in cases],
        "With timed ops": [median_s(case.timed_graph, case.plan) for case in cases],
    }
    print("\n| plan | measured ms | from the profile | with timed ops |\n|---|---|---|---|")
    for case, *own_s in zip(cases, measured_s, *series.values(), strict=True):
        print(f"| {case.name} | {' | '.join(f'{time_s * 1e3:.0f}' for time_s in own_s)} |")
    print()
    for title, predicted_s in series.items():
        print(f"{title}: {verdict(measured_s, predicted_s)}")
    for number, devices in enumerate(profiles, 1):
        alone_s = [priced_s(case.graph, case.plan, devices) for case in cases]
        print(f"Profile {number} alone: {verdict(measured_s, alone_s)}")
    if options.chart:
        draw(measured_s, series, options.chart)


if __name__ == "__main__":
    main()
