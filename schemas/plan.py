"""The plan: ordered steps on values, the same on every rank.

A value is one tensor in one layout, made once. Steps name values by their index in `values`.
A pipelined plan has no steps of its own, but a `pipeline` with such a plan for each stage.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from meshplan.schemas.document import Document, Record, canonical_json, fields_hash, format_field
from meshplan.schemas.errors import NoPlanError
from meshplan.schemas.graph import Capture, DType, Graph, PhaseName, Role, once_per_graph
from meshplan.schemas.migration import derived_capture
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_bytes

BUCKET_ALIGNMENT = 64
LARGE_FIELDS = (
    "values",
    "phases",
    "edges",
    "split_points",
    "reuses",
    "buckets",
    "arena",
    "ordering",
)

LayoutText = tuple[str, ...]
ValueId = Annotated[int, Field(ge=0)]
StepId = Annotated[int, Field(ge=0, description="Counted through all phases.")]
CollectiveKind = Literal[
    "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "slice", "mask"
]  # fmt: skip
"""`slice` (R to S) and `mask` (R to P: zero on all ranks but the first) are local copies."""


class TensorInfo(Record):
    """What a plan repeats of a tensor, so that it can be read without its graph."""

    shape: tuple[int, ...] = Field(description="The shape before sharding.")
    dtype: DType = Field(description="The type of the elements.")
    role: Role = Field("activation", description="Its role in the graph.")
    scope: str = Field(
        "", description="The module path of its writer, or else of its first reader."
    )


@once_per_graph
def tensor_infos(graph: Graph) -> Mapping[str, TensorInfo]:
    """Describes each tensor of a graph, for a plan's `tensors`."""
    scopes: dict[str, str] = {}
    for op in reversed(graph.ordered_ops):
        scope = op.scope
        for name in op.inputs + op.outputs:
            scopes[name] = scope

    @cache
    def described(like: str, scope: str) -> TensorInfo:
        tensor = graph.tensor_by_name[like]
        return TensorInfo(shape=tensor.shape, dtype=tensor.dtype, role=tensor.role, scope=scope)

    alike = graph.first_tensor_alike
    return {name: described(like, scopes.get(name, "")) for name, like in alike.items()}


class Value(Record):
    """One tensor in one layout, made once."""

    tensor: str = Field(description="The tensor's name.")
    layout: LayoutText = Field((), description="One placement per mesh axis.")
    size_bytes: int = Field(0, description="Its size on the largest device; 0 for a view.")
    on_host: bool = Field(False, description="It lies in the host's memory, so its size is 0.")


class Collective(Record):
    """One change of a layout, along one mesh axis."""

    kind: CollectiveKind = Field(description="Which collective; slice and mask are local copies.")
    axis: int = Field(ge=0, description="The mesh axis in whose groups it runs.")
    layout: LayoutText = Field(description="The layout after it.")


class Run(Record):
    """Runs an op on local shards. A view is free, and may be taken any number of times."""

    do: Literal["compute", "recompute", "view"] = Field(description="Which kind of run it is.")
    op: str = Field(description="The op's name.")
    inputs: tuple[ValueId, ...] = Field((), description="The values that it reads.")
    outputs: tuple[ValueId, ...] = Field((), description="The values that it makes.")
    overwrites: int | None = Field(None, ge=0, description="The input that output 0 replaces.")
    pieces: int | None = Field(None, ge=1, description="Names the variant, if the op has any.")


class Start(Record):
    """Starts to make `target`, a copy of `source` in another layout."""

    do: Literal["start"] = Field(description="The kind of step.")
    source: ValueId = Field(description="The value to copy.")
    target: ValueId = Field(description="The value to make.")
    collectives: tuple[Collective, ...] = Field(description="The collectives to run, in order.")
    background: bool = Field(False, description="Other steps may come before its wait.")


class HostCopy(Record):
    """Starts to copy a result to the host, or back, in the background."""

    do: Literal["offload", "reload"] = Field(description="Which way it goes.")
    source: ValueId = Field(description="The value to copy.")
    target: ValueId = Field(description="The value to make.")


class Wait(Record):
    """Ends a copy: `target` can be read from here on, and its source freed."""

    do: Literal["wait"] = Field(description="The kind of step.")
    target: ValueId = Field(description="The target of the copy that it ends.")


class Deliver(Record):
    """Hands over an output or a gradient, which then stays until the step ends.

    With several passes per step a gradient is added to a standing sum, and may then be freed.
    If that sum is partial, the optimizer's phase reduces it and delivers the result.
    """

    do: Literal["deliver"] = Field(description="The kind of step.")
    value: ValueId = Field(description="The output or gradient.")


class Free(Record):
    """Frees values, and with them their views."""

    do: Literal["free"] = Field(description="The kind of step.")
    values: tuple[ValueId, ...] = Field(description="The values to free.")


Step = Annotated[Run | Start | HostCopy | Wait | Deliver | Free, Field(discriminator="do")]


class PhaseSteps(Record):
    """The steps of one pass through a phase."""

    name: PhaseName = Field(description="Which phase it is.")
    repeat: int = Field(1, ge=1, description="Its passes per optimizer step.")
    steps: tuple[Step, ...] = Field(description="The steps, in order.")


class Edge(Record):
    """A read of a tensor in another layout than its producer's."""

    tensor: str = Field(description="The tensor's name.")
    reader: str = Field(description="The op that reads it; empty where it is delivered.")
    source: LayoutText = Field(description="The layout in which it is made.")
    target: LayoutText = Field(description="The layout in which it is read.")
    collectives: tuple[Collective, ...] = Field(description="What leads from one to the other.")


class Reuse(Record):
    """An op that writes its result over a dead input."""

    op: str = Field(description="The op's name.")
    donor: str = Field(description="The tensor that is overwritten.")
    receiver: str = Field(description="The tensor that takes its memory.")


class RepeatedCopy(Record):
    """A copy that is made in forward, freed, and made again in backward."""

    tensor: str = Field(description="The tensor's name.")
    layout: LayoutText = Field(description="The copy's layout.")


class Bucket(Record):
    """Copies whose starts are adjacent steps, as are their waits: one collective serves all."""

    targets: tuple[ValueId, ...] = Field(
        min_length=2, description="The copies, in the order of their slices."
    )


class Workspace(Record):
    """Scratch for one run, or for a copy from its start through its wait."""

    step: StepId = Field(description="The run or the start, counted through all phases.")
    offset: int = Field(ge=0, description="Where it begins in the arena.")
    size_bytes: int = Field(description="How much it takes.")


class Arena(Record):
    """One allocation per rank that holds every value which the step makes."""

    size_bytes: int = Field(description="The size of the allocation.")
    offsets: tuple[Annotated[int, Field(ge=0)] | None, ...] = Field(
        (), description="Where each value begins; null for views and given tensors."
    )
    workspaces: tuple[Workspace, ...] = Field((), description="The scratch of runs and copies.")


class Choices(Record):
    """The decisions behind the steps; enough to start another solve."""

    labels: tuple[int, ...] = Field(
        (), description="The solver's layout decisions, which only one planner version can read."
    )
    recomputed: tuple[str, ...] = Field((), description="Ops that run again in backward.")
    repeated: tuple[RepeatedCopy, ...] = Field((), description="Copies made in both passes.")
    offloaded: tuple[str, ...] = Field((), description="Results that wait on the host.")


class Stage(Record):
    """A run of the graph's units: 0 is the embedding, then comes each block, and last the loss."""

    start: int = Field(ge=0, description="Its first unit.")
    end: int = Field(ge=1, description="The unit after its last.")
    blocks: tuple[str, ...] = Field((), description="The scopes of its blocks.")
    plan: int = Field(ge=0, description="Its plan, as an index into the pipeline's plans.")
    written_for: int = Field(
        ge=0, description="The first unit of the like stage whose names that plan uses."
    )


class Pipeline(Record):
    """The stages of a pipelined plan. Its summary has their schedule."""

    stages: tuple[Stage, ...] = Field(min_length=2, description="The stages, in order.")
    plans: tuple["Plan", ...] = Field(
        min_length=1, description="Their plans; stages that differ in names alone may share one."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(stage.plan >= len(self.plans) for stage in self.stages):
            raise ValueError(f"a stage names a plan beyond the {len(self.plans)} that there are.")
        if not all(plan.summary.stage for plan in self.plans):
            raise ValueError("the summary of each stage's plan needs the figures in 'stage'.")
        return self


class Plan(Document):
    """How to run one step within a memory budget: ordered steps, the same on every rank.

    `meshplan.plan` makes one, and `meshplan.apply` runs it; `load` and `save` read and write
    its file.
    """

    format: Literal["meshplan.plan/1"] = format_field("meshplan.plan/1")
    summary: Summary = Field(description="The predicted figures, and the request.")
    target: Literal["cuda", "cpu"] = Field("cuda", description="Whose kernels the graph assumes.")
    tensors: dict[str, TensorInfo] = Field(description="Each tensor of the graph, by name.")
    values: tuple[Value, ...] = Field(description="The values, which steps name by index.")
    given: dict[str, ValueId] = Field(
        description="Each input, parameter, buffer and state, in the layout in which it rests."
    )
    phases: tuple[PhaseSteps, ...] = Field(description="The steps of each phase.")
    memory_bytes: tuple[int, ...] = Field(description="What a device holds at each step.")
    choices: Choices = Field(Choices(), description="The decisions, for a warm start.")
    edges: tuple[Edge, ...] = Field((), description="The reads that need another layout.")
    split_points: tuple[str, ...] = Field((), description="Kept results that recomputes read.")
    reuses: tuple[Reuse, ...] = Field((), description="The results written over an input.")
    buckets: tuple[Bucket, ...] = Field((), description="The copies that share a collective.")
    arena: Arena | None = Field(None, description="The offsets; the solver always writes them.")
    ordering: tuple[tuple[StepId, StepId], ...] = Field(
        (), description="Pairs of steps to keep in order, beyond what their values imply."
    )
    pipeline: Pipeline | None = Field(
        None, description="The stages, if it is pipelined; it then has no tensors or steps itself."
    )
    capture: Capture | None = Field(
        None,
        description="How its graph was captured; not part of the id. If absent, it is derived on "
        "reading.",
    )

    @model_validator(mode="after")
    def _migrate(self) -> Self:
        if (self.pipeline is None) != (self.summary.pipeline is None):
            raise ValueError(
                "it needs 'pipeline' both in itself and in its summary, or in neither."
            )
        if self.capture is None and self.pipeline:
            self.__dict__["capture"] = self.pipeline.plans[0].capture
        elif self.capture is None:
            self.__dict__["capture"] = derived_capture(self)  # A frozen record refuses assignment.
        return self

    @property
    def reserve_bytes(self) -> int:
        """What every step holds beside its tensors: the devices' reserve, or more."""
        by_kind = self.summary.peak.bytes_by_kind if self.summary.peak else {}
        return by_kind.get("reserve", self.request.devices.reserve_bytes)

    def with_capture_of(self, graph: Graph) -> Self:
        """The plan with this graph's capture record, which graphs of one hash need not share."""
        if graph.capture is None or graph.capture == self.capture:
            return self
        return self.model_copy(update={"capture": graph.capture})

    def with_summary(self, summary: Summary) -> Self:
        """The plan under another summary, which is given the id that follows from it."""
        plan_id = self.model_copy(update={"summary": summary}).id
        return self.model_copy(update={"summary": summary.model_copy(update={"plan_id": plan_id})})

    @property
    def request(self) -> Request:
        return self.summary.request

    @property
    def steps(self) -> list[Step]:
        """The steps of all phases, in the order in which they are counted."""
        return [step for phase in self.phases for step in phase.steps]

    @cached_property
    def id(self) -> str:
        """The SHA-256 of everything but the id itself, the solve's time and the capture."""
        exclude: dict[str, Any] = {"summary": {"plan_id", "solve_time_s"}, "capture": True}
        exclude["pipeline"] = {"plans": {"__all__": dict(exclude)}}
        large = self._large_json(*LARGE_FIELDS, "tensors")
        exclude |= dict.fromkeys(large, True)
        others = self.model_dump(mode="json", exclude_defaults=True, exclude=exclude)
        return fields_hash(large | {name: canonical_json(others[name]) for name in others})

    def to_bytes(self) -> bytes:
        """Compact JSON, with the format first and defaults left out."""
        large = self._large_json(*LARGE_FIELDS)
        # Pydantic's own writer is three times quicker, and all text in a plan has been checked.
        rest = self.model_dump_json(exclude_defaults=True, exclude=set(large), ensure_ascii=True)
        head = f'{{"format":"{self.format}",{rest[1:-1]}'.encode()
        return b",".join([head, *(b'"%b":%b' % (n.encode(), large[n]) for n in large)]) + b"}"

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Keeps the JSON of the large fields that stay as they are."""
        copy, changed = super().model_copy(update=update, deep=deep), update or ()
        copy.known_json.update((n, text) for n, text in self.known_json.items() if n not in changed)
        return copy

    @cached_property
    def known_json(self) -> dict[str, bytes]:
        """The canonical JSON of large fields, which id and file share. A writer may supply it."""
        return {}

    def _large_json(self, *names: str) -> dict[str, bytes]:
        """Of those fields that differ from their defaults."""
        known = self.known_json
        missing = set(names) - known.keys()
        content = self.model_dump(mode="json", exclude_defaults=True, include=missing)
        known |= {name: canonical_json(field) for name, field in content.items()}
        return {name: known[name] for name in names if name in known}

    def __repr__(self) -> str:
        summary = self.summary
        return f"<Plan {summary.outcome}: {summary.step_time_s} s, {summary.peak_bytes} bytes>"

    __str__ = __repr__


@dataclass(frozen=True)
class Answer:
    """How a solve ended, wherever it ran. A plan that came as JSON is read when it is needed."""

    summary: Summary
    found: Plan | bytes | None

    @cached_property
    def plan(self) -> Plan | None:
        return Plan.from_bytes(self.found) if isinstance(self.found, bytes) else self.found

    @property
    def plan_json(self) -> bytes | None:
        return self.found.to_bytes() if isinstance(self.found, Plan) else self.found

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise NoPlanError(explain_no_plan(self.summary), self.summary)
        if self.summary.interrupted:
            warnings.warn(" ".join(self.summary.warnings), stacklevel=3)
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
    """A stretch of work on one lane of a timeline."""

    lane: str
    name: str
    category: str
    start_s: float
    duration_s: float
    step: int | None = None


class Timeline(NamedTuple):
    """A plan's predicted course in time, over one pass through each phase."""

    lanes: tuple[str, ...]
    spans: tuple[Span, ...]
    step_starts_s: tuple[float, ...]
