"""Improves the best layouts a part at a time, in models small enough to solve well.

Under a tight budget a relaxation mixes layouts that do not fit with ones that are slow, so none of
its roundings may be of use. A neighbourhood always holds the best schedule.
"""

import random
from collections.abc import Iterable, Sequence

import numpy as np

from meshplan.schemas.graph import Tensor
from meshplan.solver.engines.arrays import Floats
from meshplan.solver.model.subspace import Domains
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import Searched
from meshplan.solver.search.model_steps import present_gap, sketch
from meshplan.solver.space.space import Space


def free_parameters(context: StageContext) -> Findings:
    """Keeps the ops' labels, and lets each parameter rest in any layout."""
    pairs = zip(context.space.groups, context.goal.best.layouts.labels, strict=True)
    domains = [
        list(range(len(group.labels))) if isinstance(group.leader, Tensor) else [own]
        for group, own in pairs
    ]
    yield from _search(context, domains)


def cross_with(context: StageContext, labelings: Iterable[Sequence[int]]) -> Findings:
    """Lets each group keep its label or take another labeling's, for as long as that pays."""
    for labels in labelings:
        best = context.goal.best
        pairs = zip(best.layouts.labels, labels, strict=True)
        yield from _search(context, [sorted({*pair}) for pair in pairs])
        if context.goal.best is best:
            return


def free_regions(context: StageContext, by_label: Sequence[Floats]) -> Findings:
    """Frees a few linked groups at a time, among the labels with the lowest bounds."""
    tuning, clock = context.parameters, context.clock.share(context.parameters.regions_share)
    draws, links = random.Random(context.space.request.options.seed), _links(context.space)
    failures = 0
    while links and failures < tuning.region_patience and _is_worthwhile(context):
        if clock.is_up:
            return
        goal = context.goal
        domains = [[own] for own in goal.best.layouts.labels]
        for group in _region(links, tuning.region_groups, draws):
            cheapest = np.argsort(by_label[group], kind="stable")[: tuning.region_labels]
            hopeful = cheapest[by_label[group][cheapest] < goal.target]
            domains[group] = sorted({*domains[group], *hopeful.tolist()})
        yield from _search(context, domains)
        failures = 0 if context.goal.value < goal.value else failures + 1


def _is_worthwhile(context: StageContext) -> bool:
    """For memory any gap is, since the last few bytes may decide whether a plan fits."""
    is_close = present_gap(context) < context.parameters.neighbourhood_gap
    return context.is_open and not (is_close and context.goal.name == "time")


def _search(context: StageContext, domains: Domains) -> Findings:
    if _is_worthwhile(context) and domains not in context.incumbent.searched:
        yield Searched(domains)
        subspace = context.subspaces.within(domains)
        yield from sketch(context, subspace, context.parameters.rounding_share)


def _links(space: Space) -> dict[int, list[int]]:
    """For each group that has a choice, those like it with which it shares an edge."""
    links: dict[int, list[int]] = {g.index: [] for g in space.groups if len(g.labels) > 1}
    for one, other in dict.fromkeys((a.group.index, b.group.index) for a, b in space.edges):
        if one in links and other in links:
            links[one].append(other)
            links[other].append(one)
    return links


def _region(links: dict[int, list[int]], size: int, draws: random.Random) -> list[int]:
    region = [draws.choice(list(links))]
    while len(region) < size and (
        border := [other for group in region for other in links[group] if other not in region]
    ):
        region.append(draws.choice(border))
    return region
