"""Step time against memory. All times and sizes are predicted."""

from typing import Literal, Self

from pydantic import Field

from meshplan.schemas.document import Document, Record
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import Hash, Request
from meshplan.schemas.summary import Baseline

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
