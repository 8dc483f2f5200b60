"""Step times predicted from a profile of this machine, against the same plans really run.

    python -m benchmarks.this_machine [--threads 1] [--rounds 5]

A step is forward, backward and AdamW, in float32 on the CPU. Each plan is priced twice: from the
profile alone, and with the ops that capture timed. Nothing is fitted to the steps.
"""

import argparse
import statistics
from collections.abc import Iterator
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


class Row(NamedTuple):
    name: str
    measured_s: float
    profiled_s: float
    timed_s: float


def training_step(model: nn.Module, tokens: Tensor, optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def rows_of(
    name: str, batch: tuple[int, int], devices: meshplan.Devices, rounds: int
) -> Iterator[Row]:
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
    steps = [training_step(meshplan.apply(model, p), tokens, optimizer) for p in plans.values()]
    median_times_s(steps, 1)
    for (recipe, plan), time_s in zip(plans.items(), median_times_s(steps, rounds), strict=True):
        label = f"{name}, {batch[0]} x {batch[1]}, {recipe}"
        yield Row(label, time_s, replay(graph, plan).step_time_s, priced_s(timed, plan))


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


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Hold a profile's predictions against real steps.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    devices, rows = profile("cpu").devices, []
    print(devices.to_bytes().decode())
    print("\n| plan | measured ms | from the profile | with timed ops |\n|---|---|---|---|")
    for name in MODELS:
        for batch in BATCHES:
            for row in rows_of(name, batch, devices, options.rounds):
                rows.append(row)
                times = " | ".join(f"{time_s * 1e3:.0f}" for time_s in row[1:])
                print(f"| {row.name} | {times} |", flush=True)
    measured_s = [row.measured_s for row in rows]
    print(f"\nFrom the profile: {verdict(measured_s, [row.profiled_s for row in rows])}")
    print(f"With timed ops: {verdict(measured_s, [row.timed_s for row in rows])}")


if __name__ == "__main__":
    main()
