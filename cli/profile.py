"""`meshplan profile`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from meshplan.cli.terminal import check_writable, say
from meshplan.schemas.errors import require_extra
from meshplan.schemas.units import format_bytes


def profile(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the figures as a devices file."),
    ] = None,
    target: Annotated[
        Literal["cuda", "cpu"] | None,
        typer.Option(help="What to measure.", show_default="cuda, if there is a GPU"),
    ] = None,
) -> None:
    """Measure this machine for --devices. Under torchrun, its collectives too."""
    require_extra("torch")
    is_first = os.environ.get("RANK", "0") == "0"
    if output and is_first:
        check_writable(output)
    from meshplan.runtime.profile import machine

    devices, collectives = machine.profile(target)
    if not is_first:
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
        devices.save(output)
        say(f"Wrote {output}.")
