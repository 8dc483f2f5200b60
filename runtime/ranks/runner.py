"""Runs each call of a planned model as one rank among several."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.program import Program, Value
from meshplan.runtime.assembler import Assembler
from meshplan.runtime.autograd import run_pass
from meshplan.runtime.executable import Executable
from meshplan.runtime.fusing import Fuse
from meshplan.runtime.ranks import batches, dtensors
from meshplan.runtime.ranks.assembler import RankAssembler, RankExecutable
from meshplan.runtime.ranks.couriers import courier_for
from meshplan.runtime.ranks.gathering import Gathering
from meshplan.runtime.ranks.held_back import HeldBack
from meshplan.runtime.ranks.parameters import align_replicas, warn_of_equal_shards
from meshplan.runtime.ranks.standing_sums import StandingSums
from meshplan.runtime.ranks.team import Team, digest, require_equal
from meshplan.runtime.runner import Plans, Prepared, Runner
from meshplan.runtime.situation import Situation
from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import REPLICATED
from meshplan.schemas.plan import Plan

OTHER_PLANS = (
    "The plan on {} is not the plan on rank 0. Plan on one rank and load that plan on all, or "
    "use meshplan.optimize, which does so."
)
_OTHER_CALLS = (
    "The call on {} differs from that on rank 0 in its inputs' shapes, its other arguments or the "
    "model's mode. Call the model alike on every rank, and pad the batches to one length."
)


class RankRunner(Runner):
    def __init__(
        self, model: nn.Module, plans: Plans, team: Team, has_own_rows: bool, compiles: bool
    ) -> None:
        super().__init__(model, plans, compiles)
        self._team, self._has_own_rows = team, has_own_rows
        self._held_back = HeldBack(model, team)
        self._sums = StandingSums(model, team)
        self._was_meta = any(parameter.is_meta for parameter in model.parameters())

    def copy_for(self, model: nn.Module) -> Runner:
        return RankRunner(
            model, copy.copy(self.plans), self._team, self._has_own_rows, self.compiles
        )

    def hold_back_gradients(self, is_holding: bool) -> None:
        self._held_back.is_holding = is_holding
        self._sums.ends_step = not is_holding

    def whole_call(self, invocation: Invocation) -> Invocation:
        return batches.joined(invocation, self._team) if self._has_own_rows else invocation

    def _with_plan(self, invocation: Invocation) -> Any:
        self._begin()
        whole = self.whole_call(invocation)
        situation = Situation(self.model, whole, self.plans.settings.loss_fn)
        if not self._meet(whole, situation):
            self._prepared.pop(situation.key, None)  # all ranks prepare, as that may communicate
            with self._team.together():
                self.prepare(whole, situation)
            self._meet(whole, situation)
        prepared = self.prepare(whole, situation)
        if prepared is None:
            return self._without_plan(invocation)
        executable = _executable_of(prepared)
        self._latest = executable.plan
        given = situation.given(executable.program, prepared.constant_paths)
        self._check(executable, given)
        given = {value: self._at_rest(executable, value, tensor) for value, tensor in given.items()}
        executable.has_run = True
        return run_pass(executable, given)

    def _without_plan(self, invocation: Invocation) -> Any:
        self._begin()
        with Gathering(self._has_own_rows):
            return super()._without_plan(invocation)

    def _assembler(self, program: Program, plan: Plan, device: torch.device) -> Assembler:
        return RankAssembler(program, plan, self._team, self._held_back, self._sums)

    def _executable(self, assembler: Assembler, fuse: Fuse | None) -> Executable:
        assert isinstance(assembler, RankAssembler)
        return RankExecutable(assembler, fuse)

    def _begin(self) -> None:
        courier_for(self._team.device).settle()
        if self._was_meta and not internals.is_faking():
            if any(parameter.is_meta for parameter in self.model.parameters()):
                raise InputError(
                    "The model is on the meta device. Call to_empty() and initialise or load its "
                    "weights."
                )
            align_replicas(self.model, self._team)
            warn_of_equal_shards(self.model, self._team)
            self._was_meta = False

    def _meet(self, invocation: Invocation, situation: Situation) -> bool:
        """Whether all ranks are ready for this call. One that differs would hang the others."""
        prepared = self._prepared.get(situation.key)
        executable = prepared and _executable_of(prepared)
        call = [
            (path, leaf.shape, leaf.dtype, getattr(leaf, "placements", None))
            if isinstance(leaf, Tensor)
            else (path, leaf if isinstance(leaf, int | float) else None)
            for path, leaf in invocation.leaves()
        ]
        calls, ready, plans, seeds, checksums = self._team.exchange(
            digest((call, self.model.training, self._held_back.is_holding, self._sums.ends_step)),
            situation.key in self._prepared,
            digest(executable and executable.plan.id),
            _new_seed() if executable and executable.draws else 0,
            batches.checksum(situation.inputs),
        )
        require_equal(calls, _OTHER_CALLS)
        if all(ready):
            require_equal(plans, OTHER_PLANS)
            batches.require_replicated(situation.inputs, self._team, checksums)
        if executable:
            executable.seed = seeds[0]
        return all(ready)

    def _at_rest(self, executable: RankExecutable, value: Value, tensor: Tensor) -> Tensor:
        """The tensor in the layout in which the plan is given it."""
        team, layout = self._team, executable.resting[value.name]
        if not isinstance(tensor, DTensor):
            is_ready = all(p == REPLICATED for p in layout) and not tensor.requires_grad
            return tensor if is_ready else dtensors.in_layout(team, tensor, layout)
        if tensor.device_mesh != team.mesh:
            raise InputError(f"{value.name!r} is on another mesh. Put it on the one in mesh=.")
        if value.role != "parameter":
            return dtensors.in_layout(team, tensor, layout)
        if tensor.placements == dtensors.placements(team, layout):
            return tensor
        if not executable.has_run:
            warnings.warn(
                "The plan for this call has parameters rest in other layouts than they do, so "
                "they are copied on each pass, outside the budget. Keep the first call's shapes.",
                stacklevel=2,
            )
        return dtensors.in_layout(team, tensor, layout)


def _executable_of(prepared: Prepared) -> RankExecutable:
    assert isinstance(prepared.executable, RankExecutable)
    return prepared.executable


def _new_seed() -> int:
    """Every rank draws, so that generators that were in step stay so."""
    return int(torch.randint(2**62, (), device="cpu"))
