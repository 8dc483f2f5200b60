"""A plan says how its graph was captured; one of release 0.1.0 has that read from its contents."""

import gzip
import json

import pytest

from meshplan.schemas.graph import Capture, Graph
from meshplan.schemas.plan import Plan
from meshplan.solver import solve
from meshplan.solver.studies.rebatch import rebatch
from tests.simulator.test_released import FOLDER
from tests.solver.graphs import mlp, request

RECORD = Capture(optimizer="sgd", autocast="float16", loss_fn=True, threads=7, vector_floats=8)
DERIVED = Capture(routes_experts=False, derived=True)


def released(name):
    return gzip.decompress((FOLDER / f"{name}.plan.json.gz").read_bytes()).decode()


def plan_of(graph):
    return solve(graph, request(graph, recipe="ddp/none"), workers=1).plan


def test_the_record_goes_from_graph_to_plan_and_changes_no_hash():
    bare = mlp(blocks=0)
    graph = Graph.from_bytes(bare.model_copy(update={"capture": RECORD}).to_bytes())
    plan, bare_plan = Plan.from_bytes(plan_of(graph).to_bytes()), plan_of(bare)
    assert (graph.hash, plan.id) == (bare.hash, bare_plan.id)
    assert plan.capture == rebatch(graph, 8).capture == RECORD
    assert bare_plan.capture == DERIVED.model_copy(update={"portable": True})
    assert bare_plan.with_capture_of(graph).capture == plan.with_capture_of(bare).capture == RECORD


def test_a_record_of_defaults_is_still_a_record():
    plan = plan_of(mlp(blocks=0).model_copy(update={"capture": Capture()}))
    assert Plan.from_bytes(plan.to_bytes()).capture == Capture()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("attention", {}),
        ("mlp-mixed", {"optimizer": "sgd", "precision": "bf16-mixed"}),
        ("mlp-autocast", {"optimizer": "sgd", "autocast": "bfloat16"}),
        ("tokens-autocast", {"optimizer": "sgd", "autocast": "bfloat16"}),
        ("norm-mixed", {"optimizer": "sgd", "precision": "bf16-mixed"}),
        ("half-infer", {"mode": "infer", "optimizer": "none", "autocast": "float16"}),
        ("bf16", {"precision": "bf16", "portable": True}),
        ("held", {"optimizer": "none"}),
        ("llama-source", {"optimizer": "none", "precision": "bf16-mixed", "loss_only": True}),
    ],
)
def test_a_released_plan_gets_the_settings_of_its_capture_and_keeps_its_id(name, settings):
    plan = Plan.load(FOLDER / f"{name}.plan.json.gz")
    assert "capture" not in json.loads(released(name))
    assert plan.capture == DERIVED.model_copy(update=settings)
    assert plan.id == Plan.from_bytes(plan.to_bytes()).id == plan.summary.plan_id


@pytest.mark.parametrize(
    ("old", "new", "field", "value"),
    [
        ("1/relu", "1/cudnn_batch_norm", "portable", False),
        ("1/relu", "1/routed_matmul#2", "routes_experts", True),
        ('"output":{', '"loss_fn.input":{"shape":[],"dtype":"bool","role":"input"},"output":{',
         "loss_fn", True),
    ],
)  # fmt: skip
def test_names_in_a_released_plan_tell_of_its_capture(old, new, field, value):
    text = released("bf16")
    assert getattr(Plan.from_bytes(text.encode()).capture, field) != value
    assert getattr(Plan.from_bytes(text.replace(old, new).encode()).capture, field) == value


def test_a_damaged_plan_is_read_so_that_the_verifier_can_refuse_it():
    content = json.loads(released("mlp-mixed"))
    del content["values"][3:], content["tensors"]["0.weight"]
    assert Plan.parse(content).capture.derived
