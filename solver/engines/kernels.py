"""How the engines compile their hot loops.

Kernels allocate nothing, so they can do without reference counts, which would otherwise dominate
both their calls and their compilation. An entry and all that it calls share one file, because
numba renews its cache only when the entry's own file changes.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}


def entry(function: F) -> F:
    """A kernel that Python calls, from any thread."""
    try:
        return cast(F, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:  # No folder for the cache can be written.
        return cast(F, numba.njit(nogil=True, **_OPTIONS)(function))


def inner(function: F) -> F:
    """A kernel that only other kernels call."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    return cast(F, numba.njit(**options)(function))
