"""The devices: what one can do, and the network between them."""

import math
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from meshplan.schemas.document import Document, Record, format_field
from meshplan.schemas.graph import Count, DType

Rate = Annotated[float, Field(ge=1e-3, le=1e30)]
Seconds = Annotated[float, Field(ge=0, le=1e6)]
Architecture = Literal["turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna3"]


class Level(Record):
    """One level of the network, such as the devices of a host, or the hosts."""

    name: str = Field("", description="What the level joins, such as hosts or devices.")
    size: int = Field(ge=1, le=2**20, description="How many members one group of this level has.")
    bandwidth_bytes_per_s: Rate = Field(description="The achievable bus bandwidth per device.")
    latency_s: Seconds = Field(0.0, description="The latency of one step of a ring.")
    link_bytes_per_s: Rate | None = Field(
        None,
        description="If each two members have a link of their own, and there is no switch: its "
        "rate. A group of n members then gets that of n - 1 links at most.",
    )
    bridge_bytes_per_s: Rate | None = Field(
        None, description="The rate within a pair, if members 0 and 1, 2 and 3, ... have a bridge."
    )

    def bandwidth_among(self, members: int, *, is_pair: bool = False) -> float:
        """The bus bandwidth of a group of its members. A pair is two that a bridge would join."""
        if is_pair and self.bridge_bytes_per_s and self.size % 2 == 0:
            return self.bridge_bytes_per_s
        return min(self.bandwidth_bytes_per_s, (self.link_bytes_per_s or math.inf) * (members - 1))


class Host(Record):
    """One device's share of its host, to which tensors can be offloaded."""

    memory_bytes: Count = Field(description="The host's memory that one device may fill.")
    bandwidth_bytes_per_s: Rate = Field(
        description="The rate of copies in either direction, while all devices copy."
    )


class Allocator(Record):
    """What a caching allocator and the device's libraries hold beside a plan's tensors."""

    page_bytes: int = Field(ge=1, le=2**40, description="The unit in which it takes memory.")
    workspace_bytes: Count = Field(
        0, description="The matmul library's workspaces, and the last page of each pool."
    )
    communicator_bytes: Count = Field(
        0, description="The communication library's buffers, for each axis of the mesh."
    )
    included_bytes: Count = Field(
        0, description="The part of reserve_bytes that is for all these. A graph may need more."
    )


class Devices(Document):
    """A set of like devices: what one of them can do, and the network between them."""

    may_be_yaml: ClassVar[bool] = True

    format: Literal["meshplan.devices/1"] = format_field("meshplan.devices/1")
    name: str = Field("", description="The name shown in reports, such as h100:8.")
    memory_bytes: Count = Field(description="The memory of one device.")
    reserve_bytes: Count = Field(0, description="Memory that the runtime holds, in every peak.")
    flops_per_s: dict[DType, Rate] = Field(
        min_length=1,
        description="The achievable rate for each dtype; one that is not listed gets the lowest.",
    )
    memory_bandwidth_bytes_per_s: Rate = Field(description="The achievable rate of memory traffic.")
    launch_s: Seconds = Field(0.0, description="The time added to every kernel.")
    levels: tuple[Level, ...] = Field(
        (), max_length=8, description="The network's levels, outermost (slowest) first."
    )
    collective_workspace: float = Field(
        0.0,
        ge=0,
        le=16,
        description="The communication library's scratch, as a multiple of a collective's bytes.",
    )
    peak_flops_per_s: dict[DType, Rate] = Field(
        {}, description="The maker's rating, used for utilisation only; by default flops_per_s."
    )
    matmul_tile: int = Field(
        1,
        ge=1,
        le=2**12,
        description="A matmul's result is computed in whole squares of this side.",
    )
    unhidden_share: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The share of an op's compute or traffic, whichever is shorter, that the "
        "other does not hide.",
    )
    attention_efficiency: float = Field(
        1.0,
        ge=1e-3,
        le=16,
        description="The rate of the attention kernel that PyTorch prefers here, on long sequences "
        "with heads of 128, as a share of a matmul's.",
    )
    hierarchical: bool = Field(
        False, description="A collective runs a ring on each level, and not one through all ranks."
    )
    allocator: Allocator | None = Field(
        None, description="The allocator; without it nothing is added to reserve_bytes."
    )
    host: Host | None = Field(None, description="The host; without it nothing is offloaded.")
    tf32_flops_per_s: Rate | None = Field(
        None, description="The achievable rate in TF32, if the device has that format."
    )
    dispatch_s: Seconds | None = Field(
        None,
        description="The host's time to issue one kernel, in place of the runtime's figure; 0 for "
        "a step that is replayed as a CUDA graph.",
    )
    architecture: Architecture | None = Field(
        None,
        description="Selects the runtime's figures for its kernels and for the host's time; "
        "without it, only these figures count.",
    )
    timed_op_factor: float = Field(
        1.0, ge=1e-6, le=1e6, description="What an op's own measured time is multiplied by."
    )
    is_estimate: bool = Field(
        False, description="The rates were not fitted to measured steps, which a summary then says."
    )

    @property
    def count(self) -> int:
        return math.prod(level.size for level in self.levels)
