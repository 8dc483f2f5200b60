"""The documents of two series of solves: the frontier, and the search over set-ups."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.document import Document, Record, format_field
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.pipeline import ScheduleName, schedule_named
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Hash, Request
from meshplan.schemas.summary import Baseline, Summary

DEFAULT_SOLVES, MOST_SOLVES = 7, 64
DEFAULT_SOLVE_S = 20.0


class FrontierRequest(JobRequest):
    """Asks for step time against memory.

    `memory` caps the frontier, and has no default. The time limit is per solve; by default 20 s.
    """

    format: Literal["meshplan.frontier-request/1"] = format_field("meshplan.frontier-request/1")  # type: ignore[assignment]
    solves: int = Field(
        DEFAULT_SOLVES, ge=2, le=MOST_SOLVES, description="The most budgets to solve for."
    )
    jobs: tuple[str, ...] = Field(
        (), max_length=MOST_SOLVES, description="To go on: the `jobs` of the last reply."
    )


class Point(Record):
    """A plan on the frontier."""

    memory_budget_bytes: int = Field(description="The least budget in which this plan fits.")
    peak_bytes: int = Field(description="The most that a device holds at once.")
    step_time_s: float = Field(description="The time of one optimizer step.")
    lower_bound_s: float | None = Field(None, description="No plan within that budget takes less.")
    plan_id: Hash | None = Field(None, description="The plan's id, if it came from a solve.")
    recipe: str | None = Field(None, description="The recipe, if it came from no solve.")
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
    """Step time against memory, from the least that fits to where more stops helping."""

    format: Literal["meshplan.frontier/1"] = format_field("meshplan.frontier/1")
    request: Request = Field(description="The request of the solve with the most memory.")
    ended: bool = Field(description="No solve is under way or still to come.")
    points: tuple[Point, ...] = Field(description="The plans, each with more memory and less time.")
    baselines: tuple[Baseline, ...] = Field(
        (), description="The standard recipes; `fits` is for the device's memory."
    )
    min_memory_bytes: int | None = Field(None, description="A budget at which a plan exists.")
    min_memory_proved: bool | None = Field(None, description="No plan exists 1% lower.")
    jobs: tuple[str, ...] = Field((), description="On a service, the job of each solve, in order.")
    warnings: tuple[str, ...] = Field((), description="The warnings of all the solves.")


DEFAULT_MAX_SOLVES = 8
MOST_SETUPS = 1024
# A set-up of a pipeline takes a solve for each distinct stage, and some for other budgets.
JOBS_PER_SETUP, MOST_JOBS = 12, 4096

SetupState = Literal["waiting", "solving", "solved", "failed", "slower", "too_large", "untried"]


class SetupRequest(JobRequest):
    """Asks for the fastest set-up. `options.degrees` fixes the degrees that it names.

    The time limit is that of each solve. Without one, a search by degrees gives each solve 2 to
    30 s, by its size, and ends after about 90 s of them, unless `max_solves` is raised.
    """

    format: Literal["meshplan.setup-request/1"] = format_field("meshplan.setup-request/1")  # type: ignore[assignment]
    global_batch: int = Field(ge=1, le=2**30, description="The rows per optimizer step.")
    max_solves: int = Field(
        DEFAULT_MAX_SOLVES, ge=1, le=MOST_SETUPS, description="The most set-ups to solve."
    )
    micro_batch: int | None = Field(
        None, ge=1, le=2**30, description="Fixes the rows per data-parallel rank and pass."
    )
    schedule: ScheduleName | None = Field(
        None, description="Tries only pipelines of this schedule."
    )
    jobs: tuple[Annotated[str, Field(pattern="^[0-9a-f]{32}$")], ...] = Field(
        (), max_length=MOST_JOBS, description="To go on: the `jobs` of the last reply."
    )

    @field_validator("schedule", mode="before")
    @classmethod
    def _name_schedule(cls, value: object) -> object:
        try:
            return schedule_named(value) if isinstance(value, str) else value
        except InputError as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.options.accumulate != 1:
            raise ValueError("the search chooses accumulate itself. Leave that option out.")
        if self.options.pipelined:
            raise ValueError("the search makes the stages itself. Leave pipelined out.")
        if self.options.objective != "time":
            raise ValueError("the search is for the least time. Leave the objective out.")
        return self


class Setup(Record):
    """One way to train a global batch: a mesh, and so many passes of so many rows."""

    mesh: tuple[int, ...] = Field(description="The axis sizes, outermost first.")
    batch: int = Field(description="The rows per pass, over all devices.")
    accumulate: int = Field(description="The backward calls per optimizer step.")
    degrees: Degrees = Field(
        Degrees(),
        description="The degrees of parallelism. On a mesh whose axes have no roles, tp counts the "
        "devices that share a row.",
    )
    schedule: ScheduleName | None = Field(None, description="The schedule, if it is a pipeline.")
    micro_batch: int = Field(1, description="The rows per data-parallel rank and pass.")
    recipe: str | None = Field(None, description="Its recipe, where only recipes may be planned.")
    bound_s: float = Field(description="No plan of this set-up takes less. Known before solving.")
    estimate_s: float | None = Field(None, description="The guess by which it took its turn.")
    state: SetupState = Field(
        description="How far it got. Without a solve it is `slower` than the best by its bound, "
        "`too_large` for the budget, or `untried` for want of solves."
    )
    job_id: str | None = Field(
        None, description="On a service, its job; for a pipeline, an open one."
    )
    summary: Summary | None = Field(
        None,
        description="The outcome once solved, with or without a plan. Of the pipelines, only the "
        "best is written as a plan and has an id.",
    )
    error: str | None = Field(None, description="The cause, if it failed.")
    verdict: str = Field("", description="Why it lost, in words.")

    @property
    def step_time_s(self) -> float | None:
        return self.summary.step_time_s if self.summary else None


class SetupSearch(Document):
    """How a search over set-ups stands."""

    format: Literal["meshplan.setup-search/1"] = format_field("meshplan.setup-search/1")
    global_batch: int = Field(description="The rows per optimizer step.")
    ended: bool = Field(description="No solve is under way or still to come.")
    setups: tuple[Setup, ...] = Field(
        description="Those with a plan, fastest first; then the others, the likeliest first."
    )
    unlisted: int = Field(0, description="How many less likely ones are left out of `setups`.")
    lower_bound_s: float | None = Field(None, description="No set-up, listed or not, takes less.")
    gap: float | None = Field(None, description="1 - lower_bound_s / the best step time.")
    jobs: tuple[str, ...] = Field((), description="On a service, the jobs of all its solves.")

    def with_best(self, summary: Summary) -> Self:
        """The search with the summary of the best set-up's plan, once that is written."""
        best = self.setups[0].model_copy(update={"summary": summary})
        return self.model_copy(update={"setups": (best, *self.setups[1:])})

    @property
    def best(self) -> Setup | None:
        return next((setup for setup in self.setups if setup.step_time_s is not None), None)


@dataclass(frozen=True)
class SetupAnswer:
    """The result of `meshplan.search`.

    Attributes:
        search: Every set-up, the fastest first.
        graph: The graph at the best set-up's batch; None if no set-up has a plan.
        plan: The best set-up's plan, or None.
    """

    search: SetupSearch
    graph: Graph | None = None
    plan: Plan | None = None
