"""What a set-up takes, without a solve: a bound that holds, and an estimate that only ranks.

The bound shares all work evenly and sends nothing. The estimate adds the usual collectives and the
cheapest recomputes, with the model's state either replicated or sharded.
"""

import bisect
import math
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from meshplan.schemas.pipeline import most_in_flight
from meshplan.schemas.request import Request
from meshplan.schemas.summary import StageFigures
from meshplan.simulator.cost.network import link_of
from meshplan.simulator.pipeline.course import course
from meshplan.solver.studies.pipelines.assembly import Cuts
from meshplan.solver.studies.pipelines.candidates import Candidate, Shape
from meshplan.solver.studies.pipelines.outline import Costs, Outline

FORWARD_SHARE = 1 / 3
# In the largest weight: what is gathered and reduced at one time, and what of that nothing hides.
PASSING_WEIGHTS, EXPOSED_SHARE = 3, 0.5
# The share of the kept bytes that checkpoints around whole blocks give up.
CHECKPOINTED = {"none": 0.0, "half": 0.48, "block": 0.96}
SELECTED = {"light": 0.6, "activations": 0.3, "alternate": 0.6}
# What is too large by its estimate comes last, in the order of its excess.
OVERSIZE_PENALTY = 100.0


class Load(NamedTuple):
    """How a rank is thought to run some pieces, on one of its devices."""

    pass_s: float
    optimizer_s: float
    standing_bytes: float
    kept_bytes: float


class _Rates(NamedTuple):
    """For one shape, the seconds that a device spends on each byte that it has of a collective."""

    tensor: float
    context: float
    expert: float
    dense_state: float
    expert_state: float


class Estimates:
    """Bounds and estimates for one model on one request's devices."""

    def __init__(self, outline: Outline, request: Request) -> None:
        self.outline, self.request = outline, request
        self.room_bytes = request.memory_budget_bytes - request.devices.reserve_bytes
        self._whole = outline.costs(0, len(outline))
        self._rates: dict[Shape, _Rates] = {}
        self._first_pieces: dict[int, Costs] = {}
        self._traffic = request.runtime.traffic
        self._droppable = CHECKPOINTED | {"selective": SELECTED[request.runtime.selective]}

    def is_too_large(self, candidate: Candidate) -> bool:
        """Whether the model's state cannot fit, though it were shared evenly by all devices."""
        return self.least_state_bytes(candidate.shape, self._whole) / candidate.pp > self.room_bytes

    def least_state_bytes(self, shape: Shape, costs: Costs) -> float:
        """What some device of a rank holds throughout the step for these pieces, under any plan."""
        request = self.request
        size_bytes = costs.dense_bytes + costs.expert_bytes
        size_bytes += costs.gradient_bytes * (shape.micro_batches > 1)
        may_leave = request.may_offload and request.options.deep and not request.recipes
        size_bytes += costs.state_bytes * (not may_leave)
        return size_bytes / shape.devices

    def least_pass_s(self, shape: Shape, costs: Costs) -> float:
        shared_s = shape.rows * costs.row_s + costs.weights_s
        shared_s += costs.summing_s * (shape.micro_batches > 1)
        return costs.launches_s + shared_s / shape.devices

    def bound_s(self, candidate: Candidate, cuts: Cuts | None = None) -> float:
        """A rank waits for one pass through the stages before its first, and then does its own.

        Without cuts, the bound holds for any.
        """
        shape, pp, passes = candidate.shape, candidate.pp, candidate.shape.micro_batches
        optimizer_s = self._whole.optimizer_s / self.request.devices.count
        if cuts:
            times = [self.least_pass_s(shape, self.outline.costs(*ends)) for ends in pairwise(cuts)]
            return optimizer_s + max(sum(times[:r]) + passes * sum(times[r::pp]) for r in range(pp))
        pass_s = self.least_pass_s(shape, self._whole)
        if candidate.vpp > 1:
            # The average rank waits for as many pieces, at least, as there are ranks before it.
            waiting_s = self.least_pass_s(shape, self._before(pp))
            return optimizer_s + max(waiting_s + passes / pp * pass_s, pass_s)
        # It is least if each stage is shorter than the one before by one part in `passes`.
        return optimizer_s + pass_s / (1 - (1 - 1 / passes) ** pp)

    def _before(self, ranks: int) -> Costs:
        """The mean over so many ranks of the first pieces, one for each rank before it."""
        if ranks not in self._first_pieces:
            total = reduce(Costs.plus, (self.outline.costs(0, rank) for rank in range(ranks)))
            self._first_pieces[ranks] = Costs(*[figure / ranks for figure in total])
        return self._first_pieces[ranks]

    def in_flight(self, candidate: Candidate, rank: int) -> float:
        """The passes that each stage of a rank has in flight, on average."""
        return most_in_flight(*candidate.timetable(self.request)[1:], rank) / candidate.vpp

    def rough_s(self, candidate: Candidate) -> float:
        """The step time if the model could be cut into equal stages."""
        share = Costs(*[figure / candidate.pp for figure in self._whole])
        load = self.load(candidate.shape, share, self.in_flight(candidate, 0), candidate.vpp)
        return candidate.rounds * load.pass_s + load.optimizer_s

    def lean_bytes(self, candidate: Candidate) -> float:
        """About the least that the first rank holds, with equal stages."""
        shape, in_flight = candidate.shape, self.in_flight(candidate, 0)
        share = Costs(*[figure / candidate.pp for figure in self._whole])
        replicates = bool(shape.recipe and self.request.runtime.replicates(shape.recipe))
        load = self._load(shape, share, in_flight, candidate.vpp, replicates)
        dropped = self._droppable[(shape.recipe or "").partition("/")[2] or "block"]
        row_bytes = in_flight * share.kept_row_bytes * (1 - dropped)
        row_bytes += self.outline.pieces[self.outline.typical].passing_row_bytes
        return load.standing_bytes + _rows_each(shape) * row_bytes

    def step_s(self, candidate: Candidate, cuts: Cuts) -> float:
        """The step time with these cuts, from a few rounds of the schedule."""
        shape, pp, stages = candidate.shape, candidate.pp, self.stages(candidate, cuts)
        table = candidate.timetable(self.request).shortened()
        figures = [
            StageFigures.model_construct(
                forward_s=load.pass_s * FORWARD_SHARE,
                backward_s=load.pass_s * (1 - FORWARD_SHARE),
                optimizer_s=load.optimizer_s,
                sent_forward_bytes=self.sent_bytes(shape, end),
                sent_backward_bytes=self.returned_bytes(shape, start),
            )  # type: ignore[call-arg]
            for load, (start, end) in zip(stages, pairwise(cuts), strict=True)
        ]
        busiest_s = max(sum(load.pass_s for load in stages[rank::pp]) for rank in range(pp))
        further = shape.micro_batches - table.micro_batches
        return course(table, figures).step_time_s + further * busiest_s

    def stages(self, candidate: Candidate, cuts: Cuts) -> list[Load]:
        """Each stage's part of its rank's load."""
        shape, pp = candidate.shape, candidate.pp
        costs = [self.outline.costs(*ends) for ends in pairwise(cuts)]
        loads = {}
        for rank in range(pp):
            total = reduce(Costs.plus, costs[rank::pp])
            load = self.load(shape, total, self.in_flight(candidate, rank), candidate.vpp)
            for at in range(rank, len(costs), pp):
                loads[at] = self.part_of(shape, load, costs[at], total)
        return [loads[at] for at in range(len(costs))]

    def part_of(self, shape: Shape, load: Load, own: Costs, total: Costs) -> Load:
        state = _ratio(own.dense_bytes + own.expert_bytes, total.dense_bytes + total.expert_bytes)
        return Load(
            load.pass_s * _ratio(self.least_pass_s(shape, own), self.least_pass_s(shape, total)),
            load.optimizer_s * state,
            load.standing_bytes * state,
            load.kept_bytes * _ratio(own.kept_row_bytes, total.kept_row_bytes),
        )

    def sent_bytes(self, shape: Shape, cut: int) -> int:
        """What crosses before this piece. The last piece sends nothing, so -1 stands for none."""
        return int(self.outline.pieces[cut - 1].sent_row_bytes * _rows_each(shape))

    def returned_bytes(self, shape: Shape, cut: int) -> int:
        """What this piece sends back to the one before it."""
        return int(self.outline.pieces[cut].returned_row_bytes * _rows_each(shape))

    def load(self, shape: Shape, costs: Costs, in_flight: float, stages: float = 1) -> Load:
        """The fastest of the ways to hold the state, for a rank with these pieces in its stages."""
        ways = [self.request.runtime.replicates(shape.recipe)] if shape.recipe else [False, True]
        loads = (self._load(shape, costs, in_flight, stages, each) for each in ways)
        return min(loads, key=lambda load: shape.micro_batches * load.pass_s + load.optimizer_s)

    def _load(
        self, shape: Shape, costs: Costs, in_flight: float, stages: float, replicates: bool
    ) -> Load:
        rates, rows, devices = self._rates_of(shape), _rows_each(shape), shape.devices
        block = self.outline.pieces[self.outline.typical]
        parameter_bytes = costs.dense_bytes + costs.expert_bytes
        dense_bytes = costs.dense_bytes / shape.tp
        expert_bytes = costs.expert_bytes / (shape.etp * shape.ep)
        whole_share = _ratio(dense_bytes + expert_bytes, parameter_bytes)
        share = whole_share if replicates else 1 / devices
        sharding, _, policy = (shape.recipe or "").partition("/")
        state_share = share if sharding == "ddp" else 1 / devices
        standing_bytes = parameter_bytes * share
        standing_bytes += costs.gradient_bytes * (1 / devices if sharding == "zero2" else share)
        standing_bytes += costs.state_bytes * state_share
        if sharding == "zero2" and whole_share > share:  # It keeps the weights that it gathers.
            standing_bytes += (dense_bytes + expert_bytes) * in_flight
        pass_s = costs.launches_s + rows * costs.row_s
        pass_s += (costs.weights_s + costs.summing_s * (shape.micro_batches > 1)) * share
        pass_s += rows * shape.tp * costs.stream_row_bytes * rates.tensor
        pass_s += rows * shape.cp * costs.key_row_bytes * rates.context
        pass_s += rows * costs.routed_row_bytes * rates.expert
        # Either way, a gather and a reduction move about twice the parameters' bytes.
        state_s = 2 * (dense_bytes * rates.dense_state + expert_bytes * rates.expert_state)
        optimizer_s = costs.optimizer_s * state_share + state_s * replicates * (
            1 - self._traffic.hidden_state
        )
        if not replicates:
            # Nothing hides a stage's first gather and its last reduction.
            pass_s += stages * state_s * _ratio(block.weight_bytes, parameter_bytes) * EXPOSED_SHARE
            staging_bytes = 3 * (dense_bytes + expert_bytes) * bool(state_s)
            pass_s += staging_bytes / self.request.devices.memory_bandwidth_bytes_per_s
        kept_bytes = rows * costs.kept_row_bytes
        room_bytes = self.room_bytes - standing_bytes
        room_bytes -= (
            rows * block.passing_row_bytes + PASSING_WEIGHTS * block.weight_bytes * whole_share
        )
        if self.request.runtime.is_eager:  # No variant makes its loss any leaner.
            room_bytes -= rows * self.outline.pieces[-1].scratch_row_bytes
        needed = max(0.0, 1 - room_bytes / max(1.0, in_flight * kept_bytes))
        dropped = self._droppable[policy] if policy else min(needed, CHECKPOINTED["block"])
        again = self._remaking(dropped)
        if policy in ("half", "block"):  # These repeat whole blocks, their dearest ops too.
            blocks = max(1, round(_ratio(costs.row_s, stages * block.costs.row_s)))
            chosen = math.ceil(blocks / 2) / blocks if policy == "half" else 1.0
            dropped, again = chosen * CHECKPOINTED["block"], chosen * self._remaking(1.0)
        pass_s += rows * costs.row_s * again
        pass_s = max(pass_s, state_s * (not replicates))
        if dropped < needed:
            excess = (needed - dropped) * in_flight * kept_bytes / max(1, self.room_bytes)
            pass_s *= 1 + OVERSIZE_PENALTY * excess
        return Load(pass_s, optimizer_s, standing_bytes, kept_bytes * (1 - dropped))

    def _remaking(self, dropped: float) -> float:
        curve = self.outline.pieces[self.outline.typical].remaking
        at = min(bisect.bisect_left(curve, (dropped,)), len(curve) - 1)
        (low, low_s), (high, high_s) = curve[max(0, at - 1)], curve[at]
        return low_s + (high_s - low_s) * _ratio(dropped - low, high - low)

    def _rates_of(self, shape: Shape) -> _Rates:
        def rate(ranks: int, inner: int, is_direct: bool = False) -> float:
            if ranks == 1:
                return 0.0
            link = link_of(self.request.devices, (ranks, inner), 0)
            wire = link.all_to_all_bytes_per_s if is_direct else link.bandwidth_bytes_per_s
            staging = (
                2 * self._traffic.is_staged / self.request.devices.memory_bandwidth_bytes_per_s
            )
            return (ranks - 1) / ranks / wire + staging

        if shape not in self._rates:
            of_experts = shape.etp * shape.ep
            self._rates[shape] = _Rates(
                rate(shape.tp, 1) * (1 - self._traffic.hidden_tensor),
                rate(shape.cp, shape.tp) * (1 - self._traffic.hidden_context),
                rate(shape.ep, shape.etp, is_direct=True) + shape.etp * rate(shape.etp, 1),
                rate(shape.dp * shape.cp, shape.tp),
                rate(shape.devices // of_experts, of_experts),
            )
        return self._rates[shape]


def _rows_each(shape: Shape) -> float:
    return shape.micro_batch / (shape.tp * shape.cp)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole and math.isfinite(whole) else 0.0
