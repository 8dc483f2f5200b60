"""The families of sharding rules, each from a call to its rule. `table.py` assigns ops to them."""

import math
from collections.abc import Callable, Sequence
from itertools import count

from meshplan.adapters.ops.calls import CallLike, ValueLike, values_of
from meshplan.adapters.ops.notation import (
    DimFactors,
    Dims,
    Factor,
    expand,
    numbered,
    spell,
    spell_by_name,
)

RuleMaker = Callable[[CallLike], str]


def whole(call: CallLike) -> str:
    """Nothing is split."""
    return spell_by_name(call, {}, [])


def elementwise(call: CallLike) -> str:
    return spell(call, *([numbered(v.rank) for v in side] for side in (call.inputs, call.outputs)))


def pattern(results: str, **inputs: str) -> RuleMaker:
    """A pattern per result, joined by commas, and per argument; see `notation.expand`."""

    def rule(call: CallLike) -> str:
        given = [expand(inputs.get(name, "*"), value.rank) for name, value in call.operands]
        texts = results.split(",") + ["*"] * len(call.results)
        pairs = zip(texts, call.results, strict=False)
        return spell(call, given, [expand(text, value.rank) for text, value in pairs if value])

    return rule


def along(*arguments: str, last: int = 0) -> RuleMaker:
    """Works along the dims that these arguments name, or the last few; the others pass through."""

    def rule(call: CallLike) -> str:
        dims = [dim for name in arguments for dim in _dims(call, name)]
        return _passing(call, [*dims, *range(-last, 0)])

    return rule


def dequantize(call: CallLike) -> str:
    """Each expert is packed apart. Within one matrix, blocks and their scales are not split."""
    if call.outputs[0].rank < 3:
        return whole(call)
    return pattern("e *", parts="e *")(call)


def unslice(call: CallLike) -> str:
    """The backward of a slice. Under Dynamo `x[:, i]` has one for `:` too, which only copies."""
    is_copy = call.inputs[0].shape == call.outputs[0].shape
    return elementwise(call) if is_copy else along("dim")(call)


def pad(call: CallLike) -> str:
    amounts = call.get("pad") or call.get("padding")
    return _passing(call, [-1 - place // 2 for place, amount in enumerate(amounts) if amount])


def _passing(call: CallLike, whole_dims: Sequence[int]) -> str:
    values = [value for value in values_of(call) if value.rank]
    if len({value.rank for value in values}) != 1:
        return whole(call)
    sizes = zip(*(value.shape for value in values), strict=True)
    uneven = [dim for dim, found in enumerate(sizes) if len(set(found)) > 1]
    dims = numbered(values[0].rank, [*whole_dims, *uneven])
    sides = (call.inputs, call.outputs)
    return spell(call, *([dims if value.rank else None for value in side] for side in sides))


def _dims(call: CallLike, argument: str) -> list[int]:
    """The dims that an argument names. As in ATen, none means all."""
    given, rank = call.get(argument), call.inputs[0].rank
    return [given] if isinstance(given, int) else list(given or range(rank))


def reduction(*, sums: bool) -> RuleMaker:
    """Only a reduction that sums may be split along the dims that it removes."""

    def rule(call: CallLike) -> str:
        if len(call.inputs) > 1:  # max and min of two tensors
            return elementwise(call)
        rank = call.inputs[0].rank
        reduced = [dim % max(rank, 1) for dim in _dims(call, "dim")]
        kept = numbered(rank, reduced)
        outputs = [kept if v.rank == rank else [d for d in kept if d] for v in call.outputs]
        return spell(call, [numbered(rank) if sums else kept], outputs)

    return rule


def reshape(call: CallLike) -> str:
    source, result = call.inputs[0], call.outputs[0]
    if source.dtype.itemsize != result.dtype.itemsize or not source.elements:
        return whole(call)
    left, right = _common_factors(source.shape, result.shape)
    return spell(call, [left], [right])


def _common_factors(*shapes: tuple[int, ...]) -> list[list[DimFactors]]:
    """Cuts two shapes of equal volume into the factors that they share."""
    rests = [list(shape) for shape in shapes]
    factors: list[list[list[Factor]]] = [[[] for _ in shape] for shape in shapes]
    names = (f"f{number}" for number in count())

    def front(side: int) -> int:
        return next((size for size in rests[side] if size > 1), 1)

    def take(side: int, name: str | None, size: int) -> int:
        dim = next(dim for dim, rest in enumerate(rests[side]) if rest > 1)
        factors[side][dim].append(Factor(name, size))
        rests[side][dim] //= size
        return size

    while front(0) > 1:
        if (shared := math.gcd(front(0), front(1))) > 1:
            name = next(names)
            take(0, name, shared)
            take(1, name, shared)
            continue
        # The shapes now cut across each other, as [2, 3] and [3, 2] do, until they meet again.
        taken = [take(side, None, front(side)) for side in (0, 1)]
        while taken[0] != taken[1]:
            side = taken.index(min(taken))
            taken[side] *= take(side, None, front(side))
    return [[tuple(dim) for dim in side] for side in factors]


def permute(call: CallLike) -> str:
    rank = call.inputs[0].rank
    order = call.get("dims") or list(range(rank))
    if call.kind != "permute" and rank > 1:
        first, second = (0, 1) if call.kind == "t" else (call.get("dim0"), call.get("dim1"))
        order[first], order[second] = order[second], order[first]
    dims = numbered(rank)
    return spell(call, [dims], [[dims[dim] for dim in order]])


def select(call: CallLike) -> str:
    """One side has a dim that the other lacks: `select`, `unbind`, `stack` and their backwards."""
    rank = max(value.rank for value in values_of(call))
    dims = numbered(rank, [call.get("dim")])
    fewer = [dim for dim in dims if dim]
    sides = (call.inputs, call.outputs)
    return spell(call, *([dims if v.rank == rank else fewer for v in side] for side in sides))


def parts(call: CallLike) -> str:
    """`split` and `cat`. Equal parts can each be cut, as fused query, key and value are."""
    pieces = call.inputs if call.kind == "cat" else call.outputs
    if len({piece.shape for piece in pieces}) > 1:
        return _passing(call, [call.get("dim")])
    dims, dim = numbered(pieces[0].rank), call.get("dim")
    joined = list(dims)
    joined[dim] = (Factor(None, len(pieces)), Factor(str(dims[dim]), pieces[0].shape[dim]))
    sides: list[list[Dims]] = [[dims] * len(pieces), [joined]]
    return spell(call, *(sides if call.kind == "cat" else sides[::-1]))


def repeat(call: CallLike) -> str:
    source, repeats = call.inputs[0], call.get("repeats")
    dims = numbered(len(repeats), [dim for dim, times in enumerate(repeats) if times != 1])
    sizes = (1,) * (len(repeats) - source.rank) + source.shape
    result = [
        dim or (Factor(None, times), Factor(f"r{place}", size))
        for place, (dim, times, size) in enumerate(zip(dims, repeats, sizes, strict=True))
    ]
    inner = [dim or f"r{place}" for place, dim in enumerate(dims)]
    return spell(call, [inner[len(inner) - source.rank :]], [result])


def windows(call: CallLike) -> str:
    """`unfold` and its backward: one dim becomes windows, and a last dim runs through each."""
    rank = min(call.inputs[0].rank, call.outputs[0].rank)
    dims = numbered(rank, _dims(call, "dimension" if call.kind == "unfold" else "dim"))
    sides = (call.inputs, call.outputs)
    return spell(call, *([[*dims, None][: v.rank] for v in side] for side in sides))


def grouped_matmul(call: CallLike) -> str:
    """The dim that the offsets cut into groups stays whole."""
    left, right, result = {
        (2, 3): ("_ k", "_ k n", "_ n"),
        (3, 2): ("_ m k", "k _", "m _"),
        (2, 2): ("m _", "_ n", "_ m n"),
        (3, 3): ("g m k", "g k n", "g m n"),
    }[call.get("self").rank, call.get("mat2").rank]
    return pattern(result, self=left, mat2=right)(call)


def routed(call: CallLike) -> str:
    """The ops of `routed.py`. A token's slots stay together."""
    tokens, per_token = call.get("experts").shape
    slots = (Factor("t", tokens), Factor(None, per_token))

    def dims(value: ValueLike, width: str) -> Dims:
        return ["t" if value.shape[0] == tokens else slots, width]

    first, _, second = call.inputs
    is_matmul, matrices = second.rank == 3, ("e", "m", "n")
    other = matrices if is_matmul else dims(second, "n")
    result = dims(call.outputs[0], "n") if is_matmul else matrices
    temporaries: list[Dims] = [[slots, "m"], [slots, "n"], [slots]]
    return spell(call, [dims(first, "m"), ("t", None), other], [result, *temporaries])


def dispatch(call: CallLike) -> str:
    """`dispatch` and `combine`, whose rows are one per token or one per slot."""
    tokens, per_token = call.get("experts").shape
    slots = (Factor("t", tokens), Factor(None, per_token))
    given: Dims
    given, result = (
        ["t" if value.shape[0] == tokens else slots, "w"]
        for value in (call.inputs[0], call.outputs[0])
    )
    return spell(call, [given, ("t", None)], [result])


def convolution(call: CallLike) -> str:
    # Every shard of the input channels would make the whole gradient of the bias, not a part.
    makes_bias_gradient = call.kind == "convolution_backward" and call.results[2] is not None
    o = "o" if call.get("groups") == 1 else "_"
    c = "c" if call.get("groups") == 1 and not makes_bias_gradient else "_"
    weight = f"{c} {o} *" if call.get("transposed") else f"{o} {c} *"
    source, result = f"n {c} *", f"n {o} *"
    if call.kind == "convolution":
        return pattern(result, input=source, weight=weight, bias=o)(call)
    gradients = f"{source}, {weight}, {o}"
    return pattern(gradients, grad_output=result, input=source, weight=weight)(call)


def attention(call: CallLike, splits_queries: bool = False) -> str:
    """Every operand starts with batch and heads. Query heads come in one group per key head.

    A part of the queries needs all keys and values, and gives partial sums of their gradients.
    """
    queries = "s" if splits_queries and _merges(call) else None
    query_heads, key_heads = call.get("query").shape[1], call.get("key").shape[1]
    grouped = (Factor("kv", key_heads), Factor("g", query_heads // key_heads))

    def dims(value: ValueLike, is_by_query: bool) -> Dims | None:
        if value.rank < 2:
            return None
        found: list[DimFactors] = ["b", grouped if value.shape[1] == query_heads else "kv"]
        return [*found, queries if is_by_query else None, *[None] * value.rank][: value.rank]

    def input_dims(name: str, value: ValueLike) -> Dims | None:
        if name in ("attn_mask", "attn_bias") and value.rank < 4:
            return [grouped, queries, None][3 - value.rank :] if value.rank > 1 else None
        return dims(value, name not in ("key", "value") and "philox" not in name)

    inputs = [input_dims(name, value) for name, value in call.operands]
    by_query = (0, 3) if call.kind.endswith("backward") else (0, 1)
    results = enumerate(call.results)
    return spell(call, inputs, [dims(value, at in by_query) for at, value in results if value])


def _merges(call: CallLike) -> bool:
    """Whether attention can run in pieces: it draws nothing, and has a log sum for each query."""
    length = call.get("query").shape[2]
    log_sums = call.get("logsumexp") or call.results[1]
    has_mask = call.get("attn_mask") or call.get("attn_bias")
    is_square = length == call.get("key").shape[2] and not has_mask
    has_sums = log_sums is not None and log_sums.shape[2:3] == (length,)
    return has_sums and not call.random and (is_square or not call.get("is_causal"))


def layer_norm(call: CallLike) -> str:
    """Rows pass through. The weight and bias, and so their gradients, have none."""
    width = len(call.get("normalized_shape"))
    rows = numbered(call.get("input").rank, range(-width, 0))
    inputs = {name: rows for name, _ in call.operands if name not in ("weight", "bias")}
    return spell_by_name(call, inputs, [rows] * (1 if call.kind.endswith("backward") else 3))


def batch_norm(call: CallLike) -> str:
    """In training the statistics are over the whole batch, so only channels are split."""
    is_training = call.get("training") is not False and call.get("train") is not False
    channels = call.get("input").shape[1]

    def dims(value: ValueLike) -> Dims | None:
        if value.rank > 1:
            return expand("_ c *" if is_training else "n c *", value.rank)
        return ["c"] if value.shape == (channels,) and value.dtype.is_floating_point else None

    return spell(call, [dims(v) for v in call.inputs], [dims(v) for v in call.outputs])


def embedding_backward(call: CallLike) -> str:
    if call.get("scale_grad_by_freq"):  # counts over the whole batch
        return pattern("_ h", grad_output="* h")(call)
    return pattern("v h", grad_output="... h", indices="...")(call)


def nll_loss(call: CallLike) -> str:
    source = call.get("self")
    is_mean = call.get("reduction") == 1 and call.kind.endswith("forward")
    if source.rank == 1 or is_mean:
        return whole(call)
    scores = numbered(source.rank, [1])
    rows = [dim for dim in scores if dim]
    by_rank: dict[int, Dims] = {source.rank: scores, source.rank - 1: rows}
    inputs = {name: by_rank[v.rank] for name, v in call.operands if v.rank and name != "weight"}
    return spell_by_name(call, inputs, [by_rank.get(call.outputs[0].rank)])


def chunked_loss(call: CallLike) -> str:
    """The width stays whole: a softmax cannot be taken of partial sums."""
    results = f", , n _, {'v _' if call.get('by_class') else '_ v'}, v"
    return pattern(results, hidden="n _", weight="_ v", bias="v", target="n")(call)


def index_select(call: CallLike) -> str:
    """Also `index_add`, where a split of the index splits the sum."""
    source = call.get("self")
    if not source.rank or not call.get("index").rank:
        return whole(call)
    table = numbered(source.rank, [call.get("dim")])
    rows = [dim or "i" for dim in table]
    result = rows if call.kind == "index_select" else table
    return spell_by_name(call, {"self": table, "index": ["i"], "source": rows}, [result])


def index(call: CallLike) -> str:
    """Advanced indexing, to read or to write. The indexed dims stay whole."""
    source, indices = call.get("self"), call.get("indices")
    places = [place for place, given in enumerate(indices) if given is not None]
    tensors = [indices[place] for place in places]
    if any(tensor.dtype.itemsize == 1 for tensor in tensors):  # a mask
        return whole(call)
    values = call.get("values")
    depth = max(tensor.rank for tensor in tensors)
    is_split = values is None or call.get("accumulate")
    picks: list[DimFactors] = [f"i{place}" if is_split else None for place in range(depth)]
    table = numbered(source.rank, places)
    others = [dim for dim in table if dim]
    at = places[0] if places[-1] - places[0] == len(places) - 1 else 0
    picked = others[:at] + picks + others[at:]
    inputs: list[Dims | None] = [table, *(picks[depth - tensor.rank :] for tensor in tensors)]
    if values is None:
        return spell(call, inputs, [picked])
    return spell(call, [*inputs, ([None] * values.rank + picked)[len(picked) :]], [table])
