"""Which values of a plan stand for a parameter, and the forward ops that work with them."""

from collections.abc import Iterator
from typing import NamedTuple

from meshplan.schemas.plan import Plan, Run, Value


class Use(NamedTuple):
    """One forward op's read of a parameter, in the layout of `value`."""

    parameter: str
    value: Value
    run: Run


def parameters_behind(plan: Plan) -> dict[str, str]:
    """The parameter that each tensor stands for, as a cast or a transpose of it does."""
    behind = {name: name for name in plan.given if plan.tensors[name].role == "parameter"}
    for phase in plan.phases:
        for step in phase.steps:
            if isinstance(step, Run) and len(step.inputs) == 1:
                source = plan.values[step.inputs[0]].tensor
                for index in step.outputs if source in behind else ():
                    behind[plan.values[index].tensor] = behind[source]
    return behind


def scope_of_parameter(plan: Plan, name: str) -> str:
    return plan.tensors[name].scope or name.rpartition(".")[0]


def forward_uses(plan: Plan, behind: dict[str, str]) -> Iterator[Use]:
    for phase in plan.phases:
        for step in phase.steps if phase.name == "forward" else ():
            if isinstance(step, Run) and step.do == "compute" and len(step.inputs) > 1:
                for value in (plan.values[index] for index in step.inputs):
                    if value.tensor in behind:
                        yield Use(behind[value.tensor], value, step)
