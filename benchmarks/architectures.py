"""Trains tiny transformers architectures for three steps, eagerly and under a plan that recomputes.

    python -m benchmarks.architectures [NAME...] [--seed 0] [--details FOLDER] [--eager-only]

A seeded shuffle of the auto-model mappings fills a quota for each modality. An architecture is
skipped only if its tiny form cannot be built or trained without meshplan. The verdicts are:

    same      losses, gradients, state and later random draws are eager's, within the budget
    WRONG     one of them differs by more than 1e-4 of its norm
    OVER      a step's measured peak passes the budget
    refused   an error, a crash or a hang
    unforced  as `same`, but no budget made the plan recompute, so it does not count as having run

Fails if any is WRONG or OVER, or if fewer than nine in ten are the same.
"""

import argparse
import copy
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import meshplan
from benchmarks.support.tiny_models import Architecture, Batch, Task, candidate_batches, tiny_model
from meshplan.runtime.measure import peak_bytes

QUOTAS = {"audio": 14, "vision": 26, "text": 64}
LEAST_ARCHITECTURES, LEAST_SHARE_RUN = 100, 0.9
ROWS = (6, 24, 96)
LEAST_PEAK_PER_WEIGHT = 8
"""The batch grows until eager's peak is so many times the parameters' size."""
BUDGET_SHARE, BUDGET_MARGIN, BUDGET_ATTEMPTS = 0.7, 1.02, 4
LEARNING_RATE = 1e-2
TOLERANCE = 1e-4
NOISE_FLOOR = 1e-3
"""No norm counts as less than this share of the largest in its group, as some gradients are zero
but for rounding, such as that of the keys' bias."""

Verdict = Literal["same", "WRONG", "OVER", "refused", "unforced", "skipped", "eager"]


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    note: str
    details: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Training:
    groups: dict[str, dict[str, Tensor]]
    """What the steps left behind, by the kind of tensor and the step, and then by name."""
    peaks_bytes: list[int]


@dataclass(frozen=True)
class Reference:
    untrained: nn.Module
    batches: list[Batch]
    seed: int
    eager: Training


def shuffled(seed: int) -> list[Architecture]:
    """Each model type once. One that has several heads gets a random one of its rarest modality."""
    rng = random.Random(seed)
    drawn = [Architecture(name, task) for task in Task for name in task.model_types]
    rng.shuffle(drawn)
    by_name: dict[str, Architecture] = {}
    for architecture in sorted(drawn, key=lambda own: QUOTAS[own.task.modality]):
        by_name.setdefault(architecture.name, architecture)
    # Again, or the types with many heads would come first.
    return rng.sample(list(by_name.values()), len(by_name))


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def train(model: nn.Module, batches: list[Batch], seed: int) -> Training:
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    groups: dict[str, dict[str, Tensor]] = {}
    peaks_bytes, losses = [], []

    def step(batch: Batch) -> None:
        output = model(**batch)
        output.loss.backward()
        optimizer.step()
        losses.append(output.loss.item())

    seed_all(seed)
    for number, batch in enumerate(copy.deepcopy(batches), 1):  # Some models write to their inputs.
        held = [*model.parameters(), *model.buffers(), *batch.values()]
        peaks_bytes.append(peak_bytes(partial(step, batch), held))
        draws = [torch.rand(()).item(), random.random(), np.random.rand()]
        groups[f"step {number}, loss"] = {"value": torch.tensor(losses[-1])}
        groups[f"step {number}, next draws"] = {"torch, random, NumPy": torch.tensor(draws)}
        groups[f"step {number}, gradient"] = {
            name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
        }
        groups[f"step {number}, state"] = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
    return Training(groups, peaks_bytes)


def eager_reference(architecture: Architecture, seed: int) -> Reference:
    """Raises whatever keeps the architecture from training in plain PyTorch."""
    seed = zlib.crc32(f"{architecture.name} {seed}".encode())  # Or all would drop the same layers.
    seed_all(seed)
    model = tiny_model(architecture)
    weight_bytes = sum(p.nbytes for p in model.parameters())
    for rows in ROWS:
        reference = _first_that_trains(model, architecture.task, rows, seed)
        if max(reference.eager.peaks_bytes) >= LEAST_PEAK_PER_WEIGHT * weight_bytes:
            break
    return reference


def _first_that_trains(model: nn.Module, task: Task, rows: int, seed: int) -> Reference:
    errors = []
    for batches in candidate_batches(model, task, rows):
        try:
            eager = train(copy.deepcopy(model), batches, seed)
            for group, tensors in eager.groups.items():
                if any(tensor.isnan().any() for tensor in tensors.values()):
                    raise ArithmeticError(f"{group} is not a number")
            return Reference(model, batches, seed, eager)
        except Exception as error:
            errors.append(error)
    raise errors[-1] from ExceptionGroup("no form of input trains", errors)


def recomputing_model(reference: Reference, time_limit_s: float) -> nn.Module:
    """Lowers the budget until the plan recomputes, but not below the least that has a plan."""
    budget_bytes, is_least = int(BUDGET_SHARE * max(reference.eager.peaks_bytes)), False
    for attempts_left in reversed(range(BUDGET_ATTEMPTS)):
        seed_all(reference.seed)
        try:
            planned = meshplan.optimize(
                copy.deepcopy(reference.untrained),
                (),
                copy.deepcopy(reference.batches[0]),
                memory=budget_bytes,
                time_limit=time_limit_s,
                optimizer="sgd",
            )
        except meshplan.NoPlanError as error:
            if not attempts_left:
                raise
            if error.summary.min_memory_bytes is None or is_least:
                time_limit_s *= 2
            if error.summary.min_memory_bytes is not None:
                budget_bytes, is_least = int(BUDGET_MARGIN * error.summary.min_memory_bytes), True
            continue
        if planned.plan.choices.recomputed or is_least:
            break
        budget_bytes = int(BUDGET_SHARE * planned.plan.summary.peak_bytes)
    return planned


def relative_errors(seen: Training, expected: Training) -> dict[str, float]:
    """Infinite for a tensor that only one side has, or that has another shape or type."""
    errors = {}
    for group, tensors in expected.groups.items():
        norms = {name: own.double().nan_to_num(0, 0, 0).norm() for name, own in tensors.items()}
        largest = max(
            (norms[n] for n, own in tensors.items() if own.is_floating_point()), default=0
        )
        for name in tensors | seen.groups[group]:
            own, other = tensors.get(name), seen.groups[group].get(name)
            if own is None or other is None or (own.shape, own.dtype) != (other.shape, other.dtype):
                error = math.inf
            elif torch.equal(own, other):
                error = 0.0
            elif own.is_floating_point():
                error = float((own - other).norm() / max(norms[name], NOISE_FLOOR * largest))
            else:
                error = math.inf
            errors[f"{group} {name}"] = math.inf if math.isnan(error) else error
    return errors


def judged(reference: Reference, time_limit_s: float) -> Outcome:
    planned = recomputing_model(reference, time_limit_s)
    budget_bytes = planned.plan.request.memory_budget_bytes
    recomputed = len(planned.plan.choices.recomputed)
    training = train(planned, reference.batches, reference.seed)
    errors = relative_errors(training, reference.eager)
    wrong = [f"{name}: {error:.1e}" for name, error in errors.items() if error > TOLERANCE]
    note = (
        f"budget {budget_bytes / max(reference.eager.peaks_bytes):.2f} of eager's peak, "
        f"{max(training.peaks_bytes) / budget_bytes:.3f} of it used, "
        f"{recomputed} ops recomputed, error {max(errors.values()):.1g}"
    )
    peaks = f"budget {budget_bytes}, peaks {training.peaks_bytes}, in bytes"
    if wrong:
        return Outcome("WRONG", f"{note}; first at {wrong[0]}", "\n".join([peaks, *wrong]))
    if max(training.peaks_bytes) > budget_bytes:
        return Outcome("OVER", note, peaks)
    return Outcome("same" if recomputed else "unforced", note)


def _report(architecture: Architecture, flags: argparse.Namespace, pipe: Connection) -> None:
    """Sends `eager` before it calls meshplan, so that a crash is laid at the right door."""
    verdict: Verdict = "skipped"
    try:
        reference = eager_reference(architecture, flags.seed)
        shapes = [tuple(next(iter(batch.values())).shape) for batch in reference.batches]
        pipe.send(Outcome("eager", f"inputs {shapes}"))
        verdict = "refused"
        if not flags.eager_only:
            pipe.send(judged(reference, flags.time_limit))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        pipe.send(Outcome(verdict, f"{type(error).__name__}: {first_line}", traceback.format_exc()))


def outcome_in_child(architecture: Architecture, flags: argparse.Namespace) -> Outcome:
    began, context = time.monotonic(), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(architecture, flags, sender))
    child.start()
    sender.close()
    outcome, verdict = None, "skipped"
    while outcome is None or (outcome.verdict == "eager" and not flags.eager_only):
        try:
            if receiver.poll(max(0, began + flags.patience - time.monotonic())):
                outcome, verdict = receiver.recv(), "refused"
            else:
                outcome = Outcome(verdict, f"no answer in {flags.patience:g} s")
        except EOFError:
            child.join()
            outcome = Outcome(verdict, f"crashed with status {child.exitcode}")
    child.kill()
    child.join()
    receiver.close()
    return replace(outcome, seconds=time.monotonic() - began)


def sweep(
    architectures: list[Architecture], flags: argparse.Namespace
) -> Iterator[tuple[Architecture, Outcome]]:
    """Until the quotas are full, unless the architectures were named."""
    tried = Counter[str]()
    for architecture in architectures:
        modality = architecture.task.modality
        if flags.names or tried[modality] < QUOTAS[modality]:
            outcome = outcome_in_child(architecture, flags)
            tried[modality] += outcome.verdict != "skipped"
            yield architecture, outcome


def warm_up() -> None:
    """Pays once for the imports that each child would make in its first plan and profile."""
    model, inputs = nn.Linear(2, 2), torch.ones(2, 2)
    planned = meshplan.optimize(model, inputs, optimizer="sgd")
    peak_bytes(lambda: planned(inputs).sum().backward())


def print_totals(outcomes: dict[Architecture, Outcome]) -> None:
    print()
    for modality in QUOTAS:
        verdicts = Counter(o.verdict for a, o in outcomes.items() if a.task.modality == modality)
        print(f"{modality}:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.most_common()))
    for verdict in ("skipped", "unforced", "refused", "OVER", "WRONG"):
        if names := sorted(a.name for a, o in outcomes.items() if o.verdict == verdict):
            print(f"{len(names)} {verdict}:", ", ".join(names))


def meets_target(verdicts: list[Verdict], least_count: int) -> bool:
    counts = Counter(verdict for verdict in verdicts if verdict != "skipped")
    print(f"{counts['same']} of {counts.total()} train as eager does, recomputing within a budget.")
    return (
        counts.total() >= least_count
        and not (counts["WRONG"] or counts["OVER"])
        and counts["same"] >= LEAST_SHARE_RUN * counts.total()
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types, such as llama")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-limit", type=float, default=3, help="seconds for each solve")
    parser.add_argument("--patience", type=float, default=180, help="seconds for each architecture")
    parser.add_argument("--details", type=Path, help="a folder for tracebacks and differences")
    parser.add_argument("--eager-only", action="store_true", help="only try the tiny models")
    flags = parser.parse_args()
    known = {architecture.name: architecture for architecture in shuffled(flags.seed)}
    for name in set(flags.names).difference(known):
        parser.error(f"there is no architecture {name!r}; choose from {', '.join(sorted(known))}")

    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs every start and stop.
    outcomes = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MESHPLAN_CACHE_DIR"] = cache  # No plan comes from an earlier run.
        warm_up()
        for own, outcome in sweep([known[name] for name in flags.names or known], flags):
            outcomes[own] = outcome
            print(
                f"{own.name:30} {own.task.name.lower():14} {outcome.verdict:8} "
                f"{outcome.seconds:5.1f} s  {outcome.note}",
                flush=True,
            )
            if flags.details and outcome.details:
                flags.details.mkdir(parents=True, exist_ok=True)
                (flags.details / f"{own.name}.txt").write_text(f"{outcome.details}\n")
    print_totals(outcomes)
    verdicts = [outcome.verdict for outcome in outcomes.values()]
    if not flags.eager_only and not meets_target(
        verdicts, 1 if flags.names else LEAST_ARCHITECTURES
    ):
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main()
