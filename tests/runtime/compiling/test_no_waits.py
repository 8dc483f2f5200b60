"""A step on one device reads no value and copies none between devices, as a CUDA graph requires."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import meshplan
from meshplan.runtime.lowering.frame import Frame
from meshplan.runtime.runner import ModelRunner
from tests.adapters.pytorch import zoo
from tests.runtime.checks import loss_of
from tests.runtime.compiling.cases import tight

aten = torch.ops.aten
READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Waits(TorchDispatchMode):
    """Notes each op that on a GPU would wait for a value, or send one from the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = not WAITING.isdisjoint(op.tags) or op is aten.lift_fresh.default
        self.found += [str(op)] * waits
        return op(*args, **kwargs or {})


@contextmanager
def noted_reads(found):
    def noting(name):
        stock = getattr(torch.Tensor, name)

        def read(tensor):
            if tensor.dtype != torch.float64:  # Dynamo hands over Python's floats so, on the host
                found.append(name)
            return stock(tensor)

        return read

    with ExitStack() as stack:
        for name in READS:
            stack.enter_context(patch.object(torch.Tensor, name, noting(name)))
        yield


def waits_in_a_step(model, kwargs):
    """Dynamo's guards fail under a dispatch mode, so the mode begins behind them."""
    loss_of(model(**kwargs)).backward()
    model.zero_grad()
    waits, run = Waits(), ModelRunner._pass

    def watched(*arguments):
        with waits:
            return run(*arguments)

    with noted_reads(waits.found), patch.object(ModelRunner, "_pass", watched):
        loss = loss_of(model(**kwargs))
        with waits:
            loss.backward()
    return waits.found


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
@pytest.mark.sampled(2)
def test_a_step_with_recomputes_draws_and_buffers_never_waits(name):
    model, kwargs = zoo.build(name)
    model(**kwargs)  # it settles its configuration in its first call
    assert waits_in_a_step(tight(model, kwargs, recompute=True), kwargs) == []


def test_the_oracle_sees_a_model_that_reads_a_value(without_dynamo):
    class Reading(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sum() * x.max().item()

    kwargs = {"x": torch.ones(2, 2)}
    assert waits_in_a_step(tight(Reading(2, 2), kwargs), kwargs)


def test_a_captured_draw_leaves_its_generator_alone_and_cannot_be_repeated():
    """This one has no methods: PyTorch's raise an error during a capture."""
    frame, generator = Frame({}), SimpleNamespace(device=torch.device("cuda"))
    with patch("torch.cuda.is_current_stream_capturing", return_value=True):
        with frame.drawing(0, generator):
            pass
        with pytest.raises(meshplan.InputError, match="pins"), frame.drawing(0, generator):
            pass
