"""A solve's outcome as one HTML page that needs no script and no other file."""

import math
from functools import cache
from typing import Any

import jinja2

from meshplan.report import charts
from meshplan.report.frontier import ends, frontier_chart
from meshplan.report.memory import STACK, lives, memory_chart
from meshplan.report.tables import largest_at_peak, recipe_grid, scope_table, traffic_table
from meshplan.report.words import in_words
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan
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


def report_page(plan: Plan, title: str = "") -> bytes:
    try:
        page = templates().get_template("report.html").render(_parts(plan), title=title)
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise InputError(
            f"The plan contradicts itself ({type(error).__name__}: {error}). "
            "`meshplan verify GRAPH PLAN` says where."
        ) from error
    return page.encode(errors="backslashreplace")


def frontier_page(frontier: Frontier, title: str = "") -> bytes:
    page = templates().get_template("frontier.html").render(frontier=frontier, title=title)
    return page.encode(errors="backslashreplace")


def _parts(plan: Plan) -> dict[str, Any]:
    held = lives(plan)
    given = {name: plan.tensors[name] for name in plan.given}
    inputs = [(name, info.shape) for name, info in given.items() if info.role == "input"]
    return {
        "plan": plan,
        "summary": plan.summary,
        "request": plan.request,
        "parameters": sum(math.prod(t.shape) for t in given.values() if t.role == "parameter"),
        "inputs": inputs[:INPUTS_SHOWN],
        "words": in_words(plan),
        "memory": memory_chart(plan, held),
        "largest": largest_at_peak(plan, held),
        "scopes": scope_table(plan, held),
        "traffic": traffic_table(plan),
    }


def _format_count(count: int) -> str:
    for scale, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:,}"
