"""`meshplan verify`."""

from pathlib import Path
from typing import Annotated

import typer

from meshplan import simulator
from meshplan.cli.terminal import say
from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.units import format_bytes, format_seconds


def verify(
    graph_file: Annotated[Path, typer.Argument(metavar="GRAPH")],
    plan_file: Annotated[Path, typer.Argument(metavar="PLAN")],
) -> None:
    """Replay a plan against its graph, and recompute its time and peak. Needs no solver."""
    graph, plan = Graph.load(graph_file), Plan.load(plan_file)
    try:
        replay = simulator.verify(graph, plan)
    except InvalidPlanError as error:
        raise InvalidPlanError(f"{plan_file} is not valid: {error}") from None
    say(
        f"The plan is valid. Predicted: {format_seconds(replay.step_time_s)} per step, and a peak "
        f"of {format_bytes(replay.peak_bytes)} in {format_bytes(plan.request.memory_budget_bytes)}."
    )
