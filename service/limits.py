"""What one request or project may ask of the service, and the checks of graphs and meshes."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.simulator.cost.strategies import sharding_of

_FACTOR_NAME = re.compile(r"[A-Za-z]\w*")


class Limits(BaseModel):
    """The settings that bound what one request or one project may ask of the service."""

    max_body_bytes: int = Field(
        128 * 2**20, ge=1, description="The largest body, before and after gzip; past it, 413."
    )
    max_depth: int = Field(64, ge=8, le=200, description="The deepest nesting of a body's JSON.")
    max_values: int = Field(
        8_000_000, ge=1, description="The most values in a body, counted by commas."
    )
    max_read_s: float = Field(
        300.0,
        gt=0,
        description="The longest time to check a body, and the longest pause in its upload.",
    )
    max_read_bytes: int = Field(
        8 * 2**30, ge=2**28, description="The most memory with which to check a body."
    )
    max_ops: int = Field(
        300_000, ge=1, description="The most ops in a graph, and the most tensors."
    )
    max_factors: int = Field(64, ge=1, description="The most factors in a sharding rule.")
    max_request_bytes: int = Field(
        2**20, ge=1, description="The largest request, without its graph."
    )
    max_devices: int = Field(2**20, ge=1, description="The most devices in a mesh.")
    max_mesh_axes: int = Field(6, ge=1, description="The most axes of a mesh.")
    max_layout_pairs: int = Field(
        10**9,
        ge=1,
        description="The most pairs of layouts on an edge: an op's most strategies on one axis, "
        "to the power of twice the axes.",
    )
    max_time_limit_s: float = Field(3600.0, gt=0, description="The longest time limit of a solve.")
    max_search_solves: int = Field(
        64, ge=1, description="The most solves of one frontier or search."
    )
    max_layers: int = Field(512, ge=1, description="The most layers in a config to capture.")
    max_capture_s: float = Field(300.0, gt=0, description="The longest time of a capture.")
    max_capture_bytes: int = Field(
        6 * 2**30, ge=1, description="The most resident memory of a capture."
    )

    max_open_waits: int = Field(
        16_384, ge=0, description="A project's most long polls on one API process; past it, 429."
    )
    max_upload_bytes: int = Field(
        4 * 2**30,
        ge=1,
        description="A project's most bytes being uploaded to one API process; past it, 429.",
    )
    max_queued_jobs: int = Field(
        1000, ge=0, description="A project's most queued jobs; past it, 429."
    )
    max_stored_bytes: int = Field(
        32 * 2**30,
        ge=0,
        description="A project's most compressed bytes of graphs, plans and jobs; past it, 429.",
    )

    def advice(self, name: str) -> str:
        return f"The operator can raise MESHPLAN_{name.upper()}."

    def require(self, name: str, count: int, subject: str, cure: str) -> None:
        """Refuses a count over the limit of this name. `subject` has a place for the count."""
        if count > (limit := getattr(self, name)):
            excess = f"{subject.format(f'{count:,}')}, over the limit of {limit:,}."
            raise InputError(f"{excess} {cure} {self.advice(name)}")


def check_graph_content(content: Any, limits: Limits) -> None:
    """Refuses too large a graph from its JSON, since validating it would itself be slow."""
    for part in ("ops", "tensors"):
        count = len(_list_in(content, part))
        limits.require("max_ops", count, f"The graph has {{}} {part}", "Plan a part of the model.")
    for rule in set(_rules(content)):
        count = len(set(_FACTOR_NAME.findall(rule)))
        limits.require("max_factors", count, "A rule names {} factors", "Write _ for whole dims.")


def check_request(request: Request, limits: Limits) -> None:
    if request.time_limit_s > limits.max_time_limit_s:
        raise InputError(
            f"This service solves for at most {limits.max_time_limit_s:g} s. Lower the time limit."
        )
    limits.require("max_devices", request.devices.count, "The mesh has {} devices", "Use fewer.")
    limits.require("max_mesh_axes", len(request.mesh), "The mesh has {} axes", "Merge some.")
    size_bytes = len(request.model_dump_json())
    limits.require("max_request_bytes", size_bytes, "The request takes {} bytes", "Use fewer pins.")


def most_strategies(graph: Graph) -> int:
    """The most ways in which any one op can run along one mesh axis."""
    shardings = {sharding_of(graph, op) for op in graph.ops}
    return max(1 + len(ways.factors) + len(ways.linear) + len(ways.table) for ways in shardings)


def check_layout_pairs(strategies: int, request: Request, limits: Limits) -> None:
    """Refuses a mesh on which an edge would pair too many strategies of its two ops.

    Axes with roles have no more to choose from than two axes without.
    """
    axes = min(len(request.mesh), 2) if request.roles else len(request.mesh)
    limits.require(
        "max_layout_pairs",
        strategies ** (2 * axes),
        "On this mesh an edge of the graph may have {} pairs of layouts",
        "Use fewer mesh axes, or fewer factors and strategies per op.",
    )


def _list_in(content: Any, name: str) -> list[Any]:
    found = content.get(name) if isinstance(content, dict) else None
    return found if isinstance(found, list) else []


def _rules(content: Any) -> Iterator[str]:
    for op in _list_in(content, "ops"):
        if isinstance(op, dict) and isinstance(op.get("rule"), str):
            yield op["rule"]
