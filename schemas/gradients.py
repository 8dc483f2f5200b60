"""Which of a plan's tensors are a weight's gradient on its way to being delivered."""

import math

from meshplan.schemas.plan import Plan, Run


def gradient_terms(plan: Plan) -> set[str]:
    """The gradients, and all that becomes one by casts, views, scaling and sums of like terms.

    Memory is shown by this, so that a gradient counts as one before it is reduced or summed.
    """

    def names(values: tuple[int, ...]) -> list[str]:
        return [plan.values[index].tensor for index in values]

    def elements(name: str) -> int:
        return math.prod(plan.tensors[name].shape)

    runs = [(p.name, step) for p in plan.phases for step in p.steps if isinstance(step, Run)]
    of_backward: set[str] = set()
    for phase, run in runs:
        is_new = run.do == "compute" and len(run.inputs) != 1
        if phase == "backward" and (is_new or of_backward.issuperset(names(run.inputs))):
            of_backward.update(names(run.outputs))
    terms = {name for name, tensor in plan.tensors.items() if tensor.role == "gradient"}
    for phase, run in reversed(runs):
        if phase != "backward" or len(run.outputs) != 1:
            continue
        if (result := plan.values[run.outputs[0]].tensor) in terms:
            operands = [name for name in names(run.inputs) if elements(name) > 1]
            # The product that makes a gradient reads something of forward's.
            is_sum = len(operands) == 1 or of_backward.issuperset(operands)
            if is_sum and all(elements(name) == elements(result) for name in operands):
                terms.update(operands)
    return terms


def gradient_terms_among(plan: Plan, names: set[str]) -> set[str]:
    """Spares the pass over the steps if none of these tensors has a gradient's size."""
    sizes = {math.prod(t.shape) for t in plan.tensors.values() if t.role == "gradient"}
    may_be = any(math.prod(plan.tensors[name].shape) in sizes for name in names)
    return names & gradient_terms(plan) if may_be else set()
