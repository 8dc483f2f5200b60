"""Runs solves in a child process, under a deadline and a memory cap that are kept from outside.

CP-SAT's time limit is soft, its memory limit does nothing, and it can abort natively. A child
sends the choices of each plan that it shows, so another can go on from there.
"""

import contextlib
import json
import logging
import math
import queue
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Literal, NamedTuple, Self

from meshplan.schemas.errors import InputError, MeshplanError, require_extra
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Progress, Summary
from meshplan.schemas.units import format_bytes
from meshplan.solver.process.child import Message, Task, WarmStart, read_messages, write_message
from meshplan.solver.process.spawning import SOLVER_MODULE, spawn_solver
from meshplan.solver.search.time_limit import too_late

CHECK_INTERVAL_S = 0.1
START_TIMEOUT_S = 120.0
DEFAULT_GRACE_S = 20.0
DEFAULT_MEMORY_SHARE = 0.8
MOST_DEATHS = 3
MOST_STARTS = 8
SAME_COST = 1e-9

log = logging.getLogger("meshplan.solver")


class SolverError(MeshplanError):
    """The solver kept dying, or passed its memory cap, before it had a plan."""


class _Interruption(NamedTuple):
    """Why a child gave no answer. Only after a death may the same run go otherwise."""

    kind: Literal["stop", "fault", "death"]
    cause: str


@dataclass
class _Course:
    """The best that the children of one solve have shown, and who is to hear of it."""

    request: Request
    best: WarmStart | None
    on_progress: Callable[[Progress], None] | None = None
    on_best: Callable[[WarmStart], None] | None = None
    should_stop: Callable[[], bool] | None = None
    shown: Progress | None = None

    @property
    def cost(self) -> float:
        return math.inf if self.best is None or self.best.cost is None else self.best.cost

    @property
    def has_plan(self) -> bool:
        return self.cost < math.inf or bool(self.shown and self.shown.step_time_s is not None)

    def note_best(self, best: WarmStart) -> None:
        if (best.cost or 0.0) <= self.cost * (1 + SAME_COST):
            self.best = best
            if self.on_best:
                self.on_best(best)

    def note_progress(self, progress: Progress) -> None:
        """A new child prices the recipes before its start, which must not show as a step back."""
        is_for_time = self.request.options.objective == "time"
        if is_for_time and 0 < self.cost < (progress.step_time_s or math.inf):
            gap = max(0.0, 1 - (progress.lower_bound_s or 0.0) / self.cost)
            progress = progress.model_copy(update={"step_time_s": self.cost, "gap": gap})
        self.shown = progress
        if self.on_progress:
            self.on_progress(progress)


class _Child:
    """A process and its pipes. Threads work the pipes, so a stuck child blocks no caller."""

    def __init__(self, module: str) -> None:
        import psutil

        self.process = spawn_solver(module)
        self.ready = False
        self.graph_json: bytes | None = None
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._usage = psutil.Process(self.process.pid)
        threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True).start()
        threading.Thread(target=self._write, args=(self.process.stdin,), daemon=True).start()

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for message in read_messages(stream):
                self.inbox.put(message)
        self.inbox.put(Message("exited"))

    def _write(self, stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stream:  # The reader reports a dead child.
            for message in iter(self.outbox.get, None):
                write_message(stream, message)

    def resident_bytes(self) -> int:
        import psutil

        try:
            return int(self._usage.memory_info().rss)
        except psutil.NoSuchProcess:
            return 0

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.outbox.put(None)


class SolverProcess:
    """A child that stays warm between solves, and is replaced when it has to be killed.

    It is killed `grace_s` after a request's time limit, or above `memory_cap_bytes` of resident
    memory (by default, 80% of the machine's). It solves one request at a time.
    """

    def __init__(
        self,
        *,
        memory_cap_bytes: int | None = None,
        grace_s: float = DEFAULT_GRACE_S,
        module: str = SOLVER_MODULE,
    ) -> None:
        require_extra("solver")
        import psutil

        self._memory_cap_bytes = memory_cap_bytes or int(
            psutil.virtual_memory().total * DEFAULT_MEMORY_SHARE
        )
        self._grace_s = grace_s
        self._module = module
        self._child = _Child(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.kill()

    def warm(self) -> None:
        """Starts a new child if the last one has ended."""
        if self._child.process.poll() is not None:
            self._child.kill()
            self._child = _Child(self._module)

    def preload(self, graph_json: bytes) -> None:
        """Lets the child read the graph of the next solve while the caller does other work."""
        self.warm()
        if self._child.graph_json is not graph_json:
            self._child.graph_json = graph_json
            self._child.outbox.put(Message("graph", graph_json))

    def solve(
        self,
        graph_json: bytes,
        request: Request,
        *,
        start: WarmStart | None = None,
        workers: int | None = None,
        began: float | None = None,
        is_hash_known: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
        on_best: Callable[[WarmStart], None] | None = None,
        should_stop: Callable[[], bool] | None = None,
    ) -> Answer:
        """Solves a request on a graph, which comes as JSON, gzipped or not.

        A child that dies is started again from the best plan so far, with the whole time limit.
        If it keeps dying, fails, passes a limit or is stopped, a new one only writes that plan,
        whose summary is then `interrupted`.

        `should_stop` is asked about ten times a second, and may raise to give the solve up. The
        time limit runs from `began` on the monotonic clock, or else from when the child, once
        started, takes up the graph.
        """
        task = Task(request=request, workers=workers, began=began, is_hash_known=is_hash_known)
        course = _Course(request, start, on_progress, on_best, should_stop)
        began = began or time.monotonic()
        end = self._run(graph_json, task, course)
        if isinstance(end, Answer):
            return end
        if course.has_plan:
            writing = Task(request=request, workers=workers, may_search=False)
            written = self._run(graph_json, writing, _Course(request, course.best))
            if isinstance(written, Answer):
                return _cut_short(written, end.cause, course.shown, time.monotonic() - began)
            end = written
        sentence = f"The solver {end.cause} before it had a plan."
        if end.kind != "stop":
            cure = "Ask for a recipe, or a mesh of fewer axes, to need less."
            raise SolverError(f"{sentence} {cure}")
        summary = Summary.unknown(request, sentence, time.monotonic() - began)
        return Answer(summary.model_copy(update={"interrupted": True}), None)

    def _run(self, graph_json: bytes, task: Task, course: _Course) -> Answer | _Interruption:
        """Gives the task to one child after another, while they die."""
        starts = deaths = 0
        while True:
            self.preload(graph_json)
            child = self._child
            child.graph_json = None
            task = task.model_copy(update={"start": course.best})
            child.outbox.put(Message("task", task.model_dump_json().encode()))
            try:
                end = self._follow(course)
            except BaseException:
                child.kill()
                raise
            if isinstance(end, Message):
                return _answer_in(end)
            child.kill()
            # A child that was still starting did not die of the task.
            starts, deaths = starts + 1, deaths + child.ready
            if end.kind != "death" or deaths == MOST_DEATHS or starts == MOST_STARTS:
                return end
            log.warning("The solver %s, and is started again.", end.cause)
            task = task.model_copy(update={"began": None})

    def _follow(self, course: _Course) -> Message | _Interruption:
        """Reads messages until the child has answered, or never will."""
        child = self._child
        allowed_s = course.request.time_limit_s + self._grace_s
        deadline = time.monotonic() + (allowed_s if child.ready else START_TIMEOUT_S)
        while True:
            try:
                message = child.inbox.get(timeout=CHECK_INTERVAL_S)
            except queue.Empty:
                message = Message("silent")
            match message.kind:
                case "ready":
                    child.ready = True
                    deadline = time.monotonic() + allowed_s
                case "best":
                    course.note_best(WarmStart.model_validate_json(message.payload))
                case "progress":
                    course.note_progress(Progress.model_validate_json(message.payload))
                case "solved" | "bad_input":
                    return message
                case "failed":
                    return _Interruption("fault", f"failed ({json.loads(message.payload)})")
                case "exited":
                    return _Interruption("death", describe_exit(child.process.wait()))
            if child.inbox.empty() and (end := self._reason_to_kill(deadline, course.should_stop)):
                return end

    def _reason_to_kill(
        self, deadline: float, should_stop: Callable[[], bool] | None
    ) -> _Interruption | None:
        if should_stop and should_stop():
            return _Interruption("stop", "was stopped")
        if time.monotonic() > deadline:
            return _Interruption("stop", "overran its time limit and was stopped")
        if self._child.resident_bytes() > self._memory_cap_bytes:
            cap = format_bytes(self._memory_cap_bytes)
            return _Interruption("fault", f"passed its own memory cap of {cap}")
        return None


def solve_supervised(
    graph: Graph,
    request: Request,
    *,
    on_progress: Callable[[Progress], None] | None = None,
    should_stop: Callable[[], bool] | None = None,
) -> Answer:
    """One solve in a child of its own."""
    if late := too_late(graph, request, 0.0):
        return Answer(late, None)
    began = time.monotonic()
    with SolverProcess() as solver:
        return solver.solve(
            graph.to_bytes(), request, began=began, on_progress=on_progress, should_stop=should_stop
        )


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"


def _answer_in(message: Message) -> Answer:
    if message.kind == "bad_input":
        raise InputError(json.loads(message.payload))
    summary_json, _, plan_json = message.payload.partition(b"\n")
    return Answer(Summary.from_bytes(summary_json), plan_json or None)


def _cut_short(written: Answer, cause: str, shown: Progress | None, elapsed_s: float) -> Answer:
    """Marks an answer that no whole search led to, and gives it the bound that was shown."""
    summary = written.summary
    if summary.status in ("optimal", "infeasible"):
        return written
    warning = f"The solve was cut short, as the solver {cause}. There may be a better plan."
    update: dict[str, object] = {"interrupted": True, "warnings": (*summary.warnings, warning)}
    time_s, bound_s = summary.step_time_s, shown and shown.lower_bound_s
    is_as_shown = shown and time_s and math.isclose(shown.step_time_s or 0.0, time_s)
    if time_s and bound_s and is_as_shown and (summary.lower_bound_s or 0.0) < bound_s <= time_s:
        update |= {"lower_bound_s": bound_s, "gap": 1 - bound_s / time_s}
    summary = summary.model_copy(update=update | {"solve_time_s": elapsed_s})
    if written.plan is None:
        return Answer(summary, None)
    plan = written.plan.with_summary(summary)
    return Answer(plan.summary, plan)
