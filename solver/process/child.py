"""The solver's process: solves one request after another for `supervisor.SolverProcess`.

Both directions carry messages of the form `KIND LENGTH\\n` and then LENGTH bytes of JSON.

    to the child     graph, then task (which begins the solve)
    to the parent    ready; then per solve any best and progress, and one of
                     solved (a summary, and on a second line any plan), bad_input, failed
"""

import gc
import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from meshplan.schemas.document import Record
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Choices
from meshplan.schemas.request import Request
from meshplan.solver.collector import PATIENT_THRESHOLDS, patient_collector

if TYPE_CHECKING:
    from meshplan.solver.search.outcome import Outcome


Preparation = Callable[[Graph], Iterable[object]]
"""Work that any solve of a graph will need, which is done piece by piece until its task comes."""


class Message(NamedTuple):
    """One message between the supervisor and the child."""

    kind: str
    payload: bytes = b""


class WarmStart(Record):
    """The choices of a plan. If it is known to fit the request, `cost` is its objective's value."""

    choices: Choices
    cost: float | None = None


class Task(Record):
    """One run of the solver. Without `may_search` it only writes the plan of its start.

    The time limit runs from `began` on the monotonic clock, or else from taking up the graph.
    """

    request: Request
    start: WarmStart | None = None
    workers: int | None = None
    began: float | None = None
    may_search: bool = True
    is_hash_known: bool = False
    """The parent took the request's hash from this very graph, so it need not be taken again."""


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


def serve(
    load_solver: Callable[[], Callable[..., "Outcome"]],
    prepare: Preparation = lambda _: (),
) -> None:
    gc.set_threshold(*PATIENT_THRESHOLDS)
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
    while True:
        try:
            _run(solve, prepare, inbox, send)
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


@lru_cache(maxsize=1)
def _read_graph(graph_json: bytes) -> Graph:
    return Graph.from_bytes(graph_json)


def _run(
    solve: Callable[..., "Outcome"],
    prepare: Preparation,
    inbox: queue.SimpleQueue[Message],
    send: Callable[[str, bytes], None],
) -> None:
    graph: Graph | InputError | None = None
    # A graph is read at once, while the parent may still be reading it too.
    while (message := inbox.get()).kind == "graph":
        taken_up = time.monotonic()
        try:
            graph = _read_graph(message.payload)
            pieces = iter(prepare(graph))
            while inbox.empty() and next(pieces, None) is not None:
                pass
        except InputError as error:
            graph = error
    if isinstance(graph, InputError):
        raise graph
    assert graph is not None
    task = Task.model_validate_json(message.payload)
    if task.is_hash_known:
        graph.__dict__["hash"] = task.request.graph_hash

    def send_best(choices: Choices, cost: float) -> None:
        send("best", WarmStart(choices=choices, cost=cost).model_dump_json().encode())

    with patient_collector(len(graph.ops)):
        summary, plan = solve(
            graph,
            task.request,
            may_search=task.may_search,
            start=task.start and task.start.choices,
            workers=task.workers,
            spent_s=time.monotonic() - (task.began or taken_up) if task.may_search else 0.0,
            on_progress=lambda progress: send("progress", progress.model_dump_json().encode()),
            on_choices=send_best,
        )
        send("solved", summary.to_bytes() + b"\n" + (plan.to_bytes() if plan else b""))


def _load_solver() -> Callable[..., "Outcome"]:
    from meshplan.solver.search.parameters import Parameters
    from meshplan.solver.search.solve import solve
    from meshplan.solver.search.stages import FIRST_STAGES, STAGE_NAMES
    from meshplan.solver.space.analyses import Analyses

    analyses = Analyses()
    later = frozenset(STAGE_NAMES).difference(stage.__name__ for stage in FIRST_STAGES)

    def run(graph: Graph, request: Request, *, may_search: bool, **others: Any) -> "Outcome":
        parameters = None if may_search else Parameters(off=later)
        return solve(graph, request, parameters=parameters, analyses=analyses, **others)

    return run


def _prepare(graph: Graph) -> Iterator[object]:
    """The costliest of the facts that a graph keeps."""
    from meshplan.simulator.cost.prices import weight_tensors
    from meshplan.simulator.cost.reserve import kept_sizes
    from meshplan.simulator.pins import unrepeatable_ops
    from meshplan.simulator.verifier.versions import versions_read
    from meshplan.solver.emit.plan import tensors_json

    facts = (weight_tensors, unrepeatable_ops, kept_sizes, versions_read, tensors_json)
    return (fact(graph) for fact in facts)


if __name__ == "__main__":
    serve(_load_solver, _prepare)
