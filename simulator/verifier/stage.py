"""What a pipeline needs to know of one stage's replay."""

from collections import Counter

from meshplan.schemas.plan import Run
from meshplan.schemas.summary import StageFigures
from meshplan.simulator.verifier.machine import Machine


def stage_figures(machine: Machine) -> StageFigures:
    """The figures of one pass, which hold for any number of passes in flight."""
    plan, buffers, count = machine.plan, machine.ledger.buffers, machine.standing_count
    lengths = Counter({phase.name: len(phase.steps) for phase in plan.phases})
    forward_end, passes_end = lengths["forward"], lengths["forward"] + lengths["backward"]
    input_bytes = sum(b.size_bytes for b in buffers[:count] if b.kind == "inputs")
    outside_bytes = sum(b.size_bytes for b in buffers[:count]) - input_bytes
    reserve_bytes = sum(b.size_bytes for b in buffers[:count] if b.kind == "reserve")
    kept = [
        buffer
        for buffer in buffers[count:]
        if buffer.born < forward_end and (buffer.died is None or forward_end <= buffer.released_by)
    ]
    own = [size - outside_bytes for size in machine.ledger.bytes_by_step()]
    sent = Counter[str]()
    for phase in plan.phases:
        for step in phase.steps:
            if isinstance(step, Run) and machine.ops[step.op].kind == "send":
                sent[phase.name] += sum(plan.values[value].size_bytes for value in step.outputs)
    host, prices = machine.host, machine.prices
    phase_s = {name: c.device_s(prices) + c.starved_s(prices) for name, c in machine.clocks.items()}
    return StageFigures(
        forward_s=phase_s.get("forward", 0.0),
        backward_s=phase_s.get("backward", 0.0),
        optimizer_s=phase_s.get("optimizer", 0.0),
        standing_bytes=outside_bytes - reserve_bytes,
        reserve_bytes=reserve_bytes - plan.request.devices.reserve_bytes,
        kept_bytes=input_bytes + sum(buffer.size_bytes for buffer in kept),
        forward_bytes=max(own[:forward_end], default=0),
        backward_bytes=max(own[forward_end:passes_end], default=0),
        optimizer_bytes=max(own[passes_end:], default=0),
        sent_forward_bytes=sent["forward"],
        sent_backward_bytes=sent["backward"],
        host_standing_bytes=host.held_bytes,
        host_kept_bytes=(host.peak_bytes - host.held_bytes) // machine.options.in_flight,
    )
