"""Which ranks of a pipeline hold each parameter, and what keeps their copies equal."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from meshplan.adapters.pytorch import internals
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.gathering import Gathering
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.runtime.distributed.parameters.optimizers import EarlyOptimizers
from meshplan.runtime.distributed.parameters.placing import distribute
from meshplan.runtime.pipelines.absent import Absent, pass_by
from meshplan.runtime.pipelines.mesh import PipelineMesh
from meshplan.schemas.plan import Plan, TensorInfo, Value

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def resting(plan: Plan, stages: Iterable[int]) -> Plan:
    """The plan, given the parameters and the optimizer's state of these stages by their own names.

    No graph is at hand yet, so a like stage's names are translated by their blocks.
    """
    assert plan.pipeline is not None
    scopes = ["", *(block for stage in plan.pipeline.stages for block in stage.blocks), ""]
    tensors, values = dict[str, TensorInfo](), dict[str, Value]()
    for stage in (plan.pipeline.stages[number] for number in stages):
        like = plan.pipeline.plans[stage.plan]
        blocks = list(
            zip(scopes[stage.written_for :], scopes[stage.start : stage.end], strict=False)
        )
        for name, value in like.given.items():
            if like.tensors[name].role in ("parameter", "state"):
                renamed = (
                    new + name[len(old) :] for old, new in blocks if name.startswith(f"{old}.")
                )
                own = next(renamed, name)
                tensors[own] = like.tensors[name]
                values[own] = like.values[value].model_copy(update={"tensor": own})
    given = {name: index for index, name in enumerate(values)}
    return plan.model_copy(
        update={"tensors": tensors, "values": (*values.values(),), "given": given}
    )


class Holdings:
    """A parameter is a DTensor on the mesh of each stage that reads it, and elsewhere `Absent`."""

    def __init__(self, plan: Plan, mesh: PipelineMesh) -> None:
        assert plan.pipeline is not None
        self._mesh, count = mesh, len(plan.pipeline.stages)
        by_rank = [resting(plan, range(rank, count, mesh.size)) for rank in range(mesh.size)]
        self.plan = by_rank[mesh.rank]
        """How this rank's own parameters and their state rest."""
        self.ranks_of: defaultdict[str, list[int]] = defaultdict(list)
        for rank, own in enumerate(by_rank):
            for name in (name for name, info in own.tensors.items() if info.role == "parameter"):
                self.ranks_of[name].append(rank)
        tied = {name: mesh.among(ranks) for name, ranks in self.ranks_of.items() if ranks[1:]}
        self.ties: dict[str, AxisGroup] = {name: group for name, group in tied.items() if group}
        """The parameters that this rank shares with others, each with the group of its holders."""

    @torch.no_grad()
    def place(self, model: nn.Module) -> None:
        """Every stage takes the values of the mesh's first rank, one tensor at a time."""
        mesh = self._mesh
        for tensor in (*model.parameters(), *model.buffers()) if mesh.stage.is_first else ():
            if not tensor.is_meta:
                moved = tensor.detach().to(mesh.device)
                mesh.whole.broadcast(moved, axes=[0])
                tensor.copy_(moved)
        others = {n: p for n, p in model.named_parameters() if n not in self.plan.given}
        optimizers, absent = EarlyOptimizers(list(others.values())), {}
        for name, old in others.items():
            blank = Absent.like(old, old.device if old.is_meta else mesh.device)
            new = absent[id(old)] = nn.Parameter(blank, old.requires_grad)
            vars(new).update(vars(old))
            optimizers.replace(name, old, new, lambda entry: Absent.like(entry, mesh.device))
        for module in model.modules():
            table, _ = internals.own_tensors(module)
            table.update({key: absent[id(old)] for key, old in table.items() if id(old) in absent})
        distribute(model, self.plan, mesh.stage)
        pass_by(model)

    def align_ties(self, model: nn.Module) -> None:
        """The copies differ after `to_empty()`, and by rounding if their ranks clip apart."""
        for name, group in self.ties.items():
            local = dtensors.local_part(model.get_parameter(name))
            flat = local.as_strided((local.numel(),), (1,))
            words = flat.view(_WORDS[min(local.element_size(), 8)])
            sums = words.new_empty(group.size)
            group.all_gather(sums, words.sum(dtype=words.dtype))
            if len(set(sums.tolist())) > 1:
                group.broadcast(local, 0)

    def fetching(self, model: nn.Module, has_own_rows: bool) -> Gathering:
        holders = {p: self.ranks_of[name][0] for name, p in model.named_parameters()}
        return _Fetching(has_own_rows, self._mesh, WeakIdKeyDictionary(holders))


class _Fetching(Gathering):
    """Runs the whole model on every rank, which gets each parameter just as it is read."""

    def __init__(self, own_rows: bool, mesh: PipelineMesh, holders: Any) -> None:
        super().__init__(own_rows)
        self._mesh, self._holders = mesh, holders

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Absent | DTensor) and args and self._is_held(args[0]):
            self._holders[result] = self._holders[args[0]]  # a cast, or a view such as `.T`
        return result

    def _whole(self, given: Any) -> Any:
        if not self._is_held(given):
            return super()._whole(given)
        mesh, holder = self._mesh, self._holders[given]
        whole = torch.empty(given.shape, dtype=given.dtype, device=mesh.device)
        if holder == mesh.rank:
            whole.copy_(super()._whole(given))
        mesh.group.broadcast(whole, holder)
        return whole

    def _is_held(self, given: Any) -> bool:
        return isinstance(given, Absent | DTensor) and given in self._holders
