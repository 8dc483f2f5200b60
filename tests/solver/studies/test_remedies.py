import math

import pytest

from meshplan import Graph
from meshplan.schemas.plan import Answer
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.studies.rebatch import batch_of
from meshplan.solver.studies.remedies import RemedyStudy
from meshplan.solver.studies.study import run_study
from tests.schemas.examples import mlp, mlp_json
from tests.service.canned import canned_plan, canned_summary
from tests.solver.graphs import devices

GRAPH = mlp()


def remedies(fits, on="h100:4", has_time=True, graph=GRAPH, **options):
    def solve(graph, request, start):
        assert request.graph_hash == graph.hash
        assert math.prod(request.mesh) == request.devices.count
        plan = canned_plan(request) if fits(graph, request) else None
        return Answer(plan.summary if plan else canned_summary(request, "infeasible"), plan)

    study = RemedyStudy(graph, resolve_request(graph.hash, on, "4GiB", options=Options(**options)))
    attempts, plans = run_study(study, graph, solve, lambda: not has_time)
    assert not plans
    return study.result(attempts)


def changes(*arguments, **options):
    return {remedy.kind: remedy.change for remedy in remedies(*arguments, **options).found}


@pytest.mark.parametrize(
    ("on", "needed", "options", "change"),
    [
        ("h100", 3, {}, "h100:3"),
        ("h100:4", 9, {}, "h100:2x8"),
        ("h100:2x8", 33, {}, "h100:5x8"),
        ("h100:8", 9, {"mesh": (2, 4)}, "h100:2x8, mesh 4x4"),
        ("h100:8", 9, {"pins": [{"tensor": "x", "layout": ["R"]}]}, "h100:2x8, mesh 16"),
        (devices(2, 2), 7, {}, "devices:4x2"),
    ],
)
def test_the_fewest_devices_that_fit_are_found(on, needed, options, change):
    found = changes(lambda _, request: request.devices.count >= needed, on, **options)
    assert found == {"devices": change}


@pytest.mark.parametrize(("most", "found"), [(3, "3"), (103, "100"), (16_000, "15,872")])
def test_the_largest_batch_that_fits_is_found(most, found):
    change = changes(lambda graph, _: batch_of(graph) <= most)["batch"]
    assert change.startswith(f"a batch of {found}, from 65,536")


def test_no_size_is_advised_that_only_a_deep_plan_reaches():
    found = changes(lambda _, asked: asked.options.deep or asked.devices.count >= 6)
    assert found == {"devices": "h100:6"}


def test_only_the_pins_in_the_way_are_dropped():
    pins = [{"op": name, "recompute": "never"} for name in "abcd"]
    found = changes(lambda _, asked: {p.op for p in asked.options.pins} <= {"a", "c"}, pins=pins)
    assert [name for name in "abcd" if f'"{name}"' in found["pins"]] == ["b", "d"]


def test_a_search_that_fails_is_told_from_one_that_had_no_time():
    assert remedies(lambda *_: False) == ((), (), ("devices", "batch"))
    assert remedies(pytest.fail, has_time=False) == ((), ("devices", "batch"), ())


def test_a_graph_that_cannot_take_another_batch_is_not_said_to_have_tried_one():
    content = mlp_json()
    content["tensors"].append({"name": "seen", "shape": [65536, 4096], "role": "buffer"})
    note = {"inputs": ["x", "seen"], "updates": [1], "rule": "b d, b d ->"}
    content["ops"].append({"name": "note", "kind": "copy"} | note)
    assert remedies(lambda *_: False, graph=Graph.parse(content)) == ((), (), ("devices",))
