"""Which of a plan's tensors are a weight's gradient on its way to being delivered."""

import math

from meshplan.schemas.plan import Plan, Run


def gradient_terms(plan: Plan) -> set[str]:
    """The gradients, and all that becomes one by casts, views, scaling and sums of like terms.

    Memory is shown by this, so that a gradient counts as one before it is reduced or summed.
    """
    backward = [step for phase in plan.phases if phase.name == "backward" for step in phase.steps]
    name_of, tensors = [value.tensor for value in plan.values].__getitem__, plan.tensors

    def elements(name: str) -> int:
        return math.prod(tensors[name].shape)

    runs = [(s.do, s.inputs, s.outputs) for s in backward if type(s) is Run]
    of_backward: set[str] = set()
    for do, inputs, outputs in runs:
        if (do == "compute" and len(inputs) != 1) or of_backward.issuperset(map(name_of, inputs)):
            of_backward.update(map(name_of, outputs))
    terms = {name for name, tensor in tensors.items() if tensor.role == "gradient"}
    for _, inputs, outputs in reversed(runs):
        if len(outputs) == 1 and (result := name_of(outputs[0])) in terms:
            operands = [name for name in map(name_of, inputs) if elements(name) > 1]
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
