"""`meshplan export`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from meshplan.cli.saved_plans import PlanFile
from meshplan.cli.terminal import check_writable, say
from meshplan.schemas.document import write_file
from meshplan.schemas.plan import Plan


def export(
    plan_file: PlanFile,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write.",
            show_default="standard output, with the rest on standard error",
        ),
    ] = None,
) -> None:
    """Write the launch of a plan, for the runtime that it was made for. Needs no extra."""
    from meshplan.adapters import exports
    from meshplan.report.words import prediction

    if output:
        check_writable(output, plan_file)
    plan = Plan.load(plan_file)
    launch = exports.export(plan, file_name=output, plan_file=plan_file)
    tell = partial(say, stderr=output is None)
    if output:
        write_file(output, launch.text.encode())
        tell(f"Wrote {output}, for {launch.title}.", "bold")
    else:
        print(launch.text, end="")
        sys.stdout.flush()
        tell(f"\nSave that as {launch.file_name}. It is for {launch.title}.", "bold")
    tell(prediction(plan.summary))
    for paste in launch.pastes:
        tell(f"\n{paste.title}:", "bold")
        for line in paste.text.split("\n"):
            tell(line)
    for place, note in enumerate(launch.notes):
        tell("\n" * (place == 0) + f"Note: {note}", "dim")
