"""The devices: what one can do, and the network between them."""

import math
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from meshplan.schemas.document import Document, Record
from meshplan.schemas.graph import Count, DType

Rate = Annotated[float, Field(ge=1e-3, le=1e30)]
Seconds = Annotated[float, Field(ge=0, le=1e6)]


class Level(Record):
    """One level of the network, such as the devices of a host, or the hosts."""

    name: str = ""
    size: int = Field(ge=1, le=2**20)
    bandwidth_bytes_per_s: Rate = Field(description="Achievable bus bandwidth per device.")
    latency_s: Seconds = Field(0.0, description="Of one step of a ring.")


class Devices(Document):
    may_be_yaml: ClassVar[bool] = True

    format: Literal["meshplan.devices/1"] = "meshplan.devices/1"
    name: str = ""
    memory_bytes: Count
    reserve_bytes: Count = Field(0, description="Held by the runtime; counts in every peak.")
    flops_per_s: dict[DType, Rate] = Field(
        min_length=1, description="Achievable. A dtype that is not listed gets the lowest."
    )
    memory_bandwidth_bytes_per_s: Rate
    launch_s: Seconds = Field(0.0, description="Added to every kernel.")
    levels: tuple[Level, ...] = Field((), max_length=8, description="Outermost (slowest) first.")
    collective_workspace: float = Field(
        0.0, ge=0, le=16, description="Held by the library, as a multiple of a collective's bytes."
    )
    peak_flops_per_s: dict[DType, Rate] = Field(
        {}, description="The maker's rating, for utilisation only. Default: the achievable rate."
    )
    matmul_tile: int = Field(
        1, ge=1, le=2**12, description="Results are computed in whole squares of this side."
    )
    unhidden_share: float = Field(
        0.0, ge=0, le=1, description="Of an op's compute or its traffic, whichever is shorter."
    )
    attention_efficiency: float = Field(
        1.0, ge=1e-3, le=16, description="Fused attention's rate, as a share of a matmul's."
    )
    hierarchical: bool = Field(
        False, description="A collective runs a ring on each level, and not one through all ranks."
    )

    @property
    def count(self) -> int:
        return math.prod(level.size for level in self.levels)
