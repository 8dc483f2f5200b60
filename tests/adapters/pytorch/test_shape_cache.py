"""A remembered result is the one that PyTorch's own shape function gives."""

import pytest
import torch

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import flatten
from meshplan.adapters.pytorch.record import shapes

aten = torch.ops.aten


def calls():
    """Neighbours differ only in what a careless key would leave out."""
    x, counts = torch.empty(4, 6), torch.empty(4, 6, dtype=torch.int32)
    for other in (1, 1.0, True, x.double(), x):
        yield aten.add.Tensor, {"self": counts, "other": other}
    for source in (x, x.T.contiguous().T, torch.empty(8, 6)[4:], x.to(torch.complex64).conj()):
        yield aten.relu.default, {"self": source.real}
        yield aten.split.Tensor, {"self": source, "split_size": 3}
        yield aten.t.default, {"self": source}
    yield aten.topk.default, {"self": x, "k": 2}
    yield aten.zeros.default, {"size": [2, 3]}


def facts(result, arguments):
    memories = [internals.storage_id(t) for t in arguments.values() if isinstance(t, torch.Tensor)]
    return type(result), [
        (internals.fake_layout(t), t.is_conj(), internals.storage_id(t) in memories)
        for t in flatten(result)
    ]


@pytest.mark.parametrize("default_dtype", [torch.float32, torch.float64])
def test_results_have_the_layouts_and_the_memory_of_pytorchs(default_dtype):
    torch.set_default_dtype(default_dtype)
    try:
        with internals.fake_tensors(internals.fake_mode()):
            for op, arguments in [*calls(), *calls()]:
                found = shapes.cached_result(op, arguments, None)
                assert facts(found, arguments) == facts(op(**arguments), arguments), op
    finally:
        torch.set_default_dtype(torch.float32)
