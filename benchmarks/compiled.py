"""`compile=True` in a race with `torch.compile`: alone, with checkpointed blocks, with an
`activation_memory_budget` of 0.5 and, on a GPU, with Liger's fused loss.

    python -m benchmarks.compiled [--models llama vit] [--peers alone] [--size tiny]

The peer's measured peak is meshplan's budget, and the two take turns. The gradient error is
relative to the norm of eager's gradients. A first step counts from the call of `torch.compile` or
`optimize`, less the solve, with empty caches. `benchmarks.cuda` runs this race at full size.
"""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from benchmarks.support.race import ALONE, LIGER, MOST_RATIOS, PEERS, Race, Rules
from benchmarks.support.race_models import MODELS, SHAPES
from meshplan.runtime.plans.solved import devices_in_use
from meshplan.runtime.profile.machine import profile

MIB = 2**20
STEPS = (
    "model", "peer", "MiB", "ms", "meshplan MiB, predicted", "measured", "ms, predicted",
    "measured", "gradient error", "time ratio", "target",
)  # fmt: skip
FIRST_STEPS = ("model", "torch.compile, s", "meshplan, s", "target")
Row = tuple[str, ...]


def step_rows(race: Race) -> Iterator[Row]:
    for heat in race.heats:
        peer, ours, most = heat.peer, heat.ours, MOST_RATIOS[heat.name]
        start = (race.name, heat.name, f"{peer.peak_bytes / MIB:.1f}")
        if ours is None:
            yield (*start, *[""] * 7, "no plan: MISSED")
            continue
        summary = ours.model.plan.summary
        yield (
            *start,
            f"{peer.step_s * 1e3:.0f}",
            *(f"{size / MIB:.1f}" for size in (summary.peak_bytes, ours.peak_bytes)),
            *(f"{time_s * 1e3:.0f}" for time_s in (summary.step_time_s, ours.step_s)),
            f"{heat.gradient_error:.0e}",
            f"{heat.ratio:.3f}",
            f"{most}: {verdict(heat.ratio <= most and ours.peak_bytes <= peer.peak_bytes)}",
        )
    for name, why in race.skipped.items():
        yield (race.name, name, *[""] * 8, f"not run: {why}")


def first_step_rows(race: Race) -> Iterator[Row]:
    for heat in race.heats[:1]:
        if heat.name == ALONE and heat.ours and race.rules.is_cold:
            peer_s, own_s = heat.peer.first_step_s, heat.ours.first_step_s
            yield (race.name, f"{peer_s:.1f}", f"{own_s:.1f}", verdict(own_s <= peer_s))


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def print_table(head: Row, rows: Iterable[Row]) -> None:
    print()
    for row in (head, ("---",) * len(head)):
        print(f"| {' | '.join(row)} |")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def parser_for(description: str, **defaults: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    parser.add_argument("--size", choices=SHAPES)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--time-limit", type=float, default=5, help="Seconds per solve.")
    parser.add_argument("--backend", default="inductor", help="That of the peers.")
    parser.add_argument("--warm", action="store_true", help="Use the caches; time no first step.")
    parser.set_defaults(**defaults)
    return parser


def rules_of(options: argparse.Namespace) -> Rules:
    if options.device == "cpu" and options.size != "tiny":
        devices = profile("cpu").devices
    else:
        devices = devices_in_use(torch.device(options.device, 0), options.device)
    return Rules(
        # The measured peaks leave out what the runtime reserves, so the budget does too.
        devices.model_copy(update={"reserve_bytes": 0, "allocator": None}),
        options.device,
        options.size,
        tuple(options.peers),
        options.rounds,
        options.time_limit,
        options.backend,
        is_cold=not options.warm,
    )


def main(arguments: list[str] | None = None) -> None:
    peers = [name for name in PEERS if name != LIGER]
    parser = parser_for("Race torch.compile.", peers=peers, size="small", device="cpu")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    rules, first_steps = rules_of(options), list[Row]()

    def rows() -> Iterator[Row]:
        for name in options.models:
            torch.compiler.reset()
            race = Race(name, rules)
            race.prepare()
            race.time()
            first_steps.extend(first_step_rows(race))
            yield from step_rows(race)

    print_table(STEPS, rows())
    if first_steps:
        print_table(FIRST_STEPS, first_steps)


if __name__ == "__main__":
    main()
