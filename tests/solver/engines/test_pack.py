"""The pack engine, against brute force and on tilings that leave no room to spare."""

import random

import numpy as np
import pytest

from meshplan.solver.contests.checks import check_offsets
from meshplan.solver.contests.problems import BufferList, ListedBuffer
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.pack import pack, pack_within
from meshplan.solver.engines.pack.attempt import PackingAttempt
from meshplan.solver.engines.pack.lifetimes import Lifetimes
from meshplan.solver.engines.rounds import Rounds

# (lower, upper, size). Each moment holds 4, but no packing is lower than 5.
NEEDS_A_GAP = [
    (0, 1, 2), (0, 2, 2), (1, 3, 1), (1, 4, 1), (2, 3, 1), (2, 4, 1), (3, 5, 2), (4, 5, 2),
]  # fmt: skip


def arrays(rows):
    lower, upper, size = np.array(rows, np.int64).T
    return lower, upper - 1, size


def height(rows, offsets):
    problem = BufferList(tuple(ListedBuffer(str(index), *row) for index, row in enumerate(rows)))
    return check_offsets(problem, offsets.tolist())


def least_height(rows):
    """Some order of dropping the buffers from above gives a lowest packing."""
    skylines = {frozenset(): {(0,) * max(upper for _, upper, _ in rows)}}
    for _ in rows:
        before, skylines = skylines, {}
        for placed, floors in before.items():
            for index in set(range(len(rows))) - placed:
                low, high, size = rows[index]
                skylines.setdefault(placed | {index}, set()).update(
                    (*f[:low], *[max(f[low:high]) + size] * (high - low), *f[high:]) for f in floors
                )
    return min(max(floor) for floors in skylines.values() for floor in floors)


def tiling(seed, count, side=64):
    """A square cut into pinwheels, so its side is the least height."""
    rng, tiles = random.Random(seed), [(0, side, 0, side)]
    while len(tiles) < count:
        tiles.sort(key=lambda t: min(t[1] - t[0], t[3] - t[2]))
        left, right, bottom, top = tiles.pop()
        x, far = sorted(rng.sample(range(left + 1, right), 2))
        y, high = sorted(rng.sample(range(bottom + 1, top), 2))
        tiles += [(left, far, bottom, y), (far, right, bottom, high), (x, right, high, top),
                  (left, x, y, top), (x, far, y, high)]  # fmt: skip
    return [(left, right, top - bottom) for left, right, bottom, top in tiles]


def full_rows(rng):
    """Every moment is filled to the same load, which is where gaps are forced."""
    rows, load = [], rng.randint(4, 7)
    for moment in range(5):
        while free := load - sum(size for _, upper, size in rows if upper > moment):
            rows.append((moment, min(moment + rng.randint(1, 3), 5), rng.randint(1, min(free, 4))))
    return rows


def test_a_gap_that_cannot_be_avoided_is_proved():
    assert least_height(NEEDS_A_GAP) == 5
    for capacity in (None, 4):
        packing = pack_within(*arrays(NEEDS_A_GAP), capacity, seconds=60)
        assert height(NEEDS_A_GAP, packing.offsets) == packing.height == packing.bound == 5


def test_the_search_agrees_with_brute_force():
    rng = random.Random(0)
    cases = [rows for _ in range(250) if len(rows := full_rows(rng)) <= 8]
    for _ in range(60):
        sizes = [2 * size - (rng.random() < 0.15) for *_, size in NEEDS_A_GAP]
        cases.append([(*row[:2], size) for row, size in zip(NEEDS_A_GAP, sizes, strict=True)])
    refusals = 0
    with Rounds(Clock.start(600), 1) as rounds:
        for seed, rows in enumerate(cases):
            timeline, least = Lifetimes(*arrays(rows)), least_height(rows)
            tower = timeline.size.cumsum() - timeline.size
            for capacity in range(timeline.peak, least + 1):
                attempt = PackingAttempt(timeline, tower, capacity, np.random.default_rng(seed))
                while not (attempt.is_packed or attempt.is_impossible):
                    attempt.advance(rounds)
                assert attempt.is_impossible == (capacity < least), rows
                refusals += attempt.is_impossible
            assert height(rows, attempt.offsets) == least
    assert refusals > 10


@pytest.mark.parametrize("seed", range(4))
def test_a_tiling_that_greedy_misses_is_found_the_same_way_twice(seed):
    rows = [(lower, upper, 256 * size) for lower, upper, size in tiling(seed, 60)] + [(3, 9, 0)]
    assert height(rows, pack(*arrays(rows))) > 64 * 256
    limits = {"seconds": 600, "workers": 2, "seed": seed, "work_limit": 20}
    one, two = (pack_within(*arrays(rows), 64 * 256, **limits) for _ in range(2))
    assert height(rows, one.offsets) == 64 * 256
    assert one.offsets.tolist() == two.offsets.tolist()


def test_running_out_of_time_proves_nothing():
    rows = tiling(0, 60)
    packing = pack_within(*arrays(rows), 64, seconds=0)
    assert packing.bound == 64 < packing.height == height(rows, packing.offsets)


def test_a_long_training_step_is_packed_without_waste():
    layers, rows = 5000, []
    for layer in range(layers):
        back = 2 * layers - layer
        rows += [(layer, back, 64), (layer, layer + 2, 16 + layer % 3), (back, back + 2, 32)]
    assert height(rows, pack(*arrays(rows))) == Lifetimes(*arrays(rows)).peak
