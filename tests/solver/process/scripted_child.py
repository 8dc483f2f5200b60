"""A solver's process that acts out the words of the graph's title.

The one label of its choices is the step time of their plan.
"""

import os
import signal
import time

from meshplan import InputError
from meshplan.schemas.plan import Choices
from meshplan.schemas.summary import Progress
from meshplan.solver.process.child import serve
from tests.service.canned import canned_plan, canned_summary


def solve(graph, request, *, may_search, start, workers, spent_s, on_progress, on_choices):
    ballast = []
    for word in graph.title.split() if may_search or "always" in graph.title else ():
        match word:
            case "progress":
                on_progress(Progress(elapsed_s=os.getpid(), gap=workers))
            case "plan":
                on_choices(Choices(labels=(2,)), 2.0)
                on_progress(Progress(elapsed_s=0, step_time_s=2.0, lower_bound_s=1.5))
            case "recipe":
                on_choices(Choices(labels=(9,)), 9.0)
                on_progress(Progress(elapsed_s=0, step_time_s=9.0))
            case "return" if start:
                break
            case "slow":
                plan = canned_plan(request, step_time_s=2.0)
                return plan.summary, plan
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
    step_time_s = start.labels[0] if start else 1.0
    plan = canned_plan(request, "optimal" if may_search else "feasible", step_time_s)
    return plan.summary, plan


if __name__ == "__main__":
    serve(lambda: solve)
