"""A timeline in the Chrome trace format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from typing import Any

from meshplan.report.memory import bytes_by_kind, lives
from meshplan.schemas.plan import Plan, Timeline

_PROCESS = {"pid": 1}


def chrome_trace(plan: Plan, timeline: Timeline) -> bytes:
    events = [*_names(timeline), *_spans(timeline), *_memory(plan, timeline)]
    return json.dumps({"traceEvents": events}, separators=(",", ":")).encode()


def _microseconds(time_s: float) -> float:
    """A time rounded to the viewers' nanoseconds, so that neighbours touch and do not overlap."""
    return round(max(time_s, 0.0) * 1e6, 3)


def _names(timeline: Timeline) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": "rank 0, predicted"}, **_PROCESS}
    for number, lane in enumerate(timeline.lanes, 1):
        yield {"ph": "M", "name": "thread_name", "tid": number, "args": {"name": lane}, **_PROCESS}


def _spans(timeline: Timeline) -> Iterator[dict[str, Any]]:
    ends_us = dict.fromkeys(timeline.lanes, 0.0)
    for span in timeline.spans:
        start_us = max(_microseconds(span.start_s), ends_us[span.lane])
        ends_us[span.lane] = max(_microseconds(span.start_s + span.duration_s), start_us)
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "tid": timeline.lanes.index(span.lane) + 1,
            "ts": start_us,
            "dur": round(ends_us[span.lane] - start_us, 3),
            "args": {} if span.step is None else {"step": span.step},
            **_PROCESS,
        }


def _memory(plan: Plan, timeline: Timeline) -> Iterator[dict[str, Any]]:
    """Counter events for memory. Of the steps that begin at one moment, the fullest counts."""
    fullest: dict[float, int] = {}
    for step, start_us in enumerate(map(_microseconds, timeline.step_starts_s)):
        if plan.memory_bytes[step] >= plan.memory_bytes[fullest.get(start_us, step)]:
            fullest[start_us] = step
    for kind, sizes in (("total", plan.memory_bytes), *bytes_by_kind(plan, lives(plan)).items()):
        last = 0
        for start_us, step in fullest.items():
            if sizes[step] != last:
                last = sizes[step]
                name = f"memory: {kind}"
                yield {"ph": "C", "name": name, "ts": start_us, "args": {"bytes": last}, **_PROCESS}
