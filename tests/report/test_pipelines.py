"""The summary, the page and the trace of a pipelined plan."""

import json
import re
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise

import pytest

from meshplan.report import pipelines
from meshplan.report.page import report_page
from meshplan.report.trace import chrome_trace
from meshplan.schemas.plan import Answer
from meshplan.schemas.units import format_bytes
from meshplan.service.jobs.reports import Naming, write_report
from meshplan.simulator.timeline import schedule_of, timeline
from tests.report.test_page import Page
from tests.report.test_text import lines
from tests.simulator.pipeline.plans import pipelined
from tests.solver.graphs import devices, mlp

GRAPH = mlp(rows=8, width=8, hidden=16, blocks=4)
CASES = {"1f1b": "pp=2", "interleaved-1f1b": "pp=2,vpp=2"}


@cache
def plan_under(schedule):
    return pipelined(GRAPH, devices(4), CASES[schedule], schedule, 4, recipe="fsdp/block")


@pytest.mark.parametrize("schedule", CASES)
def test_a_trace_has_each_ranks_passes_bubbles_and_memory(schedule):
    plan = plan_under(schedule)
    events = json.loads(chrome_trace(plan, timeline(GRAPH, plan)))["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    lanes = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        lanes[names[event["tid"]]].append(event)
    for number, rank in enumerate(plan.summary.pipeline.ranks):
        spans, total_us = lanes[f"rank {number}"], Counter()
        for span in spans:
            total_us[span["cat"]] += span["dur"]
        assert total_us["bubble"] == pytest.approx(rank.idle_s * 1e6, abs=0.05)
        assert total_us["forward"] + total_us["backward"] == pytest.approx(rank.busy_s * 1e6)
        for first, second in pairwise(spans):
            assert first["ts"] + first["dur"] == pytest.approx(second["ts"], abs=0.002)
        sizes = [e["args"]["bytes"] for e in events if e["name"] == f"memory: rank {number}"]
        assert min(sizes) < max(sizes) == rank.peak_bytes
        firsts = [span for span in spans if " 0, stage" in span["name"]]
        ops = lanes[f"rank {number}, micro-batch 0: compute"]
        assert sum(op["dur"] for op in ops) == pytest.approx(sum(s["dur"] for s in firsts))
        for op in ops:
            assert any(-0.002 <= op["ts"] - span["ts"] <= span["dur"] for span in firsts)
    end_us = max(span["ts"] + span["dur"] for spans in lanes.values() for span in spans)
    assert end_us == pytest.approx(plan.summary.step_time_s * 1e6)


def test_the_services_page_draws_every_pass_and_gives_each_stages_memory():
    plan = plan_under("interleaved-1f1b")
    page = Page(
        "".join(write_report(Naming("Blocks", "p.json"), plan.to_bytes(), None).report).encode()
    )
    assert "A pipeline of 4 stages on 2 ranks runs 4 micro-batches" in page.text
    total = sum(tensor.elements for tensor in GRAPH.tensors if tensor.role == "parameter")
    assert f"{total:,} parameters" in page.text
    for rank in plan.summary.pipeline.ranks:
        assert format_bytes(rank.peak_bytes) in page.text
    assert page.text.count("Memory over the step") == len(plan.pipeline.plans)
    boxes = {
        own[1]: drawn[1].count("M")
        for own, drawn in pairwise(page.attributes)
        if drawn[0] == "d" and own[0] == "class"
    }
    for phase in ("forward", "backward"):
        assert boxes[f"band {phase}"] == boxes[f"band {phase} later"] == 2 * 4
    ids = [value for name, value in page.attributes if name == "id"]
    assert len(ids) == len(set(ids))


def test_a_long_schedule_is_drawn_as_busy_and_idle_stretches(monkeypatch):
    monkeypatch.setattr(pipelines, "MOST_BOXES", 4)
    plan = plan_under("1f1b")
    chart = pipelines.schedule_chart(plan, schedule_of(plan))
    ends = re.findall(r"M([\d.]+) \d+H([\d.]+)", chart.paths["passes"])
    share = sum(float(end) - float(start) for start, end in ends) / (
        pipelines.RIGHT - pipelines.LEFT
    )
    busy_s = sum(rank.busy_s for rank in plan.summary.pipeline.ranks)
    assert share == pytest.approx(busy_s / plan.summary.step_time_s, rel=0.01)
    assert len(ends) < 16
    assert "forward and backward" in Page(report_page(plan, "", schedule_of(plan))).text


def test_the_terminal_lists_the_stages_and_the_ranks():
    plan = plan_under("1f1b")
    shown = lines(Answer(plan.summary, plan))
    assert any(line.startswith("0 embedding, ") for line in shown)
    assert any(re.match(r"1 .*, loss ", line) for line in shown)
    for number, rank in enumerate(plan.summary.pipeline.ranks):
        idle, peak = rank.idle_s / plan.summary.step_time_s, format_bytes(rank.peak_bytes)
        assert any(
            line.startswith(f"{number} {number} {2 - number} {idle:.1%} {peak}") for line in shown
        )
    assert any("bubble" in line and "compute" in line for line in shown)
