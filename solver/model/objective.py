"""The step time, as an expression in the model's variables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshplan.solver.engines.program import Sum, total, weighted
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.model.variables import Variables
from meshplan.solver.space.flow import BACKWARD, FORWARD, OPTIMIZER
from meshplan.solver.space.space import Space

# Times and sizes are scaled to about this many units and rounded down, so bounds stay bounds.
RESOLUTION = 2**31
# A coefficient above this is out of reach anyway, and capping it keeps sums within 64 bits.
CEILING = 16 * RESOLUTION


class _Expense(NamedTuple):
    """Something that happens so many `times` in a phase: its busy time, kernels and traffic."""

    phase: int
    times: Sum
    busy_s: float
    launches: int
    queues_s: Sequence[float] = ()


def step_time(variables: Variables, unit_s: float, subspace: Subspace) -> Sum:
    """The sum of the phases' times t, in units of `unit_s`, over all passes.

    t >= the time of the phase's ops, recomputes, blocking reshards and starts of offloads
    t >= its traffic in each queue of collectives, if they run in the background
    t >= the host's time to issue its kernels, if that can be the longest
    """
    space, program = variables.space, variables.program
    flow, prices = space.flow, space.prices
    queues = len(prices.queues_s([0.0] * len(space.mesh), 0.0))
    expenses, times = [*_ops(variables), *_reshards(variables), *_offloads(variables)], []
    longest = 64 * CEILING if subspace.beats_s is None else int(subspace.beats_s / unit_s) + 1
    for phase in (FORWARD, BACKWARD, OPTIMIZER):
        repeat = 1 if phase == OPTIMIZER else flow.passes
        own = [expense for expense in expenses if expense.phase == phase]
        lanes = {0: [(each.busy_s, each.times) for each in own]}
        for queue in range(queues) if flow.overlaps and phase != OPTIMIZER else ():
            lanes[1 + queue] = [(each.queues_s[queue], each.times) for each in own if each.queues_s]
        if _may_starve(space, phase, own):
            lanes[1 + queues] = [(each.launches * prices.dispatch_s, each.times) for each in own]
        sums = {
            lane: weighted(
                [(min(CEILING, int(repeat * each_s / unit_s)), n) for each_s, n in terms if each_s]
            )
            for lane, terms in lanes.items()
        }
        most = min(max(map(program.highest, sums.values())), longest)
        # As one lane and what exceeds it: each long row that binds slows every pivot.
        lane = subspace.longest_lanes[phase]
        base = sums.pop(lane if lane in sums else 0)
        times += [base, program.at_least("exposed", [each - base for each in sums.values()], most)]
    return total(times)


def _may_starve(space: Space, phase: int, expenses: list[_Expense]) -> bool:
    """Whether the most kernels that a phase can have take the host longer than its fastest ops."""
    if not space.prices.dispatch_s:
        return False
    per_read = max((each.launches for each in expenses if each.queues_s), default=0)
    least_s, most_launches = 0.0, 0
    for (costs, own), count in space.op_counts.items():
        if own == phase:
            least_s += count * min(run.time_s for run in costs.runs)
        if own == phase or (own, phase) == (FORWARD, BACKWARD):
            copies = costs.read_count * per_read + len(costs.runs[0].output_bytes)
            most_launches += count * (max(run.launches for run in costs.runs) + copies)
    return most_launches * space.prices.dispatch_s > least_s


def _ops(variables: Variables) -> Iterator[_Expense]:
    """Each op's time under its label: once, and r times more in backward."""
    for (costs, phase), count in variables.space.op_counts.items():
        for label, chosen in variables.label[costs.group.index].items():
            run = costs.runs[label]
            yield _Expense(phase, chosen, count * run.time_s, count * run.launches)
    for like in variables.recomputes:
        for cost, recomputed in variables.by_cost(like.nodes[0], like.recomputed).items():
            yield _Expense(BACKWARD, recomputed, cost.time_s, cost.launches)


def _reshards(variables: Variables) -> Iterator[_Expense]:
    """Each copy's time: n * w times in its first reader's phase, and z times in backward."""
    space = variables.space
    for copies in variables.copies:
        buffer, size = copies.buffers[0], len(copies.buffers)
        early = [read.node.phase for read in buffer.reads if not read.is_late]
        for is_late, counts in ((False, copies.made_early), (True, copies.made_late)):
            hides = space.flow.reshards_in_background(buffer, is_late)
            for pair, count in counts.items():
                phase, made = (BACKWARD, count) if is_late else (early[0], count * size)
                _, price, _, least_wire_s = space.routers[buffer].route(*pair)
                if hides:
                    queues_s = space.prices.queues_s(least_wire_s, sum(least_wire_s))
                    yield _Expense(phase, made, price.local_s, price.launches, queues_s)
                else:
                    price = space.prices.blocking(price, phase)
                    queues_s = space.prices.queues_s(price.wire_s, 0.0)
                    yield _Expense(phase, made, price.total_s, price.launches, queues_s)


def _offloads(variables: Variables) -> Iterator[_Expense]:
    """What each offload takes from compute, f times in either pass. The link's time is hidden."""
    host = variables.space.host
    for copies in variables.copies:
        if host and copies.offloaded:
            for size_bytes, count in variables.by_size(copies.buffers[0], copies.offloaded).items():
                yield _Expense(FORWARD, count, host.local_s(size_bytes), 1)
                yield _Expense(BACKWARD, count, host.local_s(size_bytes), 1)
