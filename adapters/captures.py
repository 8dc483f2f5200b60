"""Captures an `hf:` or `py:` source once, and keeps its graph on disk. A hit needs no PyTorch.

A graph, or an answer about it, is used again while the flags, the libraries' versions, the
source's own file and its `dependencies` are as they were; for a `py:` source, the environment too.
"""

import contextlib
import json
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from meshplan.adapters.cache_files import cache_folder, write_cached
from meshplan.adapters.dependencies import Digests, digest, recording
from meshplan.adapters.models import bundled, hub_names, short_name
from meshplan.schemas.document import content_hash, decompress
from meshplan.schemas.errors import InputError, require_extra
from meshplan.schemas.graph import Graph
from meshplan.schemas.units import parse_length

CAPTURE_FLAGS = (
    *("batch", "seq", "lora", "quantize", "precision", "optimizer"),
    *("mode", "target", "exact", "time_ops"),
)
FILES_KEPT = 256
LARGEST_CONFIG_BYTES = 2**20
_DEFAULTS = {"precision": "bf16-mixed", "optimizer": "adamw", "mode": "train", "target": "cuda"}
_LIBRARIES = ("meshplan", "torch", "transformers", "peft")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
# As it was given, since importing PyTorch adds to it. A shell changes these two by itself.
_ENVIRONMENT = {name: text for name, text in os.environ.items() if name not in ("_", "OLDPWD")}


def source_of(model: str | os.PathLike[str]) -> str | None:
    """The source that a model's name, folder or `config.json` stands for; None for other files."""
    text = os.fspath(model)
    name = text.removeprefix("hf:")
    if text.startswith("py:"):
        return text
    if not os.path.exists(name) and (short := short_name(name)):
        return f"hf:{hub_names()[short]}"  # An exported launch loads the weights by this name.
    is_model = name != text or os.path.isfile(Path(name, "config.json")) or _is_config(Path(name))
    return f"hf:{name}" if is_model else None


def _is_config(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= LARGEST_CONFIG_BYTES:
            content = json.loads(path.read_bytes())
            return isinstance(content, dict) and "model_type" in content and "ops" not in content
    return False


def capture_flags(given: dict[str, Any]) -> dict[str, Any]:
    """The flags in one spelling and without defaults, so that equal captures share a file."""
    flags = {n: value for n, value in given.items() if value is not None and value is not False}
    if "seq" in flags:
        flags["seq"] = parse_length(flags["seq"])
    return {name: value for name, value in flags.items() if value != _DEFAULTS.get(name)}


class Source:
    """A model that can be captured with any flags. What its captures warn of is said once."""

    def __init__(self, name: str, *, reads_cache: bool = True) -> None:
        self.name, self._reads_cache = name, reads_cache
        self._files: Digests = {}
        self._warnings: list[str] = []
        self._may_keep = not name.startswith("py:__main__:")

    def graph(self, **flags: Any) -> Graph:
        """The graph with the flags of `meshplan capture`. Measured times are not kept."""
        with contextlib.suppress(InputError):
            if parts := self.recall(flags):
                return Graph.from_bytes(parts[0])
        require_extra("torch")
        from meshplan.adapters.pytorch import capture_source

        made_from = recording(runs_user_code=self.name.startswith("py:"))
        with warnings.catch_warnings(record=True) as caught, made_from as dependencies:
            warnings.simplefilter("always", UserWarning)
            graph = capture_source(self.name, **flags)
        self._warn([str(each.message) for each in caught if each.category is UserWarning])
        self._files |= dependencies.files
        self._may_keep &= not (flags.get("time_ops") or dependencies.is_stale)
        self.keep(flags, [graph.to_bytes()])
        return graph

    def longest_length(self) -> int | None:
        """The model's own limit on the tokens in a row, if it states one."""
        if not self.name.startswith("hf:"):
            return None
        require_extra("torch")
        from meshplan.adapters.pytorch.huggingface.models import longest_length

        return longest_length(self.name.removeprefix("hf:"))

    def recall(self, question: object) -> list[bytes] | None:
        """What was kept for this question, unless the model has changed or the file is damaged."""
        with contextlib.suppress(OSError, ValueError, TypeError, InputError):
            content = decompress(self._path(question).read_bytes()) if self._reads_cache else b""
            head, *parts = content.split(b"\n")
            files, warned = json.loads(head)
            if all(digest(name) == known for name, known in dict(files).items()):
                self._files |= files
                self._warn(warned)
                return parts
        return None

    def keep(self, question: object, parts: Sequence[bytes]) -> None:
        """Keeps lines of JSON that follow from the question and the graphs made so far."""
        if self._may_keep:
            head = json.dumps([self._files, self._warnings]).encode()
            write_cached(path := self._path(question), b"\n".join([head, *parts]), "graph")
            _forget_oldest(path.parent)

    def _path(self, question: object) -> Path:
        return cache_folder() / "graphs" / f"{_key(self.name, question)}.json.gz"

    def _warn(self, texts: list[str]) -> None:
        for text in texts:
            if text not in self._warnings:
                self._warnings.append(text)
                warnings.warn(text, stacklevel=3)


def _key(source: str, question: object) -> str:
    scheme, _, name = source.partition(":")
    named = Path(name.rpartition(":")[0] if scheme == "py" else name)
    shipped = bundled().get(short_name(name) or "")
    return content_hash(
        [
            source,
            question,
            [digest(named), digest(named / "config.json"), shipped and digest(shipped)],
            [os.getcwd(), sys.path, _ENVIRONMENT] if scheme == "py" else None,
            [_version(library) for library in _LIBRARIES],
            [platform.node(), *map(os.environ.get, _VARIABLES)],
        ]
    )


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _forget_oldest(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        for old in sorted(folder.glob("*.gz"), key=os.path.getmtime)[:-FILES_KEPT]:
            old.unlink()
