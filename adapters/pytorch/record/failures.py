"""Explains why a model could not be traced, by the line of the user's code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.record.evaluation import NoRoomError, UnknownValueError
from meshplan.adapters.pytorch.record.interception import UnplannableError
from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.units import format_bytes

_ADAPTERS = Path(__file__).resolve().parents[2]
_NOT_THE_USERS = (Path(torch.__file__).resolve().parent, _ADAPTERS, _ADAPTERS.with_name("runtime"))
_MASK = (
    "Keep the full size and mask the result, as in torch.where(mask, x, 0) or "
    "(x * mask).sum() / mask.sum(). For experts, use a model with Hugging Face's "
    "experts_implementation='grouped_mm', and no loop over them."
)
_SIZE_CURES = {
    "repeat_interleave": "Pass output_size=.",
    "bincount": "Count with scatter_add into a tensor of a fixed size.",
    "unique": "Sort, and mask each element that equals the one before it.",
    "pack_padded": "Run the padded batch, and mask the steps past each row's length.",
}


@contextmanager
def explained(*, is_live: bool = False) -> Iterator[None]:
    """In a real step, the model's own exceptions are the loop's to catch."""
    try:
        yield
    except internals.DATA_DEPENDENT_SHAPE as error:
        cure = next((c for op, c in _SIZE_CURES.items() if op in str(error.func)), _MASK)
        raise InputError(
            f"The size of a tensor depends on a tensor's value{_place(error)}\n"
            f"A plan needs its sizes before the step. {cure}"
        ) from None
    except (UnknownValueError, internals.DATA_DEPENDENT_VALUE) as error:
        raise InputError(
            f"The model's Python reads a tensor's value, which is not there yet{_place(error)}\n"
            "In forward, that needs real weights and inputs on the target device. In backward, "
            "read it in a hook from Tensor.register_hook. Or use torch.where in its place."
        ) from None
    except NoRoomError as error:
        raise InputError(
            f"The model's Python reads a tensor's value{_place(error)}\n"
            f"Computing it ahead of the plan takes {format_bytes(error.args[0])}, which the budget "
            "does not leave. Return or store the tensor, and read it after the forward pass."
        ) from None
    except UnplannableError as error:
        raise InputError(str(error).replace("{}", _place(error))) from None
    except internals.NO_SHAPE_FUNCTION as error:
        raise InputError(
            f"The op {error.func} cannot run without data{_place(error)}\n"
            "Give it a shape function with torch.library.register_fake."
        ) from None
    except MeshplanError:
        raise
    except Exception as error:
        if is_live:
            raise
        raise InputError(
            f"The model failed while it was traced{_place(error)}\n"
            f"{type(error).__name__}: {error}\n"
            "Check that it runs on these inputs."
        ) from error


def _place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        path = Path(frame.filename).resolve()
        is_plumbing = path.name == "contextlib.py" or frame.filename.startswith("<frozen")
        if not is_plumbing and not any(map(path.is_relative_to, _NOT_THE_USERS)):
            return f", at {frame.filename}:{frame.lineno}:\n    {frame.line}"
    return "."
