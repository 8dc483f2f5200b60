"""The schedules, against the action lists of `torch.distributed.pipelining`."""

import random
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
from torch.distributed import pipelining
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

from meshplan import InputError
from meshplan.schemas.pipeline import most_in_flight, most_waiting, objection, schedule_named
from meshplan.schemas.summary import StageFigures
from meshplan.simulator.pipeline.course import Timetable, course, rank_figures
from meshplan.simulator.pipeline.placement import devices_of_rank, transfer_s
from tests.solver.graphs import devices

CASES = [
    ("GPipe", 2, 1, 2), ("GPipe", 4, 1, 7), ("1F1B", 2, 1, 2), ("1F1B", 4, 1, 9),
    ("Interleaved1F1B", 2, 2, 4), ("Interleaved1F1B", 4, 3, 8), ("Interleaved1F1B", 4, 2, 10),
    ("Interleaved1F1B", 3, 4, 3), ("Interleaved1F1B", 4, 2, 3), ("LoopedBFS", 3, 2, 5),
]  # fmt: skip


def pytorchs_actions(name, ranks, per_rank, micro_batches):
    found = []
    for ops in get_schedule_ops(name, ranks, micro_batches, per_rank):
        own = [
            ({"F": "forward", "B": "backward"}[kind], op.stage_index, op.microbatch_index)
            for op in filter(None, ops)
            if (kind := op.computation_type.value) in ("F", "B")
        ]
        first = min(number for phase, _, number in own if phase == "forward")
        # For 1F1B, PyTorch's listing counts the last rank's forwards from 1.
        found.append([(p, at, number - first * (p == "forward")) for p, at, number in own])
    return found


def ticks_of(lists, ticks, delay):
    """Lets a clock tick until all ranks are done."""
    waiting, free, done, now = [list(own) for own in lists], [0] * len(lists), {}, 0
    stages = len(ticks) // 2
    while any(waiting):
        for rank, own in enumerate(waiting):
            if own and free[rank] <= now:
                phase, at, number = own[0]
                source = at + (-1 if phase == "forward" else 1)
                if not 0 <= source < stages or done.get((phase, source, number), now + 1) <= now:
                    free[rank] = now + ticks[phase, at]
                    done[own.pop(0)] = free[rank] + delay
        now += 1
    return max(free)


@pytest.mark.parametrize(("name", "ranks", "per_rank", "micro_batches"), CASES)
def test_passes_in_flight_idle_time_and_peaks_are_those_of_pytorchs_own_schedule(
    name, ranks, per_rank, micro_batches
):
    rng, count = random.Random(micro_batches), ranks * per_rank
    lists = pytorchs_actions(name, ranks, per_rank, micro_batches)
    on = devices(ranks, latency_s=2)
    table = Timetable(on, schedule_named(name), ranks, count, micro_batches)
    assert objection(*table[1:]) is None
    assert [list(table.actions(rank)) for rank in range(ranks)] == lists

    ticks = {(p, at): rng.randint(1, 6) for p in ("forward", "backward") for at in range(count)}
    kept = [rng.randint(1, 99) for _ in range(count)]
    stages = [
        StageFigures(
            forward_s=ticks["forward", at], backward_s=ticks["backward", at], optimizer_s=0,
            standing_bytes=0, kept_bytes=size, forward_bytes=size, backward_bytes=size,
            optimizer_bytes=0,
        )
        for at, size in enumerate(kept)
    ]  # fmt: skip
    passes_s = course(table, stages).passes_s
    assert passes_s == ticks_of(lists, ticks, delay=2)
    for rank, own in enumerate(lists):
        live, counts, sizes = Counter(), [], []
        for phase, at, _ in own:
            live[at] += 1 if phase == "forward" else -1
            counts.append(live.total())
            sizes.append(sum(kept[at] * passes for at, passes in live.items()))
        found = rank_figures(table, rank, stages[rank::ranks], passes_s)
        assert found.in_flight == most_in_flight(*table[1:], rank) == max(counts)
        assert found.idle_s == passes_s - sum(ticks[phase, at] for phase, at, _ in own)
        assert found.peak_bytes == max(sizes)


@pytest.mark.parametrize("name", ["Interleaved1F1B", "LoopedBFS"])
def test_room_is_left_for_every_transfer_that_pytorch_receives_early(name):
    for ranks, per_rank, micro_batches in product((2, 3, 8), (2, 5), (2, 6, 12)):
        count = ranks * per_rank
        stage = SimpleNamespace(num_stages=count, group_size=ranks, group_rank=0, submod=None)
        schedule = getattr(pipelining, f"Schedule{name}")([stage] * per_rank, micro_batches)
        for rank, ops in schedule.pipeline_order_with_comms.items():
            waiting, room = 0, most_waiting(schedule_named(name), ranks, count, micro_batches, rank)
            for kind, at in ((op.computation_type.value, op.stage_index) for op in ops):
                waiting += kind.startswith("RECV")
                if kind in ("F", "B"):
                    waiting -= at != (0 if kind == "F" else count - 1)
                    assert waiting <= room


def test_what_pytorch_refuses_is_refused():
    with pytest.raises(ValueError, match="multiple of the number of rounds"):
        get_schedule_ops("Interleaved1F1B", 4, 9, 2)
    assert "rounds" in objection("interleaved-1f1b", 4, 8, 9)
    assert "one stage per rank" in objection("1f1b", 4, 8, 8)
    assert "at least 4 micro-batches" in objection("1f1b", 4, 4, 3)
    with pytest.raises(InputError, match="splits backward"):
        schedule_named("ZBVZeroBubble")


def test_ranks_take_runs_of_devices_and_send_over_the_nearest_level_that_joins_them():
    on = devices(3, 4)
    outer, inner = on.levels
    on = on.model_copy(update={"levels": (outer.model_copy(update={"latency_s": 1}), inner)})
    sizes = [[level.size for level in devices_of_rank(on, n).levels] for n in (2, 3, 6, 12)]
    assert sizes == [[3, 2], [4], [2], []]
    assert [transfer_s(on, 6, rank, rank + 1, 0) == 1 for rank in range(3)] == [False, True, False]
