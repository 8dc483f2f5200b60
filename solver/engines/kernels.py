"""How the engines compile their hot loops.

Kernels allocate nothing, so they can do without reference counts, which would otherwise dominate
both their calls and their compilation.

Numba renews its cache only when an entry's own file changes, yet it compiles in the callees,
constants and tuple layouts of other files. So an entry is cached under a digest of its whole
folder, and must take these from no other.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}


def entry(function: F) -> F:
    """A kernel that Python calls, from any thread."""
    sources = sorted(Path(function.__code__.co_filename).parent.glob("*.py"))
    digest = hashlib.sha256(repr(_OPTIONS).encode() + b"".join(map(Path.read_bytes, sources)))
    function.__qualname__ += f"_{digest.hexdigest()[:12]}"  # Numba names the cache's files by it.
    try:
        return cast(F, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:  # No folder for the cache can be written.
        return cast(F, numba.njit(nogil=True, **_OPTIONS)(function))


def inner(function: F) -> F:
    """A kernel that only other kernels call."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    return cast(F, numba.njit(**options)(function))
