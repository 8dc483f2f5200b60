"""The set-up of a plan, in the terms that the frameworks share."""

import math
from dataclasses import dataclass
from typing import NoReturn, Self

from meshplan.adapters.exports.launch import Hosts
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Capture, DType
from meshplan.schemas.pipeline import ScheduleName
from meshplan.schemas.plan import Plan, TensorInfo
from meshplan.schemas.runtime import ModelTraits

HALVES: tuple[DType, ...] = ("bfloat16", "float16")
FLOATS: tuple[DType, ...] = (*HALVES, "float32", "float64")
_HALF_OF: dict[str, DType] = {"bf16": "bfloat16", "fp16": "float16"}
# Inputs that no caller gives: what a model makes from Python's numbers, and a stage's row count.
_OWN_INPUTS = ("constant/", "pipeline/")


def stage_plans(plan: Plan) -> list[Plan]:
    """Each stage's plan, in order; without a pipeline, the plan itself."""
    if plan.pipeline is None:
        return [plan]
    return [plan.pipeline.plans[stage.plan] for stage in plan.pipeline.stages]


def tensors_of(plan: Plan, role: str) -> dict[str, TensorInfo]:
    return {
        name: tensor
        for own in (plan.pipeline.plans if plan.pipeline else (plan,))
        for name, tensor in own.tensors.items()
        if tensor.role == role and not name.startswith(_OWN_INPUTS)
    }


def weight_dtype(plan: Plan) -> DType:
    """That of the largest weight that is not packed."""
    weights = (t for t in tensors_of(plan, "parameter").values() if t.dtype in FLOATS)
    largest = max(weights, key=lambda tensor: math.prod(tensor.shape), default=None)
    return largest.dtype if largest else "float32"


def passes_of(plan: Plan) -> int:
    """The forward passes of one optimizer step."""
    if plan.summary.pipeline:
        return plan.summary.pipeline.micro_batches
    return plan.phases[0].repeat if plan.phases else 1


@dataclass(frozen=True)
class Planned:
    """A plan for another framework. `micro_batch` is per data-parallel rank and pass."""

    plan: Plan
    capture: Capture
    hosts: Hosts
    tp: int
    cp: int
    ep: int
    etp: int
    pp: int
    vpp: int
    dp: int
    replicas: int
    micro_batch: int
    passes: int
    seq: int | None
    sharding: str
    checkpoint: str
    schedule: ScheduleName | None
    blocks: tuple[int, ...]
    """Those of each stage; empty without a pipeline."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """Raises `InputError` if the plan does what no launch of its runtime can say."""
        stages, pipeline = stage_plans(plan), plan.summary.pipeline
        request, capture = stages[0].request, plan.capture or Capture()
        degrees = (request.options.degrees or Degrees()).within_stage()
        dp, inputs = degrees.data_ranks(request.devices.count), tensors_of(plan, "input")
        first = inputs.get("input_ids") or next((t for t in inputs.values() if t.shape), None)
        rows, *others = first.shape if first and first.shape else (0,)
        recipes = {_recipe(stage) for stage in stages}
        recipe, ranks = min(recipes), plan.request.devices.count // request.devices.count
        planned = cls(
            plan,
            capture,
            Hosts.of(plan.request.devices),
            tp=degrees.tp or 1,
            cp=degrees.cp or 1,
            ep=degrees.ep or 1,
            etp=degrees.etp or 1,
            pp=ranks,
            vpp=len(stages) // ranks,
            dp=dp,
            replicas=request.replicas(recipe),
            micro_batch=rows // dp,
            passes=passes_of(plan),
            seq=others[-1] if first and others and "int" in first.dtype else None,
            sharding=recipe.partition("/")[0],
            checkpoint=recipe.partition("/")[2],
            schedule=pipeline.schedule if pipeline else None,
            blocks=pipeline.blocks if pipeline else (),
        )
        if capture.mode != "train":
            planned.refuse("it is for inference. Capture with --mode train, or drop --runtime.")
        if len(recipes) > 1 or recipe not in request.runtime.recipes:
            planned.refuse("it does not keep to one of its recipes. Plan again with --recipe.")
        if not rows or rows % dp:
            planned.refuse(
                f"its {dp} data-parallel ranks need equally many rows, and a pass has {rows}. "
                f"Capture a multiple of {dp}, or use meshplan search."
            )
        if request.options.pins and not pipeline:
            planned.refuse("a launch has no way to say pins. Plan again without them.")
        whole = degrees.model_copy(update={"pp": ranks})
        count, traits = request.devices.count, ModelTraits(length=planned.seq or 0)
        if cause := request.runtime.objection(recipe, whole, count, planned.replicas, traits):
            planned.refuse(cause)
        return planned

    @property
    def runtime(self) -> str:
        return self.plan.request.options.runtime

    @property
    def global_batch(self) -> int:
        return self.dp * self.micro_batch * self.passes

    @property
    def is_sharded(self) -> bool:
        return self.replicas < self.dp * self.cp

    @property
    def half(self) -> DType | None:
        """The half-precision dtype in which it computes, if any."""
        if self.capture.precision:
            return _HALF_OF.get(self.capture.precision.partition("-")[0])
        dtypes = {tensor.dtype for tensor in tensors_of(self.plan, "activation").values()}
        return next((dtype for dtype in HALVES if dtype in dtypes), None)

    @property
    def is_mixed(self) -> bool:
        """Whether what is trained rests in float32, and is read in half precision."""
        return (self.capture.precision or "").endswith("-mixed") or bool(self.capture.autocast)

    @property
    def has_half_gradients(self) -> bool:
        return all(t.dtype in HALVES for t in tensors_of(self.plan, "gradient").values())

    @property
    def optimizer(self) -> str:
        return self.capture.optimizer.lower()

    @property
    def notes(self) -> tuple[str, ...]:
        """Those that any launch of it needs."""
        if self.capture.restated == self.runtime or self.capture.derived:
            return self.hosts.notes
        return (
            f"The figures are for the graph as it was given, not as {self.runtime} would run it, "
            f"and may be too low. For true ones, use meshplan search --runtime {self.runtime}.",
            *self.hosts.notes,
        )

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(f"This plan cannot be launched with {self.runtime}: {cause}")


def _recipe(plan: Plan) -> str:
    """The one that was asked for, or else the solver's choice: the fastest baseline that fits."""
    request = plan.request
    if request.options.recipe:
        return request.options.recipe
    own = [baseline for baseline in plan.summary.baselines if baseline.name in request.recipes]
    room_bytes = request.memory_budget_bytes * (request.options.objective == "time")
    room_bytes = max(room_bytes, min((baseline.peak_bytes for baseline in own), default=0))
    fitting = [baseline for baseline in own if baseline.peak_bytes <= room_bytes]
    return min(fitting, key=lambda baseline: baseline.step_time_s).name if fitting else ""
