"""Device presets. Each is one file in `device_presets/`, named as the preset is."""

import re
from functools import cache, lru_cache
from importlib.resources import files

from pydantic import Field

from meshplan.schemas.devices import Devices, Level, Rate, Seconds
from meshplan.schemas.document import Record, suggestion
from meshplan.schemas.errors import InputError

MAX_DEVICES = 2**20
ALIASES = {"a100": "a100-80gb"}
_SPELLING = re.compile(r"([a-z0-9_-]+)(?:\s*:\s*(?:([0-9]{1,9})\s*x\s*)?([0-9]{1,9}))?")


class PresetLink(Record):
    """The bandwidth and latency of one level of a preset's network."""

    bandwidth_bytes_per_s: Rate
    latency_s: Seconds


class Preset(Record):
    """One kind of device with its usual network, as a file of `device_presets/` gives it."""

    title: str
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
    folder = files(__package__) / "device_presets"
    found = {
        file.name.removesuffix(".json"): Preset.model_validate_json(file.read_bytes())
        for file in sorted(folder.iterdir(), key=lambda file: file.name)
    }
    return found | {alias: found[name] for alias, name in ALIASES.items()}


@lru_cache(maxsize=256)
def preset_devices(text: str) -> Devices:
    """Reads `h100` (one device), `h100:8` (eight) or `h100:4x8` (four hosts of eight).

    A plain count that is more than one host holds means full hosts: `h100:32` is `h100:4x8`.
    """
    known = ", ".join(presets())
    match = _SPELLING.fullmatch(text.strip().lower())
    if not match:
        raise InputError(
            f"{text!r} names no devices. Write a preset ({known}) and a count, "
            "as in h100, h100:8, or h100:4x8 for 4 hosts of 8."
        )
    name = match[1]
    preset = presets().get(name)
    if preset is None:
        raise InputError(
            f"There is no device preset {name!r}.{suggestion(name, presets())} "
            f"The presets are {known}; describe any other device in a devices document."
        )
    hosts, per_host = int(match[2] or 1), int(match[3] or 1)
    if not 1 <= hosts * per_host <= MAX_DEVICES:
        raise InputError(f"{text!r} must count between 1 and {MAX_DEVICES:,} devices.")
    full_host = preset.devices_per_host
    if match[2] is None and full_host and per_host > full_host:
        if per_host % full_host:
            raise InputError(
                f"{per_host} devices do not fill hosts of {full_host}. Write hosts x devices "
                f"per host, as in {name}:1x{per_host}."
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
