"""Carries the hooks of a plain parameter over to the DTensor that replaces it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.schemas.errors import InputError

Hooks = Mapping[int, Callable[..., Any]]


def hooked_anywhere(parameters: list[Tensor], ranks: RankMesh) -> list[tuple[bool, bool]]:
    """Whether any rank has tensor hooks on each parameter, and whether post-accumulate ones."""
    own = [bool(hooks) for leaf in parameters for hooks in internals.gradient_hooks(leaf)]
    found = list(map(any, ranks.exchange(*own))) if own else []
    return list(zip(found[::2], found[1::2], strict=True))


def carry_hooks(name: str, old: Tensor, new: Tensor, hooked: tuple[bool, bool]) -> None:
    """A rank with no hook of its own still takes part in the collectives for the others'.

    The old tables are read in each pass, so the handles of their hooks still remove them.
    """
    before, after = internals.gradient_hooks(old)
    needs_grad = new.requires_grad
    if any(hooked):
        new.requires_grad_()  # A frozen parameter takes no hook, but may be trained later.
    if hooked[0]:
        new.register_hook(partial(_on_gradient, before, isinstance(old, DTensor)))  # type: ignore[no-untyped-call]
    if hooked[1]:
        new.register_post_accumulate_grad_hook(partial(_on_accumulated, after, name))  # type: ignore[no-untyped-call]
    new.requires_grad_(needs_grad)


def _on_gradient(hooks: Hooks, takes_dtensors: bool, gradient: DTensor | None) -> DTensor | None:
    """A hook that was written for one device gets the whole gradient, as a plain tensor."""
    if gradient is None:
        return None
    seen = gradient if takes_dtensors else gradient.full_tensor()
    for hook in list(hooks.values()):
        changed = hook(seen)
        seen = seen if changed is None else changed
    return seen if isinstance(seen, DTensor) else dtensors.dealt_like(seen, gradient)


def _on_accumulated(hooks: Hooks, name: str, parameter: DTensor) -> None:
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(placements=parameter.placements)
    for hook in list(hooks.values()):
        try:
            hook(parameter)
        except KeyError as error:
            if not any(key is parameter for key in error.args):
                raise
            raise InputError(
                f"A hook looks {name!r} up by the object that it was before meshplan made it a "
                "DTensor. Build that table after optimize or apply."
            ) from None
