"""A captured step, as another framework would run it.

Megatron-LM and torchtitan take a model's shape and not its code. Their weights and activations are
in half precision, beside a float32 master copy of each weight. Their fused kernels keep no inner
results, and their AdamW needs no temporaries. The Trainer runs the model's own code, with the loss
on all logits at once, and under DeepSpeed with half-precision weights. A plan for the restated
graph is for that framework, and `apply` cannot run it on the captured model.
"""

from collections import defaultdict
from collections.abc import Iterator

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import DType, Graph, Op, Tensor
from meshplan.simulator.cost.fusion import can_fuse
from meshplan.simulator.cost.runtimes import runtime_named
from meshplan.simulator.pipeline.chain import block_of

HALVES: tuple[DType, ...] = ("bfloat16", "float16")
MASTER = "master"
# Per weight, AdamW reads and writes two moments and the master, and writes the half copy. The
# gradient is read for its norm and for the step, and then zeroed.
ADAMW_BYTES = 3 * 8 + 2 + 3 * 4
# A fused kernel's backward repeats at most so many ops, and may keep operands of this share of
# their result for it, such as a row's mean.
MOST_INNER_OPS, SMALL_SHARE = 16, 1 / 8
# Eager, the loss's backward holds the log-probabilities, their gradient and the logits' in float32.
EAGER_LOGIT_BYTES = 3 * 4

_CASTS = ("_to_copy", "copy_as")
_ADAMW, _ADAMW_END = ("adamw", "adamw_moments"), "adamw_step"


def restated(graph: Graph, runtime: str) -> Graph:
    """The graph that this runtime would run. One that is already restated stays as it is.

    Raises:
        InputError: If the graph was restated for another, or the framework cannot train the model.
    """
    runtime, capture = runtime.strip().lower(), graph.capture
    framework = runtime_named(runtime).runtime
    if capture and capture.restated not in (None, runtime):
        raise InputError(
            f"This graph is the step as {capture.restated} would run it. Plan it with that "
            f"runtime, or give {runtime} the captured graph."
        )
    if not framework.is_framework or graph.mode != "train" or graph.metadata.get("restated"):
        return graph
    half = next((t.dtype for t in graph.tensors if t.dtype in HALVES), None)
    if framework.has_own_layers:
        if capture and (capture.lora or capture.quantize):
            raise InputError(
                f"{runtime} builds its own layers, without peft's adapters or quantized weights. "
                "Use the runtime accelerate, deepspeed or meshplan."
            )
        if half:
            graph = _with_master_weights(_in_half(graph, half))
        graph = _without_inner_results(_with_parts_apart(graph))
        ops = graph.ops if framework.chunks_loss else tuple(map(_in_one_piece, graph.ops))
    else:
        if half and framework.has_half_weights:
            graph = _with_master_weights(_with_half_weights(graph, half))
        ops = tuple(_with_all_logits(graph, _in_one_piece(op)) for op in graph.ops)
    fields = {name: getattr(graph, name) for name in Graph.model_fields}
    fields |= {"ops": ops, "metadata": graph.metadata | {"restated": True}}
    capture = capture and capture.model_copy(update={"restated": runtime})
    return Graph.parse(fields | {"capture": capture})


def _with_all_logits(graph: Graph, op: Op) -> Op:
    if op.kind != "chunked_loss" or not op.variants:
        return op
    (rows, _), (_, classes) = graph.shapes(op.inputs[:2])
    sizes = {"workspace_bytes": EAGER_LOGIT_BYTES * rows * classes, "fixed_workspace_bytes": 0}
    return op.model_copy(update={"variants": (op.variants[0].model_copy(update=sizes),)})


def _with_half_weights(graph: Graph, half: DType) -> Graph:
    """Weights and gradients are in half, so that their casts become views. All else stays."""
    old, base = graph.tensor_by_name, graph.base_of_view
    roots = {base.get(t.name, t.name) for t in graph.tensors if t.role in ("parameter", "gradient")}
    if not any(t.dtype == "float32" and t.name in roots for t in graph.tensors):
        return graph
    new = {
        name: tensor.model_copy(update={"dtype": half})
        if tensor.dtype == "float32" and base.get(name, name) in roots
        else tensor
        for name, tensor in old.items()
    }

    def is_idle(op: Op) -> bool:
        operands = op.inputs + op.outputs
        is_retyped = any(old[name] is not new[name] for name in operands)
        forms = {(new[name].dtype, new[name].shape) for name in operands}
        return op.kind in _CASTS and len(operands) == 2 and is_retyped and len(forms) == 1

    ops = [_as_view(op) if is_idle(op) else _retyped(op, old, new) for op in graph.ops]
    return _draft(graph, list(new.values()), ops)


def _as_view(op: Op) -> Op:
    kept = ("name", "inputs", "outputs", "phase", "scope", "rule", "linear")
    return Op(kind="alias", view=True, **{name: getattr(op, name) for name in kept})


def _in_one_piece(op: Op) -> Op:
    if len(op.variants) < 2:
        return op
    return op.model_copy(update={"variants": (min(op.variants, key=lambda each: each.pieces),)})


def _draft(graph: Graph, tensors: list[Tensor], ops: list[Op]) -> Graph:
    """Unchecked, and with nothing of what the old graph has cached."""
    fields = {name: getattr(graph, name) for name in Graph.model_fields}
    fields.update(tensors=tuple(tensors), ops=tuple(ops))
    return Graph.model_construct(**fields)


def _in_half(graph: Graph, half: DType) -> Graph:
    """Casts become views. Gradients keep their dtype, and all other results are in half."""
    old, floats = graph.tensor_by_name, ("float32", half)
    outputs = (tensor.name for tensor in graph.tensors if tensor.role == "output")
    fixed = {graph.base_of_view.get(name, name) for name in outputs}
    fixed |= {t.name for t in graph.tensors if t.role in ("input", "buffer", "state")}
    fixed |= {
        base for name, base in graph.base_of_view.items() if old[name].dtype != old[base].dtype
    }
    fixed |= {name for op in graph.ops if op.phase == "optimizer" for name in op.outputs}
    bases: dict[str, str] = {}
    ops = []
    for op in graph.ordered_ops:
        operands = [old[name] for name in op.inputs + op.outputs]
        is_cast = (
            op.kind in _CASTS
            and sorted(tensor.dtype for tensor in operands) == sorted(floats)
            and operands[0].shape == operands[1].shape
            and fixed.isdisjoint(bases.get(tensor.name, tensor.name) for tensor in operands)
        )
        if is_cast:
            op = _as_view(op)
        if op.view:
            bases |= dict.fromkeys(op.outputs, bases.get(op.inputs[0], op.inputs[0]))
        ops.append(op)
    gradients = (t.name for t in graph.tensors if t.role == "gradient" and t.dtype == "float32")
    wide = {bases.get(name, name) for name in gradients}
    new = dict(old)
    for name, tensor in old.items():
        base = bases.get(name, name)
        dtype = "float32" if base in wide else half
        if tensor.dtype in floats and tensor.dtype != dtype and base not in fixed:
            new[name] = tensor.model_copy(update={"dtype": dtype})
    return _draft(graph, list(new.values()), [_retyped(op, old, new) for op in ops])


def _retyped(op: Op, old: dict[str, Tensor], new: dict[str, Tensor]) -> Op:
    names = op.inputs + op.outputs
    if op.view or all(old[name] is new[name] for name in names):
        return op
    before, after = (sum(tensors[name].size_bytes for name in names) for tensors in (old, new))
    donors = (i for i in op.overwrites if new[op.inputs[i]].dtype == new[op.outputs[0]].dtype)
    moved_bytes = op.moved_bytes and op.moved_bytes * after // max(1, before)
    return op.model_copy(update={"overwrites": tuple(donors), "moved_bytes": moved_bytes})


def _with_master_weights(graph: Graph) -> Graph:
    """Gives each trained weight its float32 copy and state, and makes AdamW one kernel."""
    old = graph.tensor_by_name
    trained = [old[t.gradient_of] for t in graph.tensors if t.gradient_of]
    stepped = {name for op in graph.ops if op.phase == "optimizer" for name in op.inputs}
    masters = {
        p.name: Tensor(name=f"{p.name}/{MASTER}", shape=p.shape, role="state", state_of=p.name)
        for p in trained
        if p.name in stepped and p.dtype in HALVES
    }
    ops, temporaries = [], set[str]()
    for op in graph.ops:
        master = masters.get(op.inputs[0]) if op.phase == "optimizer" and op.inputs else None
        if master and op.kind == _ADAMW_END:
            continue
        if master and op.rule and op.kind in _ADAMW:
            temporaries.update(op.outputs)
            operands = op.rule.partition("->")[0].strip()
            changes = {
                "kind": "adamw",
                "inputs": (*op.inputs, master.name),
                "outputs": (),
                "updates": (*op.updates, len(op.inputs)),
                "rule": f"{operands}, {operands.partition(',')[0]} ->",
                "moved_bytes": ADAMW_BYTES * master.elements,
                "workspace_bytes": 0,
            }
            op = Op(**dict(op) | changes)
        ops.append(op)
    tensors = [
        t.model_copy(update={"dtype": "float32"}) if t.state_of and t.dtype in HALVES else t
        for t in graph.tensors
        if t.name not in temporaries
    ]
    return _draft(graph, [*tensors, *masters.values()], ops)


def _with_parts_apart(graph: Graph) -> Graph:
    """Gives a weight that joins several, such as q, k and v, a dim for them.

    Tensor-parallel ranks can then each hold their share of every part, as these frameworks do.
    """
    joined, tensors = _joined_weights(graph), dict(graph.tensor_by_name)
    views: dict[str, tuple[Tensor, str, str]] = {}
    for tensor in graph.tensors:
        owner = tensor.gradient_of or tensor.state_of or tensor.name
        if owner not in joined or tensor.shape != graph.tensor_by_name[owner].shape:
            continue
        (dim, parts), shape, dims = joined[owner], tensor.shape, _dims(tensor)
        tensors[tensor.name] = tensor.model_copy(
            update={"shape": (*shape[:dim], parts, shape[dim] // parts, *shape[dim + 1 :])}
        )
        if not tensor.state_of:
            whole = Tensor(name=f"{tensor.name}/joined", shape=shape, dtype=tensor.dtype)
            tensors[whole.name] = whole
            both = (f"_ {dims[dim]}", f"({parts} {dims[dim]}:{shape[dim] // parts})")
            apart, together = (" ".join([*dims[:dim], own, *dims[dim + 1 :]]) for own in both)
            views[tensor.name] = whole, apart, together

    def view(source: str, target: str, rule: str, beside: Op) -> Op:
        operands = {"inputs": (source,), "outputs": (target,), "rule": rule, "linear": ((0,),)}
        place = {"name": f"{target}/view", "phase": beside.phase, "scope": beside.scope}
        return Op.model_validate({"kind": "view", "view": True, **place, **operands})

    ops, viewed = [], set[str]()
    for op in graph.ordered_ops:
        if views.keys().isdisjoint(op.inputs + op.outputs):
            ops.append(op)
        elif op.phase == "optimizer":
            operands = ", ".join([" ".join(_dims(tensors[op.inputs[0]]))] * len(op.inputs))
            ops.append(Op.model_validate(dict(op) | {"rule": f"{operands} ->"}))
        else:
            for name in dict.fromkeys(op.inputs):
                if name in views and name not in viewed:
                    viewed.add(name)
                    whole, apart, together = views[name]
                    ops.append(view(name, whole.name, f"{apart} -> {together}", op))
            inputs, outputs = (
                tuple(views[name][0].name if name in views else name for name in names)
                for names in (op.inputs, op.outputs)
            )
            ops.append(op.model_copy(update={"inputs": inputs, "outputs": outputs}))
            for name in filter(views.__contains__, op.outputs):
                viewed.add(name)
                whole, apart, together = views[name]
                ops.append(view(whole.name, name, f"{together} -> {apart}", op))
    return _draft(graph, list(tensors.values()), ops)


def _joined_weights(graph: Graph) -> dict[str, tuple[int, int]]:
    """The dim and the number of parts of each weight whose product is split into equal parts."""
    tensors, base = graph.tensor_by_name, graph.base_of_view
    writer = {name: op for op in graph.ops for name in op.outputs}
    joined = {}
    for op in graph.ops:
        if op.kind != "split" or op.phase != "forward" or len(set(graph.shapes(op.outputs))) != 1:
            continue
        product = op.inputs[0]
        width, maker = tensors[product].shape[-1], writer.get(base.get(product, product))
        if maker and tensors[op.outputs[0]].shape[-1] < width:
            for weight in (tensors[base.get(name, name)] for name in maker.inputs):
                if weight.role == "parameter" and weight.shape.count(width) == 1:
                    joined[weight.name] = weight.shape.index(width), len(op.outputs)
    for op in graph.ops:  # Only an elementwise update can take another shape.
        if op.phase == "optimizer" and (op.outputs or len(set(graph.shapes(op.inputs))) > 1):
            for name in op.inputs:
                joined.pop(name, None)
    return joined


def _dims(tensor: Tensor) -> list[str]:
    return [chr(ord("a") + dim) if size > 1 else "_" for dim, size in enumerate(tensor.shape)]


def _without_inner_results(graph: Graph) -> Graph:
    """Backward makes again what fused kernels do not keep, just before its first reader."""
    inner, base, tensors = _inner_results(graph), graph.base_of_view, list(graph.tensors)
    writer = {name: op for op in graph.ops for name in op.outputs}
    again: dict[str, str] = {}

    def remade(op: Op) -> Iterator[Op]:
        """The ops that this one needs, and then itself on their results."""
        for name in op.inputs:
            source = writer.get(name)
            if (
                source
                and source.phase == "forward"
                and base.get(name, name) in inner
                and name not in again
            ):
                again.update({output: f"{output}/again" for output in source.outputs})
                tensors.extend(
                    graph.tensor_by_name[output].model_copy(update={"name": again[output]})
                    for output in source.outputs
                )
                outputs = tuple(map(again.__getitem__, source.outputs))
                changes = {"name": f"{source.name}/again", "phase": "backward", "outputs": outputs}
                yield from remade(source.model_copy(update=changes))
        inputs = tuple(again.get(name, name) for name in op.inputs)
        yield op if inputs == op.inputs else op.model_copy(update={"inputs": inputs})

    ops = [
        new for op in graph.ordered_ops for new in (remade(op) if op.phase == "backward" else [op])
    ]
    return _draft(graph, tensors, ops)


def _inner_results(graph: Graph) -> set[str]:
    """Results that follow from what is kept anyway, and that only light ops read in backward."""
    tensors, base, fuses = graph.tensor_by_name, graph.base_of_view, graph.per_op(can_fuse)
    readers = defaultdict[str, list[Op]](list)
    for op in graph.ops:
        for name in () if op.view else op.inputs:
            readers[base.get(name, name)].append(op)
    handed_over = {base.get(t.name, t.name) for t in graph.tensors if t.role != "activation"}
    late = {name: [op for op in ops if op.phase != "forward"] for name, ops in readers.items()}
    counts: dict[str, int] = {}
    for op in graph.ordered_ops:
        if (
            op.phase != "forward"
            or not fuses[op.name]
            or op.view
            or op.random
            or len(op.outputs) != 1
        ):
            continue
        result, block = tensors[op.outputs[0]], block_of(op.scope)
        sources = [tensors[base.get(name, name)] for name in op.inputs]
        is_free = all(
            source.name in counts
            or source.name in handed_over
            or late[source.name]
            or source.elements <= SMALL_SHARE * result.elements
            for source in sources
        )
        is_wide = max((tensors[name].elements for name in op.inputs), default=0) == result.elements
        is_inside = all(block_of(reader.scope) == block for reader in readers[result.name])
        is_unkept = all(fuses[reader.name] for reader in late.get(result.name, ()))
        count = 1 + sum(counts.get(source.name, 0) for source in sources)
        is_unkept &= result.name not in handed_over
        if is_free and is_wide and is_inside and is_unkept and count <= MOST_INNER_OPS:
            counts[result.name] = count
    return set(counts)
