"""Runs each call of a pipelined model: it traces every micro-batch, and then runs the schedule.

The model's Python, or Dynamo's guards for it, so sees each micro-batch on every rank.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import internals, structure
from meshplan.adapters.pytorch.describe.graph import CONSTANT
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.program import SsaValue, TracedProgram
from meshplan.adapters.pytorch.record.evaluation import StepEvaluator
from meshplan.adapters.pytorch.record.interception import UnplannableError
from meshplan.adapters.pytorch.step import CapturedStep, capture_step
from meshplan.adapters.pytorch.trace.dynamo import MISS
from meshplan.adapters.pytorch.trace.tracing import OUTPUT, find_loss
from meshplan.runtime.budget import PROGRAMS_KEPT, VARIANTS_KEPT, Plans
from meshplan.runtime.calls.guarded import TraceQuota
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.distributed import batches
from meshplan.runtime.distributed.collectives.mesh import RankMesh, digest, require_equal
from meshplan.runtime.distributed.collectives.streams import background_stream
from meshplan.runtime.distributed.evaluation import RankEvaluator, new_seed
from meshplan.runtime.distributed.lowering import PASS_SEED
from meshplan.runtime.distributed.parameters.placing import align_replicas, warn_of_equal_shards
from meshplan.runtime.distributed.parameters.sharded_steps import ShardedSteps
from meshplan.runtime.distributed.runner import OTHER_CALLS, OTHER_STEPS
from meshplan.runtime.offloading.state import rest_state_on_host
from meshplan.runtime.pipelines.gradients import Gradients
from meshplan.runtime.pipelines.holdings import Holdings
from meshplan.runtime.pipelines.mesh import PipelineMesh
from meshplan.runtime.pipelines.schedules import MicroBatch, Schedule
from meshplan.runtime.pipelines.steps import PipelinedStep
from meshplan.runtime.runner import ModelRunner, have_run
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan
from meshplan.schemas.units import format_bytes
from meshplan.simulator.cost.parallel.experts import expert_axes
from meshplan.simulator.pipeline.replay import timetable_of

_OTHER_ROWS = (
    "The rows on {} are not those of its peer in the first stage. With inputs='local', give the "
    "same rows to the ranks that differ only along the mesh's first axis."
)
_READS = (
    "In a pipeline, the model's Python reads a value that depends on {what}{{}}\n"
    "It runs for all micro-batches before any stage does, so it may read only the inputs."
)


class PipelineRunner(ModelRunner):
    def __init__(
        self,
        model: nn.Module,
        plans: Plans,
        plan: Plan,
        mesh: PipelineMesh,
        holdings: Holdings,
        has_own_rows: bool,
        compiles: bool,
    ) -> None:
        super().__init__(model, plans, compiles)
        self._latest, self._mesh, self._holdings = plan, mesh, holdings
        self._has_own_rows, self.shares_memory = has_own_rows, False
        self._table = timetable_of(plan)
        self._schedule = Schedule(self._table, mesh)
        self._gradients = Gradients(model, holdings, mesh)
        self._steps: OrderedDict[Hashable, list[PipelinedStep]] = OrderedDict()
        self._quota = TraceQuota()
        self._traced: list[MicroBatch] = []
        """The present call's micro-batches so far."""
        self._doubled: Callable[[], Invocation] | None = None
        """Gives two of them as one."""
        self._was_meta = any(parameter.is_meta for parameter in model.parameters())
        self._sharded = ShardedSteps(model, mesh.stage)
        self._sharded.follow(holdings.plan)
        rest_state_on_host(model, holdings.plan)
        for own in plan.pipeline.plans if plan.pipeline else ():
            if axes := expert_axes(own.request.roles):
                mesh.stage.group_over(axes)

    def copy_for(self, model: nn.Module) -> ModelRunner:
        own = self.plans, self.plan, self._mesh, self._holdings, self._has_own_rows, self.compiles
        return PipelineRunner(model, *own)

    def run(self, traced: Traced) -> dict[str, Tensor]:
        """Only notes the micro-batch. Its outputs have no memory, and are never shown."""
        step = self._step_for(traced)
        self._traced.append(MicroBatch(traced, step))
        unmade = step.program.unmade
        operands = {path for own in unmade.values() for path in own.operands.values()}
        values = step.program.outputs | {path: own.value for path, own in unmade.items()}
        return {
            path: internals.without_memory(value.shape, value.stride, value.dtype, value.device)
            for path, value in values.items()
            if path not in operands
        }

    def _with_plan(self, invocation: Invocation) -> Any:
        mesh = self._mesh
        self._begin()
        call = [
            (path, leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else path
            for path, leaf in invocation.leaves()
        ]
        mesh.whole.require_same((call, self.model.training), OTHER_CALLS)
        try:
            with mesh.whole.together():
                result = self._trace_all(invocation)
                self._require_room()
            micro_batches = self._traced
        finally:
            self._traced, self._doubled = [], None
        self._agree(invocation, micro_batches)
        have_run.add(self.model)
        outcome = self._schedule.run(micro_batches)
        self._share_buffers(micro_batches)
        steps = {own.step for own in micro_batches}
        trained = {leaf.name for step in steps for leaf in step.program.gradients}
        loss = self._gradients.loss_of(outcome, micro_batches[0].step.loss.dtype, trained)
        at = find_loss(structure.tensors_in(result, OUTPUT, into_objects=False))
        return structure.replace_tensors(result, OUTPUT, lambda p, _: loss if p == at else None)

    def _without_plan(self, invocation: Invocation) -> Any:
        self._begin()
        with self._holdings.fetching(self.model, self._has_own_rows):
            return super()._without_plan(invocation)

    def _begin(self) -> None:
        if internals.is_faking():
            return
        background_stream(self._mesh.device).settle()
        self._sharded.end()
        if self._was_meta:
            if any(parameter.is_meta for parameter in self.model.parameters()):
                raise InputError(
                    "The model is on the meta device. Call to_empty() and initialise or load its "
                    "weights."
                )
            own = (p for n, p in self.model.named_parameters() if n in self._holdings.plan.given)
            held = nn.ParameterList(own)
            for number, buffer in enumerate(self.model.buffers()):
                self._mesh.whole.broadcast(buffer, axes=[0])
                held.register_buffer(f"buffer{number}", buffer)
            align_replicas(held, self._mesh.stage)
            warn_of_equal_shards(held, self._mesh.stage)
            rest_state_on_host(self.model, self._holdings.plan)
            self._was_meta = False
        self._holdings.align_ties(self.model)

    def _trace_all(self, invocation: Invocation) -> Any:
        """Gives what the model returns for the last micro-batch."""
        count, batched = self._table.micro_batches, self._batched(invocation)

        def part(first: int, length: int) -> Invocation:
            def cut(path: str, tensor: Tensor) -> Tensor:
                rows = len(tensor) // count if path in batched else 0
                return tensor.narrow(0, first * rows, length * rows) if rows else tensor

            own = invocation.on(cut).packed()
            return batches.joined(own, self._mesh.stage) if self._has_own_rows else own

        self._doubled = partial(part, 0, 2)
        for number in range(count):
            result = None  # The trace would take the last one's outputs for stored ones.
            result = self._trace(part(number, 1))
        if len({own.step.weighting.is_sum for own in self._traced}) > 1:
            raise InputError("The loss is a sum in some micro-batches only. Make it alike in all.")
        return result

    def _batched(self, invocation: Invocation) -> set[str]:
        """The inputs that are as long as the first, both here and in the plan."""
        assert self.plan.pipeline is not None
        lengths = {path: len(own) for path, own in invocation.tensors().items() if own.dim()}
        plans, count = self.plan.pipeline.plans, self._table.micro_batches
        planned = {p: own.tensors[p].shape[:1] for own in plans for p in lengths if p in own.given}
        first, rows = next(iter(lengths.items()), ("", 0))
        if not rows or rows % count:
            raise InputError(
                f"A call takes the rows of a whole step, which the plan cuts into {count} "
                f"micro-batches, and this one has {rows}. Give it a multiple of {count}, as with "
                "drop_last=True."
            )
        like = planned.get(first)
        return {
            path
            for path, length in lengths.items()
            if length == rows and (like is None or planned.get(path, like) == like)
        }

    def _trace(self, invocation: Invocation) -> Any:
        if (result := self._without_python(invocation)) is not MISS:
            return result
        evaluator = _InputsOnly(self._mesh.stage)
        step, traced = self._recorded(invocation, evaluator)
        outputs = self.run(traced)
        changed = {value.name for value in self._traced[-1].step.program.changed}
        if stale := changed & evaluator.read:
            raise InputError(_READS.format(what=f"{min(stale)!r}, which it changes").format("."))
        return step.result(outputs, self.plain)

    def _step_for(self, traced: Traced) -> PipelinedStep:
        known = self._steps.setdefault(traced.key, [])
        self._steps.move_to_end(traced.key)
        if len(self._steps) > PROGRAMS_KEPT:
            self._steps.popitem(last=False)
        fitting = [step for step in known if step.covers(traced.numbers)]
        if found := next((step for step in fitting if step.has_factors_of(traced.numbers)), None):
            return found
        # A factor that keeps changing, such as a count of tokens, is not looked into for ever.
        if fitting and not self._quota.take():
            return fitting[0]
        step = CapturedStep.of(traced.program(), self.settings, self.model, self._with_state())
        self._require_dtypes(step)
        own = self._trace_doubled, self.plan, self.model, self._mesh, self.compiles
        known[:] = [PipelinedStep(step, *own), *known[: VARIANTS_KEPT - 1]]
        if strays := known[0].parameters - self._holdings.plan.given.keys():
            del known[0]
            raise InputError(
                f"A stage reads {min(strays)!r}, which the plan gives to another. Capture the "
                "model as it is called here, and plan it again."
            )
        return known[0]

    def _with_state(self) -> set[str]:
        tensors = self.plans.plan.tensors
        return {name.rpartition(".")[0] for name, own in tensors.items() if own.role == "state"}

    def _trace_doubled(self) -> TracedProgram:
        assert self._doubled is not None
        return capture_step(self.model, self._doubled(), self.settings, self._forward)[0].program

    def _require_room(self) -> None:
        budget_bytes, held_bytes = self.plans.budget_bytes, self._gradients.held_bytes()
        peak_bytes = max(own.step.peak_bytes for own in self._traced)
        if peak_bytes + held_bytes <= budget_bytes:
            return
        cause, cure = "This call makes other ops than were captured", "Plan it as it is called here"
        if peak_bytes <= budget_bytes:
            cause = "This call's gradients come on top of those of an earlier call"
            cure = "Give one call the whole step's batch, and call zero_grad() before it"
        raise InputError(
            f"{cause}, which takes {format_bytes(peak_bytes + held_bytes)} where the budget is "
            f"{format_bytes(budget_bytes)}. {cure}."
        )

    def _agree(self, invocation: Invocation, micro_batches: list[MicroBatch]) -> None:
        """Every rank has the same steps and the same batch, and takes the first rank's seeds."""
        whole, (traced, step) = self._mesh.whole, micro_batches[0]
        facts = [
            (own.digest, len(t.draws), [n for n in t.numbers if isinstance(n, int | float)])
            for t, own in micro_batches
        ]
        constants = zip(step.program.given, traced.given, strict=True)
        tensors = invocation.tensors() | {
            value.name: own
            for value, own in constants
            if own is not None and value.name.startswith(CONSTANT)
        }
        draws = any(own.step.draws for own in micro_batches)
        steps, checksums = whole.exchange(digest(facts), batches.checksum(tensors))
        require_equal(steps, OTHER_STEPS)
        if self._has_own_rows:
            peers = checksums[: self._mesh.stage.size] * self._mesh.size
            require_equal([a - b for a, b in zip(checksums, peers, strict=True)], _OTHER_ROWS)
        else:
            batches.require_replicated(tensors, whole, checksums)
        if draws:
            for own in micro_batches:
                own.traced.draws[PASS_SEED] = new_seed()
            tables = [own.traced.draws for own in micro_batches]
            firsts = iter(whole.exchange(*(seed for own in tables for seed in own.values())))
            for table in tables:
                table.update({draw: next(firsts)[0] for draw in table})

    def _share_buffers(self, micro_batches: list[MicroBatch]) -> None:
        """A checkpoint may take a buffer from any rank."""
        changed = {
            id(tensor): (tensor, rank)
            for traced, step in micro_batches
            for place, rank in step.writers.items()
            if (tensor := traced.given[place]) is not None
        }
        with torch.no_grad():
            for tensor, rank in changed.values():
                self._mesh.whole.broadcast(tensor, [0], rank * self._mesh.stage.size)


class _InputsOnly(RankEvaluator):
    """Computes for the model's Python what every rank can know before the stages have run."""

    def __init__(self, ranks: RankMesh) -> None:
        super().__init__(lambda: float("inf"), ranks, lambda _: None)
        self.read: set[str] = set()

    def __call__(self, value: SsaValue) -> Tensor:
        sources, waiting = {value}, [value]
        while waiting:
            maker = waiting.pop().maker
            if maker and maker.random:
                raise UnplannableError(_READS.format(what=maker.kind))
            waiting += (new := set(maker.inputs if maker else ()) - sources)
            sources |= new
        if parameters := [own.name for own in sources if own.role == "parameter"]:
            raise UnplannableError(_READS.format(what=f"the parameter {min(parameters)!r}"))
        self.read.update(own.name for own in sources)
        return StepEvaluator.__call__(self, value)
