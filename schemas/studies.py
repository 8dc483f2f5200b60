"""The documents of series of solves: the frontier, the search over set-ups, the longest length."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from meshplan.schemas.capture import CaptureJob, CaptureRequest
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.document import Document, Record, format_field
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.pipeline import ScheduleName, schedule_named
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Hash, Request
from meshplan.schemas.summary import Baseline, Summary
from meshplan.schemas.units import Price, Tokens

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
PRICED_TOKENS = 10**9
# A set-up of a pipeline takes a solve for each distinct stage, and some for other budgets.
JOBS_PER_SETUP, MOST_JOBS = 12, 4096

JobId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
SetupState = Literal["waiting", "solving", "solved", "failed", "slower", "too_large", "untried"]


class SetupRequest(JobRequest):
    """Asks for the fastest set-up. `options.degrees` fixes the degrees that it names.

    The time limit is that of each solve. Without one, a search by degrees gives each solve 2 to
    30 s, by its size, and ends after about 90 s of them, unless `max_solves` is raised.
    """

    format: Literal["meshplan.setup-request/1"] = format_field("meshplan.setup-request/1")  # type: ignore[assignment]
    global_batch: int | None = Field(
        None,
        ge=1,
        le=2**30,
        description="The rows per optimizer step; by default the graph's. With `largest`, the most "
        "to try.",
    )
    max_solves: int = Field(
        DEFAULT_MAX_SOLVES, ge=1, le=MOST_SETUPS, description="The most set-ups to solve."
    )
    micro_batch: int | None = Field(
        None, ge=1, le=2**30, description="Fixes the rows per data-parallel rank and pass."
    )
    schedule: ScheduleName | None = Field(
        None, description="Tries only pipelines of this schedule."
    )
    largest: Literal["batch"] | None = Field(
        None, description="Seeks the largest batch that fits in one pass, not the fastest set-up."
    )
    tokens: Tokens | None = Field(None, description="The tokens to train on, such as 15T.")
    price: Price | None = Field(None, description="The price of one device for one hour.")
    jobs: tuple[JobId, ...] = Field(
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
        if self.largest and (self.micro_batch or self.schedule):
            raise ValueError("the largest batch is one pass. Leave micro_batch and schedule out.")
        return self

    @property
    def step_rows(self) -> int:
        """The global batch, once a search has filled in its default."""
        assert self.global_batch is not None
        return self.global_batch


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


class Largest(Record):
    """How far the batch or the sequence can grow."""

    kind: Literal["batch", "seq"] = Field(description="What was grown.")
    size: int | None = Field(description="The most rows, or tokens in a row, that have a plan.")
    limit: Literal["memory", "model", "asked"] | None = Field(
        description="What ends it: the budget, the model's own longest length, or the size given. "
        "Null if the search did not get so far."
    )
    refused: int | None = Field(None, description="The next size that was tried, and has no plan.")
    is_proved: bool = Field(False, description="That size cannot fit, however long one solves.")


class TrainingRun(Record):
    """A whole run at a plan's predicted rate, with no time for start-up, checkpoints or faults."""

    tokens: int = Field(description="The tokens to train on; a billion if only a price is given.")
    steps: int = Field(description="The optimizer steps.")
    days: float = Field(description="The time that they take.")
    device_hours: float = Field(description="That time in hours, times the devices.")
    cost: float | None = Field(None, description="The device hours times the price, if given.")

    @classmethod
    def of(cls, summary: Summary, tokens: int | None, price: float | None) -> Self | None:
        """None if neither is given, or there is no plan. `InputError` if that has no tokens."""
        if (tokens is None and price is None) or not summary.step_time_s:
            return None
        if not (summary.throughput and summary.throughput.tokens_per_s):
            raise InputError("No input of this model is token ids. Leave tokens and price out.")
        tokens = tokens or PRICED_TOKENS
        steps = -(-tokens // max(1, round(summary.throughput.tokens_per_s * summary.step_time_s)))
        hours = steps * summary.step_time_s / 3600
        device_hours = hours * summary.request.devices.count
        cost = None if price is None else device_hours * price
        return cls(
            tokens=tokens, steps=steps, days=hours / 24, device_hours=device_hours, cost=cost
        )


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
    largest: Largest | None = Field(None, description="If that was asked, the size that was found.")
    run: TrainingRun | None = Field(None, description="The best set-up's days and cost, if asked.")
    state_bytes: int | None = Field(
        None,
        description="The parameters, gradients and optimizer state before sharding; only the "
        "command and `meshplan.search` fill it in.",
    )

    def with_run(self, asked: SetupRequest) -> Self:
        """The search with the days and cost of its best set-up, if the request asks for them."""
        summary = self.best and self.best.summary
        run = TrainingRun.of(summary, asked.tokens, asked.price) if summary else None
        return self.model_copy(update={"run": run})

    def with_best(self, summary: Summary) -> Self:
        """The search with the summary of the best set-up's plan, once that is written."""
        best = self.setups[0].model_copy(update={"summary": summary})
        return self.model_copy(update={"setups": (best, *self.setups[1:])})

    @property
    def is_refused(self) -> bool:
        """Whether it is proved that no set-up fits."""
        return all(
            setup.state == "too_large" or (setup.summary and setup.summary.status == "infeasible")
            for setup in self.setups
        )

    @property
    def nearest(self) -> Summary | None:
        """The best set-up's summary; without a plan, that of the one that needs the least."""
        if self.best:
            return self.best.summary
        summaries = (setup.summary for setup in self.setups if setup.summary)
        return min(summaries, key=lambda each: each.min_memory_bytes or math.inf, default=None)

    @property
    def best(self) -> Setup | None:
        return next((setup for setup in self.setups if setup.step_time_s is not None), None)


class LongestRequest(Document):
    """Asks for the longest sequence of a Hugging Face model that fits, and its fastest set-up."""

    format: Literal["meshplan.longest-request/1"] = format_field("meshplan.longest-request/1")
    capture: CaptureRequest = Field(
        description="The model. Its `seq` is the most to try; by default the limit in its config. "
        "A `batch` that is given is the default global batch. The devices decide a `precision` or "
        "`target` that is left out."
    )
    search: dict[str, JsonValue] = Field(
        description="The fields of a `SetupRequest`, such as `devices`, but for `graph`, `largest` "
        "and `jobs`. By default the global batch is the least that the devices can share."
    )
    jobs: tuple[JobId, ...] = Field(
        (), max_length=MOST_JOBS, description="To go on: the `jobs` of the last reply."
    )


class LongestSearch(Document):
    """How a search for the longest sequence stands."""

    format: Literal["meshplan.longest-search/1"] = format_field("meshplan.longest-search/1")
    ended: bool = Field(description="No capture or solve is under way or still to come.")
    capture: CaptureJob = Field(
        description="Of the length at hand; in the end, of the answer, or the one that failed."
    )
    search: SetupSearch | None = Field(
        None,
        description="At that length, once it is captured. In the end its `largest` is the answer.",
    )
    jobs: tuple[str, ...] = Field((), description="The jobs of the solves at all lengths.")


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
