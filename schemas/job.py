"""The bodies of the REST API."""

import re
from datetime import datetime
from os import PathLike
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from meshplan.schemas.devices import Devices
from meshplan.schemas.document import Document, Record
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Hash, Options, Pins, Request
from meshplan.schemas.summary import Progress, Summary

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
OPEN_STATES: tuple[JobState, ...] = ("queued", "running")
MAX_PRIORITY = 100


class Problem(Document):
    """An error, in the form of RFC 9457."""

    type: str = Field(description="A stable name for the kind of error.")
    title: str
    status: int
    detail: str = Field(description="The cause and the cure.")


class JobRequest(Document):
    """What a user asks, before presets, units and defaults are resolved."""

    format: Literal["meshplan.job-request/1"] = "meshplan.job-request/1"
    graph: Hash | Graph = Field(description="The hash of a stored graph, or a graph.")
    devices: str | Devices = Field(description="A preset such as h100:8, or a devices document.")
    memory: str | int | float | None = Field(
        None, description="Per device, such as 40GiB; a number is bytes. Default: all of it."
    )
    time_limit_s: float | None = Field(None, gt=0, description="Default: 60.")
    options: Options = Options()
    priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher runs first.")

    # Picking the member of each union here gives one error, where pydantic gives one per member.
    @field_validator("graph", mode="before")
    @classmethod
    def _pick_graph(cls, value: object) -> object:
        if isinstance(value, dict):
            return Graph.parse(value)
        if isinstance(value, Graph) or (
            isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value)
        ):
            return value
        raise ValueError("give a graph, or its hash of 64 lower-case hexadecimal digits.")

    @field_validator("devices", mode="before")
    @classmethod
    def _pick_devices(cls, value: object) -> object:
        return value if isinstance(value, str) else Devices.parse(value)

    @classmethod
    def of(
        cls,
        graph: Graph | str,
        devices: str | Devices,
        memory: str | int | float | None,
        time_limit_s: float | None,
        options: dict[str, Any],
        priority: int = 0,
    ) -> Self:
        """From a function's arguments; a bad one raises `InputError`. `pins` may be a file."""
        pins = options.get("pins", ())
        if isinstance(pins, str | PathLike):
            pins = Pins.load(pins)
        options = options | {"pins": pins.pins if isinstance(pins, Pins) else pins or ()}
        fields = {"graph": graph, "devices": devices, "memory": memory, "options": options}
        return cls.parse(fields | {"time_limit_s": time_limit_s, "priority": priority})

    @classmethod
    def for_request(cls, graph: Graph, request: Request) -> Self:
        """Asks for just this resolved request."""
        memory = f"{request.memory_budget_bytes}B"
        same = {name: getattr(request, name) for name in ("devices", "time_limit_s", "options")}
        return cls.parse({"graph": graph, "memory": memory, **same})

    @property
    def graph_hash(self) -> str:
        return self.graph if isinstance(self.graph, str) else self.graph.hash


class Job(Document):
    format: Literal["meshplan.job/1"] = "meshplan.job/1"
    id: str
    state: JobState
    priority: int = 0
    request: Request
    progress: Progress | None = None
    summary: Summary | None = Field(None, description="Once the job has succeeded.")
    plan_id: Hash | None = Field(None, description="If it succeeded with a plan.")
    error: Problem | None = Field(None, description="If it failed.")
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def ended(self) -> bool:
        return self.state not in OPEN_STATES


class GraphReceipt(Document):
    hash: Hash


class PlanList(Document):
    plans: tuple[Summary, ...] = Field(description="Newest first.")
    next_cursor: str | None = Field(None, description="Pass as `cursor` for the next page.")


class JobList(Document):
    jobs: tuple[Job, ...] = Field(description="Newest first.")
    next_cursor: str | None = Field(None, description="Pass as `cursor` for the next page.")


class Health(Record):
    status: Literal["ok"] = "ok"
    version: str
