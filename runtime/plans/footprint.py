"""Holds a plan's memory against what the training loop really keeps around a pass.

A plan counts the standing gradients and the passes in flight that its options declare. Here those
are taken out of its figures, and the loop's own put in.
"""

from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Deliver, Free, HostCopy, Plan, Run, Start
from meshplan.schemas.units import format_bytes

_RESTING_ROLES = ("parameter", "buffer", "state")


class Load(NamedTuple):
    """What a pass finds in memory besides its own tensors."""

    standing: frozenset[str] = frozenset()
    """The parameters that hold a gradient."""
    other_passes: int = 0
    """Whose backward is still to come, or is a part of the one under way."""
    other_bytes: int = 0
    is_backward: bool = False
    """Whether its forward has run under this plan, so that only backward is to come."""
    repeated_bytes: int | None = None
    """If its forward must run again, the first run's outputs, which the loop may still hold."""

    @property
    def is_repeat(self) -> bool:
        return self.repeated_bytes is not None

    @property
    def option(self) -> str:
        """What a user would have to declare."""
        passes = [f"in_flight={self.other_passes + 1}"] if self.other_passes else []
        return " and ".join(passes + ["accumulate=N"] * bool(self.standing))


class Footprint:
    """A plan's memory, split into what rests, what a pass keeps, and its two peaks."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        given = {name: plan.values[value].size_bytes for name, value in plan.given.items()}
        roles = {name: plan.tensors[name].role for name in given}
        self._parameter_bytes = {n: size for n, size in given.items() if roles[n] == "parameter"}
        self.input_bytes = sum(size for name, size in given.items() if roles[name] == "input")
        self.resting_bytes = plan.reserve_bytes + sum(
            size for name, size in given.items() if roles[name] in _RESTING_ROLES
        )
        steps = {phase.name: phase.steps for phase in plan.phases}
        forward, backward = steps.get("forward", ()), steps.get("backward", ())
        alive, outputs = _after(forward)
        self.kept_bytes = self.input_bytes + sum(plan.values[v].size_bytes for v in alive)
        """What a pass holds between its forward and its backward."""
        self.output_bytes = sum(plan.values[value].size_bytes for value in outputs)
        delivered = [self._gradient_bytes(step) for step in backward]
        self.gradient_bytes = sum(delivered)
        self._trained = {self._parameter_of(s) for s in backward if self._gradient_bytes(s)}

        passes, in_flight = plan.phases[0].repeat, plan.request.options.in_flight
        copies = (passes > 1) + (passes > in_flight > 1)
        declared_bytes = copies * self.gradient_bytes + (in_flight - 1) * self.kept_bytes
        self._declared_bytes = declared_bytes
        own = [size - declared_bytes for size in plan.memory_bytes]
        self._forward_bytes = max(own[: len(forward)], default=0)
        self._new_gradients_bytes = self._added_gradients_bytes = so_far_bytes = 0
        for size, gradient_bytes in zip(own[len(forward) :], delivered, strict=False):
            size -= 0 if copies else so_far_bytes
            self._new_gradients_bytes = max(self._new_gradients_bytes, size + so_far_bytes)
            self._added_gradients_bytes = max(self._added_gradients_bytes, size)
            so_far_bytes += gradient_bytes

    def standing_bytes(self, load: Load) -> int:
        return sum(self._parameter_bytes.get(name, 0) for name in load.standing)

    def undeclared_bytes(self, load: Load) -> int:
        """The most that this load adds to any of the plan's `memory_bytes`."""
        summed_bytes = self.gradient_bytes if load.other_passes else 0
        held_bytes = self.standing_bytes(load) + load.other_bytes + (load.repeated_bytes or 0)
        return max(held_bytes + summed_bytes - self._declared_bytes, 0)

    def peak_bytes(self, load: Load) -> int:
        """Before forward, gradients that stand are not held against backward: many loops drop
        them in between."""
        standing_bytes = self.standing_bytes(load)
        repeated_bytes = load.repeated_bytes or 0
        forward_bytes = 0 if load.is_backward else self._forward_bytes + standing_bytes
        if not (load.is_backward or load.is_repeat):
            load, standing_bytes = load._replace(standing=frozenset()), 0
        if load.other_passes:  # autograd sums the passes' gradients apart from `.grad`
            backward_bytes = self._added_gradients_bytes + self.gradient_bytes
        else:
            new_bytes = (
                sum(self._parameter_bytes[name] for name in self._trained - load.standing)
                if load.standing
                else self.gradient_bytes
            )
            backward_bytes = min(self._new_gradients_bytes, self._added_gradients_bytes + new_bytes)
        return (
            max(forward_bytes, backward_bytes + standing_bytes) + load.other_bytes + repeated_bytes
        )

    def _parameter_of(self, step: object) -> str:
        is_delivery = isinstance(step, Deliver)
        return self.plan.values[step.value].tensor.removesuffix(".grad") if is_delivery else ""  # type: ignore[attr-defined]

    def _gradient_bytes(self, step: object) -> int:
        return self._parameter_bytes.get(self._parameter_of(step), 0)


def over_budget(load: Load, needed_bytes: int, budget_bytes: int) -> InputError:
    causes = []
    if load.other_passes:
        causes.append(f"{load.other_passes + 1} forward passes await one backward")
    if load.standing:
        causes.append("the parameters hold gradients from an earlier pass")
    cure = f"Plan with {load.option}" if load.option else "Give your whole loss as loss_fn="
    if load.other_passes:
        cure += ", or put a pass that needs no gradient under torch.no_grad()"
    elif load.standing:
        cure += ", or call zero_grad() before the forward pass"
    cause = " and ".join(causes) or "backward runs twice, or starts at outputs besides the loss"
    return InputError(
        f"In this loop {cause}, which takes {format_bytes(needed_bytes)} where the budget is "
        f"{format_bytes(budget_bytes)}. {cure}."
    )


def _after(forward: tuple[object, ...]) -> tuple[set[int], set[int]]:
    """The values that own memory when forward ends, and those of them that are outputs."""
    owners: dict[int, int] = {}
    alive, outputs = set[int](), set[int]()
    for step in forward:
        match step:
            case Run(do="view", inputs=(source,)):
                owners.update(dict.fromkeys(step.outputs, owners.get(source, source)))
            case Run():
                alive.update(step.outputs)
                if step.overwrites is not None:
                    donor = step.inputs[step.overwrites]
                    alive.discard(owners.get(donor, donor))
            case Start() | HostCopy():
                alive.add(step.target)
            case Free():
                alive.difference_update(owners.get(value, value) for value in step.values)
            case Deliver():
                outputs.add(owners.get(step.value, step.value))
    return alive, outputs
