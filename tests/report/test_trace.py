import json
from collections import defaultdict
from itertools import pairwise

import pytest

from meshplan.report.trace import chrome_trace
from meshplan.simulator.timeline import timeline
from tests.report.plans import by_recipe


@pytest.mark.parametrize("case", [("ddp/none",), ("fsdp/block", 4), ("fsdp+tp/half", 2, 4)])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_trace_adds_up_to_the_summary(case, accumulate):
    graph, plan = by_recipe(*case, accumulate=accumulate)
    events = json.loads(chrome_trace(plan, timeline(graph, plan)))["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    lanes = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        lanes[names[event["tid"]]].append(event)
    assert len(lanes) == 2 + len(plan.request.mesh)

    pairs = zip(plan.phases, lanes["phases"], strict=True)
    total_us = sum(phase.repeat * event["dur"] for phase, event in pairs)
    assert total_us == pytest.approx(plan.summary.step_time_s * 1e6)
    again_us = sum(event["dur"] for event in lanes["compute"] if event["cat"] == "recompute")
    assert accumulate * again_us == pytest.approx(plan.summary.time.recompute_s * 1e6)
    end_us = lanes["phases"][-1]["ts"] + lanes["phases"][-1]["dur"]
    for spans in lanes.values():
        for first, second in pairwise([*spans, {"ts": end_us}]):
            assert 0 <= first["ts"] <= first["ts"] + first["dur"] <= second["ts"] + 1e-4
    totals = [event["args"]["bytes"] for event in events if event["name"] == "memory: total"]
    assert max(totals) == plan.summary.peak_bytes
