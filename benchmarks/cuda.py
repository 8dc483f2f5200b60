"""The race of `benchmarks.compiled` at full size on one GPU, and what only a GPU can show.

    python -m benchmarks.cuda [--models gpt2 vit] [--device cpu --size tiny]

Each model also trains with AdamW under an allocator that is capped at the budget, and its step is
replayed as a CUDA graph. To end within 8 minutes, the models compile side by side, each in its own
process, and are then timed one at a time. On the CPU nothing is capped, and the peak is measured.
"""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from threading import Barrier, BrokenBarrierError
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import meshplan
from benchmarks import compiled
from benchmarks.compiled import MIB, Row, print_table, verdict
from benchmarks.peers import times_in_turns_s
from benchmarks.support.race import PEERS, Race, Rules
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.plans.solved import devices_in_use

GIB = 2**30
RACE_BYTES = 18 * GIB
"""What a race takes of the GPU, on average over the models."""
CONTEXT_BYTES = GIB
"""The part of a budget that is left to CUDA itself, outside the allocator."""
PEERS_S = 200
"""No peer starts to compile later than this."""
TRAINING_STEPS = 5
TRAINING = ("model", "budget, MiB", "cap", "peak", "first loss", "last", "target")
GRAPHS = ("model", "ms as a CUDA graph", "gradient error")


class Tables(NamedTuple):
    steps: list[Row]
    first_steps: list[Row]
    training: list[Row]
    graphs: list[Row]


def run(
    name: str, rules: Rules, threads: int, turn: AbstractContextManager[Any], meeting: Barrier
) -> Tables:
    """No race is timed while another compiles or runs."""
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    try:
        race = Race(name, rules)
        race.prepare()
        training = Training(race)
    except BaseException:
        meeting.abort()
        raise
    try:
        meeting.wait()
    except BrokenBarrierError:
        print(f"Another race failed, so the times of {name} may be disturbed.")
    with turn:
        race.time()
        tables = Tables([*compiled.step_rows(race)], [*compiled.first_step_rows(race)], [], [])
        race.heats.clear()
        tables.training.append(training.row())
        if race.is_gpu and training.model:
            tables.graphs.append(graph_row(race, training.model))
        race.release()
    return tables


class Training:
    """At the leanest peer's peak, with room for AdamW's state, its temporaries and the reserve."""

    def __init__(self, race: Race) -> None:
        self._race, kind = race, race.rules.device
        weight_bytes = sum(parameter.nbytes for parameter in race.model.parameters())
        step_bytes = max(min(heat.peer.peak_bytes for heat in race.heats), 3.25 * weight_bytes)
        reserve_bytes = devices_in_use(torch.device(kind, 0), kind).reserve_bytes
        self._budget_bytes = int(step_bytes) + 2 * weight_bytes + reserve_bytes
        self._cap_bytes = self._budget_bytes - (CONTEXT_BYTES if race.is_gpu else 0)
        self.model: nn.Module | None = None
        try:
            self.model = race.optimize(self._budget_bytes, "adamw")
        except meshplan.NoPlanError:
            return
        race.step(self.model)
        race.release()

    def row(self) -> Row:
        sizes = (f"{size / MIB:.1f}" for size in (self._budget_bytes, self._cap_bytes))
        start = (self._race.name, *sizes)
        if self.model is None:
            return (*start, "", "", "", "no plan: MISSED")
        try:
            with capped(self._cap_bytes) if self._race.is_gpu else nullcontext():
                used_bytes, first, last = self._train(self.model)
        except torch.OutOfMemoryError:
            self._race.model.zero_grad()
            return (*start, "", "", "", "out of memory: MISSED")
        is_met = used_bytes <= self._cap_bytes and last < first
        return (*start, f"{used_bytes / MIB:.1f}", f"{first:.3f}", f"{last:.3f}", verdict(is_met))

    def _train(self, model: nn.Module) -> tuple[int, float, float]:
        """The peak, which on a GPU is what the allocator has reserved, and two losses."""
        race, losses = self._race, list[Tensor]()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

        def train() -> None:
            for _ in range(TRAINING_STEPS):
                losses.append(race.backward(model))
                optimizer.step()
                optimizer.zero_grad()

        used_bytes = peak_bytes(train, race.held)
        if race.is_gpu:
            used_bytes = torch.cuda.max_memory_reserved()
        return used_bytes, float(losses[0]), float(losses[-1])


@contextmanager
def capped(cap_bytes: int) -> Iterator[None]:
    gc.collect()
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(cap_bytes / total_bytes, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def graph_row(race: Race, model: nn.Module) -> Row:
    """A capture fails if the step waits for the device. The error is from the plain step."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = race.gradients(model)
    try:
        with torch.cuda.graph(graph, stream=stream):
            race.backward(model)
    except (RuntimeError, meshplan.InputError) as error:
        return (race.name, "not captured", str(error).partition("\n")[0])

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    torch.manual_seed(1)
    replay()
    error = (race.sampled_gradients() - expected).norm() / expected.norm()
    time_s = statistics.median(times_in_turns_s([replay], race.rules.rounds)[0])
    race.model.zero_grad()
    return (race.name, f"{time_s * 1e3:.0f}", f"{error:.0e}")


def side_by_side(names: list[str], rules: Rules, threads: int) -> list[Tables]:
    rules = replace(rules, deadline=time.time() + PEERS_S)
    if len(names) == 1:
        return [run(names[0], rules, threads, nullcontext(), Barrier(1))]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        shared = manager.Lock(), manager.Barrier(len(names))
        results = [pool.submit(run, name, rules, threads, *shared) for name in names]
        for name, result in zip(names, results, strict=True):
            if error := result.exception():
                print(f"The race of {name} failed: {error!r}")
        return [result.result() for result in results if not result.exception()]


def main(arguments: list[str] | None = None) -> None:
    parser = compiled.parser_for(
        "Race on a GPU.", peers=PEERS, size="full", device="cuda", rounds=10
    )
    parser.add_argument("--jobs", type=int, help="Models at once. Default: as many as fit the GPU.")
    options, start = parser.parse_args(arguments), time.time()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("This benchmark needs a GPU, and there is none. Try --device cpu --size tiny.")
        return
    rules, names = compiled.rules_of(options), list(options.models)
    is_gpu = options.device == "cuda"
    jobs = options.jobs or (max(rules.devices.memory_bytes // RACE_BYTES, 1) if is_gpu else 1)
    print(f"{torch.cuda.get_device_name() if is_gpu else 'CPU'}, torch {torch.__version__}")
    results = [
        tables
        for first in range(0, len(names), jobs)
        for tables in side_by_side(names[first : first + jobs], rules, options.threads)
    ]
    heads = (compiled.STEPS, compiled.FIRST_STEPS, TRAINING, GRAPHS)
    for place, head in enumerate(heads):
        if rows := [row for tables in results for row in tables[place]]:
            print_table(head, rows)
    print(f"\nThis took {(time.time() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
