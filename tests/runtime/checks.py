"""Holds a planned model against eager PyTorch."""

import copy
import random
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

import meshplan
from meshplan.adapters.pytorch.structure import tensors_in
from meshplan.adapters.pytorch.trace.tracing import Trace
from meshplan.runtime.measure import peak_bytes
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from tests.runtime.schedules import forced_plan


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output["loss"]


def observe(model, args=(), kwargs=None, loss=loss_of):
    """Everything that one seeded forward and backward pass leaves behind."""
    model.zero_grad()
    torch.manual_seed(1)
    output = model(*args, **kwargs or {})
    loss(output).backward()
    seen = tensors_in(output, "output") | {"next draw": torch.rand(4, device=loss(output).device)}
    seen |= {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    return seen | {name: buffer.clone() for name, buffer in model.named_buffers()}


def assert_same(seen, expected, **tolerance):
    """Bit for bit, unless a tolerance is given."""
    assert seen.keys() == expected.keys()
    torch.testing.assert_close(seen, expected, **{"rtol": 0, "atol": 0} | tolerance)


def forced(model, args=(), kwargs=None, *, recompute=True, **options):
    """A planned copy of the model, which recomputes and reuses all that it can."""
    model = copy.deepcopy(model)
    graph = meshplan.capture(model, args, kwargs, **options)
    return meshplan.apply(model, forced_plan(graph, recompute=recompute))


def assert_runs_like_eager(model, args=(), kwargs=None, loss=loss_of):
    for recompute in (False, True):
        planned, eager = forced(model, args, kwargs, recompute=recompute), copy.deepcopy(model)
        for _ in range(2):
            assert_same(observe(planned, args, kwargs, loss), observe(eager, args, kwargs, loss))


def measured_peak_bytes(model, kwargs, passes=1, optimizer=torch.optim.AdamW):
    """Of the second step of an ordinary loop, when the optimizer has its state."""
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def step():
        for _ in range(passes):
            output = None
            output = model(**kwargs)
            loss_of(output).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    states = [tensor for state in optimizer.state.values() for tensor in state.values()]
    inputs = tensors_in(kwargs, "").values()
    return peak_bytes(step, [*model.parameters(), *model.buffers(), *inputs, *states])


def solved(graph, memory=None, **options):
    """The solver's plan for one CPU, within a second."""
    request = resolve_request(graph.hash, "cpu", memory, 1, Options(**options))
    return solve(graph, request).plan


def seed(number):
    for seeding in (torch.manual_seed, random.seed, np.random.seed):
        seeding(number)


@contextmanager
def counted_traces():
    """A list with an item for each time that the model's Python, or a graph of it, is traced."""
    traces, recording = [], Trace.finish

    def finish(trace, *arguments):
        traces.append(trace.settings)
        return recording(trace, *arguments)

    with patch.object(Trace, "finish", finish):
        yield traces
