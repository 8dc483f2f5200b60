"""A runtime: the program that will run a plan, with what it can express and its kernels' speed.

Every default leaves the devices' own figures as they are.
"""

from typing import Annotated, Literal

from pydantic import Field

from meshplan.schemas.document import Record
from meshplan.schemas.pipeline import SCHEDULES, ScheduleName

OWN_RUNTIME = "meshplan"

AttentionKernel = Literal["cudnn", "flash", "efficient"]
Share = Annotated[float, Field(ge=1e-3, le=16)]
Hidden = Annotated[float, Field(ge=0, le=1)]


class Kernels(Record):
    """How fast a runtime's kernels are on one kind of device, as shares of the device's rates."""

    dispatch_s: float = Field(
        0.0,
        ge=0,
        le=1e6,
        description="The host's time to issue one kernel, while the device runs earlier ones.",
    )
    matmul: Share = Field(1.0, description="Matmuls, as a share of flops_per_s.")
    misaligned_matmul: float = Field(
        1.0,
        ge=1e-3,
        le=1,
        description="What is left of a matmul's rate if its rows are aligned to 2 bytes, not 16.",
    )
    convolution: Share = Field(1.0, description="Convolutions, as a share of flops_per_s.")
    convolution_transposes: bool = Field(
        False, description="A convolution copies its operands to channels-last order and back."
    )
    attention: dict[AttentionKernel, Share] = Field(
        {},
        description="The attention kernels that it has, as shares of attention_efficiency. An op "
        "gets the first of cudnn, flash and efficient that takes its operands.",
    )
    softmax_width: float = Field(
        0.0,
        ge=0,
        le=1e6,
        description="Attention's softmax takes as long as this many more dims per head would.",
    )
    unvectorized: Share = Field(
        1.0,
        description="Light ops that reduce, broadcast or mix dtypes, as a share of the bandwidth.",
    )
    per_channel: Share = Field(
        1.0, description="Batch norm and pooling, as a share of the bandwidth."
    )
    sums_in_matmul: bool = Field(
        False, description="The matmul that makes a gradient also adds it to the standing sum."
    )


class Traffic(Record):
    """How a runtime moves data between devices. A hidden share runs beside other work."""

    hidden_tensor: Hidden = Field(
        0.0, description="Of the passes' blocking traffic between tensor-parallel ranks."
    )
    hidden_context: Hidden = Field(0.0, description="Of that between context-parallel ranks.")
    hidden_expert: Hidden = Field(0.0, description="Of the tokens' way to their experts and back.")
    hidden_state: Hidden = Field(
        0.0, description="Of the reductions and gathers that come once per optimizer step."
    )
    is_staged: bool = Field(
        True,
        description="A collective's data is copied through a buffer. Otherwise it works in "
        "place, and the state of all weights lies in one buffer.",
    )
    keeps_gathered: bool = Field(
        True, description="A gathered activation is kept for backward, and not gathered again."
    )
    dispatches_by_host: bool = Field(
        False,
        description="A token goes once to each host, or within a host to each rank, that has "
        "any of its experts.",
    )


class SetupLimits(Record):
    """The set-ups that a runtime can express, to which a search keeps."""

    degrees: tuple[Literal["tp", "pp", "vpp", "cp", "ep", "etp"], ...] = Field(
        ("tp", "pp", "vpp", "cp", "ep", "etp"),
        description="The degrees that may pass 1; without etp, that one equals tp.",
    )
    schedules: tuple[ScheduleName, ...] = Field(SCHEDULES, description="Its pipeline schedules.")
    shards_stages: bool = Field(
        True,
        description="A pipeline's stages may shard their weights over the data-parallel ranks.",
    )
    cuts: Literal["any", "ends", "even"] = Field(
        "any", description="Which stages may differ in their blocks: any, the two ends, or none."
    )


class Runtime(Record):
    """What the runtime named in the options comes to on a request's devices."""

    recipes: tuple[str, ...] = Field(
        (), max_length=64, description="The only plans that it can express; if empty, any."
    )
    queues: Literal["axis", "link", "stream"] = Field(
        "axis",
        description="Which collectives wait for each other: those on one mesh axis; those on one "
        "level of the network; or those, and also all that run in the background.",
    )
    setups: SetupLimits = Field(SetupLimits(), description="The set-ups that it can express.")
    kernels: Kernels = Field(Kernels(), description="The speed of its kernels.")
    traffic: Traffic = Field(Traffic(), description="How it moves data between devices.")
    has_own_layers: bool = Field(
        False,
        description="It builds the model from fused layers of its own, in half precision with "
        "float32 master weights. A search restates the graph so.",
    )
    chunks_loss: bool = Field(True, description="With its own layers, it has a loss in chunks.")
    selective: Literal["light", "activations", "alternate"] = Field(
        "light",
        description="What its selective checkpointing repeats: all light ops; those whose operands "
        "are kept anyway, such as norms; or all light ops and every second matmul.",
    )
