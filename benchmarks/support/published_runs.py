"""Training runs that others measured, and meshplan's plan for each."""

import csv
import json
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from meshplan.solver.studies.rebatch import rebatch

CAPTURED_BATCH = 8
# Every run is planned, whether or not it fits.
AMPLE_BYTES = 2**44


class MptRun(NamedTuple):
    model: str
    hidden: int
    layers: int
    heads: int
    seq: int
    device: str
    gpus: int
    micro_batch: int
    accumulation: int
    recipe: str
    tokens_per_s_per_gpu: int

    @property
    def step_time_s(self) -> float:
        return self.micro_batch * self.accumulation * self.seq / self.tokens_per_s_per_gpu

    def graph(self, cache: Path) -> Graph:
        config = {
            "model_type": "gpt2",
            "n_embd": self.hidden,
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_positions": self.seq,
            "vocab_size": 50368,
            "activation_function": "gelu",
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
        }
        name = f"mpt-{self.hidden}x{self.layers}x{self.heads}"
        path = cache / f"{name}-{self.seq}.config.json"
        path.write_text(json.dumps(config))
        graph = captured(path, self.seq, cache / f"{name}-{self.seq}.json.gz")
        return rebatch(graph, self.gpus * self.micro_batch)

    def plan(self, graph: Graph) -> Plan:
        devices = f"{self.device}:{self.gpus}"
        return planned(
            graph, devices, runtime="llm-foundry", recipe=self.recipe, accumulate=self.accumulation
        )


def mpt_runs(data: Path) -> list[MptRun]:
    types = MptRun.__annotations__
    with (data / "published/mpt-training-runs.csv").open(newline="") as file:
        return [MptRun(*(types[k](row[k]) for k in types)) for row in csv.DictReader(file)]


@lru_cache(maxsize=1)
def captured(config: Path, seq: int, path: Path) -> Graph:
    """As `meshplan capture --exact` would write it, once: no run had its loss in chunks."""
    if not path.exists():
        from meshplan.adapters.pytorch import capture_source

        capture_source(f"hf:{config}", batch=CAPTURED_BATCH, seq=seq, exact=True).save(path)
    return Graph.load(path)


def planned(graph: Graph, devices: str | Devices, **options: Any) -> Plan:
    request = resolve_request(graph.hash, devices, AMPLE_BYTES, options=Options(**options))
    plan = solve(graph, request).plan
    assert plan is not None, "a recipe always fits in ample memory"
    return plan
