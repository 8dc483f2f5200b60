"""The search over set-ups: which mesh, and how many passes of how many rows, for a global batch."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshplan.schemas.document import Document, Record
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.summary import Summary

DEFAULT_MAX_SOLVES = 8
MOST_SOLVES = 1024

SetupState = Literal["waiting", "solving", "solved", "failed", "slower", "too_large", "untried"]


class SetupRequest(JobRequest):
    """A job's request, whose time limit is that of each solve."""

    format: Literal["meshplan.setup-request/1"] = "meshplan.setup-request/1"  # type: ignore[assignment]
    global_batch: int = Field(ge=1, le=2**30, description="Rows per optimizer step.")
    max_solves: int = Field(DEFAULT_MAX_SOLVES, ge=1, le=MOST_SOLVES)
    jobs: tuple[Annotated[str, Field(pattern="^[0-9a-f]{32}$")], ...] = Field(
        (), max_length=MOST_SOLVES, description="To go on: every `job_id` of the last reply."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.options.accumulate != 1:
            raise ValueError("the search chooses accumulate itself. Leave that option out.")
        if self.options.objective != "time":
            raise ValueError("the search is for the least time. Leave the objective out.")
        return self

    @classmethod
    def around(cls, job: JobRequest, global_batch: int, max_solves: int) -> Self:
        fields = {name: value for name, value in job if name != "format"}
        return cls.parse(fields | {"global_batch": global_batch, "max_solves": max_solves})


class Setup(Record):
    mesh: tuple[int, ...]
    batch: int = Field(description="Rows per pass, over all devices.")
    accumulate: int
    bound_s: float = Field(description="No plan of this set-up takes less. Known before solving.")
    state: SetupState = Field(
        description="Without a solve: `slower` than the best by its bound, `too_large` for the "
        "budget, or `untried` for want of solves."
    )
    job_id: str | None = Field(None, description="On a service.")
    summary: Summary | None = Field(None, description="Once solved, with or without a plan.")
    error: str | None = Field(None, description="If it failed.")

    @property
    def step_time_s(self) -> float | None:
        return self.summary.step_time_s if self.summary else None


class SetupSearch(Document):
    format: Literal["meshplan.setup-search/1"] = "meshplan.setup-search/1"
    global_batch: int
    ended: bool
    setups: tuple[Setup, ...] = Field(
        description="Those with a plan, fastest first; then the others, by their bounds."
    )

    @property
    def best(self) -> Setup | None:
        return next((setup for setup in self.setups if setup.step_time_s is not None), None)


@dataclass(frozen=True)
class SetupAnswer:
    """A search, with the best set-up's plan and the graph at its batch, if any has a plan."""

    search: SetupSearch
    graph: Graph | None = None
    plan: Plan | None = None
