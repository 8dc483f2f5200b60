import math
import time

import pytest

from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.studies.rebatch import batch_of
from meshplan.solver.studies.remedies import find_remedies
from tests.schemas.examples import mlp
from tests.service.canned import canned_plan, canned_summary
from tests.solver.graphs import devices

GRAPH = mlp()


def remedies(fits, on="h100:4", deadline=math.inf, **options):
    def solve(graph, request):
        assert request.graph_hash == graph.hash
        assert math.prod(request.mesh) == request.devices.count
        if fits(graph, request):
            return canned_plan(request).summary
        return canned_summary(request, "infeasible")

    refused = resolve_request(GRAPH.hash, on, "4GiB", options=Options(**options))
    return find_remedies(GRAPH, refused, solve, deadline)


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
    assert remedies(pytest.fail, deadline=time.monotonic()) == ((), ("devices", "batch"), ())
