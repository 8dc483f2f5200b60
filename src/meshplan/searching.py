"""From a model or its name to the best set-up: what `meshplan search` and `meshplan.search` share.

A source is captured at the sizes that the question needs, and its answer is kept beside its graphs.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from meshplan.adapters.captures import CAPTURE_FLAGS, Source, capture_flags
from meshplan.schemas.capture import CAPTURED_ROWS
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import ANY_GRAPH, Request
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import SetupAnswer, SetupRequest, SetupSearch
from meshplan.schemas.summary import Summary
from meshplan.simulator.cost.presets import capture_defaults
from meshplan.simulator.resolve import resolve_job_request
from meshplan.simulator.restated import restated
from meshplan.solver import PLANNER_VERSION
from meshplan.solver.collector import patient_collector
from meshplan.solver.process.pool import SolverPool
from meshplan.solver.studies.largest import check_s
from meshplan.solver.studies.longest import LengthSearch, answering_length, is_as_fast
from meshplan.solver.studies.rebatch import RebatchError, rebatch
from meshplan.solver.studies.rival import beside_own_runtime
from meshplan.solver.studies.setups import is_plain, resolve_search, rows_to_capture, search_setups


@dataclass(frozen=True)
class Question:
    """A search as the user asks it. `fields` has those that `SetupRequest` adds to a job's."""

    model: Graph | str
    devices: str | Devices
    memory: str | int | float | None = None
    time_limit: str | float | None = None
    options: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    capture: dict[str, Any] = field(default_factory=dict)
    server: str | None = None
    cache: bool = True


class Watcher:
    """Hears how a search goes, and may stop it."""

    def is_stopped(self) -> bool:
        return False

    def show(self, status: str) -> None:
        """Hears what is being done."""

    @contextlib.contextmanager
    def solving(self) -> Iterator[None]:
        """Surrounds local solves, which end with their best plans once it `is_stopped`."""
        yield


def answer(question: Question, watcher: Watcher | None = None) -> SetupAnswer:
    """Raises `InputError` for a bad question, where possible before anything is captured."""
    with patient_collector(), _Search(question, watcher or Watcher()) as search:
        found = search.run()
    return replace(found, search=found.search.with_run(search.asked))


class _Search(contextlib.ExitStack):
    def __init__(self, question: Question, watcher: Watcher) -> None:
        super().__init__()
        self._question, self._watcher = question, watcher
        fields = {name: value for name, value in question.fields.items() if value is not None}
        if fields.get("largest", "seq") not in ("batch", "seq"):
            raise InputError(f"largest is {fields['largest']!r}. Write batch or seq.")
        self._seeks_length = fields.get("largest") == "seq" and bool(fields.pop("largest"))
        limits = (question.memory, question.time_limit)
        job = JobRequest.of(ANY_GRAPH, question.devices, *limits, question.options)
        self.asked = SetupRequest.around(job, **fields)
        self.request = resolve_search(self.asked)
        self._flags = _flags_on(self.request.devices, question.capture)
        self._solves = itertools.count(1)

    def run(self) -> SetupAnswer:
        model = self._question.model
        if isinstance(model, Graph):
            if self._seeks_length:
                raise InputError(
                    "A graph has one length. To seek the longest, give an hf: or py: source."
                )
            return self._compared(self._search(model, self.asked), model)
        source = Source(model, reads_cache=self._question.cache)
        key = self._key()
        with contextlib.suppress(InputError):
            if self._question.server is None and (parts := source.recall(key)):
                return _unpacked(*parts)
        if self._question.server is None:
            _ = self._pool  # The solver starts on another core during the capture.
        found = self._longest(source) if self._seeks_length else self._fastest(source)
        if self._question.server is None and self._is_final(found):
            documents = filter(None, (found.search, found.graph, found.plan))
            source.keep(key, [document.to_bytes() for document in documents])
        return found

    def _key(self) -> object:
        unread = {"devices", "memory", "tokens", "price"}
        asked = self.asked.model_dump(mode="json", exclude=unread)
        request = self.request.model_dump(mode="json")
        return [asked, request, self._flags, self._seeks_length, PLANNER_VERSION]

    def _is_final(self, found: SetupAnswer) -> bool:
        """Whether asking again could only repeat it."""
        summaries = (setup.summary for setup in found.search.setups if setup.summary)
        if self._watcher.is_stopped() or any(summary.interrupted for summary in summaries):
            return False
        if found.search.largest and found.search.largest.limit is None:  # It was cut short.
            return False
        has_failures = any(setup.error for setup in found.search.setups)
        return (found.plan is not None or found.search.is_refused) and not has_failures

    def _fastest(self, source: Source) -> SetupAnswer:
        asked = self.asked
        if asked.global_batch is None and not asked.largest:
            rows = self.request.devices.count * (asked.micro_batch or 1)
            rows = (self._flags.get("batch") or rows) * asked.options.in_flight
            asked = asked.model_copy(update={"global_batch": rows})
        graph = self._captured(source, asked)
        if asked.time_limit_s is None and is_plain(asked, self.request):
            # On one device the first seconds give nearly all of the gain.
            asked = asked.model_copy(update={"time_limit_s": check_s(graph)})
        return self._compared(self._search(graph, asked), graph)

    def _compared(self, found: SetupAnswer, captured: Graph) -> SetupAnswer:
        if self._watcher.is_stopped():
            return found
        search = partial(self._search, subject="In meshplan's own runtime")
        return beside_own_runtime(found, captured, self.asked, search)

    def _longest(self, source: Source) -> SetupAnswer:
        """Captures and tries lengths on the leanest set-up; then seeks the fastest set-up."""
        most = self._flags.get("seq") or source.longest_length()
        lengths = LengthSearch(self.asked, most, "seq" not in self._flags, self._flags.get("batch"))
        tried: dict[int, SetupSearch] = {}
        kept: tuple[Graph, SetupAnswer] | None = None
        while (length := lengths.next_length(tried)) and not (kept and self._watcher.is_stopped()):
            graph = self._captured(source, lengths.lean, seq=length)
            found = self._search(graph, lengths.check(length, graph), f"{length:,} tokens")
            tried[length] = found.search
            if answering_length(tried) == length:
                kept = graph, found
        assert kept
        graph, found = kept
        if (last := lengths.last_search(tried)) and not self._watcher.is_stopped():
            free = self._search(graph, last)
            found = free if is_as_fast(free.search, found.search) else found
        found = self._compared(found, graph)
        return replace(found, search=lengths.concluded(tried, found.search))

    def _captured(self, source: Source, asked: SetupRequest, **flags: Any) -> Graph:
        rows = rows_to_capture(asked, self.request, self._flags.get("batch"))
        flags = self._flags | flags | {"batch": rows}
        length = f" at {flags['seq']:,} tokens" if "seq" in flags else ""
        self._watcher.show(f"Capturing {source.name}{length}")
        return source.graph(**flags)

    def _search(self, captured: Graph, asked: SetupRequest, subject: str = "") -> SetupAnswer:
        graph = restated(captured, asked.options.runtime)
        asked = asked.model_copy(update={"graph": graph})
        lead = f"{subject}: " if subject else ""
        if self._question.server is None:
            found = self._here(graph, asked, lead)
        else:
            found = self._on_service(self._question.server, asked, lead)
        roles = ("parameter", "gradient", "state")
        state_bytes = sum(tensor.size_bytes for tensor in graph.tensors if tensor.role in roles)
        return replace(found, search=found.search.model_copy(update={"state_bytes": state_bytes}))

    @cached_property
    def _pool(self) -> SolverPool:
        return self.enter_context(SolverPool(self._watcher.is_stopped))

    def _here(self, graph: Graph, asked: SetupRequest, lead: str) -> SetupAnswer:
        pool, watcher = self._pool, self._watcher

        def solve(graph: Graph, request: Request, start: Plan | None) -> Answer:
            mesh, options = "x".join(map(str, request.mesh or (1,))), request.options
            what = f"{'a stage' if options.pipelined else 'the step'} on mesh {mesh}"
            passes = f", in {options.passes} passes" * (options.passes > 1)
            watcher.show(f"{lead}Solve {next(self._solves)}: {what}{passes}")
            return pool.solve(graph, request, start)

        watcher.show(f"{lead}Listing the set-ups")
        with watcher.solving():
            return search_setups(graph, asked, solve, watcher.is_stopped, pool.lanes)

    def _on_service(self, server: str, asked: SetupRequest, lead: str) -> SetupAnswer:
        from meshplan.client import Client

        def on_update(search: SetupSearch) -> None:
            states = [setup.state for setup in search.setups]
            counts = f"{states.count('solved')} solved, {states.count('solving')} under way"
            self._watcher.show(f"{lead}Set-ups: {counts}")

        self._watcher.show(f"{lead}Asking the service")
        with Client(server) as client:
            return client.search(asked, on_update)


def _flags_on(devices: Devices, given: dict[str, Any]) -> dict[str, Any]:
    """The flags of a capture, with the defaults that suit these devices."""
    stated = {name: value for name, value in given.items() if value is not None}
    return capture_flags(capture_defaults(devices) | stated)


def _unpacked(search: bytes, graph: bytes | None = None, plan: bytes | None = None) -> SetupAnswer:
    found = SetupAnswer(SetupSearch.from_bytes(search))
    if graph is None or plan is None:
        return found
    return replace(found, graph=Graph.from_bytes(graph), plan=Plan.from_bytes(plan))


def graph_to_plan(
    model: Graph | str, capture: dict[str, Any], devices: str | Devices, options: dict[str, Any]
) -> Graph:
    """The graph as the options' runtime would run it. By default a source gets a row per rank."""
    if isinstance(model, str):
        request = resolve_job_request(JobRequest.of(ANY_GRAPH, devices, None, None, options))
        count, degrees = request.devices.count, request.options.degrees
        rows = {"batch": degrees.data_ranks(count) if degrees else count}
        model = Source(model).graph(**rows | _flags_on(request.devices, capture))
    return restated(model, options.get("runtime") or OWN_RUNTIME)


def graph_of_plan(model: Graph | str, capture: dict[str, Any], plan: Plan) -> Graph:
    """The graph that a plan is for, if the model gives it. The plan supplies flags left out."""
    runtime, graph_hash = plan.request.options.runtime, plan.request.graph_hash
    if isinstance(model, Graph):
        with contextlib.suppress(InputError):  # The verifier will say that it is another's.
            return model if model.hash == graph_hash else restated(model, runtime)
        return model
    shapes = (t.shape for t in plan.tensors.values() if t.role == "input" and t.shape)
    rows, *others = next(shapes, (1,))
    recorded = plan.capture.model_dump(include=set(CAPTURE_FLAGS)) if plan.capture else {}
    if plan.capture and plan.capture.config.get("quantization_config"):
        del recorded["quantize"]
    if model.startswith("hf:") and others:
        recorded["seq"] = others[-1]
    flags = capture_flags({"batch": rows, "target": plan.target} | recorded | capture)
    source, rows = Source(model), flags["batch"]
    graph = restated(source.graph(**flags), runtime)
    if graph.hash != graph_hash and rows != CAPTURED_ROWS:  # A search scales its own capture.
        with contextlib.suppress(RebatchError):
            return rebatch(
                restated(source.graph(**flags | {"batch": CAPTURED_ROWS}), runtime), rows
            )
    return graph


def is_search(options: dict[str, Any], fields: dict[str, Any]) -> bool:
    """Whether what `plan` was asked takes a search: a pipeline, or a batch in several passes."""
    degrees = JobRequest.of(ANY_GRAPH, "cpu", None, None, options).options.degrees or Degrees()
    return (degrees.pp or 1) * (degrees.vpp or 1) > 1 or any(v is not None for v in fields.values())


def refusal_of(search: SetupSearch, question: Question) -> Summary:
    """The summary of a search without a plan. Raises `InputError` if its set-ups only failed."""
    summary = search.nearest
    if summary is None:
        for error in filter(None, (setup.error for setup in search.setups)):
            raise InputError(error)
        request = _Search(question, Watcher()).request
        summary = Summary.unknown(request, "No set-up was solved.")
    return summary.model_copy(update={"status": "infeasible" if search.is_refused else "unknown"})
