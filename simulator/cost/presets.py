"""Device presets. Each is one file under `device_presets/`, named as the preset is."""

import json
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

from pydantic import Field

from meshplan.schemas.devices import Devices, Level, Rate, Seconds
from meshplan.schemas.document import Record, suggestion
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.simulator.cost.device_names import Reading, model_of, readings

MAX_DEVICES = 2**20
ALIASES = {"a100": "a100-80gb"}
STAND_IN = "a100"
_LINKS = ("within_host", "between_hosts")


class PresetLink(Record):
    """One level of a preset's network: a `Level` without its size."""

    bandwidth_bytes_per_s: Rate
    latency_s: Seconds
    link_bytes_per_s: Rate | None = None
    bridge_bytes_per_s: Rate | None = None


class Preset(Record):
    """One kind of device with its usual network, as a file of `device_presets/` gives it."""

    title: str
    sold_as_gb: tuple[int, ...] = Field((), description="The sizes that its name may state.")
    devices_per_host: int | None = Field(
        description="The devices of a usual host; none if there is no limit."
    )
    device: Devices
    within_host: PresetLink
    between_hosts: PresetLink
    sources: dict[str, str] = Field(
        description="The source of each figure of the device, and of each link."
    )


@cache
def presets() -> dict[str, Preset]:
    contents = dict(sorted(_contents(files(__package__) / "device_presets")))
    found = {name: Preset.model_validate(_completed(name, contents)) for name in contents}
    return found | {alias: found[name] for alias, name in ALIASES.items()}


def _contents(folder: Traversable) -> Iterator[tuple[str, Any]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _contents(entry)
        else:
            yield entry.name.removesuffix(".json"), json.loads(entry.read_bytes())


def _completed(name: str, contents: dict[str, Any]) -> dict[str, Any]:
    """A file that is `like` another takes from it the figures that it does not give."""
    own = dict(contents[name])
    if (like := own.pop("like", None)) is None:
        return own
    base = _completed(like, contents)
    sources = dict.fromkeys([*base["device"], *_LINKS], f"Taken from {like}.") | own["sources"]
    return base | own | {"device": base["device"] | own["device"], "sources": sources}


class Match(NamedTuple):
    """The preset for a device. If it is not exact, it is only the nearest that there is."""

    name: str
    is_exact: bool


def preset_for(driver_name: str, memory_bytes: int) -> Match:
    """The preset for a device with this name and memory, as its driver reports them."""
    words = model_of(driver_name).words
    for length in range(len(words), 0, -1):
        if names := _of_model("".join(words[:length])):
            nearest = min(names, key=lambda n: abs(presets()[n].device.memory_bytes - memory_bytes))
            return Match(nearest, length == len(words))
    return Match(STAND_IN, False)


def _of_model(key: str) -> list[str]:
    """The presets of one model, which differ in their memory. The usual one is first."""
    names = (name for name in presets() if model_of(name).key == key)
    return sorted(names, key=lambda n: (n not in ALIASES, -presets()[n].device.memory_bytes))


def _preset_named(text: str) -> tuple[str, Reading]:
    possible, known = readings(text), ", ".join(presets())
    for reading in possible:
        key, size_gb = reading.model.key, reading.model.size_gb
        names = _of_model(key) or _of_model(key.removesuffix("s"))
        if size_gb is None and names:
            return names[0], reading
        for name in names:
            if name not in ALIASES and size_gb in presets()[name].sold_as_gb:
                return name, reading
        if names:
            raise InputError(
                f"There is no preset of the {names[0]} with {size_gb} GB. Leave the size out, and "
                "give it as the memory budget; or describe the device in a devices document."
            )
    if not possible:
        raise InputError(
            f"{text!r} names no devices. Write a preset ({known}) and a count, "
            "as in H100, 8xH100, or h100:4x8 for 4 hosts of 8."
        )
    name = "-".join(possible[0].model.words)
    raise InputError(
        f"There is no device preset {name!r}.{suggestion(name, presets())} "
        f"The presets are {known}; describe any other device in a devices document."
    )


@lru_cache(maxsize=256)
def preset_devices(text: str) -> Devices:
    """Reads `H100` (one device), `8xH100` or `h100:8` (eight), or `h100:4x8` (four hosts of eight).

    A plain count that is more than one host holds means full hosts: `h100:32` is `h100:4x8`.
    """
    name, (_, given_hosts, per_host) = _preset_named(text)
    preset, hosts = presets()[name], 1 if given_hosts is None else given_hosts
    if not 1 <= hosts * per_host <= MAX_DEVICES:
        raise InputError(f"{text!r} must count between 1 and {MAX_DEVICES:,} devices.")
    full_host = preset.devices_per_host
    if given_hosts is None and full_host and per_host > full_host:
        if per_host % full_host:
            size = max(size for size in range(1, full_host) if per_host % size == 0)
            raise InputError(
                f"{per_host} devices do not fill hosts of {full_host}. Write hosts x devices "
                f"per host, as in {name}:{per_host // size}x{size}."
            )
        hosts, per_host = per_host // full_host, full_host
    levels = [("hosts", hosts, preset.between_hosts), ("devices", per_host, preset.within_host)]
    count = f":{hosts}x{per_host}" if hosts > 1 else f":{per_host}" if per_host > 1 else ""
    if hosts == 1 and full_host and per_host > full_host:
        count = f":1x{per_host}"
    return preset.device.model_copy(
        update={
            "name": name + count,
            "levels": tuple(
                Level(name=level, size=size, **link.model_dump())
                for level, size, link in levels
                if size > 1
            ),
        }
    )


def caveats(graph: Graph, devices: Devices) -> list[str]:
    """What a summary says about how far these devices' figures can be trusted."""
    name, found = devices.name.partition(":")[0] or "device", []
    if devices.is_estimate:
        found.append(
            f"The {name} preset's rates are estimates, and so are these times. "
            "`meshplan profile` measures your own."
        )
    if not has_bfloat16(devices) and any(tensor.dtype == "bfloat16" for tensor in graph.tensors):
        found.append(
            f"The {name} has no bfloat16. PyTorch emulates its matmuls, and its attention may need "
            "more memory than planned. Use float16, as the precision fp16-mixed does."
        )
    return found


def has_bfloat16(devices: Devices) -> bool:
    return devices.architecture != "turing"


def capture_defaults(devices: Devices) -> dict[str, str]:
    """The flags of a capture whose usual values do not suit these devices."""
    implied = {"target": "cpu"} if devices.name.startswith("cpu") else {}
    return implied if has_bfloat16(devices) else implied | {"precision": "fp16-mixed"}
