"""The files from which a capture was made, so that a kept one is used only while they are the same.

They are the loaded modules that no installer owns, and whatever else the user's code reads.
"""

import hashlib
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import Any

Digests = dict[str, str | None]
"""Each file's digest, or None if it cannot be read."""

_NOT_OWN = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "/proc/", "/sys/", "/dev/")
_BEGAN = time.time()
# Python goes on running a module as it was loaded, whatever then happens to its file.
_AS_LOADED: Digests = {}
_READERS: list[set[str]] = []


@dataclass
class Dependencies:
    """It `is_stale` if a module that ran may differ from its file."""

    files: Digests = field(default_factory=dict)
    is_stale: bool = False


def digest(path: str | Path) -> str | None:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return None


@contextmanager
def recording(runs_user_code: bool) -> Iterator[Dependencies]:
    """The dependencies of what runs inside, which are filled in at its end."""
    found, earlier, read = Dependencies(), _own_modules(), set[str]()
    if runs_user_code:
        _watch_reads()
    _READERS.append(read)
    try:
        yield found
    finally:
        _READERS.pop()
    modules = {name: digest(name) for name in _own_modules()}
    for name, now in modules.items():
        is_doubtful = name in earlier and now is not None and Path(name).stat().st_mtime > _BEGAN
        as_loaded = _AS_LOADED.setdefault(name, None if is_doubtful else now)
        # Modules that a compiler has generated lie among the temporary files.
        is_generated = name.startswith(gettempdir()) and not name.startswith(os.getcwd())
        found.is_stale |= runs_user_code and as_loaded != now and not is_generated
    data = (name for name in read if not name.endswith(".pyc") and Path(name).is_file())
    found.files = {name: digest(name) for name in data if runs_user_code} | modules


def _own_modules() -> set[str]:
    names = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return {name for name in names if isinstance(name, str) and not name.startswith(_NOT_OWN)}


@cache
def _watch_reads() -> None:
    """An audit hook cannot be removed, so there is one for all recordings."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _READERS and not isinstance(arguments[0], int):
            name = str(Path(os.fsdecode(arguments[0])).absolute())
            if arguments[2] & os.O_ACCMODE == os.O_RDONLY and not name.startswith(_NOT_OWN):
                _READERS[-1].add(name)

    sys.addaudithook(note)
