import random
import re
from collections import Counter
from html.parser import HTMLParser
from itertools import combinations, count, pairwise, product

import pytest

from meshplan.report import memory
from meshplan.report.charts import Axis
from meshplan.report.frontier import frontier_chart
from meshplan.report.memory import Life, bytes_by_kind, lives
from meshplan.report.page import report_page, templates
from meshplan.report.tables import largest_at_peak, scope_table, traffic_table
from meshplan.report.weights import parameters_behind
from meshplan.schemas.errors import InputError
from meshplan.schemas.gradients import gradient_terms
from meshplan.schemas.studies import Frontier, Point
from meshplan.schemas.units import format_bytes, format_seconds
from meshplan.simulator.verifier.machine import Machine
from tests.report.plans import HOSTILE_NAMES, by_recipe, named, planned
from tests.solver.graphs import devices, random_graph


class Page(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.attributes, self._texts = set(), [], []
        self.feed(content.decode())
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self._texts.append(data)


@pytest.mark.parametrize("seed", range(8))
def test_memory_by_kind_is_the_verifiers_at_every_step(seed):
    graph = random_graph(seed, layers=5)
    recipe = ("fsdp/block", "ddp/none", "zero2/half", "ddp/block")[seed % 4]
    plan = planned(graph, devices(2), recipe=recipe, accumulate=1 + seed % 3)
    machine = Machine(graph, plan)
    machine.receive_given()
    for phase in plan.phases:
        machine.begin(phase.name)
        for step in phase.steps:
            machine.execute(step)
    series = bytes_by_kind(plan, lives(plan))
    for step in range(len(plan.memory_bytes)):
        expected = Counter()
        for buffer in machine.ledger.held_at(step):
            is_term = buffer.kind == "activations" and buffer.tensor in gradient_terms(plan)
            expected["gradients" if is_term else buffer.kind] += buffer.size_bytes
        assert Counter({kind: sizes[step] for kind, sizes in series.items()}) == expected
    assert "Memory over the step" in Page(report_page(plan)).text


def test_the_page_gives_the_verdict_first_and_loads_nothing():
    _, plan = by_recipe("fsdp/half", 4)
    summary, page = plan.summary, Page(report_page(plan, "Blocks"))
    verdict = page.text[page.text.index("all figures") : page.text.index("Against each recipe")]
    assert f"{format_bytes(summary.peak_bytes)} fits in 1.00 TiB" in verdict
    assert f"Step time {format_seconds(summary.step_time_s)}" in verdict
    assert min(summary.baselines, key=lambda b: b.step_time_s).name in verdict
    assert "FSDP across 4 devices" in verdict
    assert all(format_seconds(b.step_time_s) in page.text for b in summary.baselines)
    assert summary.peak.largest[0].name in page.text
    assert "script" not in page.tags
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]


@pytest.mark.parametrize("count", [0, 3])
def test_a_plan_may_have_no_recipe_that_fits(count):
    _, plan = by_recipe("fsdp/half", 4)
    too_large = [b.model_copy(update={"fits": False}) for b in plan.summary.baselines[:count]]
    summary = plan.summary.model_copy(update={"baselines": too_large})
    text = Page(report_page(plan.model_copy(update={"summary": summary}))).text
    assert (text.count("does not fit"), "fits none" in text) == (count, count > 0)


def test_a_thinned_chart_keeps_the_peak(monkeypatch):
    monkeypatch.setattr(memory, "MOST_COLUMNS", 7)
    _, plan = by_recipe("fsdp/half", 4)
    chart = memory.memory_chart(plan, lives(plan))
    heights = [float(y) for band in chart.bands for y in re.findall(r",(\S+)", band.points)]
    assert min(heights) == chart.peak[1]


def test_scopes_count_what_is_moved_kept_and_recomputed():
    def block_row(recipe):
        _, plan = by_recipe(recipe, 4)
        return next(row for row in scope_table(plan, lives(plan)) if row.block == "layers.*")

    plain, halved = block_row("fsdp/none"), block_row("fsdp/half")
    assert (plain.blocks, plain.parameters) == (4, 4 * 2 * 32 * 128)
    assert dict(plain.collectives) == {"all_gather": 16, "reduce_scatter": 8}
    assert halved.recomputed in ([True, False] * 2, [False, True] * 2)
    assert halved.kept_bytes < plain.kept_bytes


def test_the_largest_tensors_are_folded_over_blocks_and_sum_to_the_peak():
    plan = by_recipe("fsdp/none", 4)[1]
    rows = largest_at_peak(plan, lives(plan))
    by_kind = memory.memory_chart(plan, lives(plan)).at_peak
    assert +Counter(by_kind) == +Counter(plan.summary.peak.bytes_by_kind)
    for kind in ("parameters", "gradients", "activations"):
        assert sum(row.size_bytes for row in rows if row.kind == kind) == by_kind[kind]
    sizes = {"head": 9, "layers.0/mm": 4, "layers.1/mm": 4, "layers.10/mm": 4, "layers.1/mm#2": 1}
    held = [Life(name, size, "activations", 0, 10**9) for name, size in sizes.items()]
    found = [(row.name, row.blocks) for row in largest_at_peak(plan, held)]
    assert found == [("layers.*/mm", 3), ("head", 1), ("layers.1/mm#2", 1)]


@pytest.mark.parametrize("seed", range(10))
def test_a_frontiers_labels_cover_nothing_and_its_small_budgets_have_room(seed):
    summary, rng = by_recipe("fsdp/none", 4)[1].summary, random.Random(seed)
    figures = (
        {"peak_bytes": rng.randint(20, 400), "step_time_s": rng.uniform(9, 12)} for _ in count()
    )
    recipes = [recipe.model_copy(update=next(figures)) for recipe in summary.baselines]
    ends = ((20, 12), (40, 10), (400, 9))
    points = [Point(memory_budget_bytes=n, peak_bytes=n, step_time_s=s) for n, s in ends]
    chart = frontier_chart(
        Frontier(request=summary.request, ended=True, points=points, baselines=recipes)
    )
    assert len(chart.labels) > len(recipes) / 2
    for label, dot in product(chart.labels, chart.points + chart.recipes):
        assert not (label.left < dot.x < label.right and 0 < dot.y - label.top < 14)
    for label, (dot, after) in product(chart.labels, pairwise(chart.points)):
        assert not (dot.x < label.right and label.left < after.x and 0 < dot.y - label.top < 14)
    for one, other in combinations(chart.labels, 2):
        assert one.right <= other.left or other.right <= one.left or abs(one.top - other.top) >= 14
    assert chart.points[1].x - chart.points[0].x > 150


def test_data_parallel_traffic_is_one_reduction_of_each_gradient():
    graph, plan = by_recipe("ddp/none", 4)
    rows = {row.cargo: row for row in traffic_table(plan)}
    gradients = [tensor for tensor in graph.tensors if tensor.role == "gradient"]
    assert "parameters" not in rows
    assert (rows["gradients"].kind, rows["gradients"].count) == ("all_reduce", len(gradients))
    assert rows["gradients"].size_bytes == sum(tensor.size_bytes for tensor in gradients)


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_users_text_stays_text(name):
    on = devices(2).model_copy(update={"name": name})
    page = Page(report_page(planned(named(name), on, recipe="fsdp/block"), name))
    assert page.text.count(name) >= 6
    assert "script" not in page.tags


def test_a_damaged_plan_is_bad_input():
    _, plan = by_recipe("ddp/none", 4)
    with pytest.raises(InputError, match="meshplan verify"):
        report_page(plan.model_copy(update={"values": plan.values[:5]}))


def test_ticks_are_round():
    labels = [tick.label for tick in Axis.upward(0, 41 * 2**30).byte_ticks()]
    assert labels == ["0 B", "10 GiB", "20 GiB", "30 GiB", "40 GiB"]
    assert [tick.label for tick in Axis.upward(0.95, 1.12).time_ticks()][-2:] == ["1.05 s", "1.1 s"]


def test_a_message_keeps_its_text_and_sets_its_code():
    shown = templates().from_string("{{ text | prose }}").render(text="<b> `a<b`")
    assert shown == "&lt;b&gt; <code>a&lt;b</code>"


def test_a_weights_gradient_is_never_an_activation_even_before_its_cast():
    graph, plan = by_recipe("fsdp/none", 4)
    shapes = {t.shape for t in graph.tensors if t.role == "parameter"}
    turn, end = len(plan.phases[0].steps), len(plan.steps) - len(plan.phases[-1].steps)
    made = [v for v in lives(plan) if turn <= v.first < end and v.kind == "activations"]
    made = [v for v in made if v.tensor not in parameters_behind(plan)]
    kinds = {(plan.tensors[v.tensor].shape in shapes, v.shown_kind) for v in made}
    assert kinds == {(True, "gradients"), (False, "activations")}
