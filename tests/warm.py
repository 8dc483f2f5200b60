"""One solver's process for a whole test module, where each command would start its own."""

import contextlib

import pytest

from meshplan.cli import planner
from meshplan.solver.process import supervisor


@pytest.fixture(scope="module")
def warm_solver():
    with supervisor.SolverProcess() as solver, pytest.MonkeyPatch.context() as patch:
        for module in (planner, supervisor):
            patch.setattr(module, "SolverProcess", lambda: contextlib.nullcontext(solver))
        yield
