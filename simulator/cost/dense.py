"""Matmuls and attention: which ops they are, and the work that whole tiles add to them."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.rule import Rule, Shape

# Forward has the scores and the result. Backward has four gradients, and the scores again.
FORWARD_PRODUCTS, BACKWARD_PRODUCTS = 2, 5


class Attention(NamedTuple):
    """What the price of an attention op depends on: its matmuls, and its mask."""

    products: int
    is_causal: bool


class Matmul(NamedTuple):
    """The dims of the result that come from the left operand alone, and from the right alone."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


def is_dense(graph: Graph, op: Op) -> bool:
    """Whether an op computes much more than it reads, as matmuls and attention do."""
    if not op.flops:
        return False
    tensors = graph.tensor_by_name
    return op.flops > 2 * sum([math.prod(tensors[name].shape) for name in op.inputs + op.outputs])


def attention_of(op: Op) -> Attention | None:
    if not (op.flops and op.inputs and "attention" in op.kind.lower()):
        return None
    products = BACKWARD_PRODUCTS if op.phase == "backward" else FORWARD_PRODUCTS
    return Attention(products, op.attributes.get("is_causal") == 1)


@lru_cache(maxsize=8192)
def matmul_of(rule: Rule | None) -> Matmul | None:
    """A product of the last two inputs, in which every factor is shared and one is summed."""
    if rule is None or len(rule.inputs) < 2 or len(rule.outputs) != 1:
        return None
    operands = rule.operands[-3:]
    left, right, result = (
        {factor for dim in operand for factor in dim if rule.sizes[factor] > 1}
        for operand in operands
    )
    if not (left & right) - result or 1 in Counter([*left, *right, *result]).values():
        return None
    rows, columns = (
        tuple(at for at, dim in enumerate(operands[-1]) if other.isdisjoint(dim))
        for other in (right, left)
    )
    return Matmul(rows, columns)


def matmul_padding(matmul: Matmul, result: Shape, tile: int) -> float:
    """The result in whole tiles, as a multiple of itself."""
    sides = (math.prod(result[dim] for dim in dims) or 1 for dims in matmul)
    return math.prod(whole_tiles(side, tile) for side in sides)


def whole_tiles(side: int, tile: int) -> float:
    return -(-side // tile) * tile / side


def diagonal_flops(attention: Attention, query: Shape, tile: int) -> float:
    """The FLOPs that a causal kernel wastes on the masked halves of its diagonal tiles."""
    return attention.is_causal * attention.products * math.prod(query) * (tile - 1)


def model_flops(op: Op) -> float:
    """What an op must compute, which leaves out the scores that attention's backward repeats."""
    attention = attention_of(op)
    repeats_scores = attention and attention.products == BACKWARD_PRODUCTS
    return op.flops * (1 - 1 / BACKWARD_PRODUCTS if repeats_scores else 1)
