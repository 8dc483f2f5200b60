"""The outcome of a solve in a few figures. All times and sizes are predicted."""

import re
from typing import Literal, Self

from pydantic import Field

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.document import Document, Record, format_field
from meshplan.schemas.graph import PhaseName
from meshplan.schemas.pipeline import ScheduleName
from meshplan.schemas.request import Hash, Request
from meshplan.schemas.units import format_bytes

MemoryKind = Literal[
    "parameters", "gradients", "optimizer_state", "inputs", "activations", "copies",
    "workspace", "reserve",
]  # fmt: skip
RemedyKind = Literal["devices", "batch", "pins", "recipe"]
_OVER_DEVICE = "The budget of {} is more than the device's {}; the plan may not fit on it."


class HeldTensor(Record):
    """A tensor that a device holds at the peak."""

    name: str = Field(description="The tensor's name.")
    scope: str = Field(description="Its module path.")
    kind: MemoryKind = Field(description="The part of memory in which it counts.")
    size_bytes: int = Field(description="Its size on one device.")


class Peak(Record):
    """Where a device holds most, and what it holds there."""

    step: int = Field(description="The step's number, counted through all phases.")
    phase: PhaseName = Field(description="That step's phase.")
    at: str = Field(description="The op, or the tensor that is moved, at that step.")
    bytes_by_kind: dict[MemoryKind, int] = Field(description="The memory there, by kind.")
    largest: tuple[HeldTensor, ...] = Field(description="The largest tensors there.")


class TimeSplit(Record):
    """The parts that sum to the step time."""

    compute_s: float = Field(description="The first runs of forward and backward ops.")
    recompute_s: float = Field(description="The ops that run again.")
    communication_s: float = Field(description="The collectives that compute does not hide.")
    optimizer_s: float = Field(description="The optimizer's whole phase.")
    bubble_s: float = Field(0.0, description="In a pipeline, what its busiest rank waits.")


class StageFigures(Record):
    """One pass through a stage of a pipeline, on one device."""

    forward_s: float = Field(description="The time of one forward pass.")
    backward_s: float = Field(description="The time of one backward pass, with its recomputes.")
    optimizer_s: float = Field(description="The time of the optimizer's phase.")
    standing_bytes: int = Field(description="Its parameters, gradients and optimizer state.")
    kept_bytes: int = Field(description="What each pass in flight holds.")
    forward_bytes: int = Field(description="The most that a pass holds during its forward.")
    backward_bytes: int = Field(description="The most that a pass holds during its backward.")
    optimizer_bytes: int = Field(description="The most that the optimizer's phase adds.")
    sent_forward_bytes: int = Field(0, description="What a pass sends to the next stage.")
    sent_backward_bytes: int = Field(0, description="What it sends to the stage before.")
    reserve_bytes: int = Field(0, description="What it needs beyond the devices' reserve.")
    host_standing_bytes: int = Field(0, description="The state that rests on the host.")
    host_kept_bytes: int = Field(0, description="What each pass in flight holds on the host.")


class RankFigures(Record):
    """One rank of a pipeline, with all its stages, on one of its devices."""

    in_flight: int = Field(description="The most passes in flight, summed over its stages.")
    peak_bytes: int = Field(description="The most that it holds at once.")
    host_bytes: int = Field(0, description="The most that it keeps in its host's memory.")
    busy_s: float = Field(description="The time of its forward and backward passes.")
    idle_s: float = Field(description="What it waits until all ranks' passes are done.")


class PipelineFigures(Record):
    """How a step is pipelined. Stage s runs on rank s mod the number of ranks."""

    degrees: Degrees = Field(description="The degrees of parallelism.")
    schedule: ScheduleName = Field(description="The order of the passes.")
    micro_batches: int = Field(ge=1, description="The passes through each stage per step.")
    blocks: tuple[int, ...] = Field(
        (), description="Each stage's blocks; the embedding and the loss do not count."
    )
    ranks: tuple[RankFigures, ...] = Field((), description="The figures of each rank.")


class Throughput(Record):
    """The rate of work of all the devices together."""

    samples_per_s: float | None = Field(
        None, description="Rows a second, if an input has a batch dim."
    )
    tokens_per_s: float | None = Field(
        None, description="Tokens a second, if an input is a batch of token ids."
    )
    model_flops_utilization: float = Field(
        description="The FLOPs of matmuls, convolutions and attention, with nothing recomputed, "
        "over what the devices could do at their peak rate in that time."
    )


class Baseline(Record):
    """A standard recipe, priced by the same cost model as the plan."""

    name: str = Field(description="The recipe, such as fsdp/block.")
    step_time_s: float = Field(description="Its step time.")
    peak_bytes: int = Field(description="Its peak on one device.")
    fits: bool = Field(description="Whether that peak is within the budget.")
    settings: str = Field(description="How to get this recipe from FSDP2 or torchtitan.")


class OwnRuntime(Record):
    """The set-up of another framework's plan, as meshplan's own runtime would run it."""

    step_time_s: float = Field(description="The step time of the best plan that was found.")
    peak_bytes: int = Field(description="That plan's peak.")
    is_compiled: bool = Field(False, description="It is compiled, as the framework's is fused.")


class Remedy(Record):
    """A change with which a solve found a plan."""

    kind: RemedyKind = Field(description="What is changed.")
    change: str = Field(description="The change, in words.")
    step_time_s: float = Field(description="The step time of the plan that was found.")
    peak_bytes: int = Field(description="That plan's peak.")
    plan_id: Hash | None = Field(None, description="That plan's id.")


class Standing(Record):
    """The best step time and its bound at one moment of a solve."""

    elapsed_s: float = Field(description="The seconds since the solve began.")
    step_time_s: float | None = Field(None, description="The best plan's time so far.")
    lower_bound_s: float | None = Field(None, description="The best bound so far.")


class Progress(Standing):
    """How a solve stands now."""

    gap: float | None = Field(None, description="1 - lower_bound_s / step_time_s.")
    does_not_fit: bool = Field(
        False, description="It is proved that nothing fits; the solve now seeks the least budget."
    )
    min_memory_bytes: int | None = Field(
        None, description="If nothing fits, the least budget found so far."
    )
    earlier: tuple[Standing, ...] = Field(
        (), description="For a job, how the figures came to this."
    )


class Summary(Document):
    """The outcome of a solve in a few figures, all of them predicted."""

    format: Literal["meshplan.summary/1"] = format_field("meshplan.summary/1")
    plan_id: Hash | None = Field(None, description="The plan's id, if there is a plan.")
    graph_hash: Hash = Field(description="The hash of the graph that was planned.")
    request: Request = Field(description="What was asked, with every default resolved.")
    status: Literal["optimal", "feasible", "infeasible", "unknown"] = Field(
        description="optimal and feasible have a plan; infeasible proves that none fits; unknown "
        "found none in time."
    )
    step_time_s: float | None = Field(None, description="The time of one optimizer step.")
    lower_bound_s: float | None = Field(None, description="No plan in the search space takes less.")
    gap: float | None = Field(None, description="1 - lower_bound_s / step_time_s.")
    found_by: str | None = Field(
        None, description="The search's stage that found the plan, or else the least memory."
    )
    proved_by: str | None = Field(
        None, description="The stage that proved the bound, or else that on memory."
    )
    peak_bytes: int | None = Field(None, description="The most that a device holds at once.")
    arena_peak_bytes: int | None = Field(
        None, description="The peak if all that the step makes lies at its offset in one arena."
    )
    host_bytes: int = Field(0, description="The most that a device keeps in its host's memory.")
    memory_budget_bytes: int = Field(description="The budget per device.")
    baselines: tuple[Baseline, ...] = Field(
        (), description="The standard recipes, to compare with."
    )
    own_runtime: OwnRuntime | None = Field(
        None, description="After a search for another framework, what meshplan's runtime reaches."
    )
    min_memory_bytes: int | None = Field(None, description="A budget at which a plan exists.")
    min_memory_proved: bool | None = Field(None, description="No plan exists 1% lower.")
    remedies: tuple[Remedy, ...] = Field(
        (), description="Without a plan, the changes that would fit; only the command fills it in."
    )
    peak: Peak | None = Field(
        None, description="The plan's peak; without a plan, that at the least memory."
    )
    time: TimeSplit | None = Field(None, description="What the step time is made of.")
    throughput: Throughput | None = Field(None, description="The step time as rates.")
    pipeline: PipelineFigures | None = Field(
        None,
        description="For a pipeline, its schedule and ranks. `peak` is then the fullest rank's, "
        "and `time` the busiest rank's.",
    )
    stage: StageFigures | None = Field(None, description="For one of its stages, one pass.")
    interrupted: bool = Field(
        False, description="The solve was cut short, so a whole one may find a better plan."
    )
    search_space: str = Field("", description="The plans for which the bound or refusal holds.")
    warnings: tuple[str, ...] = Field((), description="What to know before relying on this.")
    solve_time_s: float = Field(0.0, description="The seconds that the solve took.")
    planner_version: str = Field("", description="The version of the search space and prices.")

    @property
    def needed_bytes(self) -> int:
        """The least budget in which the plan fits; 0 without a plan."""
        return (self.arena_peak_bytes if self.request.options.arena else self.peak_bytes) or 0

    @property
    def outcome(self) -> str:
        """The status as people are shown it."""
        return self.status + " (cut short)" * self.interrupted

    @classmethod
    def unknown(cls, request: Request, warning: str, solve_time_s: float = 0.0) -> Self:
        """The summary of a solve that ended with no plan and no proof."""
        return cls(
            graph_hash=request.graph_hash,
            request=request,
            status="unknown",
            memory_budget_bytes=request.memory_budget_bytes,
            warnings=(warning,),
            solve_time_s=solve_time_s,
        )


def budget_warning(request: Request) -> str | None:
    """What a summary says if the budget is more than the device has."""
    if request.memory_budget_bytes <= request.devices.memory_bytes:
        return None
    sizes = (request.memory_budget_bytes, request.devices.memory_bytes)
    return _OVER_DEVICE.format(*map(format_bytes, sizes))


def other_warnings(summary: Summary) -> list[str]:
    """All but the `budget_warning`, which in a pipeline may also be a stage's."""
    pattern = ".+".join(map(re.escape, _OVER_DEVICE.split("{}")))
    return [text for text in summary.warnings if not re.fullmatch(pattern, text)]
