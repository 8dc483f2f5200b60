"""One model's race: `compile=True` against each peer, at that peer's measured peak."""

import copy
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

import meshplan
from benchmarks.peers import times_in_turns_s
from benchmarks.support.race_models import SHAPES, LigerLoss, Loss, Size, build
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.plans import solved

ALONE, CHECKPOINTED, HALF_BUDGET, LIGER = PEERS = ("alone", "checkpointed", "budget-0.5", "liger")
MOST_RATIOS = {ALONE: 1.0, CHECKPOINTED: 0.9, HALF_BUDGET: 0.9, LIGER: 1.0}
SAMPLE_STRIDE = 61


@dataclass(frozen=True)
class Rules:
    devices: meshplan.Devices
    device: str
    size: Size
    peers: tuple[str, ...]
    rounds: int
    time_limit_s: float
    backend: str = "inductor"
    is_cold: bool = True
    """Whether each side starts with empty caches."""
    deadline: float = float("inf")
    """By `time.time()`. No peer is compiled after it."""


@dataclass
class Side:
    """A model that has made its first step."""

    model: nn.Module = field(repr=False)
    first_step_s: float
    peak_bytes: int
    step_s: float = 0.0


@dataclass
class Heat:
    name: str
    peer: Side
    ours: Side | None = None
    """None if no plan fits."""
    gradient_error: float = 0.0
    ratio: float = 0.0
    """Our time over the peer's: the median over pairs of steps, which cancels slow spells."""


class Race:
    """A step is forward and backward. On a GPU it runs under bfloat16 autocast."""

    def __init__(self, name: str, rules: Rules) -> None:
        self.name, self.rules, self.is_gpu = name, rules, rules.device == "cuda"
        with torch.device(rules.device):
            self.model, self.batch = build(name, SHAPES[rules.size][name])
        if self.is_gpu and name == "llama":
            self.model.bfloat16()
        self.held = [*self.model.parameters(), *self.model.buffers(), *self.batch]
        self.heats: list[Heat] = []
        self.skipped: dict[str, str] = {}
        """Why a peer did not run."""

    def prepare(self) -> None:
        """Compiles both sides of each heat. The first heat of each side has the empty caches."""
        expected = self.gradients(self.model)
        if self.rules.is_cold:
            self._warm_up()
        with self._caches():
            for name in self.rules.peers:
                if why := self._obstacle(name):
                    self.skipped[name] = why
                else:
                    self.heats.append(Heat(name, self._started(partial(self._peer, name))))
        with self._caches():
            for heat in self.heats:
                make = partial(self.optimize, heat.peer.peak_bytes, devices=self.rules.devices)
                try:
                    heat.ours = self._started(make)
                except meshplan.NoPlanError:
                    continue
                difference = self.gradients(heat.ours.model) - expected
                heat.gradient_error = float(difference.norm() / expected.norm())
        self.release()

    def time(self) -> None:
        for heat in self.heats:
            if heat.ours:
                steps = [partial(self.step, side.model) for side in (heat.peer, heat.ours)]
                times_in_turns_s(steps, 1)
                peer_s, own_s = times_in_turns_s(steps, self.rules.rounds)
                heat.peer.step_s, heat.ours.step_s = map(statistics.median, (peer_s, own_s))
                heat.ratio = statistics.median(a / b for a, b in zip(own_s, peer_s, strict=True))

    def optimize(self, budget_bytes: int, optimizer: str = "none", **options: Any) -> nn.Module:
        with self.autocast():
            return meshplan.optimize(
                self.model,
                self.batch,
                memory=budget_bytes,
                optimizer=optimizer,
                time_limit=self.rules.time_limit_s,
                compile=True,
                **options,
            )

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cuda", torch.bfloat16) if self.is_gpu else nullcontext()

    def backward(self, model: nn.Module) -> Tensor:
        with self.autocast():
            loss: Tensor = model(*self.batch)
        loss.backward()
        return loss.detach()

    def step(self, model: nn.Module) -> None:
        self.backward(model)
        self.model.zero_grad()
        if self.is_gpu:
            torch.cuda.synchronize()

    def gradients(self, model: nn.Module) -> Tensor:
        torch.manual_seed(1)
        self.backward(model)
        sample = self.sampled_gradients()
        self.model.zero_grad()
        self.release()
        return sample

    def sampled_gradients(self) -> Tensor:
        """A part of every gradient: copies of them all might not fit beside the model."""
        parts = [p.grad.flatten()[::SAMPLE_STRIDE].float().cpu() for p in self.model.parameters()]
        return torch.cat(parts)

    def release(self) -> None:
        """Leaves the GPU's free memory to the races that run beside this one."""
        if self.is_gpu:
            torch.cuda.empty_cache()

    def _started(self, make: Callable[[], nn.Module]) -> Side:
        with _solving_times() as solving_s:
            start = time.perf_counter()
            model = make()
            self.step(model)
            first_step_s = time.perf_counter() - start - sum(solving_s)
        return Side(model, first_step_s, peak_bytes(partial(self.step, model), self.held))

    def _obstacle(self, name: str) -> str | None:
        if name == LIGER and not (self.is_gpu and self.name in ("llama", "gpt2")):
            return "it is for causal language models on a GPU"
        if name == LIGER and not importlib.util.find_spec("liger_kernel"):
            return "pip install liger-kernel"
        return "the time was up" if self.heats and time.time() > self.rules.deadline else None

    def _peer(self, name: str) -> nn.Module:
        """Each is a copy of the model that shares its tensors."""
        model: Loss = copy.deepcopy(self.model, {id(tensor): tensor for tensor in self.held})
        if name == CHECKPOINTED:
            for block in next(m for m in model.modules() if isinstance(m, nn.ModuleList)):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if name != HALF_BUDGET:
            model = LigerLoss(model.model) if name == LIGER else model
            return torch.compile(model, backend=self.rules.backend)

        # Dynamo does not guard this setting, but it does tell backends apart.
        def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
            with torch._functorch.config.patch(activation_memory_budget=0.5):
                return torch._dynamo.lookup_backend(self.rules.backend)(graph, inputs)

        return torch.compile(model, backend=backend)

    def _warm_up(self) -> None:
        """Neither side's first step should count the imports and checks that both need once."""
        with torch.device(self.rules.device):
            model, batch = build(self.name, SHAPES["tiny"][self.name])
            torch.compile(model, backend="aot_eager")(*batch).backward()
            torch.compile(lambda x: (x @ x).sin().sum())(torch.ones(8, 8).requires_grad_())
        torch.compiler.reset()

    @contextmanager
    def _caches(self) -> Iterator[None]:
        if not self.rules.is_cold:
            yield
            return
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, MESHPLAN_CACHE_DIR=folder),
            patch.dict("meshplan.runtime.compiling.inductor._compiled", clear=True),
            fresh_cache(),
        ):
            yield


@contextmanager
def _solving_times() -> Iterator[list[float]]:
    times_s, solve = [], solved.solve_supervised

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        try:
            return solve(*arguments)
        finally:
            times_s.append(time.perf_counter() - start)

    with patch.object(solved, "solve_supervised", timed):
        yield times_s
