"""The plan: ordered steps on values, the same on every rank.

A value is one tensor in one layout, made once. Steps name values by their index in `values`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from meshplan.schemas.document import Document, Record, content_hash
from meshplan.schemas.errors import NoPlanError
from meshplan.schemas.graph import Capture, DType, Graph, PhaseName, Role
from meshplan.schemas.migration import derived_capture
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_bytes

BUCKET_ALIGNMENT = 64

LayoutText = tuple[str, ...]
ValueId = Annotated[int, Field(ge=0)]
StepId = Annotated[int, Field(ge=0, description="Counted through all phases.")]
CollectiveKind = Literal[
    "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "slice", "mask"
]  # fmt: skip
"""`slice` (R to S) and `mask` (R to P: zero on all ranks but the first) are local copies."""


class TensorInfo(Record):
    shape: tuple[int, ...]
    dtype: DType
    role: Role = "activation"
    scope: str = ""


def tensor_infos(graph: Graph) -> dict[str, TensorInfo]:
    """A tensor's scope is its writer's; a given tensor takes its first reader's."""
    scopes = {name: op.scope for op in graph.ordered_ops[::-1] for name in op.inputs + op.outputs}
    return {
        t.name: TensorInfo(shape=t.shape, dtype=t.dtype, role=t.role, scope=scopes.get(t.name, ""))
        for t in graph.tensors
    }


class Value(Record):
    tensor: str
    layout: LayoutText = ()
    size_bytes: int = Field(0, description="On the largest rank; 0 for a view.")


class Collective(Record):
    kind: CollectiveKind
    axis: int = Field(ge=0)
    layout: LayoutText = Field(description="After it.")


class Run(Record):
    """Runs an op on local shards. A view is free, and may be taken any number of times."""

    do: Literal["compute", "recompute", "view"]
    op: str
    inputs: tuple[ValueId, ...] = ()
    outputs: tuple[ValueId, ...] = ()
    overwrites: int | None = Field(None, ge=0, description="The input that output 0 replaces.")


class Start(Record):
    """Starts to make `target`, a copy of `source` in another layout."""

    do: Literal["start"]
    source: ValueId
    target: ValueId
    collectives: tuple[Collective, ...]
    background: bool = Field(False, description="If not, the next step is its wait.")


class Wait(Record):
    """`target` can be read from here on, and its source freed."""

    do: Literal["wait"]
    target: ValueId


class Deliver(Record):
    """Hands over an output or a gradient, which then stays until the step ends.

    With several passes per step a gradient is added to a standing sum, and may then be freed.
    If that sum is partial, the optimizer's phase reduces it and delivers the result.
    """

    do: Literal["deliver"]
    value: ValueId


class Free(Record):
    """Frees values, and with them their views."""

    do: Literal["free"]
    values: tuple[ValueId, ...]


Step = Annotated[Run | Start | Wait | Deliver | Free, Field(discriminator="do")]


class PhaseSteps(Record):
    name: PhaseName
    repeat: int = Field(1, ge=1)
    steps: tuple[Step, ...]


class Edge(Record):
    """A read of a tensor in another layout than its producer's."""

    tensor: str
    reader: str = Field(description="An op; empty where the tensor is delivered.")
    source: LayoutText
    target: LayoutText
    collectives: tuple[Collective, ...]


class Reuse(Record):
    op: str
    donor: str
    receiver: str


class RepeatedCopy(Record):
    tensor: str
    layout: LayoutText


class Bucket(Record):
    """Copies whose starts are adjacent steps, as are their waits: one collective serves all."""

    targets: tuple[ValueId, ...] = Field(min_length=2, description="In the order of their slices.")


class Workspace(Record):
    """Scratch for one run, or for a copy from its start through its wait."""

    step: StepId
    offset: int = Field(ge=0)
    size_bytes: int


class Arena(Record):
    """One allocation per rank that holds every value which the step makes."""

    size_bytes: int
    offsets: tuple[Annotated[int, Field(ge=0)] | None, ...] = Field(
        (), description="Per value; none for views and given tensors."
    )
    workspaces: tuple[Workspace, ...] = ()


class Choices(Record):
    """The decisions behind the steps; enough to start another solve."""

    labels: tuple[int, ...] = Field((), description="Opaque; holds for one planner version.")
    recomputed: tuple[str, ...] = Field((), description="Ops that run again in backward.")
    repeated: tuple[RepeatedCopy, ...] = Field((), description="Copies made in both passes.")


class Plan(Document):
    format: Literal["meshplan.plan/1"] = "meshplan.plan/1"
    summary: Summary
    target: Literal["cuda", "cpu"] = Field("cuda", description="Whose kernels the graph assumes.")
    tensors: dict[str, TensorInfo]
    values: tuple[Value, ...]
    given: dict[str, ValueId] = Field(
        description="Each input, parameter, buffer and state, in the layout in which it rests."
    )
    phases: tuple[PhaseSteps, ...]
    memory_bytes: tuple[int, ...] = Field(description="At every step, phase after phase.")
    choices: Choices = Choices()
    edges: tuple[Edge, ...] = ()
    split_points: tuple[str, ...] = Field((), description="Kept results that recomputes read.")
    reuses: tuple[Reuse, ...] = ()
    buckets: tuple[Bucket, ...] = ()
    arena: Arena | None = Field(None, description="Always there in the solver's plans.")
    ordering: tuple[tuple[StepId, StepId], ...] = Field(
        (), description="Pairs of steps to keep in order, beyond what their values imply."
    )
    capture: Capture | None = Field(
        None, description="Its graph's; not part of the id. If absent, it is derived on reading."
    )

    @model_validator(mode="after")
    def _migrate(self) -> Self:
        if self.capture is None:
            self.__dict__["capture"] = derived_capture(self)  # A frozen record refuses assignment.
        return self

    def with_capture_of(self, graph: Graph) -> Self:
        """Graphs of one hash share their plans, though they may have been captured differently."""
        if graph.capture is None or graph.capture == self.capture:
            return self
        return self.model_copy(update={"capture": graph.capture})

    @property
    def request(self) -> Request:
        return self.summary.request

    @cached_property
    def id(self) -> str:
        """The SHA-256 of everything but the id itself, the solve's time and the capture."""
        exclude: dict[str, Any] = {"summary": {"plan_id", "solve_time_s"}, "capture": True}
        return content_hash(self.model_dump(mode="json", exclude_defaults=True, exclude=exclude))

    def __repr__(self) -> str:
        summary = self.summary
        return f"<Plan {summary.status}: {summary.step_time_s} s, {summary.peak_bytes} bytes>"

    __str__ = __repr__


@dataclass(frozen=True)
class Answer:
    summary: Summary
    plan: Plan | None

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise NoPlanError(explain_no_plan(self.summary), self.summary)
        return self.plan


def explain_no_plan(summary: Summary) -> str:
    """Why a summary has no plan, and what to change."""
    budget = format_bytes(summary.memory_budget_bytes)
    if summary.status == "infeasible":
        recipe = summary.request.options.recipe
        cause = f"The recipe {recipe} does not fit" if recipe else "The step does not fit"
        cause += f" in {budget} per device."
        cure = "Raise the budget, add devices or use a smaller batch."
    else:
        cause = f"No plan within {budget} per device was found in time, though one may exist."
        cure = "Raise the time limit or the budget."
    if summary.min_memory_bytes is None:
        return f"{cause} {cure}"
    least = format_bytes(summary.min_memory_bytes, round_up=True)
    proof = "nothing fits in 1% less" if summary.min_memory_proved else "less may be possible"
    return f"{cause} It fits in {least} ({proof}). {cure}"


class Span(NamedTuple):
    lane: str
    name: str
    category: str
    start_s: float
    duration_s: float
    step: int | None = None


class Timeline(NamedTuple):
    """One pass through each phase."""

    lanes: tuple[str, ...]
    spans: tuple[Span, ...]
    step_starts_s: tuple[float, ...]
