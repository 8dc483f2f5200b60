"""Predictions against measured training runs.

    python -m benchmarks.accuracy [--data FOLDER] [--cache FOLDER] [--chart FILE.svg] [--fit]

Each run is planned with its recipe, its preset and its runtime. Five constants were fitted to the
even rows of the MPT table, counted from 0; `--fit` does that again. The odd rows are held out.

MosaicML measured the MPT runs, which `FOLDER/published/mpt-training-runs.csv` holds. Each is
captured as a GPT-2 of its shape, and planned for `llm-foundry`.
Four are off by more than 10%, all slower than predicted: the 70B
model on 64 A100s of 40 GB, and three whose model state fills over 60% of the memory. An allocator
that must free and retry would do that, but the tables give no cause. One is said not to fit, since
Hugging Face's GPT-2 holds its loss in float32; a fused or bfloat16 loss would fit.

torchtitan's runs of December 2024 used H100s with 96 GB at 2.4 TB/s and a limit of 500 W, so their
devices files scale `h100`'s compute by the cube root of 500/700. Compiled runs are planned as
fused. The memory of `fsdp/selective` is close to theirs partly because two errors cancel: it keeps
every matmul's result where torchtitan keeps every second, and they report reserved bytes where a
plan counts live ones. So each run is also planned with torchtitan's own policy pinned.

The eager steps are those of `benchmarks.cuda_predictions` on one H200, priced for meshplan's own
runtime. None is held out: all five were in view when its constants were chosen, and the host's
time per kernel comes from BERT's and ViT's. No constant names a model, but only ResNet-50 has
convolutions and batch norms, and only GPT-2 and BERT have misaligned matmuls.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.support.eager_runs import EAGER_RUNS
from benchmarks.support.fitting import Work, fit
from benchmarks.support.published_runs import MptRun, captured, mpt_runs, planned
from meshplan.schemas.devices import Devices
from meshplan.schemas.summary import Summary
from meshplan.solver.studies.rebatch import rebatch

ROOT = Path(__file__).parents[1]
LLAMA = ROOT / "examples/models/llama-3-8b.json"
GIB = 2**30
MOST_EAGER_ERROR, MOST_MEDIAN_MPT_ERROR = 0.2, 0.05

Series = Literal["MPT, fitted", "MPT, held out", "torchtitan", "eager, in view"]


class TitanRun(NamedTuple):
    gpus: int
    is_compiled: bool
    tokens_per_s_per_gpu: int
    reserved_gib: float


# From torchtitan's benchmarks of December 2024: 2 sequences of 8,192 tokens per GPU.
TITAN_RUNS = (
    TitanRun(8, False, 5762, 82.4),
    TitanRun(8, True, 6667, 77.0),
    TitanRun(128, False, 5605, 67.0),
    TitanRun(128, True, 6514, 62.0),
)
EVERY_SECOND_MATMUL = [
    {"scope": f"*.{name}_proj", "kind": "mm", "recompute": "always"} for name in ("k", "o", "up")
]


class Point(NamedTuple):
    """Tokens, or else images, per second and GPU."""

    series: Series
    name: str
    measured: float
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def rate_of(summary: Summary) -> float:
    assert summary.throughput and summary.throughput.tokens_per_s
    return summary.throughput.tokens_per_s / summary.request.devices.count


def mpt_points(runs: Sequence[MptRun], cache: Path) -> Iterator[Point]:
    print("| run | measured | predicted | error | predicted GiB | |\n|---|---|---|---|---|---|")
    for row, run in enumerate(runs):
        summary = run.plan(run.graph(cache)).summary
        name = (
            f"{run.model}, {run.micro_batch} x {run.seq}, {run.accumulation} passes, "
            f"{run.device}:{run.gpus}, {run.recipe}"
        )
        series: Series = "MPT, held out" if row % 2 else "MPT, fitted"
        point = Point(series, name, run.tokens_per_s_per_gpu, rate_of(summary))
        peak, peak_bytes = summary.peak, summary.peak_bytes or 0
        is_over = peak_bytes > summary.request.devices.memory_bytes
        note = f"does not fit, at {peak.at}" if peak and is_over else ""
        print(
            f"| {name} | {point.measured:,} | {point.predicted:,.0f} | {point.error:+.1%} "
            f"| {peak_bytes / GIB:.1f} | {note} |",
            flush=True,
        )
        yield point


def titan_points(cache: Path) -> Iterator[Point]:
    """By the nearest recipe, and by torchtitan's own policy, with no reuse unless compiled."""
    print("\n| run | measured s | GiB | fsdp/selective: s | GiB | own policy: s | GiB |")
    print("|---" * 7 + "|")
    for run in TITAN_RUNS:
        graph = rebatch(captured(LLAMA, 8192, cache / "llama-3-8b-8192.json.gz"), 2 * run.gpus)
        devices = Devices.load(ROOT / f"examples/torchtitan-{run.gpus}.json")
        options = {"recipe": "fsdp/selective", "fused": run.is_compiled}
        nearest = planned(graph, devices, **options).summary
        own = planned(graph, devices, **options, pins=EVERY_SECOND_MATMUL, reuse=run.is_compiled)
        name = f"{run.gpus} GPUs, {'compiled' if run.is_compiled else 'eager'}"
        measured_s = 2 * 8192 / run.tokens_per_s_per_gpu
        cells = [name, f"{measured_s:.2f}", str(run.reserved_gib)]
        for summary in (nearest, own.summary):
            time_s, peak_gib = summary.step_time_s or 0.0, (summary.peak_bytes or 0) / GIB
            cells.append(f"{time_s:.2f} ({time_s / measured_s - 1:+.0%})")
            cells.append(f"{peak_gib:.1f} ({peak_gib / run.reserved_gib - 1:+.0%})")
        print(f"| {' | '.join(cells)} |", flush=True)
        yield Point("torchtitan", name, run.tokens_per_s_per_gpu, rate_of(nearest))


def eager_points(cache: Path) -> Iterator[Point]:
    print("\n| eager step on h200 | measured ms | predicted | error in time | |")
    print("|---" * 5 + "|")
    for run in EAGER_RUNS:
        summary = run.plan(run.graph(cache)).summary
        time_s, rates = summary.step_time_s, summary.throughput
        assert time_s and rates and rates.samples_per_s
        error, rate = time_s / run.step_time_s - 1, rates.tokens_per_s or rates.samples_per_s
        print(
            f"| {run.title} | {run.step_time_s * 1e3:.0f} | {time_s * 1e3:.0f} | {error:+.1%} "
            f"| {_verdict(abs(error), MOST_EAGER_ERROR)} |",
            flush=True,
        )
        yield Point("eager, in view", run.title, rate * time_s / run.step_time_s, rate)


def _verdict(error: float, most: float) -> str:
    return f"{'within' if error <= most else 'MISSES'} {most:.0%}"


def print_errors(points: Sequence[Point]) -> None:
    print("\n| rows | count | median error | 9 in 10 within | within 20% | worst | the median is |")
    print("|---" * 7 + "|")
    for name in ("MPT, fitted", "MPT, held out", "MPT"):
        errors = np.abs([point.error for point in points if point.series.startswith(name)])
        print(
            f"| {name} | {len(errors)} | {np.median(errors):.1%} | {np.quantile(errors, 0.9):.1%} "
            f"| {(errors <= 0.2).sum()} | {errors.max():.1%} "
            f"| {_verdict(float(np.median(errors)), MOST_MEDIAN_MPT_ERROR)} |"
        )


def draw(points: Sequence[Point], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    both, errors = figure.subplots(1, 2)
    ends = np.array([200, 500_000])
    both.plot(ends, ends, color="0.5", linewidth=0.8)
    errors.axhspan(-20, 20, color="0.94", label="within 20%")
    errors.axhline(0, color="0.5", linewidth=0.8)
    styles = {
        "MPT, fitted": ("o", "none", "#0072b2"),
        "MPT, held out": ("o", "#d55e00", "#d55e00"),
        "torchtitan": ("^", "#009e73", "#009e73"),
        "eager, in view": ("s", "none", "#000000"),
    }
    for series, (marker, face, edge) in styles.items():
        shown = [point for point in points if point.series == series]
        measured = [point.measured for point in shown]
        for axes, values in (
            (both, [point.predicted for point in shown]),
            (errors, [100 * point.error for point in shown]),
        ):
            axes.plot(measured, values, marker, ms=5, mfc=face, mec=edge, label=series)
    both.set(yscale="log", ylim=ends, ylabel="predicted tokens or images/s per GPU")
    both.yaxis.set_major_formatter("{x:,.0f}")
    errors.set(ylabel="error in throughput, %")
    for axes in (both, errors):
        axes.set(xscale="log", xlim=ends, xlabel="measured tokens or images/s per GPU")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
    both.legend(*errors.get_legend_handles_labels(), frameon=False)
    with rc_context({"svg.hashsalt": "meshplan"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def print_fit(runs: Sequence[MptRun], cache: Path) -> None:
    graphs = (run.graph(cache) for run in runs)
    works = [Work(graph, run.plan(graph)) for run, graph in zip(runs, graphs, strict=True)]
    for name, value in fit(works, [run.step_time_s for run in runs])._asdict().items():
        print(f"{name}: {value:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data", type=Path, default=ROOT.parent / "shared/data", help="default: ../shared/data"
    )
    parser.add_argument("--cache", type=Path, help="keeps the captured graphs between runs")
    parser.add_argument("--chart", type=Path, help="where to draw predicted against measured")
    parser.add_argument("--fit", action="store_true", help="print the fitted constants instead")
    arguments = parser.parse_args()
    try:
        runs = mpt_runs(arguments.data)
    except FileNotFoundError as error:
        print(f"Skipped: there is no {error.filename}. Give its folder's parent with --data.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        if arguments.fit:
            return print_fit(runs[::2], cache)
        points = [*mpt_points(runs, cache), *titan_points(cache), *eager_points(cache)]
    print_errors(points)
    if arguments.chart:
        draw(points, arguments.chart)


if __name__ == "__main__":
    main()
