"""Explains why a model could not be traced, by the line of the user's code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from meshplan.adapters.pytorch import internals
from meshplan.schemas.errors import InputError, MeshplanError

_NOT_THE_USERS = (Path(torch.__file__).resolve().parent, Path(__file__).resolve().parent)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except internals.VALUE_ERRORS as error:
        raise InputError(
            f"The model's control flow or shapes depend on a tensor's value{_place(error)}\n"
            "A plan needs the same ops and shapes in every step. Use torch.where or a mask "
            "there, or move that code out of the model."
        ) from None
    except internals.NO_SHAPE_FUNCTION as error:
        raise InputError(
            f"The op {error.func} cannot run without data{_place(error)}\n"
            "Give it a shape function with torch.library.register_fake."
        ) from None
    except MeshplanError:
        raise
    except Exception as error:
        raise InputError(
            f"The model failed while it was traced{_place(error)}\n"
            f"{type(error).__name__}: {error}\n"
            "Check that it runs on these inputs, and that it does not read a tensor's data."
        ) from error


def _place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        path = Path(frame.filename).resolve()
        is_plumbing = path.name == "contextlib.py" or frame.filename.startswith("<frozen")
        if not is_plumbing and not any(map(path.is_relative_to, _NOT_THE_USERS)):
            return f", at {frame.filename}:{frame.lineno}:\n    {frame.line}"
    return "."
