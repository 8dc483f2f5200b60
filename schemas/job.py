"""The bodies of the REST API."""

import re
from datetime import datetime
from os import PathLike
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from meshplan.schemas.devices import Devices
from meshplan.schemas.document import Document, Record, format_field
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Hash, Options, Pins, Request
from meshplan.schemas.summary import Progress, Summary
from meshplan.schemas.units import Duration

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
OPEN_STATES: tuple[JobState, ...] = ("queued", "running")
MAX_PRIORITY = 100


class Problem(Document):
    """An error, in the form of RFC 9457."""

    type: str = Field(description="A stable name for the kind of error.")
    title: str = Field(description="The kind of error, in a few words.")
    status: int = Field(description="The HTTP status.")
    detail: str = Field(description="The cause and the cure.")


class JobRequest(Document):
    """What a user asks for, before presets, units and defaults are resolved."""

    format: Literal["meshplan.job-request/1"] = format_field("meshplan.job-request/1")
    graph: Hash | Graph = Field(description="The hash of a stored graph, or a graph.")
    devices: str | Devices = Field(description="A preset such as 8xH100, or a devices document.")
    memory: str | int | float | None = Field(
        None,
        description="The budget per device, such as 40GiB or a number of bytes; by default all.",
    )
    time_limit_s: Duration | None = Field(
        None, description="How long to solve, in seconds or as in 2m; by default 60 s."
    )
    options: Options = Field(Options(), description="What may be chosen, and how to search.")
    priority: int = Field(
        0,
        ge=-MAX_PRIORITY,
        le=MAX_PRIORITY,
        description="Within a project, a job with a higher one runs first.",
    )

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
        time_limit_s: str | float | None,
        options: dict[str, Any],
        priority: int = 0,
    ) -> Self:
        """Builds the request from the arguments of `meshplan.plan`, or raises `InputError`."""
        pins = options.get("pins", ())
        if isinstance(pins, str | PathLike):
            pins = Pins.load(pins)
        options = options | {"pins": pins.pins if isinstance(pins, Pins) else pins or ()}
        fields = {"graph": graph, "devices": devices, "memory": memory, "options": options}
        return cls.parse(fields | {"time_limit_s": time_limit_s, "priority": priority})

    @classmethod
    def around(cls, job: "JobRequest", **added: object) -> Self:
        """Builds the request of a study from a job's, and the fields that the study adds."""
        return cls.parse({name: value for name, value in job if name != "format"} | added)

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
    """One solve on a service, shared by all who ask for the same."""

    format: Literal["meshplan.job/1"] = format_field("meshplan.job/1")
    id: str = Field(description="The name of the job in the routes.")
    state: JobState = Field(description="A job that finds no plan also succeeds.")
    priority: int = Field(0, description="The highest that any caller asked for.")
    request: Request = Field(description="What is solved, with every default resolved.")
    progress: Progress | None = Field(None, description="The best time and bound so far.")
    summary: Summary | None = Field(None, description="The outcome, once the job has succeeded.")
    plan_id: Hash | None = Field(None, description="The plan, if the job succeeded with one.")
    error: Problem | None = Field(None, description="The cause, if the job failed.")
    created_at: datetime = Field(description="When it was accepted.")
    started_at: datetime | None = Field(None, description="When a worker last took it.")
    finished_at: datetime | None = Field(None, description="When it ended.")

    @property
    def ended(self) -> bool:
        return self.state not in OPEN_STATES


class GraphReceipt(Document):
    """The reply to an upload."""

    hash: Hash = Field(description="The hash by which requests name the graph.")


class PlanList(Document):
    """One page of stored plans."""

    plans: tuple[Summary, ...] = Field(description="Their summaries, newest first.")
    next_cursor: str | None = Field(None, description="Pass as `cursor` for the next page.")


class JobList(Document):
    """One page of jobs."""

    jobs: tuple[Job, ...] = Field(description="The jobs, newest first.")
    next_cursor: str | None = Field(None, description="Pass as `cursor` for the next page.")


class Health(Record):
    """The reply to a health check."""

    status: Literal["ok"] = Field("ok", description="Always ok; a failure is a 503.")
    version: str = Field(description="The service's version of meshplan.")
