import copy
import gc
import json
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from meshplan import InputError
from meshplan.adapters.pytorch import capture, capture_source
from meshplan.solver.studies.rebatch import rebatch
from tests.adapters.pytorch import zoo

MODELS = Path(__file__).parents[3] / "examples/models"
pytestmark = pytest.mark.filterwarnings("error:No rule covers")


@cache
def graph_of(name, target="cpu", precision=None):
    model, kwargs = zoo.build(name)
    return capture(model, (), kwargs, target=target, precision=precision)


def ops_of(graph, text):
    return [op for op in graph.ops if text in op.kind]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.layer(x)).sum()


X = torch.ones(8, 4)


@pytest.mark.parametrize("name", zoo.BUILDERS)
@pytest.mark.sampled(3)
def test_every_op_has_a_rule_on_both_targets(name):
    for graph in (graph_of(name), graph_of(name, "cuda", "bf16-mixed")):
        assert [op.name for op in graph.ops if op.rule is None] == []
        assert graph.ordered_ops == graph.ops
        assert {t.batch_dim for t in graph.tensors if t.role == "input"} == {0}


@pytest.mark.parametrize("name", ["gpt2", "t5", "resnet", "unet"])
def test_dense_flops_equal_pytorchs_count(name):
    model, kwargs = zoo.build(name)
    with FlopCounterMode(display=False) as counter:
        model(**kwargs)["loss"].backward()
    dense = [op for op in graph_of(name).ops if re.search("mm$|convolution|chunked", op.kind)]
    assert sum(op.flops for op in dense) == counter.get_total_flops()


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_a_graph_rewritten_for_a_batch_has_the_shapes_and_rules_of_its_capture(name):
    model, kwargs = zoo.build(name)
    captured = capture(model, (), {key: rows[:3].clone() for key, rows in kwargs.items()})
    rewritten = rebatch(graph_of(name), 3)
    assert rewritten.tensors == captured.tensors
    assert [op.rule for op in rewritten.ops] == [op.rule for op in captured.ops]
    flops = [sum(op.flops for op in graph.ops) for graph in (rewritten, captured)]
    assert flops[0] == pytest.approx(flops[1], rel=1e-3)


def test_experts_and_fused_attention_have_flops():
    rows, hidden, inner = 4 * 64 * 2, 64, 256
    experts = ops_of(graph_of("mixtral"), "routed")
    assert sum(op.flops for op in experts) == 2 * 3 * (2 * rows * hidden * 3 * inner)
    forward, *_, backward = ops_of(graph_of("llama"), "attention")
    assert forward.flops == 2 * 2 * 4 * (64 * 64 / 2) * hidden
    assert backward.flops == 2.5 * forward.flops


def test_the_cuda_target_fuses_attention_and_dropout():
    graph = graph_of("gpt2", "cuda", "bf16-mixed")
    assert all(op.random for op in ops_of(graph, "flash_attention")[:2])
    assert ops_of(graph, "native_dropout")
    assert (4, 4, 64, 64) not in {tensor.shape for tensor in graph.tensors}
    assert (4, 4, 64, 64) in {tensor.shape for tensor in graph_of("gpt2").tensors}
    assert ops_of(graph_of("bert", "cuda", "bf16-mixed"), "efficient_attention")


def test_grouped_queries_split_by_key_head_or_within_a_group():
    graph = graph_of("llama", "cuda", "bf16-mixed")
    backward = ops_of(graph, "attention_backward")[0]
    assert backward.rule.endswith("-> a (b c:2) d _, a b _ _, a b _ _")
    assert graph.tensor_by_name[backward.outputs[1]].shape[1] == 2


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "mixtral"])
def test_repeated_blocks_have_the_same_ops_in_every_phase(name):
    graph = graph_of(name, "cuda", "bf16-mixed")
    blocks = defaultdict(list)
    for op in graph.ops:
        if number := next((part for part in op.scope.split(".") if part.isdigit()), None):
            blocks[number].append((op.phase, op.kind, op.rule, graph.shapes(op.outputs)))
    assert blocks["0"] == blocks["1"]
    assert {phase for phase, *_ in blocks["0"]} == {"forward", "backward", "optimizer"}


def test_a_cast_comes_just_before_its_matmul_and_a_gradient_just_after():
    graph = graph_of("llama", "cuda", "bf16-mixed")
    names = [op.name for op in graph.ops]
    own = [op for op in graph.ops if op.scope == "model.layers.1.mlp.up_proj"]
    forward = [op for op in own if op.phase == "forward"]
    first = names.index(forward[0].name)
    assert list(graph.ops[first : first + len(forward)]) == forward
    backward = [op for op in own if op.phase == "backward" and not op.view]
    assert [op.kind for op in backward[:3]] == ["mm", "_to_copy", "mm"]
    gradient = graph.tensor_by_name[backward[1].outputs[0]]
    assert (gradient.gradient_of, gradient.dtype) == (f"{own[0].scope}.weight", "float32")


def test_tied_weights_are_one_parameter():
    graph = graph_of("gpt2")
    tables = [t.role for t in graph.tensors if t.name.startswith("transformer.wte.weight")]
    assert sorted(tables) == ["gradient", "parameter", "state", "state"]
    assert "lm_head.weight" not in graph.tensor_by_name


def test_a_mean_loss_is_a_sum_over_a_count():
    graph = graph_of("vit")
    (loss,) = ops_of(graph, "nll_loss_forward")
    (divide,) = [op for op in graph.ops if "loss" in op.outputs]
    assert (loss.rule, divide.inputs) == ("a _, a ->,", loss.outputs)


def test_batch_norm_can_be_recomputed_and_keeps_its_batch_whole():
    graph = graph_of("resnet")
    norm = ops_of(graph, "native_batch_norm")[0]
    updated = [op.inputs[0] for op in graph.ops if op.updates and op.phase != "optimizer"]
    buffers = [name for name, _ in zoo.build("resnet").model.named_buffers()]
    assert sorted(updated) == sorted(buffers)
    assert not norm.impure
    assert set(norm.inputs).isdisjoint(updated)
    assert norm.rule.startswith("_ a _ _, a, a")


def test_cuda_adamw_holds_all_its_denominators_at_once():
    kinds = [op.kind for op in capture(Function(F.relu), (X,), target="cuda").ops[-4:]]
    assert kinds == ["adamw_moments"] * 2 + ["adamw_step"] * 2


@pytest.mark.parametrize(
    ("options", "phases", "roles"),
    [
        ({"optimizer": "sgd"}, 3, {"gradient"}),
        ({"optimizer": "none"}, 2, {"gradient"}),
        ({"mode": "infer"}, 1, set()),
        ({}, 3, {"gradient", "state"}),
    ],
)
def test_mode_and_optimizer_choose_the_phases(options, phases, roles):
    graph = capture(Function(F.relu), (X,), **options)
    assert len(graph.phases) == phases
    assert {tensor.role for tensor in graph.tensors} & {"gradient", "state"} == roles


@pytest.mark.parametrize(
    ("precision", "resting", "working"),
    [
        ("fp32", "float32", "float32"),
        ("bf16", "bfloat16", "bfloat16"),
        ("bf16-mixed", "float32", "bfloat16"),
    ],
)
def test_precision(precision, resting, working):
    graph = capture(Function(F.relu), (X,), precision=precision)
    assert {t.dtype for t in graph.tensors if t.name.startswith("layer.weight")} == {resting}
    assert graph.tensor_by_name["layer/addmm"].dtype == working


def test_capture_leaves_the_model_and_the_generator_alone():
    class Caching(Function):
        def forward(self, x):
            self.last = self.norm(F.dropout(x))
            self.history.append(self.last)
            return super().forward(self.last)

    model = Caching(F.relu)
    model.norm, model.history = nn.BatchNorm1d(4), []
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    capture(model, (X,))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(generator, torch.get_rng_state())
    assert (hasattr(model, "last"), model.history) == (False, [])


def test_a_failed_capture_leaves_the_garbage_collector_on():
    with pytest.raises(InputError):
        capture(Function(lambda h: h[h > 0]), (X,))
    assert gc.isenabled()


def test_hooks_that_a_model_installs_on_its_first_call_are_not_doubled():
    model, kwargs = zoo.build("llama")
    kwargs["output_hidden_states"] = True
    capture(model, (), kwargs, mode="infer")
    assert len(model(**kwargs).hidden_states) == model.config.num_hidden_layers + 1


def test_an_argument_that_the_model_fills_is_left_empty():
    model, kwargs = zoo.build("gpt2")
    cache = transformers.DynamicCache()
    capture(model, (), kwargs | {"past_key_values": cache}, mode="infer")
    assert cache.get_seq_length() == 0


def test_the_adapters_are_imported_without_pytorch():
    script = "import sys, meshplan.adapters; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.thorough
def test_llama_3_8b_needs_no_weights_and_no_mask():
    graph = capture_source(f"hf:{MODELS / 'llama-3-8b.json'}", batch=8, seq=8192)
    assert sum(t.elements for t in graph.tensors if t.role == "parameter") == 8_030_261_248
    assert [t.name for t in graph.tensors if t.role == "output"] == ["loss"]
    assert {op.attributes["is_causal"] for op in ops_of(graph, "attention")} == {True}


def test_given_positions_may_be_packed_and_get_a_mask():
    model, kwargs = zoo.build("llama")
    graph = capture(model, (), kwargs | {"position_ids": torch.arange(64).repeat(4, 1) % 32})
    assert not any(op.attributes.get("is_causal") for op in ops_of(graph, "attention"))


@torch.library.custom_op("meshplan_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("meshplan_tests::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x + 1


cube.register_fake(torch.empty_like)
cube.register_autograd(lambda ctx, gradient: 3 * gradient)


@pytest.mark.parametrize("key", [cube, torch.ops.meshplan_tests.cube, "meshplan_tests::cube"])
def test_a_custom_op_takes_its_rule_and_flops(key):
    rules = {key: {"rule": "m n -> m n", "flops": lambda shape: 2 * shape[0] * shape[1]}}
    (op,) = ops_of(capture(Function(cube), (X,), rules=rules), "cube")
    assert (op.rule, op.flops) == ("m n -> m n", 64)


@pytest.mark.filterwarnings("ignore:rules= names")
def test_an_op_without_a_rule_and_a_rule_without_an_op_are_named():
    with pytest.warns(UserWarning) as caught:
        capture(Function(cube), (X,), rules={"meshplan_tests::cub": "a b -> a b"})
    assert "Did you mean 'meshplan_tests.cube'" in str(caught[0].message)
    assert "No rule covers meshplan_tests.cube" in str(caught[1].message)


def test_a_loss_left_outside_is_a_warning_and_an_incoming_gradient():
    with pytest.warns(UserWarning, match="not in the budget"):
        graph = capture(nn.Linear(4, 2), (X,))
    first = next(op for op in graph.ops if op.phase == "backward")
    assert (first.inputs, first.impure, graph.shapes(first.outputs)) == ((), True, ((8, 2),))


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h if h.sum() > 0 else -h,
        lambda h: h[h > 0],
        lambda h: h * h.max().item(),
    ],
)
def test_a_value_read_without_weights_names_its_line(function):
    line = function.__code__.co_firstlineno
    with pytest.raises(
        InputError, match=rf"tensor's value.*, at .*test_capture.py:{line}:\n +lambda"
    ):
        capture(Function(function).to("meta"), (X.to("meta"),))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (F.relu, {}, "Wrap it in a torch.nn.Module"),
        (Function(F.relu), {"precision": "bf-16"}, "Did you mean 'bf16'"),
        (Function(F.relu), {"args": {"x": X}}, "tuple of positional arguments"),
        (Function(F.relu), {"args": (X.T,)}, r"failed while it was traced, at .*test_capture"),
        (Function(F.relu).requires_grad_(False), {}, "mode='infer'"),
        (Function(shapeless), {}, "register_fake"),
        (Function(cube), {"rules": {cube: "a -> a"}}, "cube.* does not match its rule"),
        (Function(cube), {"rules": {cube: {"flop": 1}}}, "Did you mean 'flops'"),
        (Function(cube), {"rules": {len: "a -> a"}}, "no PyTorch op"),
        (nn.Linear(4, 2), {"loss_fn": torch.abs}, "must return a scalar"),
        (nn.Linear(4, 2), {"loss_fn": F.mse_loss}, "needs target"),
        (nn.LazyLinear(2), {}, "Run the model once first"),
        (nn.Embedding(4, 2, sparse=True), {"args": (X.long(),)}, "sparse=True"),
    ],
)
def test_bad_input_names_the_cure(model, options, message):
    with pytest.raises(InputError, match=message):
        capture(model, **{"args": (X,)} | options)


def test_a_factory_is_given_the_sizes_that_it_asks_for(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(
        "import torch\n"
        "def build(batch): return torch.nn.Linear(3, 2), (torch.ones(batch, 3),)\n"
        "def huge(): return torch.nn.Linear(2**20, 2**20), torch.ones(1, 2**20)\n"
        "def reads(): return torch.nn.Linear(int(torch.ones(3).sum()), 2), torch.ones(1, 3)\n"
        "def wrong(): return torch.nn.Linear(3, 2)\n"
    )
    monkeypatch.chdir(tmp_path)
    for module in ("my_models", tmp_path / "my_models.py"):
        graph = capture_source(f"py:{module}:build", batch=5, seq=7, mode="infer")
        assert graph.tensor_by_name["input"].shape == (5, 3)
    for name, width in (("huge", 2**20), ("reads", 3)):
        graph = capture_source(f"py:my_models:{name}", mode="infer")
        assert graph.tensor_by_name["weight"].shape[1] == width
    with pytest.raises(InputError, match="Did you mean 'build'"):
        capture_source("py:my_models:biuld")
    with pytest.raises(InputError, match="a model and its example inputs"):
        capture_source("py:my_models:wrong")


@pytest.mark.parametrize(
    ("config", "seq", "message"),
    [
        ({"model_type": "lama"}, 8, "Did you mean 'llama'"),
        ({"model_type": "gpt2", "n_layer": 1}, None, "--seq"),
        ({"model_type": "gpt2", "n_layer": 1}, 2048, "only 1024 positions"),
        ({"model_type": "gpt2", "n_head": 7}, 8, "configuration"),
        ({"model_type": "gpt2"}, 0, "at least 1"),
        (None, 8, "There is no file"),
    ],
)
def test_a_bad_configuration_names_the_cure(tmp_path, config, seq, message):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        capture_source(f"hf:{tmp_path / 'config.json'}", batch=1, seq=seq)
