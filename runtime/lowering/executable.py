"""A plan lowered to one function of straight-line code, and what goes in and comes out of it.

The function is a generator. It runs forward and yields; then it yields after each gradient.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.describe.graph import CONSTANT
from meshplan.adapters.pytorch.program import TracedProgram
from meshplan.adapters.pytorch.symbols import Numbers, Slot
from meshplan.runtime.lowering.frame import Frame
from meshplan.runtime.lowering.local_call import NUMBERS
from meshplan.runtime.lowering.steps import Fuse, Lowered, Lowering, read_by, released
from meshplan.runtime.lowering.view_folding import folded
from meshplan.runtime.plans.footprint import Footprint, Load
from meshplan.schemas.plan import Deliver, Plan, Step

MOST_GROUPED_BYTES = 2**20
"""Gradients go to autograd in groups of up to this size, if the budget has room for that."""
LEEWAY = 0.01
"""What compiled code may take over the plan's peak, within the budget, as for a row's sum."""


class Executable:
    """A plan's forward and backward passes as code. The user's own optimizer runs the rest."""

    def __init__(self, lowering: Lowering, origin: Plan, fuse: Fuse | None = None) -> None:
        self.program, self.plan, self.device = lowering.program, lowering.plan, lowering.device
        self.origin = origin
        """The solved plan from which this one is derived."""
        self.footprint = Footprint(self.plan)
        self._limit_bytes = int(max(self.plan.memory_bytes) * (1 + LEEWAY if fuse else 1))
        self.limit_bytes = self._limit_bytes
        """What no step may pass, counted as the plan's `memory_bytes` are."""
        program = self.program
        places = {value: place for place, value in enumerate(program.given)}
        self.leaves = [places[leaf] for leaf in program.leaves]
        self.parameters = {places[v]: v.name for v in program.leaves if v.role == "parameter"}
        self.written = [places[value] for value in program.changed]
        self.snapshots = {places[given]: old.name for given, old in program.snapshots.items()}
        self.gradients = {places[leaf]: own.name for leaf, own in program.gradients.items()}
        self.sources = {
            places[leaf]: lowering.sources.get(own, 0) for leaf, own in program.gradients.items()
        }
        self.carried = {
            places[leaf]: unreached
            for leaf in program.leaves
            if self.parameters and (leaf.role == "buffer" or leaf.name.startswith(CONSTANT))
            if (unreached := _unreached(program, self.sources.get(places[leaf], 0)))
        }
        """The leaves that are no parameter or input, each with the outputs that do not use it."""
        self.is_plain = _is_plain(program)
        """Whether it calls only kernels that know nothing of autograd."""
        values = [*program.given, *(value for call in program.calls for value in call.outputs)]
        sizes = (size for value in values for size in value.shape if isinstance(size, Slot))
        self.limits = list({size.index: int(size) for size in sizes}.items())

        self.order: dict[int, int] = {}
        """By the place of each leaf, how many gradients are made up to and including its own."""
        self._function = lowering.names.function(
            f"given, {NUMBERS}, frame, executable", self._lines(lowering, fuse)
        )
        self.groups = self._groups()

    def covers(self, numbers: Numbers) -> bool:
        """Whether no tensor of this call is larger than it was planned."""
        return all(numbers[slot] <= limit for slot, limit in self.limits)

    def keep_within(self, budget_bytes: int) -> None:
        """Is told the budget, less what the loop holds and the plan does not count."""
        self.limit_bytes = min(self._limit_bytes, budget_bytes)

    def start(
        self, given: Sequence[Tensor | None], numbers: Numbers, frame: Frame
    ) -> Iterator[None]:
        steps: Iterator[None] = self._function(given, numbers, frame, self)
        return steps

    def local(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The tensors on which the code computes. They keep their data if `.data` is assigned."""
        return [None if tensor is None else tensor.detach() for tensor in given]

    def _lines(self, lowering: Lowering, fusing: Fuse | None) -> list[str]:
        program, plan, fuse = self.program, self.plan, fusing or _one_by_one
        steps = {phase.name: phase.steps for phase in plan.phases}
        passes: list[Step | None] = [*steps.get("forward", ()), *steps.get("backward", ())]
        done = len(steps.get("forward", ()))
        if not plan.request.mesh:
            passes = folded(passes, lowering.calls)
        lowered = [
            Lowered(n, step, lowering.lines(step) if step else []) for n, step in enumerate(passes)
        ]
        last_reads = {
            lowering.owner(value): number
            for number, step in enumerate(passes)
            for value in read_by(step)
        }

        def let_go(value: int, number: int) -> list[str]:
            """What was handed over is the loop's to free, unless a later step reads it."""
            is_read = last_reads[lowering.owner(value)] > number
            return [] if is_read else released(lowering.sharing(value))

        given = {place: plan.given[v.name] for place, v in enumerate(program.given) if v.name}
        outputs = [step.value for step in passes[:done] if isinstance(step, Deliver)]
        self.watched = [p for p, value in given.items() if last_reads.get(value, 0) >= done]
        """The places of the given tensors that backward reads."""
        self.watched_outputs = [
            plan.values[value].tensor for value in outputs if not let_go(value, done - 1)
        ]
        lines = [f"v{value} = given[{place}]" for place, value in given.items()]
        lines += fuse(lowered[:done])
        lines += [line for value in outputs for line in let_go(value, done - 1)]
        lines += ["yield", *lowering.before_backward()]
        leaves = {name: place for place, name in self.gradients.items()}
        for number, step, own in lowered[done:]:
            if isinstance(step, Deliver):
                own.extend([*let_go(step.value, number), "yield"])
                self.order[leaves[plan.values[step.value].tensor]] = len(self.order) + 1
        return lines + fuse(lowered[done:])

    def _groups(self) -> list[list[int]]:
        """The leaves in the order of their gradients, and last those that have none."""
        footprint, plan = self.footprint, self.plan
        crowded = Load(frozenset(self.parameters.values()), 1, footprint.kept_bytes, True)
        room_bytes = plan.request.memory_budget_bytes - footprint.peak_bytes(crowded)
        is_alone = plan.phases[0].repeat > 1 or plan.request.mesh
        most_bytes = 0 if is_alone else min(room_bytes, MOST_GROUPED_BYTES)
        groups, held_bytes = list[list[int]](), 0
        for place in self.order:
            size_bytes = self.program.given[place].size_bytes
            held_bytes += size_bytes
            if not groups or held_bytes > most_bytes:
                groups.append([])
                held_bytes = size_bytes
            groups[-1].append(place)
        rest = [place for place in self.leaves if place not in self.order]
        return [*groups, rest] if rest else groups


def _unreached(program: TracedProgram, sources: int) -> set[str]:
    return {path for bit, path in enumerate(program.incoming) if not sources >> bit & 1}


def _one_by_one(steps: Sequence[Lowered]) -> list[str]:
    return [line for step in steps for line in step.lines]


def _is_plain(program: TracedProgram) -> bool:
    return not any(
        call.kernel is kernels.backward_hook or (call.may_draw and not call.random)
        for call in program.calls
    )
