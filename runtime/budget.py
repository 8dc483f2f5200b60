"""Chooses for each pass an executable that fits beside all that the loop holds, before it runs."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Literal, Protocol
from weakref import WeakSet

import torch
from torch import nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import TracedProgram
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.step import CapturedStep
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.lowering.executable import Executable
from meshplan.runtime.offloading.state import rest_state_on_host
from meshplan.runtime.passes import Pass
from meshplan.runtime.plans.footprint import Footprint, Load, over_budget
from meshplan.schemas.plan import Plan

PROGRAMS_KEPT = 64
VARIANTS_KEPT = 64


class Plans(Protocol):
    """A source of plans: the user, or the solver."""

    settings: CaptureSettings

    @property
    def plan(self) -> Plan: ...

    @property
    def known(self) -> list[Plan]:
        """The plans that there are without a solve, the latest first."""

    @property
    def budget_bytes(self) -> int: ...

    def move_to(self, target: Literal["cuda", "cpu"]) -> None: ...

    def derived(self, step: CapturedStep, load: Load) -> tuple[Plan, Plan] | None:
        """A plan that fits with no solve, and the known plan that it comes from."""

    def solved(self, step: CapturedStep, load: Load, device: torch.device) -> Plan:
        """Raises an error that says what to change if there is none."""


class Budget:
    """A model's executables, and its passes whose backward is still to come."""

    def __init__(
        self,
        model: nn.Module,
        plans: Plans,
        lower: Callable[[CapturedStep, Plan, Plan], Executable],
    ) -> None:
        self._model, self._plans, self._lower = model, plans, lower
        self.serves_smaller = True
        """Whether an executable can run any call that is no larger than its own."""
        self._executables: OrderedDict[Hashable, list[Executable]] = OrderedDict()
        self.passes: WeakSet[Pass] = WeakSet()
        self._resting: Footprint | None = None
        self._trained: set[str] = set()
        """The parameters to which some step has given a gradient."""

    def known(self, traced: Traced, load: Load | None = None) -> Executable | None:
        """Without a load, for a new pass among the present ones."""
        for executable in self._executables.get(traced.key, ()):
            if executable.covers(traced.numbers):
                own = load or self.load(traced, executable)
                if self._fits(executable, own):
                    self._executables.move_to_end(traced.key)
                    return executable
        return None

    def new(self, traced: Traced, repeated: Pass | None = None) -> Executable:
        """Derives or solves a plan. Other passes give up what they keep if it needs their room."""
        load = self._load(repeated)
        step, plan, origin = self._planned(traced, load)
        executable = self._lower(step, plan, origin)
        rest_state_on_host(self._model, plan)
        self._trained.update(
            executable.parameters[p] for p in executable.order if p in executable.parameters
        )
        variants = [executable, *self._executables.pop(traced.key, ())]
        self._executables[traced.key] = variants[:VARIANTS_KEPT]
        if len(self._executables) > PROGRAMS_KEPT:
            self._executables.popitem(last=False)
        if not self._fits(executable, load):
            for other in self._others(repeated):
                if other.backward_id is None or not other.keeps_tensors:
                    other.evict()
            load = self._load(repeated)
            if not self._fits(executable, load):
                raise over_budget(
                    load, executable.footprint.peak_bytes(load), self._plans.budget_bytes
                )
        return executable

    def for_backward(self, own: Pass, starts: frozenset[str]) -> Executable:
        assert own.traced is not None
        executable = own.executable
        load = self.load(own.traced, executable, own)
        if not starts <= executable.program.incoming.keys():
            own.traced = own.traced.widened(starts)
        elif own.keeps_tensors and self._fits(executable, load._replace(is_backward=True)):
            return executable
        own.evict()
        return self.known(own.traced, self._load(own)) or self.new(own.traced, own)

    def load(self, traced: Traced, executable: Executable, own: Pass | None = None) -> Load:
        """As `_load`, but quick enough for every pass."""
        given, parameters = traced.given, executable.parameters
        if len(parameters) < len(self._trained):
            return self._load(own)._replace(repeated_bytes=None)
        standing = [name for place, name in parameters.items() if given[place].grad is not None]  # type: ignore[union-attr]
        return self._beside(own, frozenset(standing))

    def room_bytes(self) -> float:
        """What is free before a pass has begun."""
        if not self._plans.known:
            return math.inf
        if self._resting is None or self._resting.plan is not self._plans.plan:
            self._resting = Footprint(self._plans.plan)
        footprint, load = self._resting, self._load(None)
        held_bytes = footprint.resting_bytes + footprint.input_bytes + load.other_bytes
        return self._plans.budget_bytes - held_bytes - footprint.standing_bytes(load)

    def _planned(self, traced: Traced, load: Load) -> tuple[CapturedStep, Plan, Plan]:
        """One plan at the planned shapes serves every smaller call, so that is tried first."""
        if self._plans.known:
            known = self._plans.plan
            self._trained.update(
                name.rpartition(".")[0]
                for name in known.given
                if known.tensors[name].role == "state"
            )
            shapes = {name: t.shape for name, t in known.tensors.items() if t.role == "input"}
            if self.serves_smaller and (larger := traced.enlarged(shapes)):
                step = self._step(larger)
                if found := self._plans.derived(step, load):
                    return step, *found
                if load.option or load.is_repeat:
                    plan = self._plans.solved(step, load, larger.device)
                    return step, plan, plan
        step = self._step(traced.program())
        if found := self._plans.derived(step, load):
            return step, *found
        plan = self._plans.solved(step, load, step.program.device)
        return step, plan, plan

    def _step(self, program: TracedProgram) -> CapturedStep:
        return CapturedStep.of(program, self._plans.settings, self._model, self._trained)

    def _fits(self, executable: Executable, load: Load) -> bool:
        return executable.footprint.peak_bytes(load) <= self._plans.budget_bytes

    def _load(self, own: Pass | None) -> Load:
        """For a new pass, or for one whose forward is to run again."""
        named = self._model.named_parameters()
        load = self._beside(own, frozenset(name for name, p in named if p.grad is not None))
        return load._replace(repeated_bytes=own.executable.footprint.output_bytes if own else None)

    def _beside(self, own: Pass | None, standing: frozenset[str]) -> Load:
        others = self._others(own)
        return Load(standing, len(others), sum(other.held_bytes for other in others))

    def _others(self, own: Pass | None) -> list[Pass]:
        """Those whose backward is to come, or is a part of the one under way."""
        now = internals.backward_id()
        return [
            p for p in self.passes if p is not own and p.backward_id in (None, now) and p.traced
        ]
