"""What the tests of compiled steps share."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch._inductor.config

import meshplan
from meshplan.runtime.compiling import inductor
from tests.runtime.schedules import forced_plan


def quickly_built():
    """Scalar kernels build in half the time, and need no trial build for each instruction set."""
    return torch._inductor.config.patch(
        {"cpp.simdlen": 1, "cpp.vec_isa_ok": False, "compile_threads": 1}
    )


def at_its_peak(plan):
    """The plan, with its own peak as its budget."""
    budget = {"memory_budget_bytes": plan.summary.peak_bytes}
    request = plan.request.model_copy(update=budget)
    summary = plan.summary.model_copy(update=budget | {"request": request})
    return meshplan.Plan.from_bytes(plan.model_copy(update={"summary": summary}).to_bytes())


def tight(model, kwargs, *, recompute=False, fused=True):
    """A planned copy of the model, which is not compiled and has no memory to spare."""
    graph = meshplan.capture(model, (), kwargs, fused=fused)
    plan = forced_plan(graph, recompute=recompute).model_copy(update={"capture": graph.capture})
    return meshplan.apply(copy.deepcopy(model), at_its_peak(plan))


@contextmanager
def compiled_runs():
    """The function behind each run of compiled code, among the regions that first run here."""
    runs, real = [], inductor.compiled

    def counting(function, room_bytes):
        code = real(function, room_bytes)
        return code._replace(run=code.run and (lambda x: runs.append(function) or code.run(x)))

    with patch.object(inductor, "compiled", counting):
        yield runs
