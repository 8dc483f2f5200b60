"""Turns bodies into checked documents. Large ones are read in another process, so this
module imports little, and its functions return only small records and bytes."""

import gzip
from typing import NamedTuple

from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import Request
from meshplan.simulator.resolve import resolve_job_request


class PackedGraph(NamedTuple):
    hash: str
    content: bytes


class Submission(NamedTuple):
    request: Request
    priority: int
    graph: PackedGraph | None


def read_graph(body: bytes) -> PackedGraph:
    return _pack(Graph.from_bytes(body))


def read_submission(body: bytes) -> Submission:
    asked = JobRequest.from_bytes(body)
    graph = _pack(asked.graph) if isinstance(asked.graph, Graph) else None
    return Submission(resolve_job_request(asked), asked.priority, graph)


def _pack(graph: Graph) -> PackedGraph:
    return PackedGraph(graph.hash, gzip.compress(graph.to_bytes(), compresslevel=6))
