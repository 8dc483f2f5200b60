"""The recipes that people use today, each a narrowing of the same search space."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from meshplan.schemas.graph import Tensor
from meshplan.schemas.layout import PARTIAL, REPLICATED
from meshplan.schemas.summary import Baseline
from meshplan.simulator.cost.frameworks import usable_recipes
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort
from meshplan.solver.heuristics.checkpoints import checkpointed, decide
from meshplan.solver.heuristics.fastest import Fastest, fastest_layouts
from meshplan.solver.model.subspace import Domains
from meshplan.solver.schedule.buckets import bucketed_if_faster
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Node
from meshplan.solver.space.groups import Group
from meshplan.solver.space.labels import Label
from meshplan.solver.space.space import RunCost, Space

# A recipe gives up this share of an op's time to run it in more pieces, as a fused loss does.
VARIANT_SLACK = 0.1

CHECKPOINT_SETTINGS = {
    "none": "no activation checkpointing",
    "selective": "selective checkpointing of each block, saving matmul and attention results",
    "half": "torch.utils.checkpoint around every second block",
    "block": "torch.utils.checkpoint around every block",
}


class ShardingRecipe(NamedTuple):
    """Mesh axes by their use: for the batch, for parameters, and for tensor parallelism."""

    name: str
    data_axes: Sequence[int]
    parameter_axes: Sequence[int]
    tensor_axes: Sequence[int]
    gathers_again: bool
    settings: str
    shards_state: bool = False


class PricedRecipe(NamedTuple):
    """A way of sharding with a way of checkpointing, as a schedule and as a summary states it.

    It `is_proved` if the layouts that it leaves open are known to be the fastest.
    """

    schedule: Schedule
    baseline: Baseline
    is_proved: bool


def priced_recipes(space: Space, clock: Clock, effort: Callable[[], Effort]) -> list[PricedRecipe]:
    """The recipes that apply, each solved with an `effort` for the layouts that it leaves open.

    However late it is, the first is priced, so that there is an answer; and so is the request's.
    """
    policies, asked = checkpointed(space), (space.request.options.recipe or "").partition("/")[0]
    layouts_of = cache(lambda domains, ties: fastest_layouts(space, domains, effort(), ties))
    # Those that differ on this mesh, likeliest to fit first.
    names = ["fsdp", "zero2", "ddp", "fsdp+tp", "hsdp"]
    names = (["ddp"], names[:4], names)[min(len(space.mesh), 2)]
    if space.roles:
        names = [name for name in names if name != "fsdp+tp"]
    if space.flow.may_shard_state:
        names.insert(2, "zero1")
    if space.request.runtime.is_framework:  # What it cannot run is no baseline for it.
        usable = usable_recipes(space.graph, space.request)
        own = list(dict.fromkeys(recipe.partition("/")[0] for recipe in usable))
        names = [name for name in names if name in own] or own[:1]
        offered = {
            r.partition("/")[2] for r in (space.request.runtime.recipes if asked else usable)
        }
        policies = {policy: nodes for policy, nodes in policies.items() if policy in offered}
    recipes, priced = _sharding_recipes(space), list[PricedRecipe]()
    for name in dict.fromkeys(filter(None, [*names, asked])):
        if priced and clock.is_up and name != asked:
            continue
        if (own_priced := _remembered(space, name, policies)) is None:
            domains = _domains(space, recipes[name])
            # Under tensor parallelism, equally fast layouts can differ much in what they keep.
            breaks_ties = bool(recipes[name].tensor_axes)
            if domains is None or not (fastest := layouts_of(domains, breaks_ties)):
                continue
            own_priced = [
                _priced(space, recipes[name], fastest, *each) for each in policies.items()
            ]
            if fastest.is_proved and _may_remember(space):
                space.memo[PricedRecipe, name, *policies] = own_priced
        priced += own_priced
    return priced


def _may_remember(space: Space) -> bool:
    """An arena is packed for its budget, and counted work must not depend on earlier solves."""
    options = space.request.options
    return not options.arena and options.work_limit is None


def _remembered(space: Space, name: str, policies: Iterable[str]) -> list[PricedRecipe] | None:
    """A way of sharding under each policy, if a solve for another budget has priced them."""
    known: list[PricedRecipe] | None = space.memo.get((PricedRecipe, name, *policies))
    if known is None or not _may_remember(space):
        return None
    budget_bytes = space.request.memory_budget_bytes
    return [
        PricedRecipe(
            schedule.within(space),
            baseline.model_copy(update={"fits": baseline.peak_bytes <= budget_bytes}),
            is_proved,
        )
        for schedule, baseline, is_proved in known
    ]


def _priced(
    space: Space, recipe: ShardingRecipe, fastest: Fastest, policy: str, nodes: set[Node]
) -> PricedRecipe:
    tied = [
        _scheduled(space, recipe, each, nodes) for each in (fastest.layouts, fastest.leaner) if each
    ]
    limit_s = min(each.time_s for each in tied) * (1 + OPTIMAL_GAP)
    schedule = min((s for s in tied if s.time_s <= limit_s), key=lambda s: s.needed_bytes)
    settings = [recipe.settings, CHECKPOINT_SETTINGS[policy]]
    if any(group.labels[0].variant for group in space.groups):
        settings.append("the loss in chunks, as in Liger")
    baseline = Baseline(
        name=f"{recipe.name}/{policy}",
        step_time_s=schedule.time_s,
        peak_bytes=schedule.needed_bytes,
        fits=schedule.needed_bytes <= space.request.memory_budget_bytes,
        settings="; ".join(settings),
    )
    return PricedRecipe(schedule, baseline, fastest.is_proved)


def _scheduled(
    space: Space, recipe: ShardingRecipe, layouts: Layouts, nodes: set[Node]
) -> Schedule:
    decisions = decide(space, layouts, nodes, recipe.gathers_again)
    if not recipe.parameter_axes or not space.mesh:
        # Without a gather to keep, a checkpoint repeats the casts of its weights too.
        decisions = decisions._replace(recomputed=frozenset(nodes))
    schedule = Schedule(space, decisions, layouts)
    return bucketed_if_faster(schedule, schedule.needed_bytes)


def _sharding_recipes(space: Space) -> dict[str, ShardingRecipe]:
    every = range(len(space.mesh))
    outer, inner = every[:-1], every[-1:]
    count = space.request.devices.count
    near = space.mesh[-1] if space.mesh else 1
    shard = f"fully_shard on each block over {count} ranks, reshard_after_forward="
    hybrid = f"fully_shard on each block with a ({count // near}, {near}) replicate-shard mesh"
    titan = f"torchtitan, tensor_parallel_degree={near}, data_parallel_shard_degree={count // near}"
    ddp = _ddp_settings(count)
    if space.flow.may_hold:
        ddp += ", with no_sync() around all passes but the last"
        hybrid += ", and set_requires_all_reduce(False) on all passes but the last"
    zero1 = f"ZeroRedundancyOptimizer or Megatron's distributed optimizer on {count} ranks"
    if degrees := space.request.options.degrees:
        ways = f"with the degrees {degrees}, the data-parallel ranks "
        ddp, zero1 = ways + "hold the whole model", ways + "shard the optimizer's state"
        shard = ways + "shard the model, reshard_after_forward="
        titan, hybrid = f"{shard}True", ways + "shard the model on all their axes but the first"
        inner = every[1:]
    zero2 = ShardingRecipe("zero2", every, every, (), False, f"{shard}False")
    if space.request.runtime.zero2_replicates:
        zero1, stage_2 = (f"ZeRO stage {stage} on {count} ranks" for stage in (1, 2))
        zero2 = ShardingRecipe("zero2", every, (), (), False, stage_2, shards_state=True)
    recipes = (
        ShardingRecipe("ddp", every, (), (), False, ddp),
        ShardingRecipe("zero1", every, (), (), False, zero1, shards_state=True),
        zero2,
        ShardingRecipe("fsdp", every, every, (), True, f"{shard}True"),
        ShardingRecipe("hsdp", every, inner, (), True, hybrid),
        ShardingRecipe("fsdp+tp", outer, every, inner, True, titan),
    )
    return {recipe.name: recipe for recipe in recipes}


def _domains(space: Space, recipe: ShardingRecipe) -> Domains | None:
    """The labels that the recipe leaves open; None if the batch is too small for it."""
    batch_atoms = space.offers.batch_atoms
    domains = tuple(_domain(space, recipe, group) for group in space.groups)
    splits_batch = space.roles or any(
        all(group.labels[domain[0]].atoms[axis] in batch_atoms for axis in recipe.data_axes)
        for group, domain in zip(space.groups, domains, strict=True)
    )
    return domains if splits_batch else None


def _domain(space: Space, recipe: ShardingRecipe, group: Group) -> tuple[int, ...]:
    offers, leader = space.offers, group.leader
    domain = tuple(range(len(group.labels)))

    def keep_most(score: Callable[[Label], int]) -> tuple[int, ...]:
        best = max(score(group.labels[label]) for label in domain)
        return tuple(label for label in domain if score(group.labels[label]) == best)

    if isinstance(leader, Tensor):
        axes = offers.state_axes(leader)
        others = [axis for axis in axes if axis not in recipe.parameter_axes]
        domain = keep_most(lambda label: all(label.strategy[0][a] == REPLICATED for a in others))
        domain = keep_most(
            lambda label: (label.strategy[1] != label.strategy[0]) == recipe.shards_state
        )
        domain = keep_most(lambda label: sum(label.strategy[0][a] != REPLICATED for a in axes))
        may_hold = recipe.name not in space.request.runtime.reduces_each_pass
        held = others if space.flow.may_hold and may_hold else []
        domain = keep_most(lambda label: [a for a in _held_axes(label) if a in axes] == held)
        if offers.tensor_axes(leader) or (recipe.tensor_axes and not space.roles):
            return domain
        return keep_most(lambda label: -local_bytes(leader, label.strategy[0], space.mesh))
    # Roles have already said which axes split the batch, and which the weights.
    if not space.roles:
        domain = keep_most(
            lambda label: sum(label.atoms[a] in offers.batch_atoms for a in recipe.data_axes)
        )
    if isinstance(leader, Node) and leader.is_dense and not space.roles:
        if leader.op and "convolution" in leader.op.kind:
            # Batch norm takes the whole batch, so beyond it the rows are other atoms.
            not_rows = {None, *offers.parameter_atoms}
            domain = keep_most(
                lambda label: sum(label.atoms[a] not in not_rows for a in recipe.data_axes)
            )
        domain = keep_most(
            lambda label: sum(label.atoms[a] in offers.parameter_atoms for a in recipe.tensor_axes)
        )
    if isinstance(leader, Node) and group.labels[0].variant:
        return _usual_variants(group, space.costs[leader].runs, domain)
    return domain


def _usual_variants(
    group: Group, runs: Sequence[RunCost], domain: Sequence[int]
) -> tuple[int, ...]:
    """For each strategy, the leanest variant that is about as fast as the fastest."""
    chosen = []
    for _, labels in groupby(domain, lambda label: group.labels[label].strategy):
        own = list(labels)
        limit_s = min(runs[label].time_s for label in own) * (1 + VARIANT_SLACK)
        quick = (label for label in own if runs[label].time_s <= limit_s)
        chosen.append(min(quick, key=lambda label: runs[label].workspace_bytes))
    return tuple(chosen)


def _held_axes(label: Label) -> list[int]:
    """The axes on which a parameter's gradient is reduced only after the last pass."""
    return [axis for axis, placement in enumerate(label.strategy[-1]) if placement == PARTIAL]


def _ddp_settings(count: int) -> str:
    return f"DistributedDataParallel on {count} ranks" if count > 1 else "one device"
