"""A solve's outcome as one HTML page that needs no script and no other file."""

import math
from functools import cache
from typing import Any

import jinja2

from meshplan.report import charts
from meshplan.report.frontier import ends, frontier_chart
from meshplan.report.memory import STACK, lives, memory_chart
from meshplan.report.pipelines import rank_rows, schedule_chart, stage_rows
from meshplan.report.scopes import split_at_block
from meshplan.report.tables import largest_at_peak, recipe_grid, scope_table, traffic_table
from meshplan.report.words import in_words
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan, Timeline
from meshplan.schemas.request import CHECKPOINT_RECIPES
from meshplan.schemas.studies import Frontier
from meshplan.schemas.units import format_bytes, format_seconds

INPUTS_SHOWN = 3
ABBREVIATIONS = {
    "all_gather": "AG",
    "reduce_scatter": "RS",
    "all_reduce": "AR",
    "all_to_all": "A2A",
}


@cache
def templates() -> jinja2.Environment:
    """The Jinja environment of the pages, which escapes all that a template prints."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshplan.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "seconds": format_seconds,
        "count": _format_count,
        "percent": lambda share, digits=1: f"{share:.{digits}%}",
        "words": lambda name: name.replace("_", " "),
    }
    environment.globals |= {
        "frame": charts,
        "frontier_chart": frontier_chart,
        "frontier_ends": ends,
        "recipe_grid": recipe_grid,
        "CHECKPOINT_RECIPES": CHECKPOINT_RECIPES,
        "ABBREVIATIONS": ABBREVIATIONS,
        "KINDS": STACK[::-1],
    }
    return environment


def report_page(plan: Plan, title: str = "", timeline: Timeline | None = None) -> bytes:
    """A pipelined plan's schedule is drawn from its `timeline`."""
    try:
        parts = _pipeline(plan, timeline) if plan.pipeline else {"whole": _steps(plan)}
        page = templates().get_template("report.html").render(_heading(plan) | parts, title=title)
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise InputError(
            f"The plan contradicts itself ({type(error).__name__}: {error}). "
            "`meshplan verify GRAPH PLAN` says where."
        ) from error
    return page.encode(errors="backslashreplace")


def frontier_page(frontier: Frontier, title: str = "") -> bytes:
    page = templates().get_template("frontier.html").render(frontier=frontier, title=title)
    return page.encode(errors="backslashreplace")


def _heading(plan: Plan) -> dict[str, Any]:
    stages = plan.pipeline.stages if plan.pipeline else ()
    plans = [plan.pipeline.plans[stage.plan] for stage in stages] if plan.pipeline else [plan]
    inputs, parameters = {}, {}
    for number, own in enumerate(plans):
        for name, info in ((name, own.tensors[name]) for name in own.given):
            if info.role == "input" and not name.startswith("pipeline/"):
                inputs[name] = info.shape
            elif info.role == "parameter":
                # Like stages share a plan with its names. Outside the blocks, one name is a tie.
                parameters[name, number if split_at_block(name)[0] else 0] = math.prod(info.shape)
    return {
        "plan": plan,
        "summary": plan.summary,
        "request": plan.request,
        "parameters": sum(parameters.values()),
        "inputs": list(inputs.items())[:INPUTS_SHOWN],
        "words": in_words(plan),
    }


def _steps(plan: Plan) -> dict[str, Any]:
    held = lives(plan)
    return {
        "plan": plan,
        "memory": memory_chart(plan, held),
        "largest": largest_at_peak(plan, held),
        "scopes": scope_table(plan, held),
        "traffic": traffic_table(plan),
    }


def _pipeline(plan: Plan, timeline: Timeline | None) -> dict[str, Any]:
    assert plan.pipeline
    stages = stage_rows(plan)
    return {
        "stages": stages,
        "ranks": rank_rows(plan, stages),
        "schedule": timeline and schedule_chart(plan, timeline),
        "stage_plans": [
            _steps(own) | {"words": in_words(own), "stages": numbers}
            for own in plan.pipeline.plans
            if (numbers := [stage.number for stage in stages if stage.plan is own])
        ],
    }


def _format_count(count: int) -> str:
    for scale, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:,}"
