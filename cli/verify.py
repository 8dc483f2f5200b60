"""`meshplan verify`."""

from pathlib import Path
from typing import Annotated

import typer

from meshplan import simulator
from meshplan.cli.inputs import read_graph
from meshplan.cli.terminal import Dims, say
from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.plan import Plan
from meshplan.schemas.units import format_bytes, format_seconds


def verify(
    graph_file: Annotated[Path, typer.Argument(metavar="GRAPH")],
    plan_file: Annotated[Path, typer.Argument(metavar="PLAN")],
    dim: Dims = None,
) -> None:
    """Replay a plan against its graph, and recompute its time and peak. Needs no solver."""
    graph, plan = read_graph(graph_file, dim), Plan.load(plan_file)
    try:
        replay = simulator.verify(graph, plan)
    except InvalidPlanError as error:
        raise InvalidPlanError(f"{plan_file} is not valid: {error}") from None
    say(
        f"The plan is valid. Predicted: {format_seconds(replay.step_time_s)} per step, and a peak "
        f"of {format_bytes(replay.peak_bytes)} in {format_bytes(plan.request.memory_budget_bytes)}."
    )
