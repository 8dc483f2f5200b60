"""The first schedules: the recipes, an earlier plan, and split points placed greedily."""

from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.plan import Choices
from meshplan.schemas.summary import Baseline
from meshplan.solver.engines.cpsat import minimise
from meshplan.solver.engines.relaxation import Relaxation
from meshplan.solver.heuristics import recipes
from meshplan.solver.heuristics.checkpoints import Segments, checkpointed, decide
from meshplan.solver.heuristics.repair import repair
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.scope import Scope
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.incumbent import OPTIMAL_GAP, Incumbents, merge_if_it_pays
from meshplan.solver.space.space import Decisions

RECIPE_SECONDS = 5.0
RECIPES_BLENDED = 3
SEGMENT_LEVELS = 14
SEGMENT_PATIENCE = 3


class Recipes:
    """Solves each recipe for the layouts that it leaves open, and prices it."""

    def __init__(self, state: Incumbents) -> None:
        self._state, self._space = state, state.space
        self._layouts: dict[recipes.Domains, Layouts | None] = {}
        self._policies = checkpointed(state.space)
        self.schedules: dict[str, Schedule] = {}
        self.baselines: list[Baseline] = []

    def price_all(self) -> None:
        """The first recipe is priced however late it is, so that there is always an answer."""
        for recipe in recipes.distinct_recipes(self._space):
            if self.schedules and self._state.seconds_left <= 0:
                return
            self._price(recipe)

    def blend(self) -> None:
        """Checkpoints only the earliest ops of a recipe, as few as fit. Fastest layouts first."""
        state, space = self._state, self._space
        plain = [s for name, s in self.schedules.items() if name.endswith("/none")]
        nodes = sorted(self._policies["block"], key=lambda node: node.index)
        for schedule in sorted(plain, key=lambda schedule: schedule.time_s)[:RECIPES_BLENDED]:
            layouts, again = schedule.layouts, bool(schedule.decisions.repeated)
            low, high, near_miss = 0, len(nodes) + 1, schedule
            while high - low > 1 + len(nodes) // 32 and state.seconds_left > 0:
                if state.fastest and near_miss.least_time_s >= state.fastest.time_s:
                    break
                middle = (low + high) // 2
                tried = state.offer(
                    Schedule(space, decide(space, layouts, nodes[:middle], again), layouts)
                )
                if tried.needed_bytes <= state.budget_bytes:
                    high = middle
                else:
                    low, near_miss = middle, tried
            repair(state, schedule)

    def leanest_layouts(self, count: int) -> list[Layouts]:
        by_peak = sorted(self.schedules.values(), key=lambda schedule: schedule.needed_bytes)
        return list({s.layouts.labels: s.layouts for s in by_peak}.values())[:count]

    def named(self, name: str) -> Schedule:
        sharding, _, policy = name.partition("/")
        if f"{sharding}/{policy or 'none'}" not in self.schedules:
            self._price(recipes.sharding_recipes(self._space)[sharding])
        schedule = self.schedules.get(f"{sharding}/{policy or 'none'}")
        if schedule is None:
            raise InputError(
                f"Recipe {name!r} cannot give each of its data-parallel ranks a row of this "
                "graph's batch, with the pins and collectives asked for. Capture a larger batch, "
                "or plan without a recipe."
            )
        return schedule

    def _price(self, recipe: recipes.ShardingRecipe) -> None:
        space = self._space
        domains = recipes.domains_of(space, recipe)
        if domains is None:
            return
        if domains not in self._layouts:
            self._layouts[domains] = fastest_layouts(self._state, domains)
        if (layouts := self._layouts[domains]) is None:
            return
        for policy, schedule in recipes.schedules_of(space, recipe, layouts, self._policies):
            name = f"{recipe.name}/{policy}"
            self.schedules[name] = schedule
            merge_if_it_pays(schedule, schedule.needed_bytes)
            self.baselines.append(
                Baseline(
                    name=name,
                    step_time_s=schedule.time_s,
                    peak_bytes=schedule.needed_bytes,
                    fits=schedule.needed_bytes <= space.request.memory_budget_bytes,
                    settings=f"{recipe.settings}; {recipes.CHECKPOINT_SETTINGS[policy]}",
                )
            )


def fastest_layouts(state: Incumbents, domains: recipes.Domains) -> Layouts | None:
    """The labels of least time within the domains, whatever their memory."""
    space = state.space
    first = Layouts(space, tuple(domain[0] for domain in domains))
    if all(len(domain) == 1 for domain in domains):
        return first if first.is_legal else None
    start = Schedule(space, Decisions(first.labels), first) if first.is_legal else None
    typical_s = start.time_s if start else sum(map(max, space.label_times))
    bands = dict.fromkeys(space.blocks.part_of, 0)
    model = JointModel(space, Scope(domains, frozenset(), bands), typical_s, 1)
    objective = model.time
    seconds = max(min(RECIPE_SECONDS, state.seconds_left / 4), 0.2)
    # With no memory rows the relaxation is nearly always whole, and far quicker than a search.
    if relaxed := Relaxation(model.program, objective, [], state.clock).solve(seconds):
        rounded = Layouts(space, model.round(relaxed.point).labels)
        if rounded.is_legal:
            start = Schedule(space, Decisions(rounded.labels), rounded)
            if start.least_time_s * (1 - OPTIMAL_GAP) <= relaxed.bound * model.unit_s:
                return rounded
    hint = model.program.values_in(start) if start else None
    effort = state.effort(seconds / 2)
    result = minimise(model.program, objective, [], effort, hint)
    if result.solutions:
        return Layouts(space, model.decode(result.solutions[-1]).labels)
    return start.layouts if start else None


def any_layouts(state: Incumbents) -> None:
    """For when no recipe applies: every rank does all the work, unless pins rule that out."""
    groups = state.space.groups
    if state.evaluate(Decisions((0,) * len(groups))):
        return
    layouts = fastest_layouts(state, tuple(tuple(range(len(g.labels))) for g in groups))
    if layouts is None:
        raise InputError(
            "No layouts were found that obey the pins with the collectives that the runtime has. "
            "Remove a layout pin, or allow more collectives."
        )
    state.evaluate(Decisions(layouts.labels))


def resume(state: Incumbents, choices: Choices) -> None:
    """Offers an earlier plan's choices, if they are a point of this space."""
    space = state.space
    counts = [len(group.labels) for group in space.groups]
    if len(choices.labels) != len(counts) or not all(
        0 <= label < count for label, count in zip(choices.labels, counts, strict=True)
    ):
        return
    names = set(choices.recomputed)
    recomputed = (node for node in space.flow.nodes if node.op and node.op.name in names)
    buffers = {buffer.tensor.name: buffer for buffer in reversed(space.buffers)}
    repeated = (
        (buffer, parse_layout(copy.layout, buffer.tensor.shape))
        for copy in choices.repeated
        if (buffer := buffers.get(copy.tensor))
    )
    state.evaluate(Decisions(choices.labels, frozenset(recomputed), frozenset(repeated)))


def try_segments(state: Incumbents, layouts: Layouts, goal_bytes: int) -> None:
    """Walks down from long segments to short ones, until they fit or stop helping."""
    space = state.space
    segments = Segments(space, layouts)

    def peak_under(level_bytes: float, keeps_last: bool = True) -> int:
        nodes = segments.under(level_bytes, keeps_last)
        decisions = decide(space, layouts, nodes, gathers_again=True)
        return state.offer(Schedule(space, decisions, layouts)).needed_bytes

    too_high = level = float(segments.saved_bytes)
    least_bytes, failures = peak_under(level), 0
    if space.flow.in_flight > 1:  # One segment keeps the least, and what is kept is multiplied.
        peak_under(level, keeps_last=False)
    for _ in range(SEGMENT_LEVELS):
        if state.seconds_left <= 0 or least_bytes <= goal_bytes or failures == SEGMENT_PATIENCE:
            break
        too_high, level = level, level * 0.75
        peak_bytes = min(peak_under(level), peak_under(level, keeps_last=False))
        failures = failures + 1 if peak_bytes >= least_bytes else 0
        least_bytes = min(least_bytes, peak_bytes)
    for _ in range(4):
        if state.seconds_left <= 0 or least_bytes > goal_bytes or level == too_high:
            break
        middle = (level + too_high) / 2
        if peak_under(middle) <= goal_bytes:
            level = middle
        else:
            too_high = middle
