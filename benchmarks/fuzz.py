"""Feeds damaged input to each of our parsers, and Schemathesis's requests to a real service.

    python -m benchmarks.fuzz [--cases 10000] [--examples 50] [--seed 0]

A parser may accept its input or refuse it. Any other exception is a crash.
"""

import argparse
import contextlib
import copy
import gzip
import io
import json
import random
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import meshplan
from meshplan.cli import inputs as formats
from meshplan.schemas.document import decompress
from meshplan.schemas.job import OPEN_STATES
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.request import Pins
from meshplan.schemas.rule import bind, normalise
from meshplan.service.jobs.intake import GraphReader, read_submission
from meshplan.service.jobs.screening import screen
from meshplan.service.limits import Limits
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.resolve import resolve_budget
from tests.schemas.examples import DEVICES_FILE, mlp, mlp_json
from tests.service.postgresql import KINDS, new_database
from tests.service.running import Server
from tests.solver.graphs import random_graph

ODD_TEXTS = [
    *"()[]{},;:!_-+.*?\"'\\/|\t\n\r\0 xeRPS019\ud800\ufeff\u0663\u00b2\u0130",
    *("->", "9" * 19, "9" * 5000, "e999", "nan", "inf", "GiB", "S0:0x0", ":0", "a " * 99),
]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 0.5, 2**31, 2**56, 2**63, 10**4299, 1e308, 5e-324),
    *(float("nan"), float("inf"), "", "\0", "\ud800", "x" * 2000, [], [[]], [0], [0, 0], {}),
]
PINS = [
    {"op": "u*", "recompute": "always", "scope": "layers.[0-3]"},
    {"tensor": "w?", "layout": ["S0"], "bucket": "one", "preserve": True},
]
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance"
)


def mutate_text(rng: random.Random, text: str) -> str:
    start = rng.randint(0, len(text))
    end = start + rng.choice([0, 0, 1, 1, 2, 8, len(text)])
    other = rng.randint(0, len(text))
    return (
        text[:start] + rng.choice(["", text[other : other + 6], rng.choice(ODD_TEXTS)]) + text[end:]
    )


def mutate_json(rng: random.Random, content: Any) -> Any:
    """Changes one place, most often to something that stands under the same key elsewhere."""
    root = [copy.deepcopy(content)]
    places, holders = [], [root]
    for holder in holders:
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            holders += [holder[key]] if isinstance(holder[key], list | dict) else []
    holder, key = rng.choice(places)
    donor, donor_key = rng.choice(places)
    cousin = rng.choice([other[name] for other, name in places if name == key])
    match rng.randrange(8):
        case 0 if holder is not root:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        case 1 | 2 if isinstance(holder, dict) and isinstance(donor, dict):
            holder[donor_key] = copy.deepcopy(donor[donor_key])
        case 3 if isinstance(holder[key], str):
            holder[key] = mutate_text(rng, holder[key])
        case 4 | 5:
            holder[key] = copy.deepcopy(cousin)
        case _:
            holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return root[0]


class Parser(NamedTuple):
    read: Callable[[Any], object]
    samples: list[Any]
    """Sound input: text, a file's bytes, or the content of a JSON file."""
    refusal: type[Exception] = meshplan.MeshplanError

    def damaged(self, rng: random.Random) -> str | bytes:
        sample = rng.choice(self.samples)
        content = sample.decode() if isinstance(sample, bytes) else sample
        mutate = mutate_text if isinstance(content, str) else mutate_json
        for _ in range(rng.choice([1, 1, 2, 4])):
            content = mutate(rng, content)
        if isinstance(sample, str):
            return content
        text = content if isinstance(sample, bytes) else json.dumps(content)
        data = text.encode(rng.choice(["utf-8"] * 20 + ["utf-16"]), "surrogatepass")
        data = bytearray(gzip.compress(data, 1, mtime=0) if rng.random() < 0.1 else data)
        if data and rng.random() < 0.1:
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data)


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
        "preset": Parser(preset_devices, ["h100:4x8", "a100-40gb:16", "cpu"]),
        "pins": Parser(Pins.from_bytes, [PINS, {"pins": PINS}]),
        "rule": Parser(_bind, ["m k!, k n -> m n", "(a:4 b) _ -> a b 0"], ValueError),
        "layout": Parser(
            lambda text: parse_layout(tuple(text.split()), (32, 6, 0)),
            ["S0:4x8 R", "P S1"],
            ValueError,
        ),
        "size": Parser(resolve_budget, ["40GiB", "1.5 gb", "8e9", ".5Ti"]),
        "xla": Parser(_read_public, [{"problem": sharding}]),
        "node-link": Parser(_read_public, [node_link]),
        "buffers": Parser(_read_public, [b'id,lower,upper,size\n"a,b",0,3,4\nc,1,2,8.0\n']),
    }


def fuzz(parser: Parser, cases: int, seed: int) -> int:
    """How many inputs were accepted. A crash is raised, with its input."""
    rng, accepted = random.Random(seed), 0
    for _ in range(cases):
        data = parser.damaged(rng)
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(parser.refusal):
                parser.read(data)
                accepted += 1
        except Exception as error:
            error.add_note(f"The input: {data!r}")
            raise
    return accepted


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
    for state in OPEN_STATES:
        for left in server.client.list_jobs(state=state):
            server.client.cancel_job(left.id)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.rpartition("Test cases:")[2].strip().splitlines()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000, help="For each parser.")
    parser.add_argument("--examples", type=int, default=50, help="For each route.")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    for name, target in parsers(meshplan.plan(mlp(), "h100:4", "6.25GiB")).items():
        accepted = fuzz(target, flags.cases, flags.seed)
        print(f"{name}: no crash in {flags.cases:,} inputs, of which {accepted:,} were accepted")
    for kind in KINDS if flags.examples else ():
        with new_database(kind) as database, Server(database.url, log_level="error") as server:
            outcome = schemathesis(server, flags.examples, flags.seed, "coverage,fuzzing,stateful")
        print(f"Schemathesis on {kind}: {outcome}")


if __name__ == "__main__":
    main()
