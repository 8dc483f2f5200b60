"""The service's pages as replies. They share the report's style, and work without their script."""

import re
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

import jinja2
from fastapi import Request, Response

from meshplan.report.answer import describe_largest, describe_run
from meshplan.report.charts import Axis, Tick, padded, path, stairs
from meshplan.report.page import templates
from meshplan.report.studies import setup_name
from meshplan.report.tables import memory_split
from meshplan.schemas.job import Job
from meshplan.schemas.plan import explain_no_plan
from meshplan.schemas.summary import Standing
from meshplan.service.api.access import TOKEN_COOKIE
from meshplan.service.api.bodies import html_response


class Convergence(NamedTuple):
    """What the template needs to draw a solve's time and bound, in pixels."""

    x_ticks: list[Tick]
    y_ticks: list[Tick]
    best: str
    bound: str


def page(request: Request, template: str, status: int = 200, /, **parts: Any) -> Response:
    is_signed_in = TOKEN_COOKIE in request.cookies and hasattr(request.state, "project")
    project = request.state.project if is_signed_in else None
    text = (
        _templates()
        .get_template(template)
        .render(parts, project=project, path=request.scope["path"])
    )
    return html_response(text.encode(errors="backslashreplace"), status)


def attachment(content: bytes, name: str, media_type: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(
        content, headers=headers | {"X-Content-Type-Options": "nosniff"}, media_type=media_type
    )


def file_stem(*names: str) -> str:
    """Users' words as a file's name that is safe in a header and in a command."""
    words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)?[a-z0-9]*", " ".join(n[:60] for n in names).lower())
    return "-".join(words) or "meshplan"


def convergence(job: Job) -> Convergence | None:
    """The best time and its bound over the solve, if there is either yet."""
    course: list[Standing] = [*job.progress.earlier, job.progress] if job.progress else []
    times = [time_s for at in course for time_s in (at.step_time_s, at.lower_bound_s) if time_s]
    if not times:
        return None
    x, y = Axis.across(0, 1.05 * max(at.elapsed_s for at in course)), Axis.upward(*padded(times))

    def line(name: str) -> str:
        known = [at for at in course if getattr(at, name)]
        xs = [*(x(at.elapsed_s) for at in known), x.end]
        return path(stairs(xs, [y(getattr(at, name)) for at in known]))

    return Convergence(x.time_ticks(), y.time_ticks(), line("step_time_s"), line("lower_bound_s"))


@cache
def _templates() -> jinja2.Environment:
    loaders = [jinja2.PackageLoader(f"meshplan.{name}") for name in ("service.pages", "report")]
    environment = templates().overlay(loader=jinja2.ChoiceLoader(loaders))
    environment.globals = environment.globals | {
        "explain_no_plan": explain_no_plan,
        "memory_split": memory_split,
        "pairs": lambda names: [(name, name) for name in names],
        "describe_largest": describe_largest,
        "describe_run": describe_run,
        "setup_name": setup_name,
        "moment": lambda at_s: datetime.fromtimestamp(at_s, UTC),
    }
    return environment
