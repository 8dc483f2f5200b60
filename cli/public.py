"""`meshplan plan` for a problem in a public format."""

import json
import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from meshplan.cli.terminal import (
    EXIT_STATUSES,
    ExitStatus,
    complain,
    live_status,
    noting_interrupts,
    say,
)
from meshplan.schemas.errors import InputError, require_extra
from meshplan.schemas.request import DEFAULT_TIME_LIMIT_S
from meshplan.schemas.units import parse_bytes
from meshplan.solver.contests.buffer_list import write_offsets
from meshplan.solver.contests.problems import (
    BufferList,
    ProblemSummary,
    PublicProblem,
    RematGraph,
    ShardingProblem,
)
from meshplan.solver.contests.text import describe_answer, describe_problem, explain_no_answer
from meshplan.solver.engines.clock import Clock
from meshplan.solver.process.spawning import end_spare_solver

if TYPE_CHECKING:
    from meshplan.solver.contests.answers import ContestTask

CHECK_INTERVAL_S = 0.05
# Checking and writing an answer take less than reading its problem did; exiting takes a moment.
FINISHING_SHARE, EXIT_S = 0.3, 0.3
# A busy machine is slower at both, and a long search does not miss this share of its time.
SPARE_SHARE = 0.005
# An engine is asked to end this long before it is abandoned.
GRACE_S = 0.2


class ProblemFlags(NamedTuple):
    """The parameters of `plan` that apply, under the same names."""

    memory: str | None
    time_limit: float | None
    seed: int
    work_limit: float | None
    deep: bool
    answer_file: Path | None
    as_json: bool


def plan_problem(
    problem: PublicProblem, flags: ProblemFlags, context: typer.Context, started: float
) -> None:
    end_spare_solver()
    _check_flags(problem, flags, context)
    require_extra("solver")
    from meshplan.solver.contests.answers import ContestTask, summarise

    budget = problem.usage_limit if isinstance(problem, ShardingProblem) else None
    if flags.memory is not None:
        budget = parse_bytes(flags.memory)
    limit_s = flags.time_limit or DEFAULT_TIME_LIMIT_S
    finishing_s = FINISHING_SHARE * (time.monotonic() - started) + EXIT_S + SPARE_SHARE * limit_s
    deadline = started + limit_s - finishing_s
    clock = Clock.start(deadline - GRACE_S - time.monotonic())
    task = ContestTask(problem, budget, clock, flags.seed, flags.work_limit, flags.deep)

    with noting_interrupts() as interrupted:
        search = _Search(task)
        search.follow(deadline, interrupted)
        finding, found_at = search.latest
        summary = summarise(task, finding)
        times = {"solve_time_s": time.monotonic() - started}
        if summary.step_time_s is not None:
            times["found_after_s"] = found_at - started
        status = _deliver(problem, summary.model_copy(update=times), finding.answer, flags)
    if search.is_alive():  # A compiler or a native solver cannot be interrupted.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    raise typer.Exit(status)


class _Search(threading.Thread):
    """The engine has a thread of its own, so that the time limit and Ctrl-C always hold."""

    def __init__(self, task: "ContestTask") -> None:
        from meshplan.solver.contests.answers import EngineResult

        super().__init__(daemon=True)
        self._task = task
        self._failure: Exception | None = None
        self.latest = (EngineResult(), time.monotonic())

    def run(self) -> None:
        from meshplan.solver.contests.answers import EngineResult, search

        def keep(finding: EngineResult) -> None:
            before, found_at = self.latest
            if finding.answer != before.answer:
                found_at = time.monotonic()
            self.latest = (finding, found_at)

        try:
            search(self._task, keep)
        except Exception as failure:
            self._failure = failure

    def follow(self, deadline: float, interrupted: threading.Event) -> None:
        self.start()
        with live_status("Solving") as show:
            while self.is_alive() and not interrupted.is_set() and time.monotonic() < deadline:
                self.join(CHECK_INTERVAL_S)
                show(f"Solving: {self._progress()}")
        if self._failure:
            raise self._failure

    def _progress(self) -> str:
        best, budget = self.latest[0], self._task.budget
        if best.peak is None or (budget is not None and best.peak > budget):
            return "no answer yet"
        return f"best {best.cost:,.15g}, bound {best.cost_bound:,.15g}"


def _check_flags(problem: PublicProblem, flags: ProblemFlags, context: typer.Context) -> None:
    usable = {"model", *ProblemFlags._fields}
    if not isinstance(problem, RematGraph):
        usable.remove("deep")
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name not in usable and source and source.name == "COMMANDLINE":
            flag = "/".join(parameter.opts + parameter.secondary_opts)
            cure = (
                "Save its answer with --answer FILE" if "-o" in parameter.opts else "Leave it out"
            )
            raise InputError(
                f"{flag} does not apply to this file, a public problem that is solved here and "
                f"needs no devices. {cure}."
            )
    for flag, limit in (("--time-limit", flags.time_limit), ("--work-limit", flags.work_limit)):
        if limit is not None and not 0 < limit < math.inf:
            raise InputError(f"{flag} is {limit}. Give a number above 0.")
    if not 0 <= flags.seed < 2**31:
        raise InputError(f"--seed is {flags.seed}. Give a number from 0 to {2**31 - 1}.")


def _deliver(
    problem: PublicProblem, summary: ProblemSummary, answer: list[int] | None, flags: ProblemFlags
) -> ExitStatus:
    if flags.as_json:
        print(summary.model_dump_json(indent=2))
    else:
        say(describe_problem(problem), "bold")
    if answer is None or summary.step_time_s is None:
        say(explain_no_answer(summary), stderr=flags.as_json)
        return EXIT_STATUSES[summary.status]
    if not flags.as_json:
        say(describe_answer(problem, summary))
    if path := flags.answer_file:
        try:
            path.write_bytes(_answer_text(problem, answer).encode())
        except OSError as error:
            complain(InputError(f"Cannot write {path}: {error.strerror}."))
            return ExitStatus.BAD_INPUT
    if not flags.as_json:
        say(f"\nWrote {path}." if path else "\nAdd --answer FILE to save the answer.")
    return ExitStatus.OK


def _answer_text(problem: PublicProblem, answer: list[int]) -> str:
    if isinstance(problem, BufferList):
        return write_offsets(problem, answer)
    if isinstance(problem, RematGraph):
        return json.dumps([problem.nodes[index].id for index in answer]) + "\n"
    return json.dumps(answer) + "\n"
