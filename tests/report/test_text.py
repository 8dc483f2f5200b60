import io
import re

from rich.console import Console

from meshplan.report import render
from meshplan.report.scopes import fold
from meshplan.schemas.plan import Answer, Choices, PhaseSteps, RepeatedCopy, Run, TensorInfo, Value
from meshplan.schemas.summary import Baseline, HeldTensor, Peak
from meshplan.simulator.resolve import resolve_request
from tests.service.canned import canned_plan, canned_summary

GIB = 2**30
REQUEST = resolve_request("0" * 64, "h100:8", "8GiB")


def lines(answer, title=""):
    console = Console(file=io.StringIO(), width=200)
    console.print(render(answer, title))
    return [re.sub(" +", " ", line).strip() for line in console.file.getvalue().splitlines()]


def four_layers():
    """Each layer casts and gathers its weight. All cast again, three recompute, one regathers."""
    tensors, values, given, forward, backward = {}, [], {}, [], []
    for layer in range(4):
        info = {"shape": (8, 8), "dtype": "float32", "scope": f"layers.{layer}.mlp"}
        w, cast, h = (f"{name}{layer}" for name in ("w", "cast", "h"))
        tensors |= {w: TensorInfo(role="parameter", **info)}
        tensors |= dict.fromkeys((cast, h), TensorInfo(**info))
        given[w] = first = len(values)
        for name, placement in ((w, "S0"), (cast, "S0"), (cast, "R"), (h, "S1:1x4")):
            values.append(Value(tensor=name, layout=(placement,)))
        casting = {"op": cast, "inputs": [first], "outputs": [first + 1]}
        product = {"op": h, "inputs": [first + 2, 3], "outputs": [first + 3]}
        forward += [Run(do="compute", **casting), Run(do="compute", **product)]
        backward += [Run(do="recompute", **casting), Run(do="recompute", **product)]
    phases = [PhaseSteps(name="forward", steps=forward)]
    phases.append(PhaseSteps(name="backward", steps=backward[:-1]))
    choices = Choices(repeated=[RepeatedCopy(tensor="cast0", layout=("R",))])
    parts = {"tensors": tensors, "values": values, "given": given, "phases": phases}
    return canned_plan(REQUEST).model_copy(update=parts | {"choices": choices})


def test_only_whole_indices_are_folded():
    assert fold("0.layer1.12.fc2.3") == "*.layer1.*.fc2.*"


def test_repeated_blocks_share_a_row():
    plan = four_layers()
    assert "layers.*.mlp S0 → R S1 1 of 4 3 of 4" in lines(Answer(plan.summary, plan))


def test_recipes_are_ranked_against_the_plan():
    plan = four_layers()
    recipes = [("ddp/none", 0.9, False), ("fsdp/block", 1.25, True), ("fsdp/half", 1.1, True)]
    baselines = [
        Baseline(name=name, step_time_s=time_s, peak_bytes=GIB, fits=fits, settings="")
        for name, time_s, fits in recipes
    ]
    shown = lines(Answer(plan.summary.model_copy(update={"baselines": baselines}), plan))
    assert shown[shown.index("this plan 1.000 s 1 B") + 1 :][:3] == [
        "fsdp/half 1.100 s 1.00 GiB takes 10.0% longer",
        "fsdp/block 1.250 s 1.00 GiB takes 25.0% longer",
        "ddp/none 900.0 ms 1.00 GiB does not fit",
    ]


def test_users_text_stays_text():
    name = "[/bold][red]x :smile: \x1b[2J"
    held = HeldTensor(name=name, scope=name, kind="activations", size_bytes=GIB)
    peak = Peak(
        step=3, phase="forward", at=name, bytes_by_kind={"activations": GIB}, largest=[held]
    )
    summary = canned_summary(REQUEST, "infeasible", peak=peak, warnings=[name])
    text = "\n".join(lines(Answer(summary, None), title=name))
    assert text.count(r"[/bold][red]x :smile: \x1b[2J") == 5
    assert "\x1b" not in text
