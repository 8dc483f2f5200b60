"""What a graph claims of each op, held against the real kernel."""

import math
from dataclasses import replace

import pytest
import torch

from meshplan.adapters.ops.rules import reshape
from meshplan.adapters.pytorch.program import OpCall, SsaValue
from meshplan.runtime.lowering.local_call import KernelCall
from meshplan.runtime.measure import peak_bytes
from meshplan.schemas.rule import bind
from tests.adapters.pytorch import zoo
from tests.adapters.pytorch.stepping import real_calls


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_layouts_views_workspace_and_reuse_are_true(name):
    model, kwargs = zoo.build(name)
    for call, op, inputs, outputs in real_calls(model, (), kwargs):
        memory = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for value, tensor in zip(call.outputs, outputs, strict=True):
            assert SsaValue.like(tensor).lies_like(value), op.name
            assert (tensor.untyped_storage().data_ptr() in memory) == op.view, op.name
        if op.view or op.impure:
            continue
        results_bytes = sum(value.size_bytes for value in call.outputs)
        for variant in op.variants[:5:4]:
            in_pieces = replace(call, arguments=call.arguments | {"pieces": variant.pieces})
            workspace_bytes = variant.workspace_bytes + variant.fixed_workspace_bytes
            assert taken_bytes(in_pieces, inputs)[0] <= results_bytes + workspace_bytes, variant
        if op.variants:
            continue
        assert taken_bytes(call, inputs)[0] <= results_bytes + op.workspace_bytes, op.name
        for index in op.overwrites:
            donor = inputs[index].clone()
            operands = [*inputs[:index], donor, *inputs[index + 1 :]]
            size_bytes, (result,) = taken_bytes(call, operands, index)
            assert size_bytes <= op.workspace_bytes, op.name
            assert result.data_ptr() == donor.data_ptr(), op.name
            torch.testing.assert_close(result, outputs[0], rtol=0, atol=0, equal_nan=True)


def taken_bytes(call, inputs, overwrites=None):
    run, results = KernelCall(call, call.arguments, overwrites), []
    return peak_bytes(lambda: results.extend(run(inputs))), results


def reshape_rule(before, after):
    source, result = (SsaValue.like(torch.empty(shape)) for shape in (before, after))
    return reshape(OpCall(torch.reshape, {"self": source}, "forward", "", [result]))


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        ((4, 6, 8), (24, 8), "a b c -> (a b:6) c"),
        ((24, 8), (4, 1, 6, 2, 4), "(a b:6) (c d:4) -> a _ b c d"),
        ((2, 3, 5), (3, 2, 5), "_ _ a -> _ _ a"),
        ((6, 4), (4, 6), "(a 3) _ -> (a 2) _"),
        ((), (1, 1), " -> _ _"),
    ],
)
def test_a_reshape_passes_on_the_factors_that_both_shapes_have(before, after, rule):
    assert reshape_rule(before, after) == rule


def test_every_factor_of_a_reshape_names_the_same_elements_on_both_sides():
    shapes = [
        (a, b, 72 // (a * b)) for a in range(1, 73) for b in range(1, 73) if 72 % (a * b) == 0
    ]

    def strides(operand, sizes):
        factors = [factor for dim in operand for factor in dim]
        return {f: math.prod(sizes[g] for g in factors[i + 1 :]) for i, f in enumerate(factors)}

    for before in shapes:
        for after in shapes:
            rule = bind(reshape_rule(before, after), (before,), (after,))
            left, right = (strides(operand, rule.sizes) for operand in rule.operands)
            assert all(left[f] == right[f] for f in rule.sizes.keys() - rule.never_split)
