"""The shapes of some well-known models, which need neither the network nor access to the hub."""

import json
from functools import cache
from pathlib import Path


@cache
def bundled() -> dict[str, Path]:
    """The configuration file of each, by its short name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.json"))}


@cache
def hub_names() -> dict[str, str]:
    """The name on the Hugging Face hub of each, by its short name."""
    return {
        name: json.loads(path.read_bytes())["_name_or_path"] for name, path in bundled().items()
    }


def short_name(name: str) -> str | None:
    """The bundled model that a short name or a name on the hub stands for, in any case."""
    return next(
        (short for short, hub in hub_names().items() if name.lower() in (short, hub.lower())), None
    )
