"""Runs a plan on a simulated mesh with NumPy alone, and compares it with the unplanned step.

    meshplan plan examples/small_mlp.json --devices cpu:2x2 --recipe fsdp/block -o plan.json
    python examples/run_plan.py examples/small_mlp.json plan.json [--seed 1]

It follows docs/formats.md. Bytes that a plan may not rely on are filled with NaN.
"""

import argparse
import itertools
import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]
Arrays = dict[str, np.ndarray]
Rank = tuple[int, ...]
Shards = dict[Rank, np.ndarray]
Held = dict[Rank, list[np.ndarray]]
"""Per rank and dim, a mask of the whole tensor's indices that the rank holds."""

NAN_BYTE = 0xFF

KERNELS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: a @ b,
    "linear": lambda x, weight, bias: x @ weight + bias,
    "transpose": lambda x: x.T,
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "tanh": np.tanh,
    "tanh_backward": lambda dy, y: dy * (1 - y * y),
    "dropout": lambda x, noise: (x * (noise > 0.2) / 0.8, (noise > 0.2) / 0.8),
    "sum_rows": lambda x: x.sum(0),
    "sum_of_squares": lambda x: (x * x).sum(),
    "double": lambda x: 2 * x,
    "sgd": lambda weight, gradient: np.subtract(weight, 0.1 * gradient, out=weight),
}


def apply(op: Json, operands: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    results = KERNELS[op["kind"]](*operands)
    return (results if isinstance(results, tuple) else (results,))[: len(op.get("outputs", ()))]


def run_unplanned(graph: Json, state: Arrays, batches: list[Arrays]) -> Arrays:
    """The updated state, the gradients summed over the batches, and the last batch's outputs."""
    tensors = {tensor["name"]: tensor for tensor in graph["tensors"]}
    known, generator = {name: array.copy() for name, array in state.items()}, random.Random(0)
    sums = {name: np.zeros(t["shape"]) for name, t in tensors.items() if "gradient_of" in t}

    def run(op: Json) -> None:
        operands = [known[name] for name in op["inputs"]]
        if op.get("random"):
            operands.append(
                np.random.default_rng(generator.getrandbits(32)).random(operands[0].shape)
            )
        known.update(zip(op.get("outputs", ()), apply(op, operands), strict=True))

    for batch in batches:
        known |= batch
        for op in (op for op in graph["ops"] if op.get("phase") != "optimizer"):
            run(op)
        sums = {name: total + known[name] for name, total in sums.items()}
    known |= sums
    for op in (op for op in graph["ops"] if op.get("phase") == "optimizer"):
        run(op)
    outputs = [name for name, tensor in tensors.items() if tensor.get("role") == "output"]
    return {name: known[name] for name in (*state, *sums, *outputs)}


class Mesh:
    """Every rank of a plan, each with its own arena."""

    def __init__(self, graph: Json, plan: Json) -> None:
        self.plan, self.ops = plan, {op["name"]: op for op in graph["ops"]}
        request = plan["summary"]["request"]
        levels = [level["size"] for level in request["devices"].get("levels", ())]
        self.axes = [n for n in request.get("options", {}).get("mesh") or levels if n > 1]
        self.ranks = list(itertools.product(*map(range, self.axes)))
        size_bytes = plan["arena"]["size_bytes"]
        self.arenas = {rank: np.full(size_bytes, NAN_BYTE, np.uint8) for rank in self.ranks}
        self.workspaces = {w["step"]: w for w in plan["arena"].get("workspaces", ())}
        self.steps = [step for phase in plan["phases"] for step in phase["steps"]]
        self.started = {s["target"]: at for at, s in enumerate(self.steps) if "source" in s}
        self.shards: dict[int, Shards] = {}
        self.delivered: dict[str, int] = {}
        self.generator, self.seeds = random.Random(0), dict[str, int]()
        self.phase, self.network_calls = "forward", 0

    def run(self, state: Arrays, batches: list[Arrays], order_seed: int | None = None) -> Arrays:
        """As `run_unplanned`. With a seed, the steps of each phase run in a random legal order."""
        given, phases = self.plan["given"], self.plan["phases"]
        shuffler = None if order_seed is None else random.Random(order_seed)
        ends = itertools.accumulate((len(phase["steps"]) for phase in phases), initial=0)
        spans = {p["name"]: span for p, span in zip(phases, itertools.pairwise(ends), strict=True)}

        def run_phase(name: str) -> None:
            self.phase = name
            for unit in self.order(range(*spans.get(name, (0, 0))), shuffler):
                self.execute(unit)

        for name, value in given.items():  # What has no state is an input or a standing sum.
            self.shards[value] = self.scatter(value, state.get(name, 0.0))
        for batch in batches:
            self.shards |= {given[name]: self.scatter(given[name], x) for name, x in batch.items()}
            run_phase("forward")
            run_phase("backward")
        run_phase("optimizer")
        results = self.delivered | {name: given[name] for name in state}
        return {name: self.assemble(value) for name, value in results.items()}

    def order(self, span: range, shuffler: random.Random | None) -> Iterator[list[int]]:
        """The steps as units: a bucket's starts are one, and so are its waits."""
        first_of = {t: b["targets"][0] for b in self.plan.get("buckets", ()) for t in b["targets"]}
        units, head = defaultdict[int, list[int]](list), {}
        for at in span:
            target = self.steps[at].get("target")
            head[at] = head[at - 1] if first_of.get(target, target) != target else at
            units[head[at]].append(at)
        sorter = TopologicalSorter[int](dict.fromkeys(units, ()))
        for before, after in (*self.data_flow(), *self.plan.get("ordering", ())):
            if before in span and after in span and head[before] != head[after]:
                sorter.add(head[after], head[before])
        sorter.prepare()
        ready: list[int] = []
        while ready := sorted([*ready, *sorter.get_ready()]):
            chosen = ready.pop(shuffler.randrange(len(ready)) if shuffler else 0)
            sorter.done(chosen)
            yield units[chosen]

    def data_flow(self) -> Iterator[tuple[int, int]]:
        made, base, users = dict[int, int](), dict[int, int](), defaultdict[int, list[int]](list)
        for at, step in enumerate(self.steps):
            read = [*step.get("inputs", ()), *(step[k] for k in ("source", "value") if k in step)]
            if step["do"] == "wait":
                read = [step["target"], self.steps[self.started[step["target"]]]["source"]]
            for value in read + step.get("values", []):
                if value in made:
                    yield made[value], at
                users[base.get(value, value)].append(at)
            for value in step.get("values", ()):
                yield from ((user, at) for user in users[value])
            for value in [step["target"]] if "target" in step else step.get("outputs", ()):
                made[value] = at
                if step["do"] == "view":
                    base[value] = base.get(read[0], read[0])

    def execute(self, unit: list[int]) -> None:
        step = self.steps[unit[0]]
        match step["do"]:
            case "view":
                op, source = self.ops[step["op"]], self.shards[step["inputs"][0]]
                for slot, value in enumerate(step["outputs"]):
                    self.shards[value] = {r: apply(op, [x])[slot] for r, x in source.items()}
            case "compute" | "recompute":
                self.spoil(self.workspaces.get(unit[0]))
                self.compute(step)
            case "start" | "offload" | "reload":
                for at in unit:
                    self.spoil(self.workspaces.get(at))
                    self.spoil(self.place(self.steps[at]["target"]))
            case "wait":  # Data moves at the last moment, so a source given up early shows.
                starts = [self.started[self.steps[at]["target"]] for at in unit]
                for at in starts:
                    self.spoil(self.workspaces.get(at))
                self.redistribute([self.steps[at] for at in starts])
            case "deliver":
                name = self.plan["values"][step["value"]]["tensor"]
                # A pass adds to the standing sum. The optimizer's phase hands over its reduction.
                sums = {} if self.phase == "optimizer" else self.plan["given"]
                self.delivered[name] = total = sums.get(name, step["value"])
                for rank in self.ranks if total != step["value"] else ():
                    self.shards[total][rank] += self.shards[step["value"]][rank]
            case "free":
                for value in step["values"]:
                    self.spoil(self.place(value))

    def compute(self, step: Json) -> None:
        op, outputs = self.ops[step["op"]], step.get("outputs", [])
        operands = [self.shards[value] for value in step["inputs"]]
        if op.get("random"):
            if step["do"] == "compute":
                self.seeds[op["name"]] = self.generator.getrandbits(32)
            noise = np.random.default_rng(self.seeds[op["name"]]).random(self.shape(outputs[0]))
            operands.append(self.scatter(outputs[0], noise))
        for value in outputs["overwrites" in step :]:
            self.spoil(self.place(value))
        results = {rank: apply(op, [x[rank] for x in operands]) for rank in self.ranks}
        for slot, value in enumerate(outputs):
            self.store(value, {rank: result[slot] for rank, result in results.items()})

    def redistribute(self, starts: list[Json]) -> None:
        """One copy or one bucket. Each hop is one collective, however many members there are."""
        hops, targets = starts[0].get("collectives", []), [start["target"] for start in starts]
        members = [self.shards[start["source"]] for start in starts]
        if self.plan["values"][targets[0]].get("on_host"):
            self.shards[targets[0]] = {rank: shard.copy() for rank, shard in members[0].items()}
            return None
        if [hop["kind"] for hop in hops] == ["all_reduce"]:
            return self.reduce_in_place(targets, members, hops[0]["axis"])
        have = [self.held(start["source"]) for start in starts]
        for index, hop in enumerate(hops):
            want = [self.held(s["target"], s["collectives"][index]["layout"]) for s in starts]
            members, have = self.exchange(hop["kind"], hop["axis"], members, have, want), want
        for target, shards in zip(targets, members, strict=True):
            self.store(target, shards)

    def exchange(
        self, kind: str, axis: int, members: list[Shards], have: list[Held], want: list[Held]
    ) -> list[Shards]:
        """Each peer sends a rank one message: what it has of all that the rank wants."""
        is_local = kind in ("slice", "mask")
        self.network_calls += not is_local
        results = [{rank: np.zeros(shape_of(w[rank])) for rank in self.ranks} for w in want]
        for rank in self.ranks:
            if kind == "mask" and rank[axis]:
                continue
            for peer in [rank] if is_local else self.group(rank, axis):
                sent = zip(members, have, want, strict=True)
                pieces = [x[peer][common(h[peer], w[rank])] for x, h, w in sent]
                message = np.concatenate(pieces, axis=None)
                for result, h, w in zip(results, have, want, strict=True):
                    where = common(w[rank], h[peer])
                    part = result[rank][where]
                    result[rank][where] = part + message[: part.size].reshape(part.shape)
                    message = message[part.size :]
        return results

    def reduce_in_place(self, targets: list[int], data: list[Shards], axis: int) -> None:
        """Copies the sources in, and sums the whole backing buffer with its padding."""
        self.network_calls += 1
        for target, shards in zip(targets, data, strict=True):
            self.store(target, shards)
        first, last = self.place(targets[0]), self.place(targets[-1])
        span = slice(first["offset"], last["offset"] + last["size_bytes"])
        backing = {
            r: self.arenas[r][span].view(self.shards[targets[0]][r].dtype) for r in self.ranks
        }
        sums = {r: sum(backing[peer] for peer in self.group(r, axis)) for r in self.ranks}
        for rank in self.ranks:
            backing[rank][...] = sums[rank]

    def group(self, rank: Rank, axis: int) -> list[Rank]:
        return [(*rank[:axis], index, *rank[axis + 1 :]) for index in range(self.axes[axis])]

    def scatter(self, value: int, whole: np.ndarray | float) -> Shards:
        whole = np.broadcast_to(whole, self.shape(value))
        return {rank: np.array(whole[np.ix_(*self.held(value)[rank])]) for rank in self.ranks}

    def assemble(self, value: int) -> np.ndarray:
        """The mean of the replicas, so that a single wrong one shows."""
        total, count = np.zeros(self.shape(value)), np.zeros(self.shape(value))
        for rank, shard in self.shards[value].items():
            total[np.ix_(*self.held(value)[rank])] += shard
            count[np.ix_(*self.held(value)[rank])] += 1
        return total / count

    def store(self, value: int, shards: Shards) -> None:
        place, self.shards[value] = self.place(value), {}
        dtype = self.plan["tensors"][self.plan["values"][value]["tensor"]]["dtype"]
        for rank, arena in self.arenas.items():
            room = arena[place["offset"] :][: place["size_bytes"]]
            home = np.ndarray(shape_of(self.held(value)[rank]), dtype, room)
            home[...], self.shards[value][rank] = shards[rank], home

    def spoil(self, place: Json | None) -> None:
        for arena in self.arenas.values():
            if place:
                arena[place["offset"] :][: place["size_bytes"]] = NAN_BYTE

    def place(self, value: int) -> Json:
        size_bytes = self.plan["values"][value].get("size_bytes", 0)
        return {"offset": self.plan["arena"]["offsets"][value], "size_bytes": size_bytes}

    def shape(self, value: int) -> tuple[int, ...]:
        return tuple(self.plan["tensors"][self.plan["values"][value]["tensor"]]["shape"])

    def held(self, value: int, layout: list[str] | None = None) -> Held:
        layout = layout or self.plan["values"][value].get("layout", [])
        return indices_held(self.shape(value), tuple(layout), tuple(self.axes))


@cache
def indices_held(shape: tuple[int, ...], layout: tuple[str, ...], axes: tuple[int, ...]) -> Held:
    held: Held = {}
    for rank in itertools.product(*map(range, axes)):
        cuts: dict[tuple[int, int, int], range] = {}
        for placement, ranks, index in zip(layout, axes, rank, strict=True):
            if placement[0] == "S":
                number, _, factor = placement[1:].partition(":")
                dim = int(number)
                outer, size = map(int, factor.split("x")) if factor else (1, shape[dim])
                whole = cuts.get((dim, outer, size), range(size))
                chunk = math.ceil(len(whole) / ranks)
                cuts[dim, outer, size] = whole[index * chunk : (index + 1) * chunk]
        held[rank] = masks = [np.ones(size, bool) for size in shape]
        for (dim, outer, size), part in cuts.items():
            masks[dim].reshape(outer, size, -1)[:, [i not in part for i in range(size)]] = False
    return held


def shape_of(masks: list[np.ndarray]) -> list[int]:
    return [int(np.count_nonzero(mask)) for mask in masks]


def common(own: list[np.ndarray], other: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Indexes the part of one shard that another shard holds too."""
    return np.ix_(*(theirs[ours] for ours, theirs in zip(own, other, strict=True)))


def example_data(graph: Json, passes: int) -> tuple[Arrays, list[Arrays]]:
    """Random parameters, and a random batch per pass."""
    generator = np.random.default_rng(0)

    def draw(*roles: str) -> Arrays:
        chosen = (tensor for tensor in graph["tensors"] if tensor.get("role") in roles)
        return {tensor["name"]: generator.normal(0, 0.4, tensor["shape"]) for tensor in chosen}

    return draw("parameter", "buffer", "state"), [draw("input") for _ in range(passes)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a plan, and check it against the graph.")
    parser.add_argument("graph", type=Path)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--seed", type=int, help="Run the steps in a random legal order.")
    options = parser.parse_args()
    graph, plan = (json.loads(path.read_bytes()) for path in (options.graph, options.plan))
    data = example_data(graph, plan["phases"][0].get("repeat", 1))
    mesh = Mesh(graph, plan)
    expected, found = run_unplanned(graph, *data), mesh.run(*data, options.seed)
    error = np.max([np.abs(found[name] - array).max() for name, array in expected.items()])
    print(f"{len(mesh.ranks)} ranks, {mesh.network_calls} collectives, largest error {error:.1e}")
    raise SystemExit(0 if error < 1e-9 else 1)


if __name__ == "__main__":
    main()
