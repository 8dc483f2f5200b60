"""The outcome of a solve in a few figures. All times and sizes are predicted."""

from typing import Literal

from pydantic import Field

from meshplan.schemas.document import Document, Record
from meshplan.schemas.graph import PhaseName
from meshplan.schemas.request import Hash, Request

MemoryKind = Literal[
    "parameters", "gradients", "optimizer_state", "inputs", "activations", "copies",
    "workspace", "reserve",
]  # fmt: skip
RemedyKind = Literal["devices", "batch", "pins", "recipe"]


class HeldTensor(Record):
    name: str
    scope: str
    kind: MemoryKind
    size_bytes: int


class Peak(Record):
    """Where a device holds most, and what it holds there."""

    step: int
    phase: PhaseName
    at: str = Field(description="The op, or the tensor that is moved, at that step.")
    bytes_by_kind: dict[MemoryKind, int]
    largest: tuple[HeldTensor, ...]


class TimeSplit(Record):
    """Parts that sum to the step time."""

    compute_s: float
    recompute_s: float
    communication_s: float = Field(description="Not hidden behind compute.")
    optimizer_s: float


class Throughput(Record):
    """Of all devices together."""

    samples_per_s: float | None = Field(None, description="If an input has a batch dim.")
    tokens_per_s: float | None = Field(None, description="If an input is a batch of token ids.")
    model_flops_utilization: float = Field(
        description="The FLOPs of matmuls, convolutions and attention, with nothing recomputed, "
        "over what the devices could do at their peak rate in that time."
    )


class Baseline(Record):
    name: str
    step_time_s: float
    peak_bytes: int
    fits: bool
    settings: str = Field(description="How to get this recipe from FSDP2 or torchtitan.")


class Remedy(Record):
    """A change with which a solve found a plan."""

    kind: RemedyKind
    change: str
    step_time_s: float
    peak_bytes: int
    plan_id: Hash | None = None


class Standing(Record):
    elapsed_s: float
    step_time_s: float | None = None
    lower_bound_s: float | None = None


class Progress(Standing):
    gap: float | None = None
    earlier: tuple[Standing, ...] = Field((), description="Of a job: how it came to this.")


class Summary(Document):
    format: Literal["meshplan.summary/1"] = "meshplan.summary/1"
    plan_id: Hash | None = None
    graph_hash: Hash
    request: Request
    status: Literal["optimal", "feasible", "infeasible", "unknown"]
    step_time_s: float | None = None
    lower_bound_s: float | None = None
    gap: float | None = None
    peak_bytes: int | None = None
    arena_peak_bytes: int | None = Field(
        None, description="The peak if all that the step makes lies at its offset in one arena."
    )
    memory_budget_bytes: int
    baselines: tuple[Baseline, ...] = ()
    min_memory_bytes: int | None = Field(None, description="A budget at which a plan exists.")
    min_memory_proved: bool | None = Field(None, description="No plan exists 1% lower.")
    remedies: tuple[Remedy, ...] = Field((), description="What else fits; from the command only.")
    peak: Peak | None = Field(None, description="Of the plan; without one, at the least memory.")
    time: TimeSplit | None = None
    throughput: Throughput | None = None
    search_space: str = Field("", description="The plans for which the bound or refusal holds.")
    warnings: tuple[str, ...] = ()
    solve_time_s: float = 0.0
    planner_version: str = ""
