"""The devices on which a plan's prediction would have been what was measured."""

from typing import Any

from meshplan.runtime.profile.trial import Measurement
from meshplan.schemas.devices import Devices
from meshplan.schemas.document import Record
from meshplan.schemas.plan import Plan


def corrected(plan: Plan, measured: Measurement) -> Devices:
    """Every time is scaled by one factor, since one step's time cannot tell their errors apart.

    The reserve only grows: a few steps do not show all that an allocator may waste in many.
    """
    request, summary = plan.request, plan.summary
    assert summary.step_time_s and summary.peak_bytes is not None
    old, factor = request.devices, measured.step_time_s / summary.step_time_s
    dispatch_s = request.runtime.kernels.dispatch_s if old.dispatch_s is None else old.dispatch_s
    count = f" x {old.count}" if old.count > 1 else ""
    changes: dict[str, Any] = {
        "name": f"{measured.device_name}{count}, measured",
        "memory_bytes": measured.memory_bytes or old.memory_bytes,
        "reserve_bytes": old.reserve_bytes + max(measured.peak_bytes - summary.peak_bytes, 0),
        "flops_per_s": {dtype: rate / factor for dtype, rate in old.flops_per_s.items()},
        "timed_op_factor": old.timed_op_factor * factor,
        "is_estimate": False,
        "dispatch_s": dispatch_s * factor,
        "levels": [_slowed(level, factor) for level in old.levels],
        "host": old.host and _slowed(old.host, factor),
    }
    return Devices.parse(_slowed(old, factor) | changes)


def _slowed(figures: Record, factor: float) -> dict[str, Any]:
    """A field's name ends in its unit: a rate is divided, and a time multiplied."""
    fields = figures.model_dump()
    for name, figure in fields.items():
        if isinstance(figure, float | int) and name.endswith("_s"):
            fields[name] = figure / factor if name.endswith("_per_s") else figure * factor
    return fields
