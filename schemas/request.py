"""The request: a graph, devices, a budget, options and pins."""

import json
import math
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from meshplan.schemas.degrees import Degrees, Roles
from meshplan.schemas.devices import Devices
from meshplan.schemas.document import Document, Record, format_field
from meshplan.schemas.graph import Count
from meshplan.schemas.runtime import OWN_RUNTIME, Runtime

MOST_PINS = 1000
SELECTORS = ("op", "tensor", "kind", "scope")

Glob = Annotated[str, Field(min_length=1, max_length=1024)]


class Pin(Record):
    """A choice that the user makes for the solver.

    It applies to what matches all of its patterns, which are globs: `*`, `?` and `[0-3]`.
    """

    op: Glob | None = Field(None, description="A pattern for the names of ops.")
    tensor: Glob | None = Field(None, description="A pattern for the names of tensors.")
    kind: Glob | None = Field(None, description="A pattern for the kinds of ops.")
    scope: Glob | None = Field(
        None, description="A pattern for module paths, with all inside them."
    )

    recompute: Literal["always", "never"] | None = Field(
        None, description="Whether backward recomputes the results, or they are kept."
    )
    split_point: Literal[True] | None = Field(
        None,
        description="Recomputes may start here. Once any pin says so, they start nowhere else.",
    )
    layout: tuple[str, ...] | None = Field(
        None, max_length=8, description="The layout, as one placement per mesh axis."
    )
    preserve: Literal[True] | None = Field(
        None, description="The tensor stays whole until the step ends, and out of buckets."
    )
    repeat_collective: Literal[False] | None = Field(
        None, description="False keeps a gathered copy for backward, so that none is made twice."
    )
    bucket: Glob | Literal[False] | None = Field(
        None, description="Only collectives with one name share a bucket; false shares with none."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_dump(exclude_none=True).keys()
        if not given & set(SELECTORS):
            raise ValueError(f"a pin needs one of {', '.join(SELECTORS)} to say what it is for.")
        if not given - set(SELECTORS):
            effects = [name for name in type(self).model_fields if name not in SELECTORS]
            raise ValueError(f"a pin needs one of {', '.join(effects)} to say what it does.")
        return self

    def __str__(self) -> str:
        return json.dumps(self.model_dump(exclude_none=True), ensure_ascii=False)


class Pins(Document):
    """A file of pins."""

    may_be_yaml: ClassVar[bool] = True

    format: Literal["meshplan.pins/1"] = format_field("meshplan.pins/1")
    pins: tuple[Pin, ...] = Field(
        max_length=MOST_PINS, description="The pins; a file may also be this bare list."
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_list(cls, content: object) -> object:
        return {"pins": content} if isinstance(content, list | tuple) else content


DEFAULT_TIME_LIMIT_S = 60.0
MOST_PASSES = 2**20
MOST_IN_FLIGHT = 2**10
SHARDING_RECIPES = ("ddp", "zero1", "zero2", "fsdp", "hsdp", "fsdp+tp")
CHECKPOINT_RECIPES = ("none", "selective", "half", "block")

NetworkKind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]
NETWORK_KINDS: tuple[NetworkKind, ...] = get_args(NetworkKind)

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ANY_GRAPH = "0" * 64
"""Stands for a graph's hash while a request is checked, before the capture."""


class Options(Record):
    """What a solve may choose, what the runtime can do, and how to search."""

    mesh: tuple[Annotated[int, Field(ge=1, le=2**40)], ...] | None = Field(
        None,
        max_length=64,
        description="The axis sizes, outermost first; by default one axis per level of the "
        "network. Resolved, it has no axis of size 1.",
    )
    degrees: Degrees | None = Field(
        None,
        description="The degrees of parallelism, such as tp=4,cp=2. They give the mesh, and each "
        "axis a role that narrows its layouts.",
    )
    recipe: str | None = Field(None, description="Plan exactly this recipe, such as fsdp/block.")
    objective: Literal["time", "memory"] = Field("time", description="What to minimise.")
    accumulate: int = Field(
        1, ge=1, le=MOST_PASSES, description="The backward calls per optimizer step."
    )
    in_flight: int = Field(
        1, ge=1, le=MOST_IN_FLIGHT, description="Forward passes that run before one backward call."
    )
    pipelined: bool = Field(
        False,
        description="It is a stage of a pipeline: each pass in flight has a backward call of its "
        "own, and accumulate counts them all.",
    )
    like_stages: int = Field(
        1,
        ge=1,
        le=MOST_IN_FLIGHT,
        description="If pipelined, the budget is for the state of so many like stages on each "
        "device, and in_flight counts the passes of them all.",
    )
    inputs: Literal["whole", "local"] = Field(
        "whole", description="Whether a rank is given the whole batch or only its own rows."
    )
    runtime: str = Field(
        OWN_RUNTIME,
        max_length=64,
        description="What will run the plan, such as llm-foundry. It narrows the choices, and its "
        "kernels are priced.",
    )
    tf32: bool = Field(
        False, description="Matmuls in float32 may use TF32, as convolutions always do."
    )
    overlap: bool = Field(True, description="The runtime can run collectives in the background.")
    reuse: bool = Field(True, description="The runtime can write a result over a dead input.")
    fused: bool = Field(False, description="The runtime compiles chains of light ops into one.")
    hold_gradients: bool = Field(
        True, description="The runtime can sum a gradient over the passes, and then reduce it once."
    )
    shard_state: bool = Field(
        True,
        description="The runtime can step its own shard of a replicated parameter, and then gather "
        "it: ZeRO-1.",
    )
    offload: bool = Field(True, description="The runtime can keep tensors in the host's memory.")
    deep: bool = Field(
        True,
        description="Where nothing else fits, ops may run many times or in another order, and the "
        "optimizer's state may be offloaded.",
    )
    pins: tuple[Pin, ...] = Field(
        (), max_length=MOST_PINS, description="Choices that the solver must keep to."
    )
    collectives: tuple[NetworkKind, ...] = Field(
        NETWORK_KINDS, description="The collectives that the runtime has."
    )
    bucketed: tuple[NetworkKind, ...] = Field(
        NETWORK_KINDS, description="The collectives that may be merged into buckets."
    )
    alignment: int = Field(
        64, ge=1, le=2**30, description="The bytes of which every offset is a multiple."
    )
    arena: bool = Field(False, description="The budget binds the arena, not just the live bytes.")
    seed: int = Field(0, ge=0, lt=2**31, description="The seed of the search's random choices.")
    work_limit: float | None = Field(
        None,
        gt=0,
        description="Ends the search by a count of work, in units of about a core's second. "
        "If the time limit does not come first, one seed always gives one plan.",
    )

    @property
    def state_copies(self) -> int:
        """How often a device holds the graph's parameters, gradients and optimizer state."""
        return self.like_stages if self.pipelined else 1

    @property
    def passes(self) -> int:
        """Forward and backward passes per optimizer step, for each that the graph itself has."""
        return self.accumulate * (1 if self.pipelined else self.in_flight)

    @property
    def may_shard_state(self) -> bool:
        return self.shard_state and "all_gather" in self.collectives

    @property
    def may_hold_gradients(self) -> bool:
        """Whether a reduction may wait for the last pass. Not if passes share a backward call."""
        return self.hold_gradients and (self.pipelined or self.in_flight == 1)


class Request(Document):
    """What one solve is asked, with every default resolved, so that equal requests are equal."""

    format: Literal["meshplan.request/1"] = format_field("meshplan.request/1")
    graph_hash: Hash = Field(description="The hash of the graph to plan.")
    devices: Devices = Field(description="The devices to plan for.")
    memory_budget_bytes: Count = Field(description="The most that one device may hold.")
    time_limit_s: float = Field(
        DEFAULT_TIME_LIMIT_S, gt=0, description="The seconds for which to solve."
    )
    options: Options = Field(Options(), description="What may be chosen, and how to search.")
    runtime: Runtime = Field(Runtime(), description="The figures of the options' runtime.")

    @property
    def mesh(self) -> tuple[int, ...]:
        """Axis sizes, outermost first; empty for one device."""
        sizes = self.options.mesh or [level.size for level in self.devices.levels]
        return tuple(size for size in sizes if size > 1)

    @property
    def recipes(self) -> tuple[str, ...]:
        """The recipes that make up the search space; empty if it is not limited to recipes."""
        return (self.options.recipe,) if self.options.recipe else self.runtime.recipes

    def replicas(self, recipe: str) -> int:
        """The copies of the dense weights that the devices hold under a recipe."""
        roles = [role.dense for role in self.roles] or ["data"] * len(self.mesh)
        sizes = [1 if role == "tensor" else n for n, role in zip(self.mesh, roles, strict=True)]
        if recipe.startswith("hsdp/"):
            return math.prod(sizes[:1] if self.roles else sizes[:-1])
        return math.prod(sizes) if self.runtime.replicates(recipe) else 1

    @property
    def may_offload(self) -> bool:
        return self.options.offload and self.devices.host is not None

    @property
    def roles(self) -> tuple[Roles, ...]:
        """Each axis's roles; empty without degrees, when any axis may serve for anything."""
        return self.options.degrees.roles(self.mesh) if self.options.degrees else ()
