"""The graph of one stage: an ordinary graph, whose ops and tensors keep their names.

Each phase begins with a `receive` op for every tensor that enters, and ends with a `send` op for
every one that leaves. They cost nothing but the reshards into the layout in which a tensor travels;
the transfer is the pipeline's. A receive in forward reads `ROWS`, only to say where the batch is.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from meshplan.schemas.graph import Graph, Op, PhaseName, Tensor
from meshplan.schemas.plan import Pipeline, Plan
from meshplan.simulator.pipeline.chain import Chain

RECEIVE, SEND = "receive", "send"
ROWS = "pipeline/rows"


class Resizing(NamedTuple):
    """Rewrites the parts of a graph for another batch."""

    tensor: Callable[[Tensor], Tensor]
    op: Callable[[Op], Op]


class StageParts(NamedTuple):
    """What a stage has of the whole graph, and what enters and leaves it in each phase."""

    ops: list[Op]
    tensors: list[Tensor]
    received: dict[PhaseName, list[str]]
    sent: dict[PhaseName, list[str]]

    def likeness(self, graph: Graph) -> Hashable:
        """Equal for stages that differ in names alone, so that one plan serves them."""
        number = {tensor.name: at for at, tensor in enumerate(self.tensors)}.get
        tensors = [
            (t.shape, t.dtype, t.role, t.batch_dim, number(t.gradient_of or t.state_of or ""))
            for t in self.tensors
        ]
        ops = [
            (graph.first_alike[op.name].name, repr(op.attributes), *map(number, _operands(op)))
            for op in self.ops
        ]
        ends = [
            tuple(map(number, names)) for names in (*self.received.values(), *self.sent.values())
        ]
        return tuple(tensors), tuple(ops), tuple(ends)


def stage_parts(chain: Chain, start: int, end: int) -> StageParts:
    """The parts of the stage that has the units from `start` up to, but without, `end`."""
    below, above = chain.crossing(start), chain.crossing(end)
    received: dict[PhaseName, list[str]] = {
        "forward": [each.tensor for each in below if each.is_forward],
        "backward": [each.tensor for each in above if not each.is_forward],
    }
    sent: dict[PhaseName, list[str]] = {
        "forward": [each.tensor for each in above if each.is_forward],
        "backward": [each.tensor for each in below if not each.is_forward],
    }
    ops = {op.name: op for of_unit in chain.ops_of[start:end] for op in of_unit}
    parameters = [
        name
        for name, units in chain.units_of_parameter.items()
        if any(start <= unit < end for unit in units)
    ]
    for name in parameters:
        ops |= {op.name: op for op in _own_sum(chain.sums.get(name, ()), ops.values())}
        ops |= {op.name: op for op in chain.optimizer_ops.get(name, ())}
    arriving = {*received["forward"], *received["backward"]}
    wanted = [name for op in ops.values() for name in op.inputs]
    while wanted:
        name = wanted.pop()
        if name not in arriving and (op := chain.writer.get(name)) and op.name not in ops:
            ops[op.name] = op
            wanted += op.inputs
    ordered = sorted(ops.values(), key=lambda op: chain.position[op.name])
    names = [*received["forward"], *received["backward"]]
    names += [name for op in ordered for name in _operands(op)] + parameters
    tensors = [chain.graph.tensor_by_name[name] for name in dict.fromkeys(names)]
    as_activation = {"role": "activation", "gradient_of": None}
    tensors = [t.model_copy(update=as_activation) if t.name in arriving else t for t in tensors]
    return StageParts(ordered, tensors, received, sent)


def stage_graph(chain: Chain, start: int, end: int, resizing: Resizing | None = None) -> Graph:
    """The graph of a stage; with `resizing`, of that stage at another batch."""
    graph, (ops, tensors, received, sent) = chain.graph, stage_parts(chain, start, end)
    batched = next((t for t in graph.tensors if t.batch_dim is not None), None)
    if resizing:
        ops, tensors = list(map(resizing.op, ops)), list(map(resizing.tensor, tensors))
        batched = batched and resizing.tensor(batched)
    rows = batched.shape[batched.batch_dim or 0] if batched else 1
    by_name = {tensor.name: tensor for tensor in tensors}
    listed: list[Op] = []
    for phase in received:
        listed += [_receive(by_name[name], phase, rows) for name in received[phase]]
        listed += [op for op in ops if op.phase == phase]
        listed += [_send(by_name[name], phase) for name in sent[phase]]
        tensors += [
            Tensor(name=f"{name}/sent", shape=by_name[name].shape, dtype=by_name[name].dtype)
            for name in sent[phase]
        ]
    if any(ROWS in op.inputs for op in listed):
        tensors.append(Tensor(name=ROWS, shape=(rows,), dtype="bool", role="input", batch_dim=0))
    listed += [op for op in ops if op.phase == "optimizer"]
    same = {name: getattr(graph, name) for name in ("mode", "target", "phases", "capture")}
    title = f"{graph.title}, units {start} to {end - 1}".removeprefix(", ")
    return Graph.parse(same | {"title": title, "tensors": tensors, "ops": listed})


def batch_dim_of(tensor: Tensor, rows: int) -> int | None:
    """Where the batch seems to lie in a tensor that crosses a cut."""
    leading = tensor.shape[:-1] or tensor.shape
    if rows in leading:
        return leading.index(rows)
    return 0 if leading and leading[0] and leading[0] % rows == 0 else None


def own_plan(chain: Chain, pipeline: Pipeline, index: int) -> tuple[Graph, Plan]:
    """The graph of stage `index`, and its plan in that graph's names."""
    stage = pipeline.stages[index]
    graph, plan = stage_graph(chain, stage.start, stage.end), pipeline.plans[stage.plan]
    if stage.written_for == stage.start:
        return graph, plan
    like = stage_graph(chain, stage.written_for, stage.written_for + stage.end - stage.start)
    return graph, _renamed(plan, like, graph)


def _operands(op: Op) -> tuple[str, ...]:
    return op.inputs + op.outputs


def _own_sum(summing: Sequence[Op], ops: Iterable[Op]) -> list[Op]:
    """The ops that sum a tied parameter's gradient, without the terms of other stages."""
    made, own = {name for op in ops for name in op.outputs} if summing else set(), []
    for op in summing:
        terms = tuple(name for name in op.inputs if name in made)
        if terms and terms != op.inputs:
            rule = op.rule and f"{op.rule.partition(',')[0]} ->{op.rule.partition('->')[2]}"
            kept = {name: getattr(op, name) for name in ("name", "outputs", "phase", "scope")}
            op = Op(kind="alias", inputs=terms[:1], view=True, rule=rule, **kept)
        if terms:
            own.append(op)
            made.update(op.outputs)
    return own


def _receive(tensor: Tensor, phase: PhaseName, rows: int) -> Op:
    dims, dim = _factors(tensor), batch_dim_of(tensor, rows) if phase == "forward" else None
    if dim is not None:
        dims[dim] = "b" if tensor.shape[dim] == rows else f"(b {dims[dim]})"
    return Op(
        name=f"{RECEIVE}/{tensor.name}",
        kind=RECEIVE,
        inputs=() if dim is None else (ROWS,),
        outputs=(tensor.name,),
        phase=phase,
        moved_bytes=0,
        impure=True,
        rule=f"{'' if dim is None else 'b'} -> {' '.join(dims)}" if dims else None,
    )


def _send(tensor: Tensor, phase: PhaseName) -> Op:
    dims = " ".join(_factors(tensor))
    return Op(
        name=f"{SEND}/{tensor.name}",
        kind=SEND,
        inputs=(tensor.name,),
        outputs=(f"{tensor.name}/sent",),
        phase=phase,
        moved_bytes=0,
        impure=True,
        overwrites=(0,),
        rule=f"{dims} -> {dims}" if dims else None,
    )


def _factors(tensor: Tensor) -> list[str]:
    return [f"d{dim}" for dim in range(len(tensor.shape))]


_OP_FIELDS = ("op", "reader", "recomputed")
_TENSOR_FIELDS = ("tensor", "donor", "receiver", "split_points", "offloaded", "name")


def _renamed(plan: Plan, old: Graph, new: Graph) -> Plan:
    """A plan for `old` as one for `new`, which lists like ops and tensors in the same order."""
    ops = {a.name: b.name for a, b in zip(old.ops, new.ops, strict=True)}
    tensors = {a.name: b.name for a, b in zip(old.tensors, new.tensors, strict=True)}
    scopes = {a.scope: b.scope for a, b in zip(old.ops, new.ops, strict=True)}
    names = dict.fromkeys(_OP_FIELDS, ops) | dict.fromkeys(_TENSOR_FIELDS, tensors)
    names |= {"scope": scopes, "at": tensors | ops, "graph_hash": {old.hash: new.hash}}

    def rewritten(content: Any, field: str) -> Any:
        if isinstance(content, list):
            return [rewritten(each, field) for each in content]
        if isinstance(content, str):
            return names.get(field, {}).get(content, content)
        if not isinstance(content, dict) or field == "devices":
            return content
        if field in ("tensors", "given"):
            return {tensors[name]: rewritten(each, "") for name, each in content.items()}
        if field == "phases":
            return content | {"steps": rewritten(content["steps"], "")}
        return {key: rewritten(each, key) for key, each in content.items()}

    renamed = Plan.parse(rewritten(plan.model_dump(mode="json", exclude_defaults=True), ""))
    return renamed.with_summary(renamed.summary)
