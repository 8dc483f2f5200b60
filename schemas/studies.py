"""The documents of two series of solves: the frontier, and the search over set-ups."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshplan.schemas.document import Document, Record, format_field
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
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

SetupState = Literal["waiting", "solving", "solved", "failed", "slower", "too_large", "untried"]


class SetupRequest(JobRequest):
    """Asks for the fastest mesh and batch per pass. The time limit is that of each solve."""

    format: Literal["meshplan.setup-request/1"] = format_field("meshplan.setup-request/1")  # type: ignore[assignment]
    global_batch: int = Field(ge=1, le=2**30, description="The rows per optimizer step.")
    max_solves: int = Field(
        DEFAULT_MAX_SOLVES, ge=1, le=MOST_SETUPS, description="The most set-ups to solve."
    )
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


class Setup(Record):
    """One way to train a global batch: a mesh, and so many passes of so many rows."""

    mesh: tuple[int, ...] = Field(description="The axis sizes, outermost first.")
    batch: int = Field(description="The rows per pass, over all devices.")
    accumulate: int = Field(description="The backward calls per optimizer step.")
    bound_s: float = Field(description="No plan of this set-up takes less. Known before solving.")
    state: SetupState = Field(
        description="How far it got. Without a solve it is `slower` than the best by its bound, "
        "`too_large` for the budget, or `untried` for want of solves."
    )
    job_id: str | None = Field(None, description="Its job, on a service.")
    summary: Summary | None = Field(
        None, description="The outcome once solved, with or without a plan."
    )
    error: str | None = Field(None, description="The cause, if it failed.")

    @property
    def step_time_s(self) -> float | None:
        return self.summary.step_time_s if self.summary else None


class SetupSearch(Document):
    """How a search over set-ups stands."""

    format: Literal["meshplan.setup-search/1"] = format_field("meshplan.setup-search/1")
    global_batch: int = Field(description="The rows per optimizer step.")
    ended: bool = Field(description="No solve is under way or still to come.")
    setups: tuple[Setup, ...] = Field(
        description="Those with a plan, fastest first; then the others, by their bounds."
    )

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
