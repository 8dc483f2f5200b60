"""Puts the recorded calls in the order in which they will run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import OpCall, SsaValue, TracedProgram, substitute
from meshplan.adapters.pytorch.trace.chunking import chunk_heads

_COPIES = frozenset({"_to_copy", "copy_as", "clone"})


def arrange(program: TracedProgram) -> None:
    """Chunks the losses, adds the write-backs, drops dead calls and orders the rest, in place."""
    if not program.exact:
        results = (program.outputs, program.gradients, program.changed)
        chunk_heads(program, _alive(program.calls, [v for own in results for v in own.values()]))
    calls, snapshots = _with_write_backs(program.calls, program.changed)
    outputs, gradients = list(program.outputs.values()), list(program.gradients.values())
    program.calls = _in_order(calls, outputs, gradients)
    needed = _sources_of([*outputs, *gradients], program.calls)
    program.snapshots = {given: old for given, old in snapshots.items() if old in needed}


def _sources_of(results: Sequence[SsaValue], calls: Sequence[OpCall]) -> set[SsaValue]:
    """In training, batch norm's result does not depend on its running statistics."""
    needed = set(results)
    for call in reversed(calls):
        if not needed.isdisjoint(call.outputs):
            ignored = ("running_mean", "running_var") if call.get("training") else ()
            needed.update(value for name, value in call.operands if name not in ignored)
    return needed


def _with_write_backs(
    calls: Sequence[OpCall], changed: Mapping[SsaValue, SsaValue]
) -> tuple[list[OpCall], dict[SsaValue, SsaValue]]:
    """Writes each changed buffer back once, as soon as its last value is made.

    Its readers get a snapshot of the old value, so they can still be recomputed afterwards.
    """
    snapshots: dict[SsaValue, SsaValue] = {}
    made_by = defaultdict(list)
    for given, last in changed.items():
        made_by[last.maker].append(given)
    read = {value for call in calls for value in call.inputs} | set(changed.values())
    result: list[OpCall] = []

    def old(value: SsaValue, near: OpCall) -> SsaValue:
        if value in changed and value in read and value not in snapshots:
            snapshots[value] = replace(value, name="", role="activation", offset=0)
            copy = OpCall(kernels.snapshot, {"source": value}, near.phase, near.scope, impure=True)
            result.append(copy.returning(snapshots[value]))
        return snapshots.get(value, value)

    def write_back(given: SsaValue, near: OpCall) -> None:
        old(given, near)
        arguments = {"destination": given, "source": old(changed[given], near)}
        result.append(OpCall(kernels.write_back, arguments, near.phase, near.scope, impure=True))

    for given in made_by[None]:  # a copy of another buffer, or of an input
        write_back(given, calls[0])
    for call in calls:
        if any(value in changed for value in call.inputs):
            call.arguments = substitute(call.arguments, lambda v, near=call: old(v, near))  # type: ignore[misc]
        result.append(call)
        for given in made_by.get(call, ()):
            write_back(given, call)
    return result, snapshots


def _in_order(
    calls: Sequence[OpCall], outputs: Sequence[SsaValue], gradients: Sequence[SsaValue]
) -> list[OpCall]:
    """Drops dead calls, delays helpers until they are read, and finishes gradients early."""
    calls = _alive(calls, [*outputs, *gradients])
    followers = _finishing_touches(calls, gradients)
    early = {call for chain in followers.values() for call in chain}
    waiting = _helpers(calls, {*outputs, *gradients}) - early
    order: dict[OpCall, None] = {}

    def place(call: OpCall) -> None:
        if call in order:
            return
        for value in call.inputs:
            if value.maker is not None:
                place(value.maker)
        order[call] = None
        for follower in followers.get(call, ()):
            place(follower)

    for call in calls:
        if call not in waiting:
            place(call)
    return list(order)


def _alive(calls: Sequence[OpCall], results: Sequence[SsaValue]) -> list[OpCall]:
    """A random call stays even if it is unread, since later draws depend on it."""
    needed, kept = set(results), []
    for call in reversed(calls):
        if call.impure or call.random or not needed.isdisjoint(call.outputs):
            kept.append(call)
            needed.update(call.inputs)
    return kept[::-1]


def _finishing_touches(
    calls: Sequence[OpCall], gradients: Sequence[SsaValue]
) -> dict[OpCall, list[OpCall]]:
    """The views and casts that end in a gradient, under the call whose result they read."""
    followers = defaultdict(list)
    for gradient in gradients:
        call = gradient.maker
        while call and call.inputs and (call.view or call.kind in _COPIES):
            source = call.inputs[0].maker
            if source is None or source.phase != "backward" or source.impure:
                break
            followers[source].append(call)
            call = source
    return followers


def _helpers(calls: Sequence[OpCall], results: set[SsaValue]) -> set[OpCall]:
    """Calls that gain nothing by running early, and that are read within their own phase."""
    read = {(value, call.phase) for call in calls for value in call.inputs}
    from_gradients: set[SsaValue] = set()
    helpers = set()
    for call in calls:
        if call.kernel is kernels.incoming_gradient or not from_gradients.isdisjoint(call.inputs):
            from_gradients.update(call.outputs)
        is_parameter_cast = call.kind in _COPIES and all(
            value.base.role == "parameter" for value in call.inputs
        )
        is_aside = call.phase == "backward" and from_gradients.isdisjoint(call.outputs)
        is_cheap = call.view or not call.inputs or is_parameter_cast or is_aside
        is_read = any((value, call.phase) in read for value in call.outputs)
        is_free = not (call.random or call.impure) and results.isdisjoint(call.outputs)
        if is_cheap and is_read and is_free:
            helpers.add(call)
    return helpers
