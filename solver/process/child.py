"""The solver's process: solves one request after another for `supervisor.SolverProcess`.

Both directions carry messages of the form `KIND LENGTH\\n` and then LENGTH bytes of JSON.

    to the child     graph, start (optional), workers, began, request (which begins the solve)
    to the parent    ready; then per solve any progress and plan, and one of
                     solved (the last plan is the answer), no_plan, bad_input, failed
"""

import contextlib
import gc
import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.solver.collector import PATIENT_THRESHOLDS

if TYPE_CHECKING:
    from meshplan.solver.search.outcome import Outcome


class Message(NamedTuple):
    """One message between the supervisor and the child."""

    kind: str
    payload: bytes = b""


def write_message(stream: IO[bytes], message: Message) -> None:
    stream.write(f"{message.kind} {len(message.payload)}\n".encode() + message.payload)
    stream.flush()


def read_messages(stream: IO[bytes]) -> Iterator[Message]:
    """Ends with the stream. A message that its writer did not live to finish is dropped."""
    while (header := stream.readline()).endswith(b"\n"):
        kind, length = header.decode().split()
        payload = stream.read(int(length))
        if len(payload) == int(length):
            yield Message(kind, payload)


def serve(load_solver: Callable[[], Callable[..., "Outcome"]]) -> None:
    # Whatever a library prints goes to standard error, and cannot break a message.
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    lock = threading.Lock()

    def send(kind: str, payload: bytes = b"") -> None:
        with lock:  # CP-SAT calls back from its own threads.
            write_message(channel, Message(kind, payload))

    solve = load_solver()
    send("ready")
    gc.freeze()
    gc.set_threshold(*PATIENT_THRESHOLDS)
    while True:
        try:
            _run(solve, inbox, send)
        except InputError as error:
            send("bad_input", json.dumps(str(error)).encode())
        except Exception as error:
            traceback.print_exc()
            send("failed", json.dumps(f"{type(error).__name__}: {error}").encode())
        gc.collect()


def _listen(inbox: queue.SimpleQueue[Message]) -> None:
    for message in read_messages(os.fdopen(os.dup(sys.stdin.fileno()), "rb")):
        inbox.put(message)
    os._exit(0)  # The parent is gone, and nothing gentler stops native code.


def _run(
    solve: Callable[..., "Outcome"],
    inbox: queue.SimpleQueue[Message],
    send: Callable[[str, bytes], None],
) -> None:
    task: dict[str, bytes] = {}
    graph: Graph | InputError | None = None
    while "request" not in task:
        kind, payload = inbox.get()
        task[kind] = payload
        if kind == "graph":  # Read at once, while the parent may still be reading it too.
            taken_up = time.monotonic()
            try:
                graph = Graph.from_bytes(task.pop(kind))
                _ = graph.hash
            except InputError as error:
                graph = error
    if isinstance(graph, InputError):
        raise graph
    start = None
    if "start" in task:
        with contextlib.suppress(InputError):  # A damaged start is only a lost warm start.
            start = Plan.from_bytes(task["start"])
    summary, plan = solve(
        graph,
        Request.from_bytes(task["request"]),
        start=start,
        workers=json.loads(task["workers"]),
        spent_s=time.monotonic() - (json.loads(task["began"]) or taken_up),
        on_progress=lambda progress: send("progress", progress.model_dump_json().encode()),
        on_plan=lambda incumbent: send("plan", incumbent.to_bytes()),
    )
    if plan is not None:
        send("plan", plan.to_bytes())
    send("no_plan" if plan is None else "solved", summary.to_bytes())


def _load_solver() -> Callable[..., "Outcome"]:
    import meshplan.solver.search.solve  # noqa: F401  (paid for before the first request)
    from meshplan.solver import solve

    return solve


if __name__ == "__main__":
    serve(_load_solver)
