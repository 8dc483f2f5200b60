"""A timeline in the Chrome trace format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from typing import Any

from meshplan.report.memory import bytes_by_kind, lives
from meshplan.report.pipelines import rank_memory
from meshplan.schemas.plan import Plan, Timeline

_PROCESS = {"pid": 1}


def chrome_trace(plan: Plan, timeline: Timeline) -> bytes:
    title, memory = ("pipeline", _ranks_memory) if plan.pipeline else ("rank 0", _memory)
    events = [*_names(title, timeline), *_spans(timeline), *memory(plan, timeline)]
    return json.dumps({"traceEvents": events}, separators=(",", ":")).encode()


def _microseconds(time_s: float) -> float:
    """A time rounded to the viewers' nanoseconds, so that neighbours touch and do not overlap."""
    return round(max(time_s, 0.0) * 1e6, 3)


def _names(title: str, timeline: Timeline) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{title}, predicted"}, **_PROCESS}
    for number, lane in enumerate(timeline.lanes, 1):
        yield {"ph": "M", "name": "thread_name", "tid": number, "args": {"name": lane}, **_PROCESS}


def _spans(timeline: Timeline) -> Iterator[dict[str, Any]]:
    numbers = {lane: number for number, lane in enumerate(timeline.lanes, 1)}
    ends_us = dict.fromkeys(timeline.lanes, 0.0)
    for span in timeline.spans:
        start_us = max(_microseconds(span.start_s), ends_us[span.lane])
        ends_us[span.lane] = max(_microseconds(span.start_s + span.duration_s), start_us)
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "tid": numbers[span.lane],
            "ts": start_us,
            "dur": round(ends_us[span.lane] - start_us, 3),
            "args": {} if span.step is None else {"step": span.step},
            **_PROCESS,
        }


def _ranks_memory(plan: Plan, timeline: Timeline) -> Iterator[dict[str, Any]]:
    for lane, sizes in zip(timeline.lanes, rank_memory(plan, timeline), strict=False):
        for at_us, size in {_microseconds(at_s): size for at_s, size in sizes.items()}.items():
            name = f"memory: {lane}"
            yield {"ph": "C", "name": name, "ts": at_us, "args": {"bytes": size}, **_PROCESS}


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
