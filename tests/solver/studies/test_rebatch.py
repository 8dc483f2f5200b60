import pytest

from meshplan import InputError
from meshplan.solver.studies.rebatch import rebatch
from tests.solver.graphs import Builder, mlp


@pytest.mark.parametrize("rows", [1, 7, 32, 96])
def test_a_batch_as_wide_as_the_model_is_told_from_the_width(rows):
    assert rebatch(mlp(rows=32, width=32), rows).hash == mlp(rows=rows, width=32).hash


def reshaped(batch):
    """The batch lies inside a product, meets itself, and sizes an op with no input."""
    build = Builder()
    x = build.input(batch, 4)
    flat = build.op("flatten", [x], [4 * batch], f"b s -> (s b:{batch})", flops=batch)
    ones = build.op("ones", [], [4 * batch], "-> n", workspace_bytes=8 * batch)
    total = build.op("add", [flat, ones], [4 * batch], "n, n -> n", moved_bytes=48 * batch)
    build.op("sort", [total], [4 * batch], None, time_s=batch / 4)
    build.op("scores", [x, x], [batch, batch], "a d, b d -> a b", flops=8 * batch**2)
    return build.graph(mode="infer")


def test_the_batch_is_followed_through_products_and_back_to_what_is_made_from_nothing():
    assert rebatch(reshaped(4), 6).hash == reshaped(6).hash


def with_op(rows, shape, rule, *others):
    build = Builder()
    inputs = [build.input(rows, 4), *(build.tensor(s, "parameter") for s in others)]
    build.op("f", inputs, shape, rule)
    return build.graph(mode="infer")


@pytest.mark.parametrize(
    ("graph", "batch", "words"),
    [
        (with_op(1, [1, 4], "_ d -> _ d"), 2, "batch of 2 or more"),
        (with_op(8, [8, 4], "b d -> b d"), 0, "at least 1 row"),
        (with_op(8, [2, 4, 4], "(g b) d -> g b d"), 2, "cuts the batch"),
        (with_op(8, [32], None), 2, "no rule that says"),
        (with_op(8, [8, 4], "b d, b d -> b d", [8, 4]), 2, "has a row per sample"),
        (with_op(8, [8, 4], "b d -> b d"), 2**60, "cannot take a batch"),
    ],
)
def test_a_batch_that_cannot_be_changed_is_refused(graph, batch, words):
    with pytest.raises(InputError, match=words):
        rebatch(graph, batch)
