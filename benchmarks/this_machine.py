"""Step times predicted from a profile of this machine, against the same plans really run.

    python -m benchmarks.this_machine [--threads 1] [--rounds 9] [--chart FILE.svg]

A step is forward, backward and AdamW, in float32 on the CPU. Each plan is priced twice: from the
profile alone, and with the ops that capture timed. All plans take turns, so that a slow spell of
the machine slows them alike.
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
from benchmarks.peers import CONFIGS, LanguageModelLoss, Step, median_times_s
from meshplan.runtime.profile.machine import profile
from meshplan.schemas.request import CHECKPOINT_RECIPES, Options
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.verifier import replay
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
    profiled_s: float
    timed_s: float


def training_step(model: nn.Module, tokens: Tensor, optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def cases_of(name: str, batch: tuple[int, int], devices: meshplan.Devices) -> Iterator[Case]:
    torch.manual_seed(0)
    model = LanguageModelLoss(MODELS[name]).train()
    tokens = torch.randint(MODELS[name]["vocab_size"], batch)
    graph, timed = (meshplan.capture(model, tokens, time_ops=times) for times in (False, True))
    plans: dict[str, meshplan.Plan] = {}
    for recipe in CHECKPOINT_RECIPES:
        request = resolve_request(graph.hash, devices, None, 60, Options(recipe=f"ddp/{recipe}"))
        plan = solve(graph, request).plan
        assert plan is not None
        if all(plan.phases != other.phases for other in plans.values()):
            plans[recipe] = plan
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for recipe, plan in plans.items():
        step = training_step(meshplan.apply(model, plan), tokens, optimizer)
        step()
        label = f"{name}, {batch[0]} x {batch[1]}, {recipe}"
        yield Case(label, step, replay(graph, plan).step_time_s, priced_s(timed, plan))


def priced_s(graph: meshplan.Graph, plan: meshplan.Plan) -> float:
    """The plan's time on a graph that differs from its own in prices only."""
    request = plan.request.model_copy(update={"graph_hash": graph.hash})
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
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="where to draw predicted against measured")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    devices = profile("cpu").devices
    print(devices.to_bytes().decode(), flush=True)
    cases = [c for name in MODELS for batch in BATCHES for c in cases_of(name, batch, devices)]
    measured_s = median_times_s([case.step for case in cases], options.rounds)
    print("\n| plan | measured ms | from the profile | with timed ops |\n|---|---|---|---|")
    for case, time_s in zip(cases, measured_s, strict=True):
        times = " | ".join(f"{s * 1e3:.0f}" for s in (time_s, case.profiled_s, case.timed_s))
        print(f"| {case.name} | {times} |")
    series = {
        "From the profile": [case.profiled_s for case in cases],
        "With timed ops": [case.timed_s for case in cases],
    }
    for title, predicted_s in series.items():
        print(f"\n{title}: {verdict(measured_s, predicted_s)}")
    if options.chart:
        draw(measured_s, series, options.chart)


if __name__ == "__main__":
    main()
