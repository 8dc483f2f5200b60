"""Feeds damaged input to each of our parsers, and Schemathesis's requests to a real service.

    python -m benchmarks.fuzz [--cases 10000] [--bodies 500] [--examples 50] [--seed 0]

A parser may accept its input or refuse it. Any other exception is a crash, and one that takes
10 s over an input hangs. The service must answer damaged ONNX and YAML with no 5xx.
"""

import argparse
import contextlib
import faulthandler
import io
import json
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import onnx

import meshplan
from benchmarks.support.damage import (
    damaged_file,
    damaged_json,
    damaged_onnx,
    damaged_text,
    damaged_yaml,
)
from meshplan.cli import inputs as formats
from meshplan.schemas.document import decompress
from meshplan.schemas.job import OPEN_STATES
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.request import Pins
from meshplan.schemas.rule import bind, normalise
from meshplan.service.jobs.intake import GraphReader, YamlReader, read_submission
from meshplan.service.jobs.screening import screen
from meshplan.service.limits import Limits
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.resolve import resolve_budget
from tests.adapters.onnx import test_onnx, test_onnx_runtime_ops
from tests.adapters.onnx.models import convnet, model
from tests.schemas.examples import DEVICES_FILE, mlp, mlp_json
from tests.service.postgresql import KINDS, new_database
from tests.service.running import Server
from tests.solver.graphs import random_graph

PINS = [
    {"op": "u*", "recompute": "always", "scope": "layers.[0-3]"},
    {"tensor": "w?", "layout": ["S0"], "bucket": "one", "preserve": True},
]
BRANCHES = """g (float[4, 6] x) => (float[] y) <int64 one = {1}, int64[1] first = {0}> {
    size = Size (x)
    steps = Range (one, size, one)
    sizes = Shape (x)
    rows = Gather (sizes, first)
    twice = Tile (steps, rows)
    most = ReduceMax <keepdims = 0> (twice)
    is_long = Greater (most, one)
    y = If (is_long) <
        then_branch = a () => (float[] p) { p = mine.Twice (x) },
        else_branch = b () => (float[] q) { q = Neg (x) } >
}
<domain: "mine", opset_import: ["": 18]> Twice (u) => (v) { v = Add (u, u) }"""
HANG_S = 10
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance"
)


class Parser(NamedTuple):
    read: Callable[[Any], object]
    samples: list[Any]
    damage: Callable[[random.Random, Any], Any] = damaged_json
    refusal: type[Exception] = meshplan.MeshplanError

    def damaged(self, rng: random.Random) -> Any:
        return self.damage(rng, rng.choice(self.samples))


def _as_a_body(reader):
    def read(body: bytes) -> object:
        screen(io.BytesIO(body), Limits())
        return reader(body, Limits())

    return read


def _read_public(data: bytes) -> object:
    return formats._read(decompress(data), None)


def _bind(text: str) -> None:
    for inputs, outputs in ((((8, 6), (6, 4)), ((8, 4),)), (((24, 0),), ((4, 6, 0),))):
        with contextlib.suppress(ValueError):
            return bind(normalise(text), inputs, outputs)
    raise ValueError(text)


def _models() -> list[onnx.ModelProto]:
    """One for each of the tests' nodes, and some with folded shapes, branches and functions."""
    models = [
        model(f"g ({inputs}) => (float[] y) {test_onnx.CONSTANTS} {{ {node} }}", opset=23)
        for inputs, node, _ in test_onnx.NODES
    ]
    models += [test_onnx_runtime_ops.one_node(*row[:2]) for row in test_onnx_runtime_ops.NODES]
    net = convnet()
    sizes = net.graph.input[0].type.tensor_type.shape.dim
    for dim, size in zip(sizes, (8, 3, 32, 32), strict=True):
        dim.dim_value = size
    return models + [net, model(BRANCHES)] * 12


def parsers(plan: meshplan.Plan) -> dict[str, Parser]:
    """`plan` is one for the example graph."""
    graphs = [mlp_json(), json.loads(random_graph(3, layers=2).to_bytes())]
    table = [{"inputs": ["S0", "R"], "outputs": ["S0"]}]
    graphs.append(mlp_json() | {"metadata": {"note": [1]}})
    graphs[-1]["ops"][0] |= {"rule": None, "linear": [], "strategies": table}
    devices, graph = json.loads(DEVICES_FILE.read_text()), mlp()
    options = {"mesh": [2, 2], "recipe": "fsdp/block", "pins": PINS, "accumulate": 2}
    request = {"graph": graph.hash, "devices": "h100:4", "memory": "6GiB", "time_limit_s": 5}
    sharding = {
        "nodes": {"costs": [[1, 9], [3]], "usages": [[6, 1], [6]], "intervals": [[0, 2], [1, 3]]},
        "edges": {"nodes": [[0, 1], [1, 0]], "costs": [[0, 10**18], [0, 1]]},
        "usage_limit": 7,
    }
    node_link = {
        "graph": {"order": ["a", 1, "c"]},
        "nodes": [{"id": name, "cost_cpu": 1.5, "cost_ram": 4} for name in ("a", 1, "c")],
        "links": [{"source": "a", "target": 1}, {"source": 1, "target": "c"}],
    }
    return {
        "graph": Parser(_as_a_body(GraphReader()), graphs),
        "request": Parser(
            _as_a_body(read_submission),
            [request | {"options": options}, request | {"devices": devices}],
        ),
        "plan": Parser(
            lambda data: meshplan.verify(graph, meshplan.Plan.from_bytes(data)),
            [json.loads(plan.to_bytes())],
        ),
        "devices": Parser(meshplan.Devices.from_bytes, [devices]),
        "preset": Parser(preset_devices, ["h100:4x8", "a100-40gb:16", "cpu"], damaged_text),
        "pins": Parser(Pins.from_bytes, [PINS, {"pins": PINS}]),
        "rule": Parser(_bind, ["m k!, k n -> m n", "(a:4 b) _ -> a b 0"], damaged_text, ValueError),
        "layout": Parser(
            lambda text: parse_layout(tuple(text.split()), (32, 6, 0)),
            ["S0:4x8 R", "P S1"],
            damaged_text,
            ValueError,
        ),
        "size": Parser(resolve_budget, ["40GiB", "1.5 gb", "8e9", ".5Ti"], damaged_text),
        "xla": Parser(_read_public, [{"problem": sharding}]),
        "node-link": Parser(_read_public, [node_link]),
        "buffers": Parser(
            _read_public, ['id,lower,upper,size\n"a,b",0,3,4\nc,1,2,8.0\n'], damaged_file
        ),
        "onnx": Parser(_as_a_body(GraphReader()), _models(), damaged_onnx),
        "yaml request": Parser(
            _as_a_body(YamlReader(read_submission)),
            [request | {"options": options}, request | {"devices": devices}],
            damaged_yaml,
        ),
        "yaml devices": Parser(meshplan.Devices.from_bytes, [devices], damaged_yaml),
        "yaml pins": Parser(Pins.from_bytes, [PINS * 2, {"pins": PINS}], damaged_yaml),
    }


def fuzz(parser: Parser, cases: int, seed: int) -> int:
    """How many inputs were accepted. A crash is raised, with its input."""
    rng, accepted = random.Random(seed), 0
    for _ in range(cases):
        data = parser.damaged(rng)
        # This ends even native code that is stuck, and says where.
        faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.__stderr__)
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(parser.refusal):
                parser.read(data)
                accepted += 1
        except Exception as error:
            error.add_note(f"The input: {data!r}")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
    return accepted


def post_damaged(server: Server, known: dict[str, Parser], bodies: int, seed: int) -> Counter[int]:
    """Counts the statuses with which a service answers so many damaged bodies of each format."""
    rng, statuses = random.Random(seed), Counter[int]()
    server.http.post("/v1/graphs", content=mlp().to_bytes())
    for name, path, media_type in (
        ("onnx", "/v1/graphs", "application/octet-stream"),
        ("yaml request", "/v1/jobs", "application/yaml"),
    ):
        for _ in range(bodies):
            body = known[name].damaged(rng)
            reply = server.http.post(path, content=body, headers={"Content-Type": media_type})
            assert not reply.is_server_error, (reply.text, body)
            statuses[reply.status_code] += 1
    _cancel_all(server)
    return statuses


def _cancel_all(server: Server) -> None:
    for state in OPEN_STATES:
        for left in server.client.list_jobs(state=state):
            server.client.cancel_job(left.id)


def schemathesis(server: Server, examples: int, seed: int, phases: str) -> str:
    """Its closing lines. Some calls get a stored graph, job and plan, so as to succeed."""
    job = server.await_end(server.submit(mlp()))
    settings = f"""
        dictionaries.hashes.values = ["{job.request.graph_hash}"]
        dictionaries.ids.values = ["{job.id}", "{job.plan_id}"]
        dictionaries.devices.values = ["h100:4", "cpu"]
        [parameters]
        "path.hash" = {{ dictionary = "hashes", probability = 0.6 }}
        "path.id" = {{ dictionary = "ids", probability = 0.6 }}
        "body.graph" = {{ dictionary = "hashes", probability = 0.6 }}
        "body.devices" = {{ dictionary = "devices", probability = 0.6 }}
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "schemathesis.toml").write_text(settings)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        flags = ["--checks", CHECKS, "--phases", phases, "-n", str(examples), "--seed", str(seed)]
        done = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
    _cancel_all(server)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.rpartition("Test cases:")[2].strip().splitlines()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000, help="For each parser.")
    parser.add_argument("--bodies", type=int, default=500, help="Of ONNX, and of YAML.")
    parser.add_argument("--examples", type=int, default=50, help="For each route.")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    faulthandler.enable()
    known = parsers(meshplan.plan(mlp(), "h100:4", "6.25GiB"))
    for name, target in known.items():
        accepted = fuzz(target, flags.cases, flags.seed)
        print(f"{name}: no crash in {flags.cases:,} inputs, of which {accepted:,} were accepted")
    for kind in KINDS if flags.examples else ():
        with new_database(kind) as database, Server(database.url, log_level="error") as server:
            statuses = post_damaged(server, known, flags.bodies, flags.seed)
            print(f"Damaged ONNX and YAML on {kind}, by status: {dict(sorted(statuses.items()))}")
            outcome = schemathesis(server, flags.examples, flags.seed, "coverage,fuzzing,stateful")
        print(f"Schemathesis on {kind}: {outcome}")


if __name__ == "__main__":
    main()
