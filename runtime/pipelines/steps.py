"""A traced micro-batch, cut into the stages of a plan that may have been made for a like step."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from meshplan.adapters.pytorch.program import TracedProgram
from meshplan.adapters.pytorch.step import CapturedStep
from meshplan.adapters.pytorch.symbols import Numbers, Slot
from meshplan.adapters.pytorch.trace.tracing import OUTPUT
from meshplan.runtime.distributed.collectives.mesh import digest
from meshplan.runtime.pipelines.losses import weighting
from meshplan.runtime.pipelines.mesh import PipelineMesh
from meshplan.runtime.pipelines.stages import Stage, StageCode
from meshplan.runtime.plans.matching import larger_input
from meshplan.schemas.errors import InputError, InvalidPlanError
from meshplan.schemas.plan import Pipeline, Plan
from meshplan.schemas.summary import StageFigures
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.course import rank_peak
from meshplan.simulator.pipeline.replay import (
    check_crossings,
    check_cuts,
    timetable_of,
    verify_pipeline,
)
from meshplan.simulator.pipeline.stages import RECEIVE, own_plan, stage_graph, stage_parts
from meshplan.simulator.transfer import transfer
from meshplan.simulator.verifier.replay import replay

_INEXACT = (
    "This loss is not a sum or a mean over the rows, nor one sum over one count. The step trains "
    "on its micro-batches' losses, {}, which may differ from the whole batch's."
)


class PipelinedStep:
    """The code of this rank's stages, for the micro-batches that make the same ops."""

    def __init__(
        self,
        step: CapturedStep,
        doubled: Callable[[], TracedProgram],
        plan: Plan,
        model: nn.Module,
        mesh: PipelineMesh,
        compiles: bool,
    ) -> None:
        program, chain, table = step.program, Chain(step.graph), timetable_of(plan)
        _require_runnable(program)
        self.program, self.loss = program, program.outputs[program.loss or ""]
        self.digest = digest(step.graph.hash)
        self.draws = any(call.may_draw for call in program.calls)
        pipeline = _carried_over(plan, chain)
        last = stage_graph(chain, pipeline.stages[-1].start, len(chain))
        ends = {own.name for own in (self.loss, *program.incoming.values())}
        if not ends <= {name for op in last.ops if op.kind != RECEIVE for name in op.outputs}:
            raise InputError("The loss is made before the last stage. Plan with fewer stages.")
        self.weighting = weighting(program, doubled)
        counter = self.weighting.divisor and self.weighting.divisor.maker
        if counter and all(op.name != counter.name for op in last.ops):
            self.weighting = self.weighting._replace(divisor=None, is_exact=False)
        if not self.weighting.is_exact and mesh.whole.is_first:
            how = "weighted by their counts" if self.weighting.divisor else "averaged"
            warnings.warn(_INEXACT.format("summed" if self.weighting.is_sum else how), stacklevel=2)

        self.codes: dict[int, StageCode] = {}
        stages = {n: Stage(*own_plan(chain, pipeline, n)) for n in table.stages_of(mesh.rank)}
        for number, stage in stages.items():
            count = self.weighting.divisor if number == table.stages - 1 else None
            self.codes[number] = StageCode(program, stage, count, model, mesh.stage, compiles)
        self.parameters = {
            t.name
            for stage in stages.values()
            for t in stage.graph.tensors
            if t.role == "parameter"
        }
        figures = [_figures(stage) for stage in stages.values()]
        self.peak_bytes = rank_peak(table, mesh.rank, figures).size_bytes

        written = {op.inputs[0]: op.name for op in step.graph.ops if op.kind == "write_back"}
        numbers = [n for n, own in enumerate(pipeline.stages) for _ in range(own.start, own.end)]
        self.writers = {
            place: numbers[chain.unit_of[written[value.name]]] % mesh.size
            for place, value in enumerate(program.given)
            if value.name in written
        }
        """By its place, the rank that changes each buffer."""
        values = [*program.given, *(value for call in program.calls for value in call.outputs)]
        sizes = (size for value in values for size in value.shape if isinstance(size, Slot))
        self._sizes = {size.index: int(size) for size in sizes}

    def covers(self, numbers: Numbers) -> bool:
        return all(numbers[slot] == size for slot, size in self._sizes.items())

    def has_factors_of(self, numbers: Numbers) -> bool:
        return all(numbers[slot.index] == slot for slot in self.weighting.factors)


def _figures(stage: Stage) -> StageFigures:
    figures = stage.plan.summary.stage or replay(*stage).stage
    assert figures is not None
    return figures


def _carried_over(plan: Plan, chain: Chain) -> Pipeline:
    """Every rank makes the plans of all stages, and so knows that they agree."""
    pipeline = plan.pipeline
    assert pipeline is not None
    if chain.graph.hash == plan.summary.graph_hash:
        verify_pipeline(chain, plan)
        return pipeline
    parts_of = cache(lambda start, end: stage_parts(chain, start, end))
    plans, stages = dict[tuple[int, int], Plan](), []
    try:
        check_cuts(chain, pipeline.stages)
        for stage in pipeline.stages:
            like = stage.written_for, stage.written_for + stage.end - stage.start
            own = stage.start, stage.end
            if like != own and len({parts_of(*e).likeness(chain.graph) for e in (like, own)}) > 1:
                like = own
            if (key := (stage.plan, like[0])) not in plans:
                graph, old = stage_graph(chain, *like), pipeline.plans[stage.plan]
                if problem := larger_input(graph, old):
                    raise InputError(
                        f"In a micro-batch, {problem}. Plan for the largest batch, in rows and in "
                        "length."
                    )
                plans[key] = transfer(old, graph)
            changes = {"plan": list(plans).index(key), "written_for": like[0]}
            stages.append(stage.model_copy(update=changes))
        carried = pipeline.model_copy(update={"stages": (*stages,), "plans": (*plans.values(),)})
        check_crossings(carried, parts_of)
    except InvalidPlanError as error:
        raise InputError(
            f"The plan's stages do not suit this call: {error}. Capture the model as it is called "
            "here, and plan it again."
        ) from None
    return carried


def _require_runnable(program: TracedProgram) -> None:
    if program.loss is None or program.loss not in program.incoming:
        raise InputError(
            "A pipeline runs backward within the call, and this call returns no loss. Give it the "
            "labels, or give capture and apply a loss_fn=; or call it under torch.no_grad()."
        )
    if any(not path.startswith(OUTPUT) for path in program.outputs):
        raise InputError(
            "The model stores a tensor in its forward, as in an attribute or from a hook. In a "
            "pipeline that tensor exists on one rank, and not until later. Add it to the loss, or "
            "write it to a buffer in place."
        )
    for value in (*program.leaves, *program.changed):
        if value.role != ("buffer" if value in program.changed else "parameter"):
            verb = "writes to" if value in program.changed else "needs the gradient of"
            raise InputError(
                f"The step {verb} the {value.role} {value.name!r}. A pipeline trains only "
                "parameters, and changes only buffers. Work on a detached copy of it."
            )
    backward = (call for call in program.calls if call.phase == "backward")
    if any(value.dtype == torch.float16 for call in backward for value in call.outputs):
        raise InputError(
            "Gradients in float16 need the loop's loss scale, which comes after a pipeline has run "
            "backward. Train in bfloat16."
        )
