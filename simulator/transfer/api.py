"""The transfer from end to end: match, lay out, schedule, write, and repair."""

from collections import defaultdict
from typing import NamedTuple

from meshplan.schemas.errors import InputError, InvalidPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.layout import PARTIAL
from meshplan.schemas.plan import Plan, tensor_infos
from meshplan.schemas.request import Pin, Request
from meshplan.schemas.summary import Summary
from meshplan.simulator.cost.host import given_on_host
from meshplan.simulator.cost.throughput import throughput
from meshplan.simulator.pins import Pinned
from meshplan.simulator.transfer.layouts import TaskLayouts, resting_layouts
from meshplan.simulator.transfer.matching import Matching
from meshplan.simulator.transfer.precedent import Precedent
from meshplan.simulator.transfer.schedule import Evictions, Scheduler, TransferContext
from meshplan.simulator.transfer.store import Routes
from meshplan.simulator.transfer.tasks import Tasks
from meshplan.simulator.transfer.writing import Writer
from meshplan.simulator.verifier.replay import Replay, replay

# A repair schedules the graph again in each round, so a large graph gets fewer.
MOST_REPAIR_ROUNDS, FEWEST_REPAIR_ROUNDS, REPAIR_OPS = 16, 3, 20_000


class Draft(NamedTuple):
    """A transferred plan with its replay, which may still be over the budget."""

    writer: Writer
    plan: Plan
    found: Replay


def transfer(plan: Plan, graph: Graph) -> Plan:
    """A plan for `graph` that makes the decisions of `plan`, which is for a similar graph.

    The result is legal and states its true figures, but may pass the budget: compare
    `summary.peak_bytes` with it. It has no arena, so its request has `arena` off, and that request
    lacks the pins that name nothing in `graph` or cannot hold there.

    Raises:
        InvalidPlanError: If no legal plan came of it.
    """
    problem = _problem(plan, graph)
    best = _draft(problem, {}, reuses_all=False)
    if best.found.peak_bytes > plan.request.memory_budget_bytes:
        best = _repaired(problem, best)
    found = best.found
    figures = {
        "step_time_s": found.step_time_s,
        "peak_bytes": found.peak_bytes,
        "host_bytes": found.host_bytes,
        "peak": found.peak,
        "time": found.time,
        "throughput": throughput(graph, problem.request, found.step_time_s),
    }
    summary = best.plan.summary.model_copy(update=figures)
    result = best.plan.model_copy(update={"summary": summary, "memory_bytes": found.memory_bytes})
    return result.model_copy(update={"summary": summary.model_copy(update={"plan_id": result.id})})


def _problem(plan: Plan, graph: Graph) -> TransferContext:
    request = _request(plan.request, graph)
    old, pinned = Precedent(plan), Pinned(graph, request)
    passes = graph.passes * request.options.passes
    resting = resting_layouts(graph, request, old, passes)
    held_back = [name for name, layout in resting.items() if PARTIAL in layout]
    tasks = Tasks(graph, held_back, given_on_host(plan))
    matching = Matching(graph, tasks, old)
    layouts = TaskLayouts(graph, request.mesh, resting, old, pinned)
    layouts.choose(tasks, matching)
    return TransferContext(
        graph, request, passes, pinned, old, tasks, matching, layouts, Routes(request)
    )


def _request(old: Request, graph: Graph) -> Request:
    def with_pins(*pins: Pin) -> Request:
        options = old.options.model_copy(update={"pins": pins, "arena": False})
        return old.model_copy(update={"graph_hash": graph.hash, "options": options})

    def can_hold(*pins: Pin) -> bool:
        try:
            Pinned(graph, with_pins(*pins))
        except InputError:
            return False
        return True

    pins = old.options.pins
    if pins and not can_hold(*pins):
        pins = tuple(filter(can_hold, pins))
        if not can_hold(*pins):
            raise InvalidPlanError(
                "The plan's pins contradict each other on this graph. Narrow them."
            )
    return with_pins(*pins)


def _draft(problem: TransferContext, evictions: Evictions, reuses_all: bool) -> Draft:
    graph, request, old = problem.graph, problem.request, problem.old.plan
    writer = Writer(problem, Scheduler(problem, evictions).store, reuses_all)
    summary = Summary(
        graph_hash=graph.hash,
        request=request,
        status="feasible",
        memory_budget_bytes=request.memory_budget_bytes,
        search_space="The decisions of a plan for a similar graph.",
        planner_version=old.summary.planner_version,
    )
    fields = {"summary": summary, "target": graph.target, "tensors": dict(tensor_infos(graph))}
    others = {"memory_bytes": (), "capture": graph.capture or old.capture}
    plan = Plan.model_validate(fields | writer.fields | others)
    return Draft(writer, plan, replay(graph, plan))


def _repaired(problem: TransferContext, best: Draft) -> Draft:
    """Overwrites all that it may, then gives up what is held across the peak, round by round."""
    evictions: defaultdict[str, list[int]] = defaultdict(list)
    rounds = max(FEWEST_REPAIR_ROUNDS, REPAIR_OPS // len(problem.graph.ops))
    for _ in range(min(rounds, MOST_REPAIR_ROUNDS)):
        try:
            draft = _draft(problem, evictions, reuses_all=True)
        except InvalidPlanError:  # A pin forbids a second copy or such a split point.
            break
        best = min(best, draft, key=lambda each: each.found.peak_bytes)
        if not _evict(problem, draft, evictions):
            break
    return best


def _evict(problem: TransferContext, draft: Draft, evictions: defaultdict[str, list[int]]) -> bool:
    """Adds enough to undo the excess: first what is large and waits long for its next reader."""
    writer, found = draft.writer, draft.found
    excess_bytes = found.peak_bytes - problem.request.memory_budget_bytes
    if excess_bytes <= 0 or not writer.places:
        return False
    place = writer.places[found.peak.step]
    tick = writer.actions[place].tick
    next_use = {x.owner: a.tick for a in reversed(writer.actions[place:]) for x in a.inputs}
    waiting = {x: at - tick for x, at in next_use.items() if x.born < tick < at}
    is_changed = False
    for instance in sorted(waiting, key=lambda x: -waiting[x] * writer.size_bytes(x)):
        name = instance.tensor.name
        maker = problem.tasks.writer.get(name)
        can_return = instance.origin == "start" or (
            maker and maker.name not in problem.pinned.single_run
        )
        if can_return and tick not in evictions[name] and excess_bytes > 0:
            evictions[name].append(tick)
            excess_bytes -= writer.size_bytes(instance)
            is_changed = True
    return is_changed
