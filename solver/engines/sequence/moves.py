"""The annealing kernel: moves, adds and drops runs on a tape with empty slots between them.

The energy is the cost plus a price on the overflow, which is the memory above the budget summed
over all runs. Unlike the peak, it falls with every step in the right direction.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.kernels import entry, inner

EMPTY = -1
# An empty slot's excess is lowered by this, so that it never counts as overflow.
VACANCY = 1 << 61
MOST_IN_GROUP, MOST_EDITS = 24, 96
SHIFT_SHARE, SPLIT_SHARE = 0.6, 0.3

STATE = np.dtype([
    ("temperature", np.float64), ("price", np.float64), ("cost", np.float64),
    ("best_cost", np.float64), ("overflow", np.int64), ("fits", np.int64), ("edits", np.int64),
    ("random", np.uint64), ("keeps_order", np.bool_), ("may_repeat", np.bool_), ("steps", np.int64),
], align=True)  # fmt: skip
NODE = np.dtype([("cost", np.float64), *((name, np.int64) for name in (
    "most_runs", "runs", "makes_from", "makes_to", "reads_from", "reads_to",
))])  # fmt: skip
VALUE = np.dtype([(name, np.int64) for name in ("maker", "size", "readers_from", "readers_to")])


class RunTape(NamedTuple):
    nodes: NDArray[Any]
    values: NDArray[Any]
    links: Ints  # What the nodes' and the values' ranges point into.
    node_at: Ints
    excess: Ints  # Memory less the budget, by slot.
    slots: Ints  # Each node's runs, in order.
    best: Ints  # `node_at` as it was at the least cost without overflow.
    edits: Ints  # The (node, slot) pairs that the current move has toggled.
    group: Ints


@entry
def anneal(tape: RunTape, states: Any, steps: int) -> None:
    """Tries moves until it has taken so many elementary `steps`."""
    state = states[0]
    state.steps = 0
    while state.steps < steps:
        cost, overflow = state.cost, state.overflow
        state.edits = 0
        state.steps += 10
        is_legal = _propose(tape, state)
        rise = state.cost - cost + state.price * (state.overflow - overflow)
        if not is_legal or (rise > 0 and _random(state) >= math.exp(-rise / state.temperature)):
            for index in range(state.edits - 1, -1, -1):
                _toggle(tape, state, tape.edits[index, 0], tape.edits[index, 1])
            state.cost = cost
        if state.overflow == 0:
            state.fits += 1
            if state.cost < state.best_cost:
                state.best_cost = state.cost
                for slot in range(len(tape.best)):
                    tape.best[slot] = tape.node_at[slot]


@inner
def _propose(tape: RunTape, state: Any) -> bool:
    """Shifts a run, repeats the maker of one of its inputs, or drops it."""
    node = int(_random(state) * len(tape.nodes))
    record = tape.nodes[node]
    ordinal = int(_random(state) * record.runs)
    slot, kind = tape.slots[node, ordinal], _random(state)
    is_split = state.may_repeat and kind < SPLIT_SHARE
    if is_split or ordinal == 0 or kind < SPLIT_SHARE + SHIFT_SHARE:
        low, high = 0, len(tape.node_at)
        if is_split:
            if record.reads_from == record.reads_to:
                return False
            reads = record.reads_to - record.reads_from
            value = tape.links[record.reads_from + int(_random(state) * reads)]
            node = tape.values[value].maker
            low = _last_use(tape, state, value, slot, slot)
            target = slot - int((slot - low) * _random(state) ** 8) - 1
        else:
            for index in range(record.makes_from, record.makes_to if ordinal == 0 else 0):
                made = tape.values[tape.links[index]]
                for link in range(made.readers_from, made.readers_to):
                    high = min(high, tape.slots[tape.links[link], 0])
            for index in range(record.reads_from, record.reads_to):
                low = max(low, tape.slots[tape.values[tape.links[index]].maker, 0])
            if ordinal == 0 and state.keeps_order:
                low = tape.slots[node - 1, 0] if node else low
                high = tape.slots[node + 1, 0] if node + 1 < len(tape.nodes) else high
            low = max(low - 2, 0)
            target = low + int((high - low) * _random(state))
            if _random(state) < 0.5:
                target = slot + int((target - slot) * _random(state) ** 2)
        if not _add_group(tape, state, node, target):
            return False
    if not is_split:
        _edit(tape, state, node, slot)
    return _drop_unread(tape, state)


@inner
def _add_group(tape: RunTape, state: Any, head: int, slot: int) -> bool:
    """Runs `head` at or before `slot`, after some makers of inputs that are not in memory there."""
    group, count, done = tape.group, 1, 0
    group[0] = head
    eagerness = 2 * _random(state) - 1
    while done < count and eagerness > 0:
        record = tape.nodes[group[done]]
        done += 1
        for index in range(record.reads_from, record.reads_to):
            value = tape.links[index]
            maker = tape.values[value].maker
            is_new = count < MOST_IN_GROUP and _random(state) < eagerness
            for member in range(count):
                is_new = is_new and group[member] != maker
            if is_new and _last_use(tape, state, value, slot, len(tape.node_at)) < slot:
                place = count
                count += 1
                while group[place - 1] < maker:  # Readers first; none of them is displaced.
                    group[place] = group[place - 1]
                    place -= 1
                group[place] = maker
    for _ in range(count):
        while slot >= 0 and tape.node_at[slot] != EMPTY:
            slot -= 1
        slot -= 1
    if slot < -1:
        return False
    for member in range(count - 1, -1, -1):
        slot += 1
        while tape.node_at[slot] != EMPTY:
            slot += 1
        record = tape.nodes[group[member]]
        for index in range(record.reads_from, record.reads_to):
            if tape.slots[tape.values[tape.links[index]].maker, 0] > slot:
                return False
        _edit(tape, state, group[member], slot)
    return True


@inner
def _drop_unread(tape: RunTape, state: Any) -> bool:
    """Drops the runs that the edits have left without readers. False if a rule is broken."""
    done = 0
    while done < state.edits:
        edited = tape.nodes[tape.edits[done, 0]]
        for link in range(edited.reads_from - 1, edited.reads_to):
            is_input = link >= edited.reads_from
            node = tape.values[tape.links[link]].maker if is_input else tape.edits[done, 0]
            record = tape.nodes[node]
            for ordinal in range(record.runs - 1, -1, -1):
                if record.runs == 1 or (ordinal == 0 and state.keeps_order):
                    break
                slot, is_read = tape.slots[node, ordinal], False
                for index in range(record.makes_from, record.makes_to):
                    last = _last_use(tape, state, tape.links[index], slot + 1, len(tape.node_at))
                    is_read = is_read or last > slot
                if not is_read and state.edits < MOST_EDITS:
                    _edit(tape, state, node, slot)
        done += 1
    for index in range(state.edits):
        node = tape.edits[index, 0]
        if tape.nodes[node].runs > tape.nodes[node].most_runs:
            return False
        for later in range(max(node, 1), min(node + 2, len(tape.nodes))):
            if state.keeps_order and tape.slots[later - 1, 0] > tape.slots[later, 0]:
                return False
    return True


@inner
def _edit(tape: RunTape, state: Any, node: int, slot: int) -> None:
    tape.edits[state.edits, 0], tape.edits[state.edits, 1] = node, slot
    state.edits += 1
    _toggle(tape, state, node, slot)


@inner
def _toggle(tape: RunTape, state: Any, node: int, slot: int) -> None:
    """Adds this run, or removes it if it is there. The changes are reckoned while it is absent."""
    record, slots, end = tape.nodes[node], tape.slots, len(tape.node_at)
    sign = 1 if tape.node_at[slot] == EMPTY else -1
    if sign < 0:
        record.runs -= 1
        for ordinal in range(record.runs):
            if slots[node, ordinal] >= slot:
                slots[node, ordinal] = slots[node, ordinal + 1]
    own_size = VACANCY
    for index in range(record.reads_from, record.reads_to):
        value = tape.links[index]
        size = tape.values[value].size
        if size:
            last = _last_use(tape, state, value, slot, end)
            _hold(tape, state, last + 1, slot + 1, sign * size)
    for index in range(record.makes_from, record.makes_to):
        value = tape.links[index]
        size = tape.values[value].size
        if size:
            last = _last_use(tape, state, value, slot, end)
            if last < slot:
                own_size += size
            elif slots[node, 0] > slot:
                _hold(tape, state, slot, last + 1, sign * size)
            else:
                before = _last_use(tape, state, value, slot, slot)
                _hold(tape, state, before + 1, slot, -sign * size)
    _hold(tape, state, slot, slot + 1, sign * own_size)
    state.cost += sign * record.cost
    tape.node_at[slot] = node if sign > 0 else EMPTY
    if sign > 0:
        ordinal = record.runs
        record.runs += 1
        while ordinal and slots[node, ordinal - 1] > slot:
            slots[node, ordinal] = slots[node, ordinal - 1]
            ordinal -= 1
        slots[node, ordinal] = slot


@inner
def _last_use(tape: RunTape, state: Any, value: int, slot: int, end: int) -> int:
    """The last slot before `end` that makes or reads the value as last made before `slot`."""
    record, last = tape.values[value], -1
    for ordinal in range(tape.nodes[record.maker].runs):
        made = tape.slots[record.maker, ordinal]
        if made >= slot:
            end = min(end, made)
            break
        last = made
    for link in range(record.readers_from, record.readers_to):
        reader = tape.links[link]
        for ordinal in range(tape.nodes[reader].runs):
            read = tape.slots[reader, ordinal]
            last = max(last, read if read < end else last)
    state.steps += 3 + record.readers_to - record.readers_from
    return last


@inner
def _hold(tape: RunTape, state: Any, start: int, stop: int, size: int) -> None:
    change = 0
    for slot in range(np.uint64(start), np.uint64(stop)):  # Unsigned, to vectorise.
        before = tape.excess[slot]
        tape.excess[slot] = before + size
        change += max(before + size, 0) - max(before, 0)
    state.overflow += change
    state.steps += 2 + max(stop - start, 0) // 8


@inner
def _random(state: Any) -> float:
    state.random = state.random * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return float(np.int64(state.random >> np.uint64(11)) * 2.0**-53)
