"""The largest runs through `meshplan search`, each beside a published run of that model.

    python -m benchmarks.largest [405b 405b-128k qwen deepseek] [--flags "--runtime megatron"]

Seconds run from the start of the command to its end, the capture included. Memory is that of the
command and its solvers together. Step times and rates are predicted.
"""

import argparse
import contextlib
import csv
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.public import DEFAULT_DATA
from meshplan.schemas.studies import SetupSearch

HEADER = (
    "| run | best set-up | step, s | tokens/s/GPU | published | gap | gap over all | s | GiB |\n"
    "|---|---|---|---|---|---|---|---|---|"
)


class Case(NamedTuple):
    """`model` is its name among the published runs."""

    config: str
    model: str
    gpus: int
    seq: int
    global_batch: int


CASES = {
    "405b": Case("llama-3-405b", "llama3-405b", 16_384, 8192, 2048),
    "405b-128k": Case("llama-3-405b", "llama3-405b", 16_384, 131_072, 128),
    "qwen": Case("qwen3-235b-a22b", "qwen3-235b-a22b", 256, 4096, 2048),
    "deepseek": Case("deepseek-v3", "deepseek-v3", 1024, 4096, 8192),
}


def published(data: Path, case: Case) -> str:
    """The best rate of the bf16 runs of this size on H100s; failing that, their utilisation."""
    wanted = (case.model, "h100", "bf16", *map(str, case[2:]))
    columns = ("model", "device", "precision", "gpus", "seq", "global_batch")
    with (data / "published/parallel-runs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if tuple(map(row.get, columns)) == wanted]
    for column, unit in (("tokens_per_s_per_gpu", ""), ("mfu_pct", "% MFU")):
        if figures := [float(row[column]) for row in rows if row[column]]:
            return f"{max(figures):,.0f}{unit}"
    return "none"


def row(data: Path, case: Case, flags: list[str]) -> str:
    command = [sys.executable, "-m", "meshplan.cli", "search"]
    command += [f"hf:{data}/models/{case.config}.json", "--seq", str(case.seq), "--json", *flags]
    command += ["--devices", f"h100:{case.gpus}", "--global-batch", str(case.global_batch)]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        began, most_bytes = time.monotonic(), 0
        env = os.environ | {"MESHPLAN_CACHE_DIR": cache}
        with subprocess.Popen(command, stdout=output, env=env) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    own = psutil.Process(process.pid)
                    sizes = (each.memory_info().rss for each in (own, *own.children(True)))
                    most_bytes = max(most_bytes, sum(sizes))
                time.sleep(0.25)
        cost = f"{time.monotonic() - began:.0f} | {most_bytes / 2**30:.1f}"
        output.seek(0)
        search = SetupSearch.from_bytes(output.read()) if process.returncode == 0 else None
    title = f"{case.config}, {case.seq:,} tokens, {case.gpus:,} H100s"
    best = search and search.best
    if not (search and best and best.summary and best.summary.throughput):
        return f"| {title} | no plan (exit status {process.returncode}) | | | | | | {cost} |"
    degrees = [f"{name}={degree}" for name, degree in best.degrees if degree > 1]
    setup = " ".join([*degrees, f"micro-batch {best.micro_batch}", best.schedule or ""]).strip()
    rates = best.summary.throughput
    rate = f"{(rates.tokens_per_s or 0) / case.gpus:,.0f} ({rates.model_flops_utilization:.0%} MFU)"
    figures = f"{best.step_time_s:.2f} | {rate} | {published(data, case)}"
    return f"| {title} | {setup} | {figures} | {best.summary.gap:.1%} | {search.gap:.0%} | {cost} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, help="default: ../shared/data")
    parser.add_argument("--flags", default="", help="more flags for `meshplan search`")
    asked = parser.parse_args(arguments)
    if unknown := set(asked.only) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    print(HEADER)
    for name in asked.only or CASES:
        print(row(asked.data, CASES[name], shlex.split(asked.flags)), flush=True)


if __name__ == "__main__":
    main()
