"""Plans on disk, so that a restarted job does not solve again."""

from pathlib import Path

from meshplan.adapters.cache_files import cache_folder, write_cached
from meshplan.schemas.document import content_hash
from meshplan.schemas.errors import InputError, InvalidPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.simulator import verify
from meshplan.solver import PLANNER_VERSION


def find(graph: Graph, request: Request) -> Plan | None:
    """A plan answers if it is proved, or had as much time. A damaged one counts as none."""
    try:
        plan = Plan.load(_path(request))
        verify(graph, plan)
    except (InputError, InvalidPlanError):
        return None
    had_time = plan.summary.status == "optimal" or plan.request.time_limit_s >= request.time_limit_s
    return plan.with_capture_of(graph) if had_time and _key(plan.request) == _key(request) else None


def store(request: Request, plan: Plan) -> None:
    write_cached(_path(request), plan.to_bytes(), "plan")


def _key(request: Request) -> str:
    content = request.model_dump(mode="json", exclude_defaults=True, exclude={"time_limit_s"})
    return content_hash({"request": content, "planner": PLANNER_VERSION})


def _path(request: Request) -> Path:
    return cache_folder() / "plans" / f"{_key(request)}.json.gz"
