"""`export`."""

from collections.abc import Callable
from os import PathLike, fspath

from meshplan.adapters.exports import megatron, own, torchtitan, trainer
from meshplan.adapters.exports.launch import Launch
from meshplan.adapters.exports.planned import Planned
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan
from meshplan.schemas.runtime import OWN_RUNTIME

_WRITERS: dict[str, Callable[[Planned, str | None], Launch]] = {
    "accelerate": trainer.accelerate_launch,
    "deepspeed": trainer.deepspeed_launch,
    "megatron": megatron.launch,
    "torchtitan": torchtitan.launch,
}


def export(
    plan: Plan,
    *,
    file_name: str | PathLike[str] | None = None,
    plan_file: str | PathLike[str] = "plan.json",
) -> Launch:
    """Writes the launch of a plan, for the runtime that it was made for.

    That is a config function for torchtitan, flags for Megatron-LM, JSON for DeepSpeed, YAML for
    Accelerate, and a script for meshplan's own runtime. It needs no extra, and saves nothing.

    Args:
        plan: From `search`, `plan` or `Plan.load`.
        file_name: Where you will save the file, for the lines that name it.
        plan_file: Where the plan is saved, for the script that loads it.

    Returns:
        The `file_name` and its `text`; as `pastes`, the lines that the file cannot hold, the
        command last; and `notes`. Its `title` has the framework's version.

    Raises:
        InputError: If the runtime has no launch, or cannot be told to do what the plan does.
    """
    if not isinstance(plan, Plan):
        raise InputError(
            f"export() takes a Plan, not a {type(plan).__name__}. Give the plan of a search's "
            "answer, or one from meshplan.plan or meshplan.Plan.load(path)."
        )
    runtime = plan.request.options.runtime
    name = None if file_name is None else fspath(file_name)
    if runtime == OWN_RUNTIME:
        return own.launch(plan, name, fspath(plan_file))
    if runtime not in _WRITERS:
        raise InputError(
            f"There is no launch for the runtime {runtime!r}. Plan again with --runtime "
            f"{', '.join(_WRITERS)} or {OWN_RUNTIME}."
        )
    return _WRITERS[runtime](Planned.of(plan), name)
