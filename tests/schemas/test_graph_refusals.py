import pytest

from meshplan import Graph, InputError
from tests.schemas.examples import mlp, mlp_json


def op(target, **changes):
    return lambda graph: next(o for o in graph["ops"] if o["name"] == target).update(changes)


def tensor(target, **changes):
    return lambda graph: next(t for t in graph["tensors"] if t["name"] == target).update(changes)


def top(**changes):
    return lambda graph: graph.update(changes)


def table(inputs, outputs):
    return op("gelu", rule=None, strategies=[{"inputs": inputs, "outputs": outputs}])


FORWARD, BACKWARD, OPTIMIZER = ({"name": name} for name in ("forward", "backward", "optimizer"))

# The change, and then words that the refusal must hold: the culprit, the cause and the cure.
REFUSALS = {
    "cycle": (op("gelu", inputs=["a"]), "cycle", "'gelu' <- 'gelu'", "Remove"),
    "longer cycle": (op("up", inputs=["y", "up.weight"]), "'up' <- 'down' <- 'gelu' <- 'up'"),
    "unknown tensor": (op("up", inputs=["x", "up.wieght"]), "op 'up'", "Did you mean 'up.weight'"),
    "unheard-of tensor": (op("gelu", inputs=["qqq"]), "op 'gelu'", "Add it to 'tensors'"),
    "shape against rule": (op("up", rule="b d, f d -> b f"), "op 'up'", "16384", "Correct"),
    "duplicate op": (op("gelu", name="up"), "2 ops are named 'up'", "own name"),
    "duplicate tensor": (tensor("a", name="h"), "2 tensors are named 'h'"),
    "negative size": (tensor("h", shape=[-1, 4]), "tensors['h'].shape[0]", "greater than"),
    "negative workspace": (op("up", workspace_bytes=-1), "ops['up'].workspace_bytes"),
    "NaN flops": (op("up", flops=float("nan")), "ops['up'].flops", "finite"),
    "huge tensor": (tensor("h", shape=[2**40, 2**40]), "tensor 'h'", "2^56"),
    "unknown dtype": (tensor("h", dtype="bf16"), "tensors['h'].dtype", "'bfloat16'"),
    "misspelt field": (op("up", flop=1), "ops['up']", "Did you mean 'flops'?"),
    "unknown field": (top(zzz=1), "unknown field 'zzz'", "The fields are format"),
    "no ops": (top(ops=[]), "ops:", "at least 1"),
    "batch dim": (tensor("x", batch_dim=2), "tensor 'x' has no dim 2"),
    "gradient of nothing": (tensor("up.grad", gradient_of=None), "'up.grad'", "'gradient_of'"),
    "state without role": (tensor("x", state_of="up.weight"), "tensor 'x'", "role 'state'"),
    "gradient of an input": (tensor("up.grad", gradient_of="x"), "'x', which is no parameter"),
    "gradient's shape": (
        tensor("up.grad", shape=[1]),
        "'up.grad' needs the shape",
        "[4096, 16384]",
    ),
    "two gradients": (
        tensor("dh", role="gradient", gradient_of="up.weight", shape=[4096, 16384]),
        "'up.weight' has 2 gradients",
    ),
    "phase order": (top(phases=[BACKWARD, FORWARD, OPTIMIZER]), "in the order forward"),
    "phase repeats": (top(phases=[FORWARD | {"repeat": 2}, BACKWARD, OPTIMIZER]), "equally often"),
    "unlisted phase": (top(phases=[FORWARD, BACKWARD]), "op 'up_step'", "Add that to 'phases'"),
    "backward in inference": (top(mode="infer"), "op 'loss_dy'", "Set 'mode' to 'train'"),
    "reads the future": (op("down", phase="backward"), "op 'loss'", "'down', which runs later"),
    "early gradient": (op("up_dw", phase="optimizer"), "op 'up_dw'", "phase to 'backward'"),
    "input index": (op("gelu", overwrites=[1]), "op 'gelu' refers to input 1 of 1"),
    "view with traits": (op("gelu", view=True), "op 'gelu' is a view"),
    "updates an activation": (op("gelu", updates=[0]), "op 'gelu' updates 'h'", "'overwrites'"),
    "overwrites another shape": (op("up", overwrites=[0]), "op 'up' may overwrite 'x'"),
    "rule and table": (op("gelu", strategies=[{}]), "op 'gelu' has both"),
    "empty linear set": (op("gelu", linear=[[]]), "op 'gelu' has an empty set"),
    "short table row": (table(["R"], []), "op 'gelu' needs one placement per input"),
    "bad placement": (table(["S2"], ["R"]), "op 'gelu'", "'S2' names a dim"),
    "writes an input": (tensor("h", role="input"), "op 'up' writes the input 'h'"),
    "two writers": (op("down_da", outputs=["h"]), "ops 'up' and 'down_da' both write 'h'"),
    "no writer": (tensor("x", role="activation"), "no op writes the activation 'x'"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_bad_graph_is_refused_with_the_cause_and_the_cure(case):
    change, *words = REFUSALS[case]
    content = mlp_json()
    change(content)
    with pytest.raises(InputError) as refusal:
        Graph.parse(content)
    assert [word for word in words if word not in str(refusal.value)] == []


def test_ops_may_be_listed_in_any_order():
    content = mlp_json()
    content["ops"].reverse()
    order = [op.name for op in Graph.parse(content).ordered_ops]
    assert order[:5] == ["up", "gelu", "down", "loss", "loss_dy"]
    assert sorted(order) == sorted(op.name for op in mlp().ops)


def test_one_mistake_gives_one_complaint():
    with pytest.raises(InputError) as refusal:
        Graph.parse({"tensors": [], "ops": [{"name": "a"}]})
    assert str(refusal.value) == "Bad graph: ops['a'].kind: Field required."


def test_another_document_is_called_by_its_format():
    with pytest.raises(InputError) as refusal:
        Graph.parse({"format": "meshplan.plan/1", "values": []})
    assert str(refusal.value) == (
        "Bad graph: its format is 'meshplan.plan/1', where 'meshplan.graph/1' is needed."
    )
