"""What a device holds at each step, by kind, read from a plan alone; and its chart."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, get_args

from meshplan.report.charts import Axis, Tick, path, stairs
from meshplan.schemas.gradients import gradient_terms
from meshplan.schemas.graph import Role
from meshplan.schemas.plan import Deliver, Free, HostCopy, Plan, Run, Start
from meshplan.schemas.summary import MemoryKind

KINDS: tuple[MemoryKind, ...] = get_args(MemoryKind)
_KIND_OF_GIVEN: dict[Role, MemoryKind] = {
    "input": "inputs",
    "state": "optimizer_state",
    "gradient": "gradients",
}


@dataclass
class Life:
    """The steps in which a value holds memory: from `first` up to, but not at, `end`."""

    tensor: str
    size_bytes: int
    kind: MemoryKind
    first: int
    end: int
    is_gradient_term: bool = False

    @property
    def shown_kind(self) -> MemoryKind:
        """A weight's gradient is shown as one even while it is a passing result."""
        return "gradients" if self.is_gradient_term and self.kind == "activations" else self.kind


def lives(plan: Plan) -> list[Life]:
    steps, terms = plan.steps, gradient_terms(plan)
    found: list[Life] = []
    delivered: list[Life] = []
    life_of: dict[int, Life] = {}

    def begin(index: int, kind: MemoryKind, at: int) -> None:
        value = plan.values[index]
        span = (at, len(plan.memory_bytes))
        life_of[index] = Life(value.tensor, value.size_bytes, kind, *span, value.tensor in terms)
        found.append(life_of[index])

    for name, index in plan.given.items():
        begin(index, _KIND_OF_GIVEN.get(plan.tensors[name].role, "parameters"), 0)
    for at, step in enumerate(steps):
        match step:
            case Run(do="view"):
                life_of |= dict.fromkeys(step.outputs, life_of[step.inputs[0]])
            case Run():
                if step.overwrites is not None:
                    life_of[step.inputs[step.overwrites]].end = at
                for index in step.outputs:
                    begin(index, "activations", at)
            case Start():
                begin(step.target, "copies", at)
            case HostCopy():
                begin(step.target, "activations", at)
            case Free():
                for index in step.values:
                    life_of[index].end = at
            case Deliver() if plan.tensors[plan.values[step.value].tensor].role == "gradient":
                delivered.append(life_of[step.value])
    for life in delivered:
        if life.end == len(plan.memory_bytes):  # One that is freed was only a term of a sum.
            life.kind = "gradients"
    return found


def bytes_by_kind(plan: Plan, held: list[Life]) -> dict[MemoryKind, list[int]]:
    """The memory of each kind at each step. Workspace is what the others leave of the total."""
    count = len(plan.memory_bytes)
    changes = {kind: [0] * (count + 1) for kind in KINDS}
    changes["reserve"][0] = plan.reserve_bytes
    for life in held:
        changes[life.shown_kind][life.first] += life.size_bytes
        changes[life.shown_kind][life.end] -= life.size_bytes
    series = {kind: list(accumulate(changes[kind][:count])) for kind in KINDS}
    _add_other_passes(plan, held, series)
    _add_like_stages(plan, held, series)
    named = map(sum, zip(*series.values(), strict=True))
    series["workspace"] = [a - b for a, b in zip(plan.memory_bytes, named, strict=True)]
    return series


def _add_other_passes(plan: Plan, held: list[Life], series: dict[MemoryKind, list[int]]) -> None:
    """Adds each other pass's inputs, what its forward keeps, and what it never frees."""
    count, in_flight = len(plan.memory_bytes), plan.request.options.in_flight
    if in_flight == 1:
        return
    lengths = Counter({phase.name: len(phase.steps) for phase in plan.phases})
    forward_end, passes_end = lengths["forward"], lengths["forward"] + lengths["backward"]
    sums_twice = plan.phases[0].repeat > in_flight and not plan.request.options.pipelined
    during, after = Counter[MemoryKind](), Counter[MemoryKind]()
    for life in held:
        if life.kind == "gradients" and sums_twice:
            during[life.kind] += life.size_bytes
        elif life.kind in ("inputs", "activations", "copies"):
            is_left = life.first < passes_end and life.end == count
            is_kept = is_left or life.first < forward_end <= life.end
            during[life.kind] += (in_flight - 1) * life.size_bytes * is_kept
            after[life.kind] += (in_flight - 1) * life.size_bytes * is_left
    for kind in during:
        series[kind] = [
            size + (during if step < passes_end else after)[kind]
            for step, size in enumerate(series[kind])
        ]


def _add_like_stages(plan: Plan, held: list[Life], series: dict[MemoryKind, list[int]]) -> None:
    """Adds the state of the other stages that a stage of a pipeline stands for."""
    others, state = plan.request.options.state_copies - 1, Counter[MemoryKind]()
    for life in held[: len(plan.given)]:
        state[life.kind] += others * life.size_bytes * (life.kind != "inputs")
    for kind, size_bytes in (+state).items():
        series[kind] = [size + size_bytes for size in series[kind]]


MOST_COLUMNS = 170
# A budget this many times the peak would flatten the chart, and is left off it.
FARTHEST_BUDGET = 2.5
# From the bottom: what never changes, and then what changes ever faster.
STACK: tuple[MemoryKind, ...] = (
    "reserve", "parameters", "optimizer_state", "inputs", "gradients", "activations", "copies",
    "workspace",
)  # fmt: skip


class Band(NamedTuple):
    """The outline of one kind of memory in the stack."""

    kind: MemoryKind
    points: str


class PhaseSpan(NamedTuple):
    """The pixels that a phase covers."""

    label: str
    start: float
    end: float


class MemoryChart(NamedTuple):
    """What the template needs to draw memory over the step, in pixels."""

    bands: list[Band]
    ticks: list[Tick]
    phases: list[PhaseSpan]
    peak: tuple[float, float]
    at_peak: dict[MemoryKind, int]
    limit_bytes: int
    budget_y: float | None
    hidden_reserve_bytes: int


def memory_chart(plan: Plan, held: list[Life]) -> MemoryChart:
    """Lays the chart out. Each column shows the fullest of its steps, so no peak is lost."""
    totals, series = plan.memory_bytes, bytes_by_kind(plan, held)
    count, peak_bytes = len(totals), max(totals)
    reserve_bytes = plan.reserve_bytes
    hidden = reserve_bytes if 2 * reserve_bytes > peak_bytes else 0
    limit_bytes = min(plan.request.memory_budget_bytes, plan.request.devices.memory_bytes)
    peak, budget = peak_bytes - hidden, limit_bytes - hidden
    shows_budget = 0 < budget <= FARTHEST_BUDGET * peak
    x = Axis.across(0, count)
    y = Axis.upward(0, 1.03 * max(peak, budget if shows_budget else 0))

    columns = min(count, MOST_COLUMNS)
    edges = [column * count // columns for column in range(columns + 1)]
    shown = [max(range(*span), key=totals.__getitem__) for span in pairwise(edges)]
    xs, below, bands = [x(edge) for edge in edges], [0] * columns, []
    for kind in STACK[1:] if hidden else STACK:
        above = [size + series[kind][step] for size, step in zip(below, shown, strict=True)]
        if above != below:
            top, bottom = (stairs(xs, [y(size) for size in edge]) for edge in (above, below))
            bands.append(Band(kind, path(top + bottom[::-1])))
        below = above

    phases, first = [], 0
    for phase in (phase for phase in plan.phases if phase.steps):
        label = phase.name + (f", {phase.repeat} times" if phase.repeat > 1 else "")
        phases.append(PhaseSpan(label, x(first), x(first := first + len(phase.steps))))
    fullest = totals.index(peak_bytes)
    dot, at_peak = (x(fullest + 0.5), y(peak)), {kind: series[kind][fullest] for kind in KINDS}
    budget_y = y(budget) if shows_budget else None
    return MemoryChart(bands, y.byte_ticks(), phases, dot, at_peak, limit_bytes, budget_y, hidden)
