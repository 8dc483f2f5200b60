import pytest

from meshplan.report.words import in_words, where
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from tests.report.plans import by_recipe, planned
from tests.report.test_text import four_layers
from tests.solver.graphs import devices, mlp


@pytest.mark.parametrize(
    ("recipe", "mesh", "headline", "detail"),
    [
        ("ddp/none", (), "One device; no activations recomputed.", None),
        ("ddp/none", (2, 2), "Data parallel across 4 devices; no activations", None),
        ("zero2/none", (4,), "FSDP across 4 devices", "kept for backward, as in ZeRO-2"),
        ("fsdp/block", (2, 2), "FSDP across 4 devices; activations recomputed in all 4", "ZeRO-3"),
        ("fsdp/half", (4,), "activations recomputed in 2 of 4 blocks", "of the 9 ops that read"),
        ("hsdp/none", (2, 4), "Data parallel across 2 hosts, FSDP 4-way within a host", None),
        ("fsdp+tp/none", (2, 4), "FSDP across 2 hosts, tensor parallel 4-way within a host", None),
    ],
)
def test_a_recipe_is_recognised_from_its_steps_alone(recipe, mesh, headline, detail):
    plan = by_recipe(recipe, *mesh)[1]
    anonymous = plan.request.model_copy(update={"options": Options()})
    summary = plan.summary.model_copy(update={"request": anonymous, "baselines": ()})
    words = in_words(plan.model_copy(update={"summary": summary}))
    assert headline in words.headline
    assert detail is None or detail in " ".join(words.details)


def test_the_part_of_a_block_that_is_recomputed_is_named():
    assert in_words(four_layers()).headline.endswith("MLP activations recomputed in 3 of 4 blocks.")


def test_a_layer_that_is_sharded_another_way_is_named():
    graph = mlp()
    weight = next(op for op in graph.ops if op.scope == "layers.1" and op.flops).outputs[0]
    pins = [{"tensor": weight, "layout": ["S1"]}]
    headline = in_words(planned(graph, devices(4, link=1e9), pins=pins)).headline
    assert "tensor parallel" in headline.lower()


def test_axes_are_placed_in_the_network():
    request = resolve_request("0" * 64, "h100:4x8", options=Options(mesh=(2, 4, 4)))
    assert [where(request, axes) for axes in ([0], [1], [2], [0, 1], [0, 1, 2])] == [
        "across 2 hosts",
        "4-way on mesh axis 1",
        "4-way within a host",
        "8-way on mesh axes 0 and 1",
        "across 32 devices",
    ]
