"""Step time against memory. All times and sizes are predicted."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshplan.schemas.document import Document, Record
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Hash, Request
from meshplan.schemas.summary import Baseline, Summary

DEFAULT_SOLVES, MOST_SOLVES = 7, 64
DEFAULT_SOLVE_S = 20.0


class FrontierRequest(JobRequest):
    """`memory` caps the frontier, and has no default. The time limit is per solve; default: 20."""

    format: Literal["meshplan.frontier-request/1"] = "meshplan.frontier-request/1"  # type: ignore[assignment]
    solves: int = Field(DEFAULT_SOLVES, ge=2, le=MOST_SOLVES)
    jobs: tuple[str, ...] = Field((), max_length=MOST_SOLVES, description="Of the last reply.")


class Point(Record):
    memory_budget_bytes: int = Field(description="The least budget in which this plan fits.")
    peak_bytes: int
    step_time_s: float
    lower_bound_s: float | None = Field(None, description="For any plan within that budget.")
    plan_id: Hash | None = None
    recipe: str | None = Field(None, description="If the point is a recipe, and not a solve.")
    peak_at: str = Field("", description="The op or tensor at the peak.")

    @classmethod
    def of_recipe(cls, recipe: Baseline) -> Self:
        return cls(
            memory_budget_bytes=recipe.peak_bytes,
            peak_bytes=recipe.peak_bytes,
            step_time_s=recipe.step_time_s,
            recipe=recipe.name,
        )


class Frontier(Document):
    format: Literal["meshplan.frontier/1"] = "meshplan.frontier/1"
    request: Request = Field(description="Of the solve with the most memory.")
    ended: bool
    points: tuple[Point, ...] = Field(description="Each has more memory and less time.")
    baselines: tuple[Baseline, ...] = Field((), description="`fits` is for the device's memory.")
    min_memory_bytes: int | None = Field(None, description="A budget at which a plan exists.")
    min_memory_proved: bool | None = Field(None, description="No plan exists 1% lower.")
    jobs: tuple[str, ...] = Field((), description="From a service: one per solve, in order.")
    warnings: tuple[str, ...] = ()


DEFAULT_MAX_SOLVES = 8
MOST_SETUPS = 1024

SetupState = Literal["waiting", "solving", "solved", "failed", "slower", "too_large", "untried"]


class SetupRequest(JobRequest):
    """A job's request, whose time limit is that of each solve."""

    format: Literal["meshplan.setup-request/1"] = "meshplan.setup-request/1"  # type: ignore[assignment]
    global_batch: int = Field(ge=1, le=2**30, description="Rows per optimizer step.")
    max_solves: int = Field(DEFAULT_MAX_SOLVES, ge=1, le=MOST_SETUPS)
    jobs: tuple[Annotated[str, Field(pattern="^[0-9a-f]{32}$")], ...] = Field(
        (), max_length=MOST_SETUPS, description="To go on: every `job_id` of the last reply."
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
