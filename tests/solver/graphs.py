"""Small graphs for the solver's and the verifier's tests."""

import math
import random

from meshplan.schemas.devices import Devices, Host, Level
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Options, Request


class Builder:
    """Writes a forward pass; `finish` derives its backward pass."""

    def __init__(self):
        self.tensors, self.ops, self._tape = {}, [], []
        self.scope = ""

    def tensor(self, shape, role="activation", name=None, **fields):
        name = name or f"t{len(self.tensors)}"
        self.tensors[name] = {"name": name, "shape": list(shape), "role": role, **fields}
        return name

    def shape(self, name):
        return self.tensors[name]["shape"]

    def op(self, kind, inputs, shape, rule, phase="forward", **fields):
        output = self.tensor(shape)
        self.ops.append(
            {"name": f"{kind}{len(self.ops)}", "kind": kind, "inputs": inputs, "outputs": [output],
             "rule": rule, "phase": phase, "scope": self.scope, **fields}
        )  # fmt: skip
        return output

    def input(self, rows, columns):
        return self.tensor([rows, columns], "input", batch_dim=0)

    def pointwise(self, kind, inputs, phase="forward", **fields):
        shape = self.shape(inputs[0])
        rule = ", ".join(["a b"] * len(inputs)) + " -> a b"
        fields = {"flops": math.prod(shape), **fields}
        return self.op(kind, inputs, shape, rule, phase, **fields)

    def linear(self, x, columns, cast=False):
        (m, k), n = self.shape(x), columns
        parameter = w = self.tensor([k, n], "parameter")
        if cast:
            w = self.pointwise("cast", [w], linear=[[0]])
        y = self.op("mm", [x, w], [m, n], "m k, k n -> m n", flops=2 * m * k * n)

        def backward(dy):
            xt = self.op("t", [x], [k, m], "m k -> k m", "backward", view=True)
            dw = self.op("mm", [xt, dy], [k, n], "k m, m n -> k n", "backward", flops=2 * m * k * n)
            self.tensors[dw].update(role="gradient", gradient_of=parameter)
            if self.tensors[x]["role"] == "input":
                return {}
            rule = "m n, k n -> m k"
            return {x: self.op("mm", [dy, w], [m, k], rule, "backward", flops=2 * m * k * n)}

        return self._record(y, backward)

    def activation(self, x, saves="input", in_place=False, **fields):
        overwrites = [0] if in_place else []
        y = self.pointwise("act", [x], overwrites=overwrites, **fields)

        def backward(dy):
            saved = x if saves == "input" else y
            return {x: self.pointwise("dact", [dy, saved], "backward", overwrites=overwrites)}

        return self._record(y, backward)

    def add(self, x, y):
        z = self.pointwise("add", [x, y], linear=[[0, 1]], overwrites=[0, 1])
        return self._record(z, lambda dz: {x: dz, y: dz})

    def _record(self, output, backward):
        self._tape.append((output, backward, self.scope))
        return output

    def finish(self, y, optimizer=False, seed_reads_result=True):
        self.scope = ""
        shape = self.shape(y)
        loss = self.op("sum", [y], [], "a b ->", flops=math.prod(shape))
        self.tensors[loss]["role"] = "output"
        if seed_reads_result:
            gradients = {y: self.pointwise("seed", [y], "backward")}
        else:
            gradients = {y: self.op("seed", [], shape, "-> a b", "backward")}
        for output, backward, scope in reversed(self._tape):
            self.scope = scope
            if output not in gradients:
                continue
            for name, gradient in backward(gradients[output]).items():
                if name in gradients:
                    pair = [gradients[name], gradient]
                    gradient = self.pointwise("add", pair, "backward", linear=[[0, 1]])
                gradients[name] = gradient
        for gradient in [t for t in self.tensors.values() if t["role"] == "gradient"] * optimizer:
            parameter, shape = gradient["gradient_of"], gradient["shape"]
            states = [self.tensor(shape, "state", state_of=parameter) for _ in range(2)]
            self.ops.append(
                {"name": f"adam.{parameter}", "kind": "adam", "phase": "optimizer", "impure": True,
                 "inputs": [parameter, gradient["name"], *states], "updates": [0, 2, 3],
                 "rule": "a b, a b, a b, a b ->", "workspace_bytes": 4 * math.prod(shape)}
            )  # fmt: skip
        return self.graph()

    def graph(self, **fields):
        return Graph.parse({"tensors": list(self.tensors.values()), "ops": self.ops, **fields})


def mlp(rows=64, width=32, hidden=128, blocks=2, cast=False, optimizer=True):
    """Residual blocks of two matmuls."""
    build = Builder()
    x = build.linear(build.input(rows, width), width, cast)
    for block in range(blocks):
        build.scope = f"layers.{block}"
        h = build.activation(build.linear(x, hidden, cast), in_place=True)
        x = build.add(x, build.linear(h, width, cast))
    return build.finish(x, optimizer)


def chain(layers, elements=1024):
    """Equal layers of one second each, whose backward reads their input."""
    build = Builder()
    x = build.input(1, elements)
    for _ in range(layers):
        x = build.activation(x, time_s=1.0)
    return build.finish(x, seed_reads_result=False)


def random_graph(seed, layers=3):
    """A few layers of random kinds and sizes, with uneven dims among them."""
    rng = random.Random(seed)
    build = Builder()
    sizes = [3, 8, 12, 16, 40]
    x = build.linear(build.input(rng.choice(sizes[1:]), rng.choice(sizes)), rng.choice(sizes),
                     cast=rng.random() < 0.3)  # fmt: skip
    made = [x]
    for _ in range(layers - 1):
        kind = rng.random()
        twins = [other for other in made[:-1] if build.shape(other) == build.shape(x)]
        if kind < 0.3:
            x = build.linear(x, rng.choice(sizes), cast=rng.random() < 0.5)
        elif kind < 0.5 and twins:
            x = build.add(x, rng.choice(twins))
        else:
            x = build.activation(
                x, rng.choice(["input", "output"]), rng.random() < 0.6,
                flops=rng.choice([1, 4]) * math.prod(build.shape(x)),
                workspace_bytes=rng.choice([0, 0, 100]), random=rng.random() < 0.2,
            )  # fmt: skip
        made.append(x)
    return build.finish(x, rng.random() < 0.3, rng.random() < 0.5)


def devices(*mesh, flops_per_s=1e6, link=1e5, latency_s=1e-5, memory_bandwidth=1e7, host=None):
    levels = [
        Level(size=size, bandwidth_bytes_per_s=link * 4**axis, latency_s=latency_s)
        for axis, size in enumerate(mesh)
    ]
    return Devices(
        memory_bytes=2**50, flops_per_s={"float32": flops_per_s}, launch_s=1e-5,
        memory_bandwidth_bytes_per_s=memory_bandwidth, levels=levels, host=host,
    )  # fmt: skip


def host(rate=1e6, memory=2**40):
    return Host(memory_bytes=memory, bandwidth_bytes_per_s=rate)


def with_variants(graph, kind="sum"):
    """The graph, in which the first op of that kind trades time for workspace."""
    content = graph.model_dump(exclude_defaults=True)
    op = next(op for op in content["ops"] if op["kind"] == kind)
    size_bytes = 64 * graph.tensor_by_name[op["inputs"][0]].size_bytes
    op["variants"] = [
        {"pieces": n, "flops": op["flops"], "rereads": [0], "workspace_bytes": size_bytes // n}
        for n in (1, 4, 32)
    ]
    return Graph.parse(content)


def request(graph, on=None, memory=2**40, time_limit_s=60, **options):
    return Request(
        graph_hash=graph.hash, devices=on or devices(), memory_budget_bytes=memory,
        time_limit_s=time_limit_s, options=Options(**options),
    )  # fmt: skip
