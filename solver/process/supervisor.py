"""Runs solves in a child process, under a deadline and a memory cap that are kept from outside.

CP-SAT's time limit is soft, its memory limit does nothing, and it can abort natively.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Self

from meshplan.schemas.errors import InputError, MeshplanError, require_extra
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Progress, Summary
from meshplan.schemas.units import format_bytes
from meshplan.solver.process.child import Message, read_messages, write_message
from meshplan.solver.search.time_limit import too_late

CHECK_INTERVAL_S = 0.1
START_TIMEOUT_S = 120.0
DEFAULT_GRACE_S = 20.0
DEFAULT_MEMORY_SHARE = 0.8


class SolverError(MeshplanError):
    """The solver crashed, or passed its memory cap, before it had a plan."""


@dataclass(frozen=True)
class SupervisedAnswer(Answer):
    """The answer of a child, or the best plan that it had sent when it was stopped."""

    interrupted: bool = False
    """The solve was cut short, so a solve with the same time limit might do better."""


@dataclass(frozen=True)
class _Interruption:
    """Why a child was stopped, or died. A fault with no plan is an error."""

    cause: str
    is_fault: bool = False


def spawn(module: str, *, stdout: int | None = None) -> subprocess.Popen[bytes]:
    """Runs one of our modules in a new interpreter, with a pipe as its standard input.

    Unlike `multiprocessing`, this never imports the caller's script again. The new session
    keeps Ctrl-C for the parent, which decides what to save.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.PIPE,
        stdout=stdout,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    )


class _Child:
    """A process and its pipes. Threads work the pipes, so a stuck child blocks no caller."""

    def __init__(self, module: str) -> None:
        import psutil

        self.process = spawn(module, stdout=subprocess.PIPE)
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
        module: str = "meshplan.solver.process.child",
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
        start_json: bytes | None = None,
        workers: int | None = None,
        began: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        should_stop: Callable[[], bool] | None = None,
    ) -> SupervisedAnswer:
        """Solves; an interrupted solve ends with its best verified plan and a warning.

        The graph and the starting plan come as JSON, gzipped or not, as only the child reads
        them. `should_stop` is asked about ten times a second. The time limit runs from `began`
        on the monotonic clock, or else from when the child, once started, takes up the graph.
        """
        self.preload(graph_json)
        child = self._child
        child.graph_json = None
        if start_json is not None:
            child.outbox.put(Message("start", start_json))
        child.outbox.put(Message("workers", json.dumps(workers).encode()))
        child.outbox.put(Message("began", json.dumps(began).encode()))
        child.outbox.put(Message("request", request.to_bytes()))
        began = began or time.monotonic()
        try:
            end, plan_json = self._follow(request, on_progress, should_stop)
        except BaseException:
            child.kill()
            raise
        if isinstance(end, _Interruption):
            child.kill()
            return _salvage(request, end, plan_json, time.monotonic() - began)
        if end.kind == "bad_input":
            raise InputError(json.loads(end.payload))
        plan = Plan.from_bytes(plan_json) if plan_json and end.kind == "solved" else None
        return SupervisedAnswer(Summary.from_bytes(end.payload), plan)

    def _follow(
        self,
        request: Request,
        on_progress: Callable[[Progress], None] | None,
        should_stop: Callable[[], bool] | None,
    ) -> tuple[Message | _Interruption, bytes | None]:
        """Reads messages until the solve ends. Returns how it ended, and the last plan."""
        child = self._child
        allowed_s = request.time_limit_s + self._grace_s
        deadline = time.monotonic() + (allowed_s if child.ready else START_TIMEOUT_S)
        plan_json = None
        while True:
            try:
                message = child.inbox.get(timeout=CHECK_INTERVAL_S)
            except queue.Empty:
                message = Message("silent")
            match message.kind:
                case "ready":
                    child.ready = True
                    deadline = time.monotonic() + allowed_s
                case "progress" if on_progress:
                    on_progress(Progress.model_validate_json(message.payload))
                case "plan":
                    plan_json = message.payload
                case "solved" | "no_plan" | "bad_input":
                    return message, plan_json
                case "failed":
                    return _Interruption(f"failed ({json.loads(message.payload)})", True), plan_json
                case "exited":
                    return _Interruption(_describe_exit(child.process.wait()), True), plan_json
            if child.inbox.empty() and (end := self._reason_to_kill(deadline, should_stop)):
                return end, plan_json

    def _reason_to_kill(
        self, deadline: float, should_stop: Callable[[], bool] | None
    ) -> _Interruption | None:
        if should_stop and should_stop():
            return _Interruption("was stopped")
        if time.monotonic() > deadline:
            return _Interruption("overran its time limit and was stopped")
        if self._child.resident_bytes() > self._memory_cap_bytes:
            cap = format_bytes(self._memory_cap_bytes)
            return _Interruption(f"passed its own memory cap of {cap}", True)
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


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"


def _salvage(
    request: Request, end: _Interruption, plan_json: bytes | None, elapsed_s: float
) -> SupervisedAnswer:
    if plan_json is not None:
        plan = Plan.from_bytes(plan_json)
        warnings = (*plan.summary.warnings, f"The solver {end.cause}; this is its best plan.")
        summary = plan.summary.model_copy(update={"warnings": warnings, "solve_time_s": elapsed_s})
        return SupervisedAnswer(summary, plan, interrupted=True)
    sentence = f"The solver {end.cause} before it had a plan."
    if end.is_fault:
        raise SolverError(f"{sentence} Ask for a recipe, or a mesh of fewer axes, to need less.")
    return SupervisedAnswer(Summary.unknown(request, sentence, elapsed_s), None, interrupted=True)
