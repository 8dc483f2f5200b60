"""The graph: one step at global shapes with no weights, and what makes one well formed."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from functools import cached_property, wraps
from itertools import chain
from operator import itemgetter
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, JsonValue, model_validator

from meshplan.schemas import rule as rules
from meshplan.schemas.document import Document, Record, content_hash, format_field, suggestion
from meshplan.schemas.layout import parse_placement

T = TypeVar("T")

Precision = Literal["fp32", "bf16", "bf16-mixed", "fp16-mixed"]
Quantization = Literal["nf4", "int8"]
OptimizerName = Literal[
    "adamw", "adamw-fused", "adamw-foreach", "adamw-8bit", "sgd", "sgd-momentum", "adafactor",
    "muon", "none",
]  # fmt: skip

DType = Literal[
    "float64", "float32", "float16", "bfloat16", "float8", "complex64", "complex128",
    "int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool",
]  # fmt: skip
DTYPE_BYTES: dict[DType, int] = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8": 1, "complex64": 8,
    "complex128": 16, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint64": 8, "uint32": 4,
    "uint16": 2, "uint8": 1, "bool": 1,
}  # fmt: skip

Role = Literal["input", "parameter", "buffer", "state", "activation", "gradient", "output"]
GIVEN_ROLES: frozenset[Role] = frozenset({"input", "parameter", "buffer", "state"})
"""Tensors that exist before the step and outlive it; no op makes them."""

PhaseName = Literal["forward", "backward", "optimizer"]
PHASES: tuple[PhaseName, ...] = ("forward", "backward", "optimizer")

MAX_BYTES = 2**56
Name = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0, le=MAX_BYTES)]


class State(Record):
    """A tensor that an optimizer keeps for a parameter."""

    key: Name = Field(description="Its key in the optimizer's state, such as exp_avg.")
    shape: tuple[Count, ...] = Field(max_length=16, description="The size of each dim.")
    dtype: DType = Field("float32", description="The type of the elements.")


class Update(Record):
    """What an optimizer needs to update one parameter."""

    parameters: tuple[Name, ...] = Field(description="The parameters of each of which this holds.")
    kind: Name = Field(description="The optimizer's class in lower case, or none.")
    states: tuple[State, ...] = Field((), description="What it keeps between steps.")
    moved_bytes: Count = Field(0, description="Its memory traffic.")
    workspace_bytes: Count = Field(0, description="Its temporaries at their most.")
    held_bytes: Count = Field(0, description="Its temporaries at the peak of the optimizer's step.")
    needs_state: bool = Field(False, description="Its state cannot rest on the host.")
    matmul_flops: float = Field(0.0, ge=0, le=1e30, description="The FLOPs of its matmuls.")
    matmul_dtype: DType = Field("float32", description="The type in which they compute.")


class Capture(Record):
    """How a graph was captured, so that its model can be traced the same way again.

    It is part of neither a graph's hash nor a plan's id.
    """

    mode: Literal["train", "infer"] = Field("train", description="Whether backward was traced too.")
    optimizer: str = Field(
        "adamw", max_length=64, description="The optimizer's name, or its class's."
    )
    updates: tuple[Update, ...] = Field(
        (), description="What was learnt of the optimizer; empty for adamw, sgd and none."
    )
    precision: Precision | None = Field(
        None, description="The precision; by default the model's own dtypes."
    )
    autocast: str | None = Field(
        None, max_length=64, description="The dtype of the autocast in force, such as bfloat16."
    )
    loss_fn: bool = Field(False, description="A loss function was given beside the model.")
    loss_only: bool = Field(False, description="Every output but the loss was dropped.")
    portable: bool = Field(False, description="CUDA's kernels were chosen without a GPU.")
    routes_experts: bool = Field(True, description="Experts were traced as routed matmuls.")
    exact: bool = Field(True, description="Only ops that keep eager's bits were used.")
    fused: bool = Field(False, description="Elementwise ops were moved into their readers.")
    threads: int = Field(2, ge=1, description="The CPU threads for which workspace was counted.")
    vector_floats: int = Field(
        16, ge=1, description="The floats in one of that CPU's vector registers."
    )
    source: str | None = Field(
        None, max_length=4096, description="The hf: or py: source that builds the model, if any."
    )
    config: dict[str, JsonValue] = Field(
        {}, description="A Hugging Face model's configuration, from which a launch takes its shape."
    )
    lora: int | None = Field(
        None, ge=1, description="The rank of its LoRA adapters, if it has any."
    )
    quantize: str | None = Field(
        None, max_length=64, description="How its frozen weights are stored, such as nf4 or gptq."
    )
    parameters: Count | None = Field(
        None, description="The model's parameters, counted before any are packed."
    )
    restated: str | None = Field(
        None, max_length=64, description="The framework as whose step the graph was restated."
    )
    derived: bool = Field(
        False, description="Read from a plan's contents, since its graph had no such record."
    )


class Tensor(Record):
    """A tensor of the step, at its shape before sharding."""

    name: Name = Field(description="A name that no other tensor has.")
    shape: tuple[Count, ...] = Field(
        max_length=16, description="The size of each dim; empty for a scalar."
    )
    dtype: DType = Field("float32", description="The type of the elements.")
    role: Role = Field(
        "activation",
        description="An input, parameter, buffer or state exists before the step; one op writes "
        "each of the others.",
    )
    gradient_of: Name | None = Field(None, description="The parameter that a gradient belongs to.")
    state_of: Name | None = Field(
        None, description="The parameter that an optimizer state belongs to."
    )
    batch_dim: Count | None = Field(None, description="The dim of an input that is the batch.")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * DTYPE_BYTES[self.dtype]


class TableRow(Record):
    """One legal way to run an op along one mesh axis: a placement per operand."""

    inputs: tuple[str, ...] = Field((), description="The placement of each input, such as S0.")
    outputs: tuple[str, ...] = Field((), description="The placement of each output.")


class Variant(Record):
    """One way to run an op: in so many pieces, with kernels that run one after another."""

    pieces: int = Field(
        ge=1, le=2**20, description="The number of pieces, which names the variant."
    )
    kernels: int = Field(1, ge=1, le=2**20, description="The kernels that each piece launches.")
    flops: float = Field(0.0, ge=0, le=1e30, description="The FLOPs of all pieces.")
    moved_bytes: Count = Field(0, description="The traffic of all pieces that no compute hides.")
    rereads: tuple[Count, ...] = Field(
        (),
        max_length=64,
        description="The operands, inputs first, that each further piece streams again in full.",
    )
    workspace_bytes: Count = Field(0, description="Scratch memory held while it runs.")
    fixed_workspace_bytes: Count = Field(
        0, description="Further scratch memory, which no split makes smaller."
    )
    exchanged_bytes: Count = Field(
        0,
        description="What ranks that split the op but share its first input gather from each "
        "other, in one collective per piece. It is given for all of that input.",
    )


class Op(Record):
    """One operation: its operands, its cost, its traits, and how it may be sharded."""

    name: Name = Field(description="A name that no other op has.")
    kind: Name = Field(description="What the op computes, such as matmul.")
    inputs: tuple[Name, ...] = Field((), description="The tensors that it reads, by name.")
    outputs: tuple[Name, ...] = Field((), description="The tensors that it writes, by name.")
    phase: PhaseName = Field("forward", description="The phase in which it runs.")
    scope: str = Field("", max_length=1024, description="The module path, such as layers.3.mlp.")
    attributes: dict[str, JsonValue] = Field(
        default_factory=dict,  # Pydantic would copy a plain default deeply, for each op.
        json_schema_extra={"default": {}},
        description="Any JSON for the runtime. The planner reads attention's is_causal, and an "
        "optimizer's needs_state, which keeps its state off the host.",
    )

    flops: float = Field(
        0.0, ge=0, le=1e30, description="The FLOPs of the whole op, before sharding."
    )
    moved_bytes: Count | None = Field(
        None, description="Its memory traffic; by default the operands' sizes."
    )
    workspace_bytes: Count = Field(0, description="Scratch memory held while it runs.")
    time_s: float | None = Field(
        None,
        ge=0,
        le=1e9,
        description="A time measured on one device, which replaces the estimate.",
    )
    variants: tuple[Variant, ...] = Field(
        (),
        max_length=32,
        description="If given, it runs as one of these, at that one's time and workspace.",
    )

    view: bool = Field(False, description="The outputs share the memory of the one input.")
    random: bool = Field(False, description="A recompute must restore the generator's state.")
    impure: bool = Field(False, description="It must run exactly once.")
    overwrites: tuple[Count, ...] = Field(
        (),
        description="The inputs, by index, that output 0 may be written over once they are dead.",
    )
    updates: tuple[Count, ...] = Field(
        (), description="The parameters, buffers or states, by index, that it changes in place."
    )

    rule: Annotated[str, Field(max_length=65536), AfterValidator(rules.normalise)] | None = Field(
        None, description="How it may be sharded, like einsum: `m k, k n -> m n`."
    )
    linear: tuple[tuple[Count, ...], ...] = Field(
        (), description="Sets of inputs that may be partial together, making all outputs partial."
    )
    addends: tuple[Count, ...] = Field(
        (), description="Inputs added after the sum, such as a bias: partial when the sum is."
    )
    strategies: tuple[TableRow, ...] = Field(
        (), description="The legal ways to run along one mesh axis, in place of a rule."
    )


# These read a record's `vars`, which is several times quicker than pydantic's attributes.
_FORM_OF = itemgetter("shape", "dtype", "role")
_TIES_OF = itemgetter("role", "gradient_of", "state_of", "batch_dim")
_TRAITS_OF = itemgetter(
    *Op.model_fields.keys() - {"name", "inputs", "outputs", "scope", "attributes"}
)


class Phase(Record):
    """A phase of the step, and how often it runs."""

    name: PhaseName = Field(description="Which phase it is.")
    repeat: int = Field(1, ge=1, le=2**20, description="Its passes per optimizer step.")


class Graph(Document):
    """One training or inference step at global shapes, with no weights.

    `meshplan.capture` makes one from a model; `load` and `save` read and write its file.
    """

    format: Literal["meshplan.graph/1"] = format_field("meshplan.graph/1")
    title: str = Field("", description="A name for people; not hashed.")
    mode: Literal["train", "infer"] = Field(
        "train", description="With infer, every op is in forward."
    )
    target: Literal["cuda", "cpu"] = Field("cuda", description="Whose kernels the graph assumes.")
    phases: tuple[Phase, ...] = Field(
        tuple(Phase(name=name) for name in PHASES),
        description="The phases, in the order forward, backward, optimizer.",
    )
    tensors: tuple[Tensor, ...] = Field(description="Every tensor of the step.")
    ops: tuple[Op, ...] = Field(
        min_length=1,
        description="The ops, which run by phase and then as listed, writers before readers.",
    )
    metadata: dict[str, JsonValue] = Field({}, description="Any JSON for the user; not hashed.")
    capture: Capture | None = Field(
        None, description="How it was captured from a model; not hashed."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "ordered_ops" not in self.__dict__:  # Pydantic asks again when a request holds it.
            _check_graph(self)
        return self

    @cached_property
    def hash(self) -> str:
        """The SHA-256 of the content, without the title, metadata, capture and defaults."""
        exclude = {"title", "metadata", "capture"}
        return content_hash(self.model_dump(mode="json", exclude_defaults=True, exclude=exclude))

    @cached_property
    def tensor_by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors}

    @cached_property
    def op_by_name(self) -> dict[str, Op]:
        return {op.name: op for op in self.ops}

    @cached_property
    def writer_of(self) -> dict[str, Op]:
        """For each result, the op that writes it."""
        return {name: op for op in self.ops for name in op.outputs}

    @cached_property
    def ordered_ops(self) -> tuple[Op, ...]:
        """The ops by phase and then as listed, except that a writer comes before its readers."""
        return _run_order(self)

    @cached_property
    def first_tensor_alike(self) -> dict[str, str]:
        """For each tensor, the name of the first with its shape, dtype and role."""
        first: dict[Hashable, str] = {}
        return {
            name: first.setdefault(_FORM_OF(tensor.__dict__), name)
            for name, tensor in self.tensor_by_name.items()
        }

    @cached_property
    def first_alike(self) -> dict[str, Op]:
        """For each op, the first that differs in names, scope and attributes alone.

        Repeated blocks add no new ones, so what is worked out for these costs one block.
        """
        like, first, alike = self.first_tensor_alike.__getitem__, dict[Hashable, Op](), {}
        for name, op in self.op_by_name.items():
            own = op.__dict__
            key = (_TRAITS_OF(own), *map(like, own["inputs"]), None, *map(like, own["outputs"]))
            alike[name] = first.setdefault(key, op)
        return alike

    def per_op(self, fact: Callable[["Graph", Op], T]) -> Mapping[str, T]:
        """A fact that like ops share, for each op by name. It is asked once for all of them."""
        if fact not in self._derived:
            firsts, places = self._distinct_ops
            facts = [fact(self, op) for op in firsts]
            self._derived[fact] = dict(
                zip(self.first_alike, map(facts.__getitem__, places), strict=True)
            )
        known: Mapping[str, T] = self._derived[fact]
        return known

    @cached_property
    def _distinct_ops(self) -> tuple[list[Op], list[int]]:
        """The first op of each kind, and for each op the place of its own among them."""
        firsts = {id(op): op for op in self.first_alike.values()}
        places = {key: place for place, key in enumerate(firsts)}
        return list(firsts.values()), [places[id(op)] for op in self.first_alike.values()]

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        """What `per_op` and `once_per_graph` have worked out, by the function that did."""
        return {}

    @cached_property
    def base_of_view(self) -> dict[str, str]:
        """For each output of a view, the tensor whose memory it shares."""
        bases: dict[str, str] = {}
        for op in [op for op in self.ordered_ops if op.view]:
            [viewed] = op.inputs
            for name in op.outputs:
                bases[name] = bases.get(viewed, viewed)
        return bases

    @property
    def passes(self) -> int:
        """Forward and backward passes per optimizer step."""
        return next((phase.repeat for phase in self.phases if phase.name == "forward"), 1)

    def shapes(self, names: tuple[str, ...]) -> tuple[rules.Shape, ...]:
        tensors = self.tensor_by_name
        return tuple([tensors[name].shape for name in names])

    def rule_of(self, op: Op) -> rules.Rule | None:
        if op.rule is None:
            return None
        return rules.bind(op.rule, self.shapes(op.inputs), self.shapes(op.outputs))

    def __repr__(self) -> str:
        return f"<Graph {self.title!r}: {len(self.ops)} ops, {len(self.tensors)} tensors>"

    __str__ = __repr__


def once_per_graph(derive: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keeps a function's result with its graph. All callers share it, so none may change it."""

    @wraps(derive)
    def derived(graph: Graph) -> T:
        if derived not in graph._derived:
            graph._derived[derived] = derive(graph)
        known: T = graph._derived[derived]
        return known

    return derived


def _check_graph(graph: Graph) -> None:
    """Raises a `ValueError` with the cause and the cure, unless the graph is well formed.

    What like tensors or like ops share is checked for the first of them.
    """
    _check_unique("tensor", graph.tensors, graph.tensor_by_name)
    _check_unique("op", graph.ops, graph.op_by_name)
    _check_phases(graph)
    for name, first in graph.first_tensor_alike.items():
        tensor = graph.tensor_by_name[name]
        if name == first or _TIES_OF(tensor.__dict__) != ("activation", None, None, None):
            _check_tensor(graph, tensor)
    gradients = Counter(t.gradient_of for t in graph.tensors if t.gradient_of)
    for parameter, count in gradients.items():
        if count > 1:
            raise ValueError(
                f"parameter {parameter!r} has {count} gradients. Add an op that sums them."
            )
    _check_names(graph)
    graph.per_op(_check_op)
    _check_writers(graph)
    _ = graph.ordered_ops


def _run_order(graph: Graph) -> tuple[Op, ...]:
    by_phase: dict[PhaseName, list[Op]] = {phase: [] for phase in PHASES}
    for op in graph.ops:
        by_phase[op.phase].append(op)
    ops = tuple(chain.from_iterable(by_phase.values()))
    unwritten = set(graph.writer_of)
    for op in ops:
        if not unwritten.isdisjoint(op.inputs):
            _check_phases_of_reads(graph)
            return _writers_first(ops)
        unwritten.difference_update(op.outputs)
    return ops


def _writers_first(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    writer = {name: index for index, op in enumerate(ops) for name in op.outputs}
    sources = [{writer[name] for name in op.inputs if name in writer} for op in ops]
    readers: list[list[int]] = [[] for _ in ops]
    for index, op_sources in enumerate(sources):
        for source in op_sources:
            readers[source].append(index)
    ready = [index for index in range(len(ops)) if not sources[index]]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(ops[index])
        for reader in readers[index]:
            sources[reader].remove(index)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(ops):
        names = " <- ".join(repr(ops[index].name) for index in _cycle(sources)[:12])
        raise ValueError(f"ops form a cycle: {names}. Remove one of these dependencies.")
    return tuple(order)


def _cycle(sources: list[set[int]]) -> list[int]:
    index = next(index for index, waiting in enumerate(sources) if waiting)
    seen: dict[int, int] = {}
    while index not in seen:
        seen[index] = len(seen)
        index = min(sources[index])
    return [*list(seen)[seen[index] :], index]


def _check_unique(word: str, parts: Sequence[Tensor | Op], by_name: Sized) -> None:
    if len(by_name) < len(parts):
        counts = Counter(part.name for part in parts)
        name = next(name for name, count in counts.items() if count > 1)
        raise ValueError(f"{counts[name]} {word}s are named {name!r}. Give each its own name.")


def _check_phases(graph: Graph) -> None:
    repeats = {phase.name: phase.repeat for phase in graph.phases}
    if [phase.name for phase in graph.phases] != [name for name in PHASES if name in repeats]:
        raise ValueError("list each phase at most once, in the order forward, backward, optimizer.")
    if repeats.get("optimizer", 1) != 1 or repeats.get("backward", graph.passes) != graph.passes:
        raise ValueError("forward and backward must repeat equally often, and the optimizer once.")
    for op in graph.ops if len(repeats) < len(PHASES) or graph.mode == "infer" else ():
        if op.phase not in repeats:
            raise ValueError(f"op {op.name!r} is in phase {op.phase!r}. Add that to 'phases'.")
        if graph.mode == "infer" and op.phase != "forward":
            raise ValueError(f"op {op.name!r} is in phase {op.phase!r}. Set 'mode' to 'train'.")


def _check_tensor(graph: Graph, tensor: Tensor) -> None:
    subject = f"tensor {tensor.name!r}"
    if tensor.size_bytes > MAX_BYTES:
        raise ValueError(f"{subject} is over the limit of 2^56 bytes. Check its shape.")
    if tensor.batch_dim is not None and tensor.batch_dim >= len(tensor.shape):
        raise ValueError(f"{subject} has no dim {tensor.batch_dim}. Correct its 'batch_dim'.")
    for role, owner in (("gradient", tensor.gradient_of), ("state", tensor.state_of)):
        if (tensor.role == role) != (owner is not None):
            raise ValueError(f"{subject} needs both role {role!r} and '{role}_of', or neither.")
        if owner is None:
            continue
        parameter = graph.tensor_by_name.get(owner)
        if parameter is None or parameter.role != "parameter":
            known = (t.name for t in graph.tensors if t.role == "parameter")
            raise ValueError(
                f"{subject} belongs to {owner!r}, which is no parameter.{suggestion(owner, known)}"
            )
        if role == "gradient" and tensor.shape != parameter.shape:
            raise ValueError(f"{subject} needs the shape of {owner!r}, {list(parameter.shape)}.")


def _check_names(graph: Graph) -> None:
    try:
        _ = graph.first_alike  # It looks up each operand in turn.
    except KeyError as error:
        [name] = error.args
        op = next(op for op in graph.ops if name in op.inputs + op.outputs)
        cure = suggestion(name, graph.tensor_by_name) or " Add it to 'tensors'."
        raise ValueError(f"op {op.name!r} uses the unknown tensor {name!r}.{cure}") from None


def _check_op(graph: Graph, op: Op) -> None:
    try:
        _check_indices(op)
        _check_traits(graph, op)
        _check_sharding(graph, op)
        _check_results(graph, op)
    except ValueError as error:
        raise ValueError(f"op {op.name!r} {error}") from None


def _check_indices(op: Op) -> None:
    for index in (*op.overwrites, *op.updates, *op.addends, *(i for s in op.linear for i in s)):
        if index >= len(op.inputs):
            raise ValueError(f"refers to input {index} of {len(op.inputs)}. Count inputs from 0.")
    operands = len(op.inputs) + len(op.outputs)
    for index in (index for variant in op.variants for index in variant.rereads):
        if index >= operands:
            raise ValueError(f"rereads operand {index} of {operands}. Count operands from 0.")
    if len({variant.pieces for variant in op.variants}) < len(op.variants):
        raise ValueError("has two variants with as many pieces. Remove one of them.")


def _check_traits(graph: Graph, op: Op) -> None:
    tensors = graph.tensor_by_name
    has_traits = op.random or op.impure or op.updates or op.overwrites or op.variants
    if op.view and (len(op.inputs) != 1 or has_traits):
        raise ValueError("is a view, so give it exactly one input and no other trait.")
    for index in op.updates:
        if tensors[op.inputs[index]].role not in ("parameter", "buffer", "state"):
            raise ValueError(
                f"updates {op.inputs[index]!r}, which is no parameter, buffer or state. "
                "Give the op an output, and use 'overwrites'."
            )
    for index in op.overwrites:
        donor = tensors[op.inputs[index]]
        result = tensors[op.outputs[0]] if op.outputs else None
        if result is None or (donor.shape, donor.dtype) != (result.shape, result.dtype):
            raise ValueError(
                f"may overwrite {donor.name!r}, whose shape or dtype is not that of its first "
                "output. Take it out of 'overwrites'."
            )


def _check_sharding(graph: Graph, op: Op) -> None:
    if op.strategies and (op.rule is not None or op.linear or op.addends):
        raise ValueError("has both 'strategies' and a rule. Keep one of them.")
    if not all(op.linear):
        raise ValueError("has an empty set in 'linear'. Remove it.")
    try:
        graph.rule_of(op)
    except ValueError as error:
        raise ValueError(
            f"does not match its rule {op.rule!r}: {error}. Correct the rule or the shapes."
        ) from None
    for row in op.strategies:
        if (len(row.inputs), len(row.outputs)) != (len(op.inputs), len(op.outputs)):
            raise ValueError("needs one placement per input and per output in each strategy.")
        shapes = graph.shapes(op.inputs + op.outputs)
        for text, shape in zip(row.inputs + row.outputs, shapes, strict=True):
            try:
                parse_placement(text, shape)
            except ValueError as error:
                raise ValueError(f"has a bad strategy: {error}.") from None


def _check_results(graph: Graph, op: Op) -> None:
    for name in op.outputs:
        role = graph.tensor_by_name[name].role
        if role in GIVEN_ROLES:
            raise ValueError(
                f"writes the {role} {name!r}. Give the result a new name, "
                "or list the tensor among its inputs and in 'updates'."
            )
        if role == "gradient" and op.phase != "backward":
            raise ValueError(f"writes the gradient {name!r}. Set its phase to 'backward'.")


def _check_writers(graph: Graph) -> None:
    written = graph.writer_of
    if len(written) < sum([len(op.outputs) for op in graph.ops]):
        first: dict[str, Op] = {}
        for op in graph.ops:
            for name in op.outputs:
                if name in first:
                    raise ValueError(
                        f"ops {first[name].name!r} and {op.name!r} both write {name!r}. "
                        "Give each result its own name."
                    )
                first[name] = op
    for name, tensor in graph.tensor_by_name.items():
        if name not in written and tensor.role not in GIVEN_ROLES:
            raise ValueError(
                f"no op writes the {tensor.role} {name!r}. Add that op, "
                "or give the tensor the role 'input', 'parameter', 'buffer' or 'state'."
            )


def _check_phases_of_reads(graph: Graph) -> None:
    for op in graph.ops:
        for source in map(graph.writer_of.get, op.inputs):
            if (
                source
                and source.phase != op.phase
                and PHASES.index(source.phase) > PHASES.index(op.phase)
            ):
                raise ValueError(
                    f"op {op.name!r} in phase {op.phase!r} reads a result of {source.name!r}, "
                    f"which runs later, in {source.phase!r}. Correct one of the two phases."
                )
