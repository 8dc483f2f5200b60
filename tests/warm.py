"""One solver's process for a whole test module, where each command would start its own."""

import contextlib

import pytest

from meshplan.cli import planner
from meshplan.solver.process import pool, supervisor


@pytest.fixture(scope="module")
def warm_solver():
    with supervisor.SolverProcess() as solver, pytest.MonkeyPatch.context() as patch:
        for module in (planner, supervisor):
            patch.setattr(module, "SolverProcess", lambda: contextlib.nullcontext(solver))
        # A pool's lanes each need a process of their own.
        assert pool.SolverProcess is type(solver)
        yield
