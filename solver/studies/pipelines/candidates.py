"""The set-ups that the devices, the global batch and the runtime allow."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.errors import InputError
from meshplan.schemas.pipeline import SCHEDULES, ScheduleName, objection
from meshplan.schemas.request import MOST_IN_FLIGHT, MOST_PASSES, Request
from meshplan.schemas.studies import SetupRequest
from meshplan.simulator.cost import frameworks
from meshplan.simulator.pipeline.course import Timetable
from meshplan.simulator.pipeline.placement import devices_of_rank
from meshplan.solver.studies.pipelines.assembly import unpipelined_request
from meshplan.solver.studies.pipelines.outline import Outline
from meshplan.solver.studies.study import with_options

# A micro-batch is tried only if it is at most this share of the one before it.
BATCH_SPACING = 0.8
# Context ranks with fewer tokens each spend more on exchanging them than they save.
LEAST_TOKENS_PER_RANK = 1024
# The first that can run is taken: the others have the same bubble, and hold more.
PREFERRED: tuple[ScheduleName, ...] = ("1f1b", "interleaved-1f1b", "gpipe", "looped-bfs")
assert set(PREFERRED) == set(SCHEDULES)


class Shape(NamedTuple):
    """All of a set-up that decides how one block runs, but for its memory."""

    tp: int
    cp: int
    ep: int
    etp: int
    dp: int
    micro_batch: int
    micro_batches: int
    recipe: str | None = None
    """Where only recipes may be planned, the one that all stages share."""

    @property
    def rows(self) -> int:
        return self.dp * self.micro_batch

    @property
    def devices(self) -> int:
        return self.dp * self.cp * self.tp


class Candidate(NamedTuple):
    """A set-up. It has a schedule if it is a pipeline."""

    shape: Shape
    pp: int
    vpp: int
    schedule: ScheduleName | None

    @property
    def degrees(self) -> Degrees:
        tp, cp, ep, etp = self.shape[:4]
        return Degrees(tp=tp, pp=self.pp, vpp=self.vpp, cp=cp, ep=ep, etp=etp)

    @property
    def stages(self) -> int:
        return self.pp * self.vpp

    @property
    def rounds(self) -> float:
        """The step's length in passes through one rank, with equal stages and free transfers."""
        fewer, more = sorted((self.pp, self.shape.micro_batches))
        return more + (fewer - 1) / self.vpp

    def is_leaner_than(self, other: "Candidate") -> bool:
        """Whether the other cannot fit unless this does, since it only has more rows in a pass.

        A step of one pass holds no summed gradients, and a pipeline's passes in flight may differ.
        """
        own, its = self.shape, other.shape
        is_alike = self.pp == other.pp == 1 and (own[:5], own.recipe) == (its[:5], its.recipe)
        return is_alike and own.micro_batch < its.micro_batch and its.micro_batches > 1

    def timetable(self, request: Request) -> Timetable:
        """One rank alone runs each backward after its forward, as 1F1B does."""
        schedule = self.schedule or "1f1b"
        return Timetable(request.devices, schedule, self.pp, self.stages, self.shape.micro_batches)


def candidates(outline: Outline, request: Request, asked: SetupRequest) -> list[Candidate]:
    """Those that keep to rules of thumb; failing that, any. Raises `InputError` if none can run."""
    for is_choosy in (True, False):
        listing = _Listing(outline, request, asked, is_choosy)
        if found := list(listing):
            return found
    raise InputError(f"No set-up can run: {listing.objections[max(listing.objections)]}")


def needs_equal_stages(request: Request, recipe: str | None) -> bool:
    return request.runtime.checkpoints_first and (recipe or "").endswith("/half")


def divisors(number: int) -> list[int]:
    small = [part for part in range(1, math.isqrt(number) + 1) if number % part == 0]
    return sorted({*small, *(number // part for part in small)})


class _Listing:
    """Lists the candidates. `objections` says why it dropped some, by how far they had come."""

    def __init__(
        self, outline: Outline, request: Request, asked: SetupRequest, is_choosy: bool
    ) -> None:
        self._outline, self._request, self._asked = outline, request, asked
        self._named, self._limits = asked.options.degrees or Degrees(), request.runtime.setups
        self._is_choosy = is_choosy
        self._causes: dict[tuple[Degrees, str], str | None] = {}
        self.objections = {0: "the runtime has none of the schedules that these degrees need."}
        for name, degree in self._named:
            if (degree or 1) > 1 and name not in self._limits.degrees:
                raise InputError(
                    f"The runtime {request.options.runtime} has no {name}. Leave that degree out."
                )
        if asked.schedule and asked.schedule not in self._limits.schedules:
            raise InputError(
                f"The runtime {request.options.runtime} has no schedule {asked.schedule}. "
                f"It has {', '.join(self._limits.schedules) or 'none'}."
            )

    def __iter__(self) -> Iterator[Candidate]:
        count = self._request.devices.count
        for pp in self._degrees("pp", count, divisors(count)):
            depths = list(self._depths(pp))
            for shape in self._shapes(count // pp) if depths else ():
                for vpp in depths:
                    for each in self._scheduled(shape, pp, vpp):
                        for recipe in self._recipes(each):
                            yield each._replace(shape=shape._replace(recipe=recipe))

    def _recipes(self, candidate: Candidate) -> Sequence[str | None]:
        """Those of a runtime that has only recipes, without the ones that others always beat."""
        shape, runtime = candidate.shape, self._request.runtime
        if not self._request.recipes:
            return [None]
        recipes = [recipe for recipe in self._request.recipes if self._can_run(candidate, recipe)]
        if len(recipes) < 2:
            return recipes
        shardings = dict.fromkeys(recipe.partition("/")[0] for recipe in recipes)
        spared = {"ddp"} if "zero1" in shardings else set()
        if candidate.pp > 1 and not self._limits.shards_stages:
            spared.update(name for name in shardings if not runtime.replicates(name))
        useful = [name for name in shardings if name not in spared] or list(shardings)
        if shape.dp * shape.cp == 1:  # They then differ in the framework's buffers at most.
            useful = useful[-1:] if runtime.buffers.step_bytes_per_weight else useful[:1]
        return [recipe for recipe in recipes if recipe.partition("/")[0] in useful]

    def _can_run(self, candidate: Candidate, recipe: str) -> bool:
        request, blocks = self._request, len(self._outline) - 2
        if not request.runtime.is_framework:
            return True
        if not frameworks.is_worth_a_try(request, recipe, bool(self._outline.experts)):
            return False
        degrees = candidate.degrees.model_copy(update={"vpp": None})
        if (key := (degrees, recipe.partition("/")[0])) not in self._causes:
            devices = devices_of_rank(request.devices, candidate.pp)
            stage = with_options(request.model_copy(update={"devices": devices}), recipe=recipe)
            stage, traits = unpipelined_request(stage, degrees, 1), self._outline.traits
            self._causes[key] = frameworks.objection(stage, recipe, traits, candidate.pp)
        cause = self._causes[key]
        if self._limits.fills_pipeline and candidate.shape.micro_batches < candidate.pp:
            cause = "it needs a micro-batch for each rank of a pipeline. Raise the batch."
        if needs_equal_stages(request, recipe) and blocks % candidate.stages:
            cause = (
                f"{recipe} needs equal stages, and {blocks} blocks do not make "
                f"{candidate.stages}. Change pp, vpp or the recipe."
            )
        if cause:
            self.objections.setdefault(6, f"with the runtime {request.options.runtime}, {cause}")
        return cause is None

    def _degrees(self, name: str, devices: int, usual: list[int]) -> list[int]:
        if (degree := getattr(self._named, name)) is None:
            return usual if name in self._limits.degrees else [1]
        if devices % degree:
            self.objections[1] = (
                f"{name}={degree} does not divide the {devices} devices that are left for it. "
                "Change the degrees."
            )
            return []
        return [degree]

    def _depths(self, pp: int) -> Iterator[int]:
        """The stages per rank: of those that give stages of one length, the fewest."""
        pieces, named = len(self._outline), self._named.vpp
        if pp == 1:
            if self._asked.schedule or (named or 1) > 1:
                self.objections[2] = "a schedule or vpp needs a pipeline. Give pp of 2 or more."
            else:
                yield 1
            return
        if pp * (named or 1) > pieces:
            self.objections[2] = (
                f"the model can be cut into at most {pieces} stages, between blocks with numbered "
                "scopes such as layers.3. Lower pp or vpp."
            )
            return
        blocks, lengths = max(1, pieces - 2), set[tuple[int, int]]()
        most = pieces // pp if "vpp" in self._limits.degrees else 1
        for vpp in [named] if named else range(1, most + 1):
            length = (-(-blocks // (pp * vpp)), -(-pieces // (pp * vpp)))
            if self._limits.cuts == "even" and blocks % (pp * vpp):
                self.objections[3] = (
                    f"the runtime needs equal stages, and {blocks} blocks do not make "
                    f"{pp * vpp}. Change pp or vpp."
                )
            elif length not in lengths or vpp == 2:
                lengths.add(length)
                yield vpp

    def _shapes(self, devices: int) -> Iterator[Shape]:
        outline, global_batch = self._outline, self._asked.step_rows
        near = next((level.size for level in reversed(self._request.devices.levels)), 1)
        tensor = divisors(
            math.gcd(devices, near, outline.key_heads) if self._is_choosy else devices
        )
        for tp in self._degrees("tp", devices, tensor):
            context = divisors(math.gcd(devices // tp, outline.length)) if outline.length else [1]
            most = max(1, outline.length // LEAST_TOKENS_PER_RANK) if self._is_choosy else devices
            for cp in self._degrees("cp", devices // tp, [cp for cp in context if cp <= most]):
                dp = devices // tp // cp
                sizes = self._micro_batches(dp)
                for ep, etp in self._expert_degrees(devices, tp) if sizes else ():
                    for size in sizes:
                        yield Shape(tp, cp, ep, etp, dp, size, global_batch // dp // size)

    def _expert_degrees(self, devices: int, tp: int) -> Iterator[tuple[int, int]]:
        experts, named = self._outline.experts, self._named
        is_free = experts and named.ep is None and "etp" in self._limits.degrees
        is_free = is_free or not self._limits.splits_shared_experts
        for etp in self._degrees("etp", devices, []) if named.etp else {tp, 1 if is_free else tp}:
            usual = divisors(math.gcd(devices // etp, experts or 1))
            for ep in self._degrees("ep", devices // etp, usual):
                if (experts or 1) % ep:
                    self.objections[3] = (
                        f"ep={ep} does not divide the {experts} experts to which the graph "
                        "dispatches tokens. Change it, or capture the model without --exact."
                    )
                elif ep > 1 or etp == tp or named.etp:
                    yield ep, etp

    def _micro_batches(self, dp: int) -> list[int]:
        global_batch, named = self._asked.step_rows, self._asked.micro_batch
        if global_batch % (dp * (named or 1)):
            self.objections[4] = (
                f"{dp} data-parallel ranks with {named or 1} or more rows each do not divide a "
                f"global batch of {global_batch}. Change the batch or the degrees."
            )
            return []
        chosen: list[int] = []
        for size in [named] if named else divisors(global_batch // dp):
            is_apart = not chosen or chosen[-1] <= BATCH_SPACING * size
            if is_apart and global_batch // dp // size <= MOST_PASSES:
                chosen.append(size)
        return chosen

    def _scheduled(self, shape: Shape, pp: int, vpp: int) -> Iterator[Candidate]:
        if pp == 1:
            yield Candidate(shape, 1, 1, None)
            return
        named, causes = self._asked.schedule, []
        for schedule in [named] if named else PREFERRED:
            cause = objection(schedule, pp, pp * vpp, shape.micro_batches)
            if schedule in ("gpipe", "looped-bfs") and shape.micro_batches > MOST_IN_FLIGHT:
                cause = cause or f"a stage has at most {MOST_IN_FLIGHT} passes in flight"
            if schedule in self._limits.schedules:
                if cause is None:
                    yield Candidate(shape, pp, vpp, schedule)
                    return
                causes.append(cause)
        if causes:
            cause = causes[vpp > 1 and len(causes) > 1]
            self.objections[5] = f"{cause}. Change the schedule, the degrees or the micro-batch."
