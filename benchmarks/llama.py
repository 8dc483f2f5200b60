"""Llama-3-8B from capture to cached plan, through a real service.

    python -m benchmarks.llama

Times are from the POST to the answer. Step times and peaks are predicted.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

import meshplan
from meshplan.schemas.job import Job

CONFIG = Path(__file__).parents[1] / "examples/models/llama-3-8b.json"
COMMAND = [sys.executable, "-m", "meshplan.cli"]
GIB = 2**30


class Problem(NamedTuple):
    batch: int
    seq: int
    devices: str
    gibibytes: int
    time_limit_s: float
    gap: float


PROBLEMS = [
    *(Problem(8, 8192, "h100:8", gibibytes, 25, 0.01) for gibibytes in (70, 40, 32)),
    Problem(64, 4096, "h100:8x8", 20, 60, 0.02),
]


def capture(folder: Path, batch: int, seq: int) -> meshplan.Graph:
    path = folder / f"{batch}x{seq}.json"
    sizes = ["--batch", str(batch), "--seq", str(seq)]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*COMMAND, "capture", f"hf:{CONFIG}", *sizes, "-o", str(path)], stdout=subprocess.DEVNULL
    )
    _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    print(f"Captured {batch} x {seq} in {seconds:.1f} s and {usage.ru_maxrss / 2**20:.2f} GiB.")
    return meshplan.Graph.load(path)


@contextmanager
def service(folder: Path) -> Iterator[meshplan.Client]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = ["--port", str(port), "--data", str(folder / "data"), "--workers", "1"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*COMMAND, "serve", *options], stdout=quiet, stderr=quiet) as process:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=8)) as probe:
                probe.get(f"{url}/healthz").raise_for_status()
            with meshplan.Client(url) as client:
                yield client
        finally:
            process.terminate()


def ask(
    client: meshplan.Client, graph: meshplan.Graph, problem: Problem
) -> tuple[meshplan.Summary, float, float | None, bool]:
    """The summary, its seconds, the seconds until the gap was met, and whether it was cached."""
    memory = problem.gibibytes * GIB
    asked = meshplan.JobRequest.of(graph, problem.devices, memory, problem.time_limit_s, {})
    updates: list[tuple[float, Job]] = []
    start = time.perf_counter()
    answer = client.solve(asked, lambda job: updates.append((time.perf_counter() - start, job)))
    seconds = time.perf_counter() - start
    gaps = [(at, (job.summary or job.progress)) for at, job in updates]
    met = (at for at, seen in gaps if seen and seen.gap is not None and seen.gap <= problem.gap)
    return answer.summary, seconds, next(met, None), updates[0][1].ended


def print_row(
    problem: Problem, summary: meshplan.Summary, seconds: float, met_s: float | None
) -> None:
    recipe = min((b for b in summary.baselines if b.fits), key=lambda b: b.step_time_s)
    met = "missed" if met_s is None else f"{met_s:.1f}"
    print(
        f"| {problem.batch} x {problem.seq}, `{problem.devices}` | {problem.gibibytes} "
        f"| {summary.step_time_s * 1e3:.1f} | {summary.gap:.2%} | {problem.gap:.0%}: {met} "
        f"| {seconds:.1f} | `{recipe.name}`, {recipe.step_time_s / summary.step_time_s - 1:+.1%} "
        f"| {summary.arena_peak_bytes / summary.peak_bytes:.4f} |",
        flush=True,
    )


def main(arguments: list[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        graphs = {size: capture(folder, *size) for size in dict.fromkeys(p[:2] for p in PROBLEMS)}
        print(
            "\n| problem | GiB | step ms | gap | s to a gap of | s in all | best recipe | arena |"
        )
        print("|---|---|---|---|---|---|---|---|")
        plan_ids = []
        with service(folder) as client:
            for problem in PROBLEMS:
                summary, seconds, met_s, _ = ask(client, graphs[problem[:2]], problem)
                print_row(problem, summary, seconds, met_s)
                plan_ids.append(summary.plan_id)
        with service(folder) as client:
            again = [ask(client, graphs[problem[:2]], problem) for problem in PROBLEMS]
        hits = sum(
            is_cached and summary.plan_id == plan_id
            for (summary, _, _, is_cached), plan_id in zip(again, plan_ids, strict=True)
        )
        slowest_s = max(seconds for _, seconds, _, _ in again)
        print(f"\nAfter a restart, {hits} of {len(again)} were cached; slowest {slowest_s:.1f} s.")


if __name__ == "__main__":
    main()
