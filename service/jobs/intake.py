"""Turns bodies into checked documents.

Large ones are read in another process, so this module imports little, and its functions return
only small records and bytes.
"""

import contextlib
import gc
import gzip
import io
import json
import resource
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic_core import PydanticSerializationError

from meshplan.adapters.onnx import is_onnx, parse_dims, read_onnx
from meshplan.schemas.document import decode_json, decode_json_or_yaml, decompress
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.schemas.studies import JOBS_PER_SETUP, FrontierRequest, SetupRequest
from meshplan.service.db.cache import cache_key
from meshplan.service.db.tables import PackedGraph
from meshplan.service.jobs.screening import screen
from meshplan.service.limits import Limits, check_graph_content, check_request, most_strategies
from meshplan.simulator.resolve import resolve_job_request
from meshplan.simulator.restated import restated
from meshplan.solver.collector import PATIENT_THRESHOLDS
from meshplan.solver.studies.frontier import first_request
from meshplan.solver.studies.pipelines.study import Winner
from meshplan.solver.studies.rewriting import Ends, Rewriter

LONGEST_TITLE = 120
T = TypeVar("T")
BodyReader = Callable[[bytes, Limits], T]


class Submission(NamedTuple):
    """A checked request with its cache key, and its graph if that may not be stored yet."""

    request: Request
    key: str
    priority: int = 0
    graph: PackedGraph | None = None


Part = tuple[int | None, tuple[int, int] | None]
"""The batch and the units of a trial's graph."""


class Rewritten(NamedTuple):
    """The graph of a trial; for a stage, with what that shares with others."""

    graph: PackedGraph
    ends: Ends | None


class SetupTurn(NamedTuple):
    """One call of a search over set-ups. `asked` names its graph by hash, and no jobs."""

    asked: SetupRequest
    jobs: tuple[str, ...]
    graph: PackedGraph | None


class FrontierTurn(NamedTuple):
    """One call of a frontier."""

    first: Submission
    solves: int
    jobs: tuple[str, ...]


@dataclass(frozen=True)
class GraphReader:
    """Reads a graph or an ONNX model. Equal readers are equal, so they share their work."""

    dims: tuple[str, ...] = ()
    file_name: str = ""

    def __call__(self, body: bytes, limits: Limits) -> PackedGraph:
        body, dims = decompress(body), parse_dims(self.dims)
        if is_onnx(body):
            graph = read_onnx(body, dims, self.file_name.partition(".")[0])
            check_graph_content(graph.model_dump(mode="json", include={"ops", "tensors"}), limits)
            return pack(graph)
        if dims:
            raise InputError("Dimensions are for ONNX models, and this is none. Leave them out.")
        content = decode_json(body)
        check_graph_content(content, limits)
        with _whole_characters():
            return pack(Graph.parse(content))


@dataclass(frozen=True)
class YamlReader:
    """Passes a YAML body to another reader, as JSON."""

    reader: BodyReader[Any]

    def __call__(self, body: bytes, limits: Limits) -> Any:
        try:
            as_json = json.dumps(decode_json_or_yaml(body), default=str).encode()
        except TypeError:
            raise InputError("A key in the YAML is no name. Put it in quotes.") from None
        screen(io.BytesIO(as_json), limits)
        return self.reader(as_json, limits)


def read_frontier_turn(body: bytes, limits: Limits) -> FrontierTurn:
    with _whole_characters():
        asked = FrontierRequest.parse(_decode_request(body, limits))
        limits.require(
            "max_search_solves", asked.solves, "The frontier has {} solves", "Use fewer."
        )
        first = first_request(asked)
        limited = {"memory": f"{first.memory_budget_bytes}B", "time_limit_s": first.time_limit_s}
        whole = _submission(asked.model_copy(update=limited), limits)
        return FrontierTurn(whole, asked.solves, asked.jobs)


def read_submission(body: bytes, limits: Limits) -> Submission:
    with _whole_characters():
        return _submission(JobRequest.parse(_decode_request(body, limits)), limits)


def read_setup_turn(body: bytes, limits: Limits) -> SetupTurn:
    with _whole_characters():
        asked = SetupRequest.parse(_decode_request(body, limits))
        solves = max(asked.max_solves, len(asked.jobs) // JOBS_PER_SETUP)
        limits.require("max_search_solves", solves, "The search asks for {} solves", "Allow fewer.")
        search = asked.model_copy(update={"graph": asked.graph_hash, "jobs": ()})
        whole = asked.options.model_copy(update={"degrees": None})
        checked = _submission(asked.model_copy(update={"options": whole}), limits)
        return SetupTurn(search, asked.jobs, checked.graph)


def read_stored_graph(make: Callable[[Graph], T], content: bytes, limits: Limits) -> T:
    decoded = decode_json(content)
    check_graph_content(decoded, limits)
    return make(Graph.parse(decoded))


def pack_parts(parts: Sequence[Part], graph: Graph) -> dict[Part, Rewritten | InputError]:
    """Rewrites a graph for several trials, since reading it takes longer than that does."""
    rewriter, packed = Rewriter(graph), dict[Part, Rewritten | InputError]()
    for part in parts:
        try:
            changed, ends = rewriter.rewritten(*part)
            packed[part] = Rewritten(pack(changed), ends)
        except InputError as error:
            packed[part] = error
    return packed


def pack_pipeline(
    winner: Winner, stages: Sequence[bytes], graph: Graph
) -> tuple[PackedGraph, bytes]:
    """The graph of a search's best pipeline, and its verified plan, from the stages' plans."""
    plans = {plan.summary.plan_id: plan for plan in map(Plan.from_bytes, stages)}
    found = winner.assemble(graph, plans)
    return pack(found.graph), found.plan.to_bytes()


def pack_restated(runtime: str, graph: Graph) -> PackedGraph:
    return pack(restated(graph, runtime))


def _submission(asked: JobRequest, limits: Limits) -> Submission:
    request = resolve_job_request(asked)
    check_request(request, limits)
    if "\0" in request.devices.name:  # PostgreSQL's text cannot hold one.
        raise InputError("The devices' name has a NUL character. Remove it.")
    graph = pack(asked.graph) if isinstance(asked.graph, Graph) else None
    return Submission(request, cache_key(request), asked.priority, graph)


def read_spooled(reader: BodyReader[T], path: str, limits: Limits) -> T:
    """Reads a spooled body. It caps the memory of its process, so call it in one of its own."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    with contextlib.suppress(ValueError):  # A lower cap is in force already.
        resource.setrlimit(resource.RLIMIT_DATA, (limits.max_read_bytes, ceiling))
    gc.set_threshold(*PATIENT_THRESHOLDS)
    return reader(Path(path).read_bytes(), limits)


def pack(graph: Graph) -> PackedGraph:
    content = gzip.compress(graph.to_bytes(), compresslevel=6)
    title = "".join(filter(str.isprintable, graph.title[:LONGEST_TITLE]))
    return PackedGraph(graph.hash, content, most_strategies(graph), title)


def _decode_request(body: bytes, limits: Limits) -> object:
    content = decode_json(body)
    check_graph_content(content.get("graph") if isinstance(content, dict) else None, limits)
    return content


@contextlib.contextmanager
def _whole_characters() -> Iterator[None]:
    try:
        yield
    except (PydanticSerializationError, UnicodeEncodeError):
        raise InputError("A string has half of a surrogate pair. Remove it.") from None
