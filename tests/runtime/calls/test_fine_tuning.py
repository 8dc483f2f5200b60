"""LoRA and QLoRA, against real peft and bitsandbytes."""

import warnings

import pytest
import torch

import meshplan
from meshplan.adapters.pytorch import capture_source
from meshplan.adapters.pytorch.quantized.layers import named_scales
from tests.runtime.checks import assert_same, measured_peak_bytes, observe, solved
from tests.runtime.compiling.cases import compiled_runs, quickly_built
from tests.runtime.schedules import forced_plan

pytest.importorskip("bitsandbytes")
from tests.runtime.tuned import batch, eight_bits, four_bits, saved, tuned

pytestmark = pytest.mark.usefixtures("without_dynamo", "two_threads")
thorough = pytest.mark.thorough
STORAGES = {
    "nf4": four_bits,
    "int8": eight_bits,
    "fp4 in floats": lambda: four_bits(
        torch.float32,
        bnb_4bit_quant_type="fp4",
        bnb_4bit_use_double_quant=False,
        bnb_4bit_quant_storage=torch.bfloat16,
    ),
    None: lambda: None,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, attention_bias=True)


@pytest.mark.parametrize(
    ("storage", "choices"),
    [
        ("nf4", {"lora_dropout": 0.1}),
        pytest.param("int8", {}, marks=thorough),
        pytest.param("fp4 in floats", {}, marks=thorough),
        pytest.param("nf4", {"prepares": True}, marks=thorough),
    ],
)
def test_gradients_keep_their_bits_when_all_is_recomputed(folder, storage, choices):
    eager, model = (tuned(folder, STORAGES[storage](), **choices) for _ in range(2))
    graph = meshplan.capture(model, kwargs=batch(), exact=True)
    planned = meshplan.apply(model, forced_plan(graph, recompute=True))
    assert_same(observe(planned, (), batch()), observe(eager, (), batch()))
    assert all(op.rule for op in graph.ops if op.phase != "optimizer" and op.outputs)


def test_the_product_in_int8_keeps_its_bits_with_outliers(folder):
    """As on a GPU. On the CPU, bitsandbytes takes that path in eval mode."""
    eager, model = (tuned(folder, eight_bits()).eval() for _ in range(2))
    for each in (eager, model):
        each.get_base_model().model.layers[0].input_layernorm.weight.data[:3] = 20
    graph = meshplan.capture(model, kwargs=batch(), exact=True)
    assert "meshplan.int8_matmul" in {op.kind for op in graph.ops}
    planned = meshplan.apply(model, forced_plan(graph, recompute=False))
    assert_same(observe(planned, (), batch()), observe(eager, (), batch()))
    assert len(eager.get_base_model().model.layers[0].self_attn.q_proj.base_layer.state.idx)
    assert measured_peak_bytes(planned, batch()) <= planned.plan.summary.peak_bytes


@thorough
@pytest.mark.parametrize("storage", ["nf4", "int8"])
@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_a_loop_with_evaluation_and_two_lengths_trains_as_unplanned(
    folder, solves, storage, stance
):
    def train(model, evaluates):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for length in (32, 20, 32):
            model(**batch(2, length)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if evaluates:  # after which bitsandbytes' own layers could not train on some CPUs
                with torch.no_grad():
                    assert model.eval()(**batch()).loss.isfinite()
                model.train()
        return model.state_dict()

    with torch.compiler.set_stance(stance):
        planned = meshplan.optimize(tuned(folder, STORAGES[storage]()), kwargs=batch(), exact=True)
        assert_same(train(planned, True), train(tuned(folder, STORAGES[storage]()), False))
    assert len(solves) == 1
    assert stance != "default" or not planned._meshplan_runner.guarded.obstacle


@pytest.mark.parametrize(
    ("storage", "share"),
    [("nf4", 1), pytest.param("nf4", 0.7, marks=thorough), pytest.param("int8", 1, marks=thorough)],
)
def test_the_measured_peak_is_within_five_percent_of_the_prediction(tmp_path, storage, share):
    model, inputs = tuned(saved(tmp_path), STORAGES[storage]()), batch(4, 128)
    graph = meshplan.capture(model, kwargs=inputs)
    plan = solved(graph)
    plan = plan if share == 1 else solved(graph, int(share * plan.summary.peak_bytes))
    measured_bytes = measured_peak_bytes(meshplan.apply(model, plan), inputs)
    measured_bytes += sum(scale.nbytes for _, scale in named_scales(model))
    print(f"{storage}: predicted {plan.summary.peak_bytes:,}, measured {measured_bytes:,}")
    assert 0.95 * plan.summary.peak_bytes <= measured_bytes <= plan.summary.peak_bytes


@pytest.mark.parametrize(
    ("kind", "storage"),
    [
        ("llama", "nf4"),
        pytest.param("llama", "int8", marks=thorough),
        pytest.param("llama", None, marks=thorough),
        pytest.param("gpt2", "nf4", marks=thorough),
        pytest.param("mixtral", "nf4", marks=thorough),
    ],
)
@pytest.mark.filterwarnings("ignore:bitsandbytes quantises only")
def test_a_configuration_gives_the_graph_of_the_real_model(tmp_path, kind, storage):
    saved(tmp_path, kind, num_hidden_layers=1, num_key_value_heads=4)
    model, sizes = tuned(tmp_path, STORAGES[storage]()), {"batch": 2, "seq": 32, "exact": True}
    real = meshplan.capture(model, kwargs=batch(), precision="bf16-mixed", exact=True)
    graph = capture_source(f"hf:{tmp_path}", lora=4, quantize=storage, target="cpu", **sizes)

    def forms(own):
        return sorted((t.shape, t.dtype) for t in own.tensors)

    def given(own):
        return {t for t in own.tensors if t.role in ("parameter", "buffer", "state")}

    assert forms(graph) == forms(real)
    assert given(graph) == given(real)
    assert (graph.capture.lora, graph.capture.quantize) == (4, storage)
    assert graph.capture.parameters == sum(model.get_nb_trainable_parameters()[1:])
    # The checkpoint also has a few bytes of JSON for each weight, and no rotary table.
    stored = {id(t.untyped_storage()): t.nbytes for t in model.state_dict().values()}
    held = sum(t.size_bytes for t in given(graph) if t.role != "state")
    assert held == pytest.approx(sum(stored.values()), rel=0.01)
    planned = meshplan.apply(model, forced_plan(graph, recompute=False))
    assert planned(**batch()).loss.isfinite()


@thorough
def test_adapters_on_experts_get_their_gradients(tmp_path):
    saved(tmp_path, "mixtral", num_hidden_layers=1, num_key_value_heads=4)
    eager, model = (tuned(tmp_path, dtype=torch.float32) for _ in range(2))
    planned = meshplan.apply(model, solved(meshplan.capture(model, kwargs=batch())))
    for _ in range(2):
        seen, expected = observe(planned, (), batch()), observe(eager, (), batch())
        assert_same(seen, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("fp16-mixed", marks=thorough)])
def test_a_frozen_base_has_no_copy_in_float32(folder, precision):
    dtype = "bfloat16" if precision == "bf16-mixed" else "float16"
    eager, model = (tuned(folder, dtype=getattr(torch, dtype)) for _ in range(2))
    graph = meshplan.capture(model, kwargs=batch(), precision=precision)
    dtypes = {("lora" in t.name, t.dtype) for t in graph.tensors if t.role == "parameter"}
    assert dtypes == {(False, dtype), (True, "float32")}
    planned = meshplan.apply(model, forced_plan(graph, recompute=False))
    seen, expected = observe(planned, (), batch()), observe(eager, (), batch())
    assert_same(seen, expected, rtol=0.05, atol=0.02)


@thorough
def test_compiled_blocks_train_quantised_layers_within_the_budget(folder, solves):
    eager, model = (tuned(folder, four_bits(torch.float32), torch.float32) for _ in range(2))
    with quickly_built(), compiled_runs() as runs, warnings.catch_warnings():
        warnings.filterwarnings("error", "Inductor failed")
        planned = meshplan.optimize(model, kwargs=batch(), compile=True, time_limit=2)
        seen, expected = observe(planned, (), batch()), observe(eager, (), batch())
    assert runs
    assert_same(seen, expected, rtol=1e-3, atol=1e-5)
    assert measured_peak_bytes(planned, batch()) <= 1.01 * planned.plan.summary.peak_bytes


def test_a_layer_that_is_not_quantised_yet_is_refused():
    import bitsandbytes

    with pytest.raises(meshplan.InputError, match="'0' is not quantised yet"):
        meshplan.capture(torch.nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64)), torch.ones(2, 64))


@thorough
def test_a_model_that_has_generated_text_goes_on_training(folder, solves):
    eager, model = (tuned(folder, four_bits()) for _ in range(2))
    planned = meshplan.optimize(model, kwargs=batch())
    model.eval().generate(input_ids=batch()["input_ids"], max_new_tokens=1)
    model.train()
    seen, expected = observe(planned, (), batch()), observe(eager, (), batch())
    assert_same(seen, expected, rtol=0.05, atol=0.02)


@thorough
def test_the_trainer_trains_as_without_a_plan(folder, solves, tmp_path):
    import transformers as hf

    def train(model):
        rows = [{name: own[row] for name, own in batch(8).items()} for row in range(8)]
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        choices = {"use_cpu": True, "bf16": True, "optim": "sgd", "learning_rate": 0.1}
        arguments = hf.TrainingArguments(tmp_path, max_steps=2, **sizes, **quiet, **choices)
        hf.Trainer(model, arguments, train_dataset=rows).train()
        return {name: own for name, own in model.named_parameters() if own.requires_grad}

    planned = meshplan.optimize(tuned(folder, four_bits()), (), batch(), accumulate=2, exact=True)
    assert_same(train(planned), train(tuned(folder, four_bits())))
