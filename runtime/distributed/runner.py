"""Runs each call of a planned model as one rank among several."""

import copy
import warnings
from typing import Any, Self

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.program import SsaValue, TracedProgram, flatten
from meshplan.adapters.pytorch.quantized.layers import named_scales
from meshplan.adapters.pytorch.record.evaluation import StepEvaluator
from meshplan.adapters.pytorch.step import CapturedStep, capture_step
from meshplan.runtime.budget import Plans
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.compiling.fusing import fusing
from meshplan.runtime.distributed import batches
from meshplan.runtime.distributed.collectives.mesh import RankMesh, digest, require_equal
from meshplan.runtime.distributed.collectives.streams import background_stream
from meshplan.runtime.distributed.evaluation import RankEvaluator, new_seed, share_seeds
from meshplan.runtime.distributed.gathering import Gathering
from meshplan.runtime.distributed.lone_reads import refuse_lone_reads
from meshplan.runtime.distributed.lowering import PASS_SEED, RankExecutable, RankLowering
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.runtime.distributed.parameters.held_back import HeldBack
from meshplan.runtime.distributed.parameters.placing import align_replicas, warn_of_equal_shards
from meshplan.runtime.distributed.parameters.sharded_steps import ShardedSteps
from meshplan.runtime.distributed.parameters.standing_sums import StandingSums
from meshplan.runtime.lowering.executable import Executable
from meshplan.runtime.passes import Pass
from meshplan.runtime.plans.footprint import Load
from meshplan.runtime.runner import ModelRunner
from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import REPLICATED
from meshplan.schemas.plan import Plan
from meshplan.simulator.cost.parallel.experts import expert_axes

OTHER_PLANS = (
    "The plan on {} is not the plan on rank 0. Plan on one rank and load that plan on all, or "
    "use meshplan.optimize, which does so."
)
OTHER_CALLS = (
    "The call on {} differs from that on rank 0 in its inputs' shapes, its other arguments or the "
    "model's mode. Call the model alike on every rank, and pad the batches to one length."
)
OTHER_STEPS = (
    "The model's step is not the same on {} as on rank 0. Build the same model, in the same mode, "
    "on every rank, and seed alike any generator of Python or NumPy from which it draws."
)


class RankRunner(ModelRunner):
    def __init__(
        self, model: nn.Module, plans: Plans, ranks: RankMesh, has_own_rows: bool, compiles: bool
    ) -> None:
        super().__init__(model, plans, compiles)
        self._ranks, self._has_own_rows = ranks, has_own_rows
        self.shares_memory = self._budget.serves_smaller = False
        self._call = 0
        """A digest of the present call."""
        self._paths: dict[int, str] = {}
        """Of its inputs, by `id`."""
        self._is_awaited = False
        """Whether the other ranks will wait for this one at a meeting."""
        self._checksums = batches.Checksums(lags=ranks.device.type == "cuda")
        self._held_back = HeldBack(model, ranks)
        self._steps = ShardedSteps(model, ranks)
        self._sums = StandingSums(model, ranks, self._steps)
        self._was_meta = any(parameter.is_meta for parameter in model.parameters())

    def copy_for(self, model: nn.Module) -> ModelRunner:
        plans = copy.copy(self.plans)
        return RankRunner(model, plans, self._ranks, self._has_own_rows, self.compiles).ready()

    def ready(self) -> Self:
        """Once the parameters are distributed: a checkpoint may be loaded before the first pass."""
        self._steps.follow(self.plan)
        if axes := expert_axes(self.plan.request.roles):
            self._ranks.group_over(axes)
        return self

    def hold_back_gradients(self, is_holding: bool) -> None:
        self._held_back.is_holding = is_holding
        self._sums.ends_step = not is_holding

    def rehearse(self, invocation: Invocation) -> CapturedStep:
        """The parameters are not yet distributed, so Dynamo's trace waits for the first call."""
        whole = self._whole_call(invocation)
        with self._ranks.together():
            step, _ = capture_step(self.model, whole, self.settings, self._forward)
            self._require_dtypes(step)
        self._ranks.require_same(_outline(step.program), OTHER_STEPS)
        with self._ranks.together():
            self.plans.solved(step, Load(), self._ranks.device)
        return step

    def plain(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def placed(self, executable: Executable, given: list[Tensor | None]) -> list[Tensor | None]:
        assert isinstance(executable, RankExecutable)
        pairs = zip(executable.program.given, given, strict=True)
        placed = [
            self._at_rest(executable, value, tensor) if value.name and tensor is not None else None
            for value, tensor in pairs
        ]
        executable.has_run = True
        self._steps.follow(executable.origin)
        return placed

    def _whole_call(self, invocation: Invocation) -> Invocation:
        return batches.joined(invocation, self._ranks) if self._has_own_rows else invocation

    def _with_plan(self, invocation: Invocation) -> Any:
        self._begin()
        whole = self._whole_call(invocation)
        call = [
            (path, leaf.shape, leaf.dtype, getattr(leaf, "placements", None))
            if isinstance(leaf, Tensor)
            else (path, leaf if isinstance(leaf, int | float) else None)
            for path, leaf in whole.leaves()
        ]
        modes = (self.model.training, self._held_back.is_holding, self._sums.ends_step)
        self._call, self._is_awaited = digest((call, modes)), True
        self._paths = {id(tensor): path for path, tensor in whole.tensors().items()}
        try:
            return super()._with_plan(whole)
        except Exception:
            if not self._is_awaited:
                raise
            self._ranks.exchange(True, *[0] * 5)
            with self._ranks.together():
                raise

    def _evaluator(self) -> StepEvaluator:
        return RankEvaluator(self._budget.room_bytes, self._ranks, self._meet)

    def _pass(self, traced: Traced) -> tuple[Pass, dict[str, Tensor]]:
        own, outputs = super()._pass(traced)
        for path in own.executable.program.unmade:
            refuse_lone_reads(outputs[path])
        return own, outputs

    def _admitted(self, traced: Traced) -> Executable:
        """Every rank runs the same executable on the same batch, or all raise an error."""
        own = {*map(id, self.model.buffers()), *(id(own) for _, own in named_scales(self.model))}
        tensors = {
            self._paths.get(id(tensor), f"constant/{place}"): tensor
            for place, tensor in enumerate(traced.given)
            if tensor is not None and id(tensor) not in own
        }
        facts = [number for number in traced.numbers if isinstance(number, int | float)]
        known, checksum = self._budget.known(traced), self._checksums(tensors)
        while True:
            assert known is None or isinstance(known, RankExecutable)
            seed = new_seed() if known and known.draws else 0
            plans, seeds, checksums = self._meet(
                (facts, len(traced.draws)),
                known.digest if known else 0,
                seed,
                checksum,
            )
            if all(plans):
                break
            self._is_awaited = False
            self._ranks.require_same(_outline(traced.program()), OTHER_STEPS)
            with self._ranks.together():
                known = self._budget.new(traced)
        self._is_awaited = False
        require_equal(plans, OTHER_PLANS)
        batches.require_replicated(tensors, self._ranks, checksums)
        share_seeds(traced.draws, self._ranks)
        traced.draws[PASS_SEED] = seeds[0]
        assert known is not None
        return known

    def _meet(self, fact: object, *numbers: int) -> list[list[int]]:
        """Every rank's numbers, of which there are up to three. A rank that had failed or gone
        another way would otherwise leave the others in a collective."""
        padded = (*numbers, 0, 0, 0)[:3]
        failed, calls, facts, *rest = self._ranks.exchange(False, self._call, digest(fact), *padded)
        was_awaited, self._is_awaited = self._is_awaited, False
        if any(failed):
            with self._ranks.together():
                pass
        require_equal(calls, OTHER_CALLS)
        require_equal(facts, OTHER_STEPS)
        self._is_awaited = was_awaited
        return rest

    def _without_plan(self, invocation: Invocation) -> Any:
        self._begin()
        with Gathering(self._has_own_rows):
            return super()._without_plan(invocation)

    def _lowered(self, step: CapturedStep, plan: Plan, origin: Plan) -> Executable:
        self._require_dtypes(step)
        lowering = RankLowering(step.program, plan, self._ranks, self._held_back, self._sums)
        fuse = fusing(lowering, step.graph) if self.compiles else None
        return RankExecutable(lowering, origin, fuse)

    def _begin(self) -> None:
        background_stream(self._ranks.device).settle()
        self._steps.end()
        if self._was_meta and not internals.is_faking():
            if any(parameter.is_meta for parameter in self.model.parameters()):
                raise InputError(
                    "The model is on the meta device. Call to_empty() and initialise or load its "
                    "weights."
                )
            align_replicas(self.model, self._ranks)
            warn_of_equal_shards(self.model, self._ranks)
            self._was_meta = False

    def _at_rest(self, executable: RankExecutable, value: SsaValue, tensor: Tensor) -> Tensor:
        """The tensor in the layout in which the plan is given it."""
        ranks, layout = self._ranks, executable.resting[value.name]
        if not isinstance(tensor, DTensor):
            is_ready = all(p == REPLICATED for p in layout) and not tensor.requires_grad
            return tensor if is_ready else dtensors.in_layout(ranks, tensor, layout)
        if tensor.device_mesh != ranks.mesh:
            raise InputError(f"{value.name!r} is on another mesh. Put it on the one in mesh=.")
        if value.role != "parameter":
            return dtensors.in_layout(ranks, tensor, layout)
        if tensor.placements == dtensors.placements(ranks, layout):
            return tensor
        if not executable.has_run:
            warnings.warn(
                "The plan for this call has parameters rest in other layouts than they do, so "
                "they are copied on each pass, outside the budget. Keep the first call's shapes.",
                stacklevel=2,
            )
        return dtensors.in_layout(ranks, tensor, layout)


def _outline(program: TracedProgram) -> list[Any]:
    """What must be the same on every rank, in a form that prints alike in every process."""
    return [
        (
            call.scope,
            call.kind,
            [value.shape for value in call.outputs],
            [own for own in flatten([*call.arguments.values()]) if isinstance(own, int | float)],
        )
        for call in program.calls
    ]
