"""A solver's process that acts out the words of the graph's title."""

import os
import signal
import time

from meshplan import InputError
from meshplan.schemas.summary import Progress
from meshplan.solver.process.child import serve
from tests.service.canned import canned_plan, canned_summary


def solve(graph, request, *, start, workers, spent_s, on_progress, on_plan):
    ballast = []
    for word in graph.title.split():
        match word:
            case "progress":
                on_progress(Progress(elapsed_s=os.getpid(), gap=workers))
            case "plan":
                on_plan(canned_plan(request, step_time_s=2.0))
            case "print":
                os.write(1, b"plan 3\nnoise from a native library\n")
            case "hang":
                time.sleep(600)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "swell":
                ballast.append(b"x" * 2**28)
            case "raise":
                raise ZeroDivisionError("a bug")
            case "refuse":
                raise InputError("No such recipe here.")
            case "infeasible":
                return canned_summary(request, "infeasible"), None
    plan = start or canned_plan(request, "optimal")
    return plan.summary, plan


if __name__ == "__main__":
    serve(lambda: solve)
