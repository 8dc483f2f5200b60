"""From what a user asks to a `Request` with one spelling, so that equal requests are equal."""

import math

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.devices import Devices
from meshplan.schemas.document import suggestion
from meshplan.schemas.errors import InputError
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import (
    CHECKPOINT_RECIPES,
    DEFAULT_TIME_LIMIT_S,
    NETWORK_KINDS,
    SHARDING_RECIPES,
    Options,
    Request,
)
from meshplan.schemas.units import parse_bytes
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.cost.runtimes import runtime_named

# No real device has less, so a bare number below this is a count of GiB that lost its unit.
SMALLEST_BARE_BUDGET_BYTES = 1024


def resolve_request(
    graph_hash: str,
    devices: str | Devices,
    memory: str | int | float | None = None,
    time_limit_s: float | None = None,
    options: Options | None = None,
) -> Request:
    """Fills in every default, or raises `InputError`. No string is opened as a path."""
    if isinstance(devices, str):
        devices = preset_devices(devices)
    options = options or Options()
    if (_recipe(options.recipe) or "").startswith("zero1/") and not options.may_shard_state:
        raise InputError("The recipe zero1 needs shard_state and all_gather. Allow both.")
    name = options.runtime.strip().lower()
    runtime = runtime_named(name)
    if degrees := options.degrees:
        if (degrees.pp or 1) * (degrees.vpp or 1) > 1:
            raise InputError(f"The degrees {degrees} ask for a pipeline. Plan that with search.")
        if degrees.etp is None and (degrees.ep or 1) > 1:
            etp = degrees.tp if runtime.runtime.setups.splits_shared_experts else 1
            degrees = degrees.model_copy(update={"etp": etp})
        options = stage_options(options, degrees, devices)
    if runtime.runtime.is_framework:
        _require_plain_loop(options, name)
    resolved = {
        "runtime": name,
        "mesh": _mesh(devices, options.mesh),
        "recipe": _recipe(options.recipe),
        "collectives": tuple(kind for kind in NETWORK_KINDS if kind in options.collectives),
        "bucketed": tuple(kind for kind in NETWORK_KINDS if kind in options.bucketed),
    }
    return Request.parse(
        {
            "graph_hash": graph_hash,
            "devices": devices,
            "memory_budget_bytes": devices.memory_bytes
            if memory is None
            else resolve_budget(memory),
            "time_limit_s": DEFAULT_TIME_LIMIT_S if time_limit_s is None else time_limit_s,
            "options": runtime.narrowed(options.model_copy(update=resolved)),
            "runtime": runtime.on(devices),
        }
    )


def stage_options(options: Options, degrees: Degrees, devices: Devices) -> Options:
    """The options for one stage on its own devices, with its mesh and the degrees within it.

    Raises:
        InputError: If the degrees fit neither the devices nor a mesh that the options give.
    """
    degrees = degrees.within_stage()
    mesh = degrees.mesh(devices.count) if options.mesh is None else _mesh(devices, options.mesh)
    if options.mesh is None and (_recipe(options.recipe) or "").startswith("hsdp/") and mesh:
        hosts = math.gcd(mesh[0], devices.levels[0].size)
        mesh = _mesh(devices, (hosts, mesh[0] // hosts, *mesh[1:]))
    degrees.roles(mesh)
    return options.model_copy(update={"mesh": mesh, "degrees": degrees})


def _require_plain_loop(options: Options, runtime: str) -> None:
    asked = {"pins": options.pins, "arena": options.arena}
    asked["in_flight"] = options.in_flight > 1 and not options.pipelined
    for name in filter(asked.__getitem__, asked):
        if not (name == "pins" and options.pipelined):  # A search pins the ends of its stages.
            raise InputError(
                f"A launch of {runtime} has no way to say {name}. Leave that option out, or plan "
                "for meshplan's own runtime."
            )


def resolve_job_request(asked: JobRequest) -> Request:
    return resolve_request(
        asked.graph_hash, asked.devices, asked.memory, asked.time_limit_s, asked.options
    )


def resolve_budget(memory: str | int | float) -> int:
    budget_bytes = parse_bytes(memory)
    text = str(memory).strip()
    if budget_bytes < SMALLEST_BARE_BUDGET_BYTES and not text[-1].isalpha():
        raise InputError(
            f"A bare number is bytes, so a budget of {text} is {budget_bytes} bytes. "
            f"Add a unit: {text}GiB, or {text}B if you do mean bytes."
        )
    return budget_bytes


def _mesh(devices: Devices, mesh: tuple[int, ...] | None) -> tuple[int, ...]:
    if mesh is None:
        mesh = tuple(level.size for level in devices.levels)
    if math.prod(mesh) != devices.count:
        raise InputError(
            f"The mesh {'x'.join(map(str, mesh)) or '1'} has {math.prod(mesh)} places for "
            f"{devices.count} devices. Give axis sizes whose product is {devices.count}."
        )
    return tuple(size for size in mesh if size > 1)


def _recipe(recipe: str | None) -> str | None:
    if recipe is None:
        return None
    sharding, slash, checkpoint = (part.strip() for part in recipe.lower().partition("/"))
    checkpoint = checkpoint if slash else "none"
    for part, known in ((sharding, SHARDING_RECIPES), (checkpoint, CHECKPOINT_RECIPES)):
        if part not in known:
            raise InputError(
                f"The recipe {recipe!r} has the unknown part {part!r}.{suggestion(part, known)} "
                f"Write one of {', '.join(SHARDING_RECIPES)}, then one of "
                f"{', '.join('/' + name for name in CHECKPOINT_RECIPES)}."
            )
    return f"{sharding}/{checkpoint}"
