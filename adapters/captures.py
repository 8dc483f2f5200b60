"""Captures an `hf:` or `py:` source once, and keeps its graph on disk. A hit needs no PyTorch.

A graph is used again while the flags, the libraries' versions, the source's own file and all the
Python files outside the installed packages that were loaded for it are as they were.
"""

import contextlib
import hashlib
import json
import os
import platform
import sys
import sysconfig
import tempfile
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from meshplan.schemas.document import content_hash
from meshplan.schemas.errors import InputError, require_extra
from meshplan.schemas.graph import Graph

CAPTURE_FLAGS = ("batch", "seq", "precision", "optimizer", "mode", "target", "exact", "time_ops")
_LIBRARIES = ("meshplan", "torch", "transformers")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def is_source(text: str) -> bool:
    return text.startswith(("hf:", "py:"))


def cache_folder() -> Path:
    if own := os.environ.get("MESHPLAN_CACHE_DIR"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshplan"


def captured(source: str, **flags: Any) -> Graph:
    """The graph of a source, with the flags of `meshplan capture`. Measured times are not kept."""
    path = cache_folder() / "graphs" / f"{_key(source, flags)}.json"
    with contextlib.suppress(OSError, ValueError, InputError):  # A damaged file counts as none.
        files, _, content = path.read_bytes().partition(b"\n")
        if all(_digest(Path(name)) == digest for name, digest in dict(json.loads(files)).items()):
            return Graph.from_bytes(content)
    require_extra("torch")
    from meshplan.adapters.pytorch import capture_source

    graph = capture_source(source, **flags)
    if not flags.get("time_ops") and not source.startswith("py:__main__:"):
        _store(path, json.dumps(_own_files()).encode() + b"\n" + graph.to_bytes())
    return graph


def _key(source: str, flags: dict[str, Any]) -> str:
    scheme, _, name = source.partition(":")
    named = Path(name.rpartition(":")[0] if scheme == "py" else name)
    return content_hash(
        [
            source,
            flags,
            [_digest(named), _digest(named / "config.json")],
            [os.getcwd(), sys.path] if scheme == "py" else None,
            [_version(library) for library in _LIBRARIES],
            [platform.node(), *map(os.environ.get, _VARIABLES)],
        ]
    )


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _own_files() -> dict[str, str | None]:
    """The loaded modules that no installer owns, with the digest of each."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    names = {
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    }
    own = (name for name in names if isinstance(name, str) and not name.startswith(installed))
    return {name: _digest(Path(name)) for name in own}


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except (OSError, ValueError):
        return None


def _store(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # Others may be reading.
            Path(scratch, path.name).write_bytes(content)
            Path(scratch, path.name).replace(path)
    except OSError as error:
        warnings.warn(
            f"The graph was not cached ({error}). Set MESHPLAN_CACHE_DIR to a writable folder.",
            stacklevel=3,
        )
