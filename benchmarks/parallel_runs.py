"""Predictions against published runs with pipeline, context and expert parallelism.

    python -m benchmarks.parallel_runs [--data FOLDER] [--lines N ...] [--search [--precision P]]

Each bf16 row of `FOLDER/published/parallel-runs.csv` that gives a time is priced by `meshplan
search` from its model's configuration, with its degrees, micro-batch, schedule, recipe and runtime.
A run that is said not to fit is priced in ample memory, and marked. The runtimes' constants were
fitted to the Llama and Qwen rows. No constant was fitted to the others, but their errors were in
view while the runtimes were written.

With `--search`, each row of dgxc-benchmarking is searched from its model, cluster and batch alone,
and the best set-up is held against the published one, priced alike. A published set-up that is
said not to fit may be faster than all that do; `--precision` gives both sides another precision.

These runs trained, but are said not to fit:

- Llama-3-8B on 8 GPUs, and Llama-3-405B on 576. They kept their gradients in bfloat16, and
  Megatron's default is float32, which takes over 10 GiB more. `--precision bf16` plans them so.
- gpt-oss-120b. The transformers library has no fused kernel for attention with sinks, so the
  captured model keeps every score, and Megatron keeps none. Its time is overstated for that too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.support.parallel_rows import Row, parallel_rows
from meshplan.schemas.studies import Setup, SetupSearch

GIB = 2**30
FITTED = ("llama3", "qwen3")
MOST_MEDIAN_ERROR, NEAR_ERROR, LEAST_NEAR_SHARE = 0.08, 0.2, 0.9
MOST_SEARCH_S, MOST_SEARCH_BYTES = 120, 4 * GIB
AMPLE_MEMORY = "1024GiB"
POLL_S = 0.5


class Searched(NamedTuple):
    """The best set-up of a command, its seconds, and the most that its processes held."""

    best: Setup | None
    elapsed_s: float
    resident_bytes: int


def search(row: Row, folder: Path, **flags: object) -> Searched:
    flags |= {"devices": row.devices, "seq": row.seq, "global_batch": row.global_batch}
    command = [sys.executable, "-m", "meshplan.cli", "search", row.source_in(folder), "--json"]
    for name, value in {"runtime": row.runtime, **flags}.items():
        command += [] if value is None else [f"--{name.replace('_', '-')}", str(value)]
    environment = {"MESHPLAN_CACHE_DIR": str(folder)} | dict(os.environ)
    start_s, most_bytes = time.monotonic(), 0
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        while process.poll() is None:
            most_bytes = max(most_bytes, _resident_bytes(process.pid))
            time.sleep(POLL_S)
        elapsed_s = time.monotonic() - start_s
        output.seek(0)
        errors.seek(0)
        if process.returncode not in (0, 3, 4):
            raise SystemExit(f"{' '.join(command)} failed: {errors.read().decode()}")
        return Searched(SetupSearch.parse(json.load(output)).best, elapsed_s, most_bytes)


def _resident_bytes(pid: int) -> int:
    try:
        parent = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


def published(row: Row, folder: Path, **flags: object) -> tuple[float, int, bool]:
    """The published set-up's predicted time and peak, and whether that fits the devices."""
    best = search(row, folder, memory=AMPLE_MEMORY, **row.set_up, **flags).best
    if not (best and (summary := best.summary) and summary.step_time_s and summary.peak_bytes):
        raise SystemExit(f"{row} has no plan.")
    fits = summary.peak_bytes <= summary.request.devices.memory_bytes
    return summary.step_time_s, summary.peak_bytes, fits


def check_predictions(rows: Sequence[Row], folder: Path) -> bool:
    errors: dict[str, list[float]] = {"fitted": [], "others": [], "all": []}
    for row in rows:
        assert row.step_s is not None
        time_s, peak_bytes, fits = published(row, folder)
        error = time_s / row.step_s - 1
        for group in ("fitted" if row.family in FITTED else "others", "all"):
            errors[group].append(abs(error))
        figures = f"{row.step_s:6.2f} s measured, {time_s:6.2f} s predicted, {error:+6.1%}"
        memory = f"{peak_bytes / GIB:5.1f} GiB{'' if fits else ', said not to fit'}"
        print(f"{row!s:82} {figures}, {memory}", flush=True)
    near = {group: sum(error <= NEAR_ERROR for error in own) for group, own in errors.items()}
    for group, own in errors.items():
        if own:
            print(
                f"{group}: median error {statistics.median(own):.1%}, "
                f"{near[group]} of {len(own)} within {NEAR_ERROR:.0%}"
            )
    is_near = near["all"] >= LEAST_NEAR_SHARE * len(rows)
    return is_near and statistics.median(errors["all"]) <= MOST_MEDIAN_ERROR


def check_search(row: Row, folder: Path, precision: str | None) -> bool:
    best, elapsed_s, resident_bytes = search(row, folder, precision=precision)
    published_s, _, fits = published(row, folder, precision=precision)
    found_s = (best and best.step_time_s) or float("inf")
    found = f"{best.degrees}, {best.recipe}, {best.micro_batch} rows" if best else "nothing"
    print(
        f"{row}: {published_s:.2f} s{'' if fits else ', said not to fit'}; "
        f"found {found}: {found_s:.2f} s, in {elapsed_s:.0f} s and {resident_bytes / GIB:.1f} GiB",
        flush=True,
    )
    is_quick = elapsed_s <= MOST_SEARCH_S and resident_bytes <= MOST_SEARCH_BYTES
    return is_quick and found_s <= published_s * (1 + 1e-6)


def main() -> None:
    parser = argparse.ArgumentParser(description="Predictions against published parallel runs.")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--lines", type=int, nargs="+", help="Only these lines of the file.")
    parser.add_argument("--search", action="store_true", help="Search the dgxc rows' set-ups.")
    parser.add_argument("--precision", help="With --search: the precision of both set-ups.")
    parser.add_argument("--cache", type=Path, help="A folder in which captures are kept.")
    arguments = parser.parse_args()
    rows = [
        row
        for row in parallel_rows(arguments.data)
        if row.precision == "bf16" and row.step_s and row.line in (arguments.lines or [row.line])
        if "dgxc-benchmarking" in row.source or not arguments.search
    ]
    if not rows:
        parser.error("none of these lines is such a run")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.cache or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if arguments.search:
            is_met = all([check_search(row, folder, arguments.precision) for row in rows])
        else:
            is_met = check_predictions(rows, folder)
    if not is_met:
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
