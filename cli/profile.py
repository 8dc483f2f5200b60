"""`meshplan profile`."""

import json
import os
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

from meshplan.adapters.captures import source_of
from meshplan.cli.terminal import check_writable, live_status, say
from meshplan.schemas.errors import InputError, require_extra
from meshplan.schemas.plan import Plan
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from meshplan.runtime.profile.trial import Measurement

DEFAULT_STEPS = 5
Figure = TypeVar("Figure", int, float)


def profile(
    model: Annotated[
        str | None,
        typer.Argument(
            help="With --plan, the hf: or py: source that was planned.",
            show_default="the plan's own, if that is an hf: source",
        ),
    ] = None,
    plan_file: Annotated[
        Path | None,
        typer.Option(
            "--plan", help="Run a few steps of this plan, and compare them with its prediction."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the figures as a devices file."),
    ] = None,
    steps: Annotated[
        int,
        typer.Option(min=1, help="With --plan, the steps to time, if they take under a minute."),
    ] = DEFAULT_STEPS,
    target: Annotated[
        Literal["cuda", "cpu"] | None,
        typer.Option(help="What to measure.", show_default="the plan's, or cuda if there is a GPU"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure this machine for --devices, or a plan on it. Under torchrun, on all ranks."""
    require_extra("torch")
    is_first = os.environ.get("RANK", "0") == "0"
    if output and is_first:
        named = Path((model or "").removeprefix("hf:"))
        check_writable(output, *filter(None, [plan_file]), named)
    if plan_file is None:
        if model is not None:
            raise InputError(f"To measure {model}, give its plan too, as in --plan plan.json.")
        _profile_machine(target, output, as_json, is_first)
        return
    plan = Plan.load(plan_file)
    source = _runnable_source(plan, plan_file, model, target)
    quiet = nullcontext(lambda _: None)
    with live_status(f"Loading {source}") if is_first else quiet as report:
        from meshplan.runtime.profile.correction import corrected
        from meshplan.runtime.profile.trial import trial

        measured = trial(source, plan, steps, report)
    if not is_first:
        return
    if output:
        corrected(plan, measured).save(output)
    if as_json:
        print(json.dumps(_comparison(plan, measured), indent=2))
        return
    _show(plan, measured)
    if output:
        say(f"Wrote {output}. Plan again with --devices {shlex.quote(str(output))}")
    else:
        say("Add -o devices.json to save devices that are corrected by these figures.", "dim")


def _runnable_source(plan: Plan, path: Path, model: str | None, target: str | None) -> str:
    """Refuses what cannot run here, before PyTorch is loaded."""
    runtime, wanted = plan.request.options.runtime, plan.request.devices.count
    if runtime != OWN_RUNTIME:
        raise InputError(
            f"{path} is a plan for {runtime}, and a trial runs meshplan's own runtime. Plan again "
            "without --runtime, or launch this one with `meshplan export`."
        )
    if target not in (None, plan.target):
        raise InputError(f"{path} is a plan for {plan.target}, not {target}. Drop --target.")
    # A py: source runs code, so it must come from the user and never from a file.
    recorded = (plan.capture and plan.capture.source) or ""
    source = (
        (source_of(model) or model) if model else (recorded if recorded.startswith("hf:") else None)
    )
    if source is None:
        raise InputError(
            f"Name the model that {path} is for, as hf:NAME, hf:CONFIG.json or py:MODULE:FACTORY."
        )
    ranks = int(os.environ.get("WORLD_SIZE") or 1)
    if ranks != wanted:
        levels = plan.request.devices.levels
        near = levels[-1].size if levels else 1
        hosts = f"--nnodes {wanted // near} " * (near < wanted)
        launcher = f"torchrun {hosts}--nproc-per-node {near} --no-python " * (wanted > 1)
        command = shlex.join(["meshplan", "profile", "--plan", str(path), source])
        raise InputError(
            f"{path} is a plan for {wanted} device{'s' * (wanted > 1)}, and {ranks} "
            f"rank{'s were' if ranks > 1 else ' was'} started. Plan for {ranks}, or run: "
            f"{launcher}{command}"
        )
    return source


def _comparison(plan: Plan, measured: "Measurement") -> dict[str, object]:
    summary = plan.summary
    return {
        "predicted": {
            "step_time_s": summary.step_time_s,
            "peak_bytes": summary.peak_bytes,
            "tensor_bytes": (summary.peak_bytes or 0) - plan.reserve_bytes,
        },
        "measured": {
            "step_time_s": measured.step_time_s,
            "peak_bytes": measured.peak_bytes,
            "tensor_bytes": measured.tensor_bytes,
            "step_times_s": measured.step_times_s,
        },
    }


def _show(plan: Plan, measured: "Measurement") -> None:
    time_s, peak_bytes = plan.summary.step_time_s or 0.0, plan.summary.peak_bytes or 0
    times_s, reserve_bytes = measured.step_times_s, plan.reserve_bytes
    spread = f"{format_seconds(min(times_s))} to {format_seconds(max(times_s))}"
    devices = f"{plan.request.devices.count} x {measured.device_name}"
    say(f"Timed {len(times_s)} step{'s' * (len(times_s) > 1)} on {devices}: {spread}.")
    say(f"{'':<14}{'predicted':>12}{'measured':>12}", "bold")
    _row("step time", time_s, measured.step_time_s, format_seconds)
    _row("peak memory", peak_bytes, measured.peak_bytes, format_bytes)
    if reserve_bytes or measured.other_bytes:
        _row("  tensors", peak_bytes - reserve_bytes, measured.tensor_bytes, format_bytes)
        _row("  reserve", reserve_bytes, measured.other_bytes, format_bytes)
    if measured.peak_bytes > (budget_bytes := plan.request.memory_budget_bytes):
        say(f"That is over the budget of {format_bytes(budget_bytes)}.", "yellow")


def _row(name: str, predicted: Figure, measured: Figure, shown: Callable[[Figure], str]) -> None:
    change = f"{measured / predicted - 1:>+10.1%}" if predicted else ""
    say(f"{name:<14}{shown(predicted):>12}{shown(measured):>12}{change}")


def _profile_machine(
    target: str | None, output: Path | None, as_json: bool, is_first: bool
) -> None:
    from meshplan.runtime.profile import machine

    devices, collectives = machine.profile(target)
    if not is_first:
        return
    if output:
        devices.save(output)
    if as_json:
        print(devices.model_dump_json(indent=2))
        return
    say(f"{devices.count} x {devices.name}, {format_bytes(devices.memory_bytes)} each")
    for dtype, rate in devices.flops_per_s.items():
        say(f"matmul, {dtype}: {rate / 1e9:,.1f} GFLOP/s")
    say(f"attention: {devices.attention_efficiency:.0%} of a matmul's rate")
    say(f"memory: {devices.memory_bandwidth_bytes_per_s / 1e9:,.1f} GB/s")
    say(f"launch: {devices.launch_s * 1e6:,.1f} us")
    for kind, level in collectives:
        figures = f"{level.bandwidth_bytes_per_s / 1e9:,.2f} GB/s, {level.latency_s * 1e6:,.0f} us"
        say(f"{kind} over {level.size} {level.name}: {figures}")
    if output:
        say(f"Wrote {output}.")
