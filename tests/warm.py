"""Solver's processes that serve a whole test module, where each command would start its own."""

import contextlib

import pytest

from meshplan import cli
from meshplan.cli import planner
from meshplan.solver.process import pool, supervisor


@pytest.fixture(scope="module")
def warm_solver():
    start, idle = supervisor.SolverProcess, []

    @contextlib.contextmanager
    def lent():
        solver = idle.pop() if idle else started.enter_context(start())
        try:
            yield solver
        finally:
            idle.append(solver)

    with contextlib.ExitStack() as started, pytest.MonkeyPatch.context() as patch:
        for module in (planner, pool, supervisor):
            patch.setattr(module, "SolverProcess", lent)
        patch.setattr(cli, "spare_solver", contextlib.nullcontext)
        yield
