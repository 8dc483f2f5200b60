"""A runtime: the program that will run a plan, with what it can express and its kernels' speed.

Every default leaves the devices' own figures as they are.
"""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from meshplan.schemas.degrees import Degrees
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


class Buffers(Record):
    """What a framework holds beside the tensors of a step. It counts in the reserve."""

    bucket_bytes: int = Field(
        0, ge=0, le=2**40, description="Its buffers for collectives, at their most."
    )
    copies_gradients: bool = Field(
        False, description="Under ddp its buckets hold a second copy of all gradients."
    )
    keeps_gradients: bool = Field(
        False, description="The gradients take their memory all along, also in a step of one pass."
    )
    step_bytes_per_weight: int = Field(
        0,
        ge=0,
        le=64,
        description="Where the weights are replicated, what its optimizer's step takes for each "
        "weight of a rank's shard.",
    )
    autocasts: bool = Field(
        False,
        description="Where the weights are replicated, mixed precision is autocast, which leaves "
        "the residual stream in float32.",
    )


class ModelTraits(NamedTuple):
    """What of a model decides the set-ups that a framework can run. 0 stands for none."""

    length: int = 0
    key_heads: int = 0
    is_tied: bool = False
    is_quantized: bool = False
    is_on_cpu: bool = False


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
    ties_stages: bool = Field(True, description="Two stages may share a weight.")
    fills_pipeline: bool = Field(
        False, description="A pipeline needs at least as many micro-batches as ranks."
    )
    shares_evenly: bool = Field(
        False, description="tp must divide the key heads, and tp x 2 cp the sequence."
    )
    splits_shared_experts: bool = Field(
        True, description="With ep above 1, etp may be too. Otherwise it is 1, and else tp."
    )
    replicates_outside: bool = Field(
        False, description="Context and expert ranks lie within one replica of the weights."
    )
    shards_anything: bool = Field(
        True, description="It can shard quantized weights, and weights on CPUs."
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
    checkpoints_first: bool = Field(
        False,
        description="The recipe half checkpoints the first half of a stage's blocks, and not every "
        "second. One count serves all stages, so they must be equal.",
    )
    is_eager: bool = Field(
        False,
        description="It runs the model's own code, and so the loss on all logits at once. A search "
        "restates the graph so.",
    )
    has_half_weights: bool = Field(
        False, description="Eager, it keeps weights and gradients in half precision, with masters."
    )
    zero2_replicates: bool = Field(
        False,
        description="Under zero2 the weights are whole and gathered once a step, as in the ZeRO "
        "paper. Otherwise they are sharded and gathered once a pass, as in FSDP.",
    )
    reduces_each_pass: tuple[str, ...] = Field(
        (), max_length=8, description="The shardings under which no reduction waits for the step."
    )
    buffers: Buffers = Field(Buffers(), description="What it holds beside a step's tensors.")

    @property
    def is_framework(self) -> bool:
        """Whether it runs a step in its own way, so that its plans are exported and not applied."""
        return self.has_own_layers or self.is_eager

    def replicates(self, recipe: str) -> bool:
        """Whether every data-parallel rank holds the whole weights under this recipe."""
        sharding = recipe.partition("/")[0]
        return sharding in ("ddp", "zero1") or (sharding == "zero2" and self.zero2_replicates)

    def objection(
        self, recipe: str, degrees: Degrees, devices: int, replicas: int, model: ModelTraits
    ) -> str | None:
        """Why it cannot run a set-up, with the cure; None if it can.

        Args:
            recipe: How the state is held.
            degrees: The degrees; one that is left out is 1.
            devices: Those of one stage.
            replicas: The copies of the dense weights among them.
            model: The model's traits.
        """
        limits, pp = self.setups, degrees.pp or 1
        tp, cp, ep = degrees.tp or 1, degrees.cp or 1, degrees.ep or 1
        etp, length = degrees.etp or tp, tp * (2 * cp if cp > 1 else 1)
        for name, degree in degrees:
            if (degree or 1) > 1 and name not in limits.degrees and (name, etp) != ("etp", tp):
                return f"it has no {name}. Leave that degree out."
        if not limits.splits_shared_experts and etp != (1 if ep > 1 else tp):
            return f"it takes etp=1 where ep is above 1, and else tp's. Change etp={etp}."
        if limits.shares_evenly and model.key_heads % tp:
            return f"tp={tp} does not divide the {model.key_heads} key heads. Lower tp."
        if limits.shares_evenly and model.length % length:
            return (
                f"tp={tp} and cp={cp} need a sequence that is a multiple of {length}, and "
                f"{model.length} is none. Change the length or the degrees."
            )
        if pp > 1 and model.is_tied and not limits.ties_stages:
            return "it cannot share a tied weight between stages. Use pp=1, or untie the weight."
        if limits.replicates_outside and (
            devices // tp // cp % replicas or devices // replicas % ep
        ):
            return (
                f"it shards the weights over its context and expert ranks, which {recipe} does "
                "not. Use the recipe fsdp or zero2."
            )
        is_sharded = devices > 1 and not self.replicates(recipe)
        if is_sharded and not limits.shards_anything and (model.is_quantized or model.is_on_cpu):
            what = "quantized weights" if model.is_quantized else "weights on CPUs"
            return f"it cannot shard {what}, as {recipe} does. Leave the recipe out."
        return None
