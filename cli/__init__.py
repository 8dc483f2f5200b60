"""The `meshplan` command: parse, call, print. `app` lists the subcommands."""

import gc
import sys

from meshplan.solver.collector import patient_collector
from meshplan.solver.process.spawning import spare_solver


def main() -> None:
    # The solver takes longest to start, so it starts on another core while the command loads.
    will_solve = sys.argv[1:2] == ["plan"] and not any(
        argument.startswith(("--server", "--help")) for argument in sys.argv
    )
    with spare_solver(will_solve):
        with patient_collector():
            from meshplan.cli import app

            gc.freeze()  # What was imported stays, and is not worth a collection.

        app.main()
