"""Starts our own child processes. It imports little, so that a command can do that first."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec

SOLVER_MODULE = "meshplan.solver.process.child"

_spares: list[subprocess.Popen[bytes]] = []


def spawn(
    module: str,
    *,
    stdout: int | None = None,
    environment: Mapping[str, str] = os.environ,
    folder: str | None = None,
) -> subprocess.Popen[bytes]:
    """Runs one of our modules in a new interpreter, with a pipe as its standard input.

    Unlike `multiprocessing`, this never imports the caller's script again. The new session
    keeps Ctrl-C for the parent, which decides what to save.
    """
    path = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.PIPE,
        stdout=stdout,
        # Nothing here multiplies matrices, and idle BLAS threads would spin through the start.
        env={**environment, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        cwd=folder,
        start_new_session=True,
    )


def spawn_solver(module: str) -> subprocess.Popen[bytes]:
    """A solver's process with both its pipes: the spare one, if there is one."""
    if _spares and module == SOLVER_MODULE:
        return _spares.pop()
    return spawn(module, stdout=subprocess.PIPE)


@contextmanager
def spare_solver(is_wanted: bool) -> Iterator[None]:
    """Starts a solver's process before it is asked for, and ends it if it never is."""
    if is_wanted and find_spec("ortools"):
        _spares.append(spawn(SOLVER_MODULE, stdout=subprocess.PIPE))
    try:
        yield
    finally:
        end_spare_solver()


def end_spare_solver() -> None:
    while _spares:
        with _spares.pop() as process:
            process.kill()
