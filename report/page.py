"""A solve's outcome as one HTML page that needs no script and no other file."""

import math
import re
from functools import cache
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from meshplan.report import charts
from meshplan.report.frontier import ends, frontier_chart
from meshplan.report.memory import STACK, lives, memory_chart
from meshplan.report.pipelines import rank_rows, schedule_chart, stage_rows
from meshplan.report.scopes import split_at_block
from meshplan.report.tables import (
    largest_at_peak,
    recipe_grid,
    scope_table,
    time_split,
    traffic_table,
)
from meshplan.report.verdict import (
    budget_words,
    missing_recipes,
    outcome_words,
    verdict_on,
)
from meshplan.report.words import in_words
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan, Timeline
from meshplan.schemas.request import CHECKPOINT_RECIPES
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import Frontier
from meshplan.schemas.summary import other_warnings
from meshplan.schemas.units import format_bytes, format_seconds

INPUTS_SHOWN = 3
ABBREVIATIONS = {
    "all_gather": "AG",
    "reduce_scatter": "RS",
    "all_reduce": "AR",
    "all_to_all": "A2A",
}


class Use(NamedTuple):
    """How to run a plan: the launch that `meshplan.export` gives, or in words why it has none."""

    launch: object = "`meshplan export` writes this plan's launch."
    plan_file: str = "plan.json"
    plan_url: str = ""
    launch_url: str = ""


class Report(NamedTuple):
    """A plan's report in sections, for a page to arrange."""

    title: str
    headline: str
    subtitle: Markup
    verdict: Markup
    launch: Markup
    details: Markup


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
        "across": lambda x: f"{x / charts.WIDTH:.2%}",
        "budget": budget_words,
        "prose": _with_code,
        "outcome": outcome_words,
        "words": lambda name: name.replace("_", " "),
    }
    environment.globals |= {
        "frame": charts,
        "frontier_chart": frontier_chart,
        "frontier_ends": ends,
        "recipe_grid": recipe_grid,
        "missing_recipes": missing_recipes,
        "other_warnings": other_warnings,
        "time_split": time_split,
        "OWN_RUNTIME": OWN_RUNTIME,
        "CHECKPOINT_RECIPES": CHECKPOINT_RECIPES,
        "ABBREVIATIONS": ABBREVIATIONS,
        "KINDS": STACK[::-1],
    }
    return environment


def report_of(plan: Plan, title: str, timeline: Timeline | None, use: Use) -> Report:
    """A pipelined plan's schedule is drawn from its `timeline`."""
    devices = plan.request.devices
    is_training = plan.pipeline or any(p.name == "backward" and p.steps for p in plan.phases)
    title = title or ("Training step" if is_training else "Forward step")
    try:
        known: dict[str, Any] = _heading(plan) | {"use": use}
        known |= _pipeline(plan, timeline) if plan.pipeline else {"whole": _steps(plan)}
        macros = templates().get_template("sections.html").make_module(known)
        return Report(
            f"{title} on {devices.name or f'{devices.count} devices'}",
            known["words"].headline,
            *(getattr(macros, name)() for name in Report._fields[2:]),
        )
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise InputError(
            f"The plan contradicts itself ({type(error).__name__}: {error}). "
            "`meshplan verify GRAPH PLAN` says where."
        ) from error


def report_page(
    plan: Plan, title: str = "", timeline: Timeline | None = None, use: Use | None = None
) -> bytes:
    report = report_of(plan, title, timeline, use or Use())
    page = templates().get_template("report.html").render(report=report)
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
        "judged": verdict_on(plan.summary),
        # The elements of packed weights are bytes, so a capture keeps the count before packing.
        "parameters": (plan.capture and plan.capture.parameters) or sum(parameters.values()),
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


def _with_code(text: str) -> Markup:
    """A message, in which what stands between backticks is set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _format_count(count: int) -> str:
    for scale, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:,}"
