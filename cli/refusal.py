"""What `meshplan plan` does when there is no plan: it looks for what would fit."""

import time

from meshplan.cli.planner import Planner
from meshplan.cli.terminal import say
from meshplan.report.remedies import describe_remedies
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import explain_no_plan
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.solver.studies.remedies import check_s, find_remedies


def refuse(
    planner: Planner, graph: Graph, refusal: Summary, deadline: float | None, as_json: bool
) -> None:
    """Checks changes until `deadline`, on the monotonic clock; with none, it checks nothing."""

    def solve(changed: Graph, request: Request) -> Summary:
        return planner.solve(changed, JobRequest.for_request(changed, request)).summary

    if as_json:
        say(explain_no_plan(refusal), stderr=True)
    try:
        if deadline is not None and not planner.was_interrupted:
            if (left_s := deadline - time.monotonic()) > check_s(graph):
                note = f"\nLooking for what would fit, for up to {left_s:.0f} s."
                say(f"{note} Ctrl-C ends that, and --what-fits 0 skips it.", "dim", stderr=True)
            remedies = find_remedies(
                graph, refusal.request, solve, deadline, lambda: planner.was_interrupted
            )
            refusal = refusal.model_copy(update={"remedies": remedies.found})
            if advice := describe_remedies(*remedies, check_s(graph)):
                say(f"\n{advice}", stderr=as_json)
    finally:  # The refusal stands, whatever becomes of the checks.
        if as_json:
            print(refusal.model_dump_json(indent=2))
