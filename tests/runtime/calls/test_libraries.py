"""The loops of Hugging Face's Trainer, peft, Accelerate and Lightning, with the one line added."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import meshplan
from meshplan import InputError
from tests.runtime.checks import assert_same, counted_traces, measured_peak_bytes, seed

pytestmark = [
    pytest.mark.usefixtures("solves"),
    pytest.mark.filterwarnings("error:::meshplan"),
]
ROWS, LONGEST, WORDS = 4, 48, 64
ROUNDING = {"rtol": 1e-4, "atol": 1e-6}


def llama():
    seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, use_cache=False, **sizes)
    return hf.LlamaForCausalLM(config).train()


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True)
    mask = (ids > 0).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(ids == 0, -100)}


def texts(count=22):
    seed(1)
    return [torch.randint(1, WORDS, (int(torch.randint(4, LONGEST, ())),)) for _ in range(count)]


def loader():
    return torch.utils.data.DataLoader(texts(), ROWS, collate_fn=padded)


def largest():
    return padded([[1] * LONGEST] * ROWS)


def optimized(model, share=0.85, **options):
    """Under a budget that takes recomputation."""
    budget = int(share * measured_peak_bytes(copy.deepcopy(model), largest()))
    planned = meshplan.optimize(model, kwargs=largest(), memory=budget, time_limit=1, **options)
    assert planned.plan.choices.recomputed
    return planned


def test_trainer_with_dynamic_padding_accumulation_and_evaluation(tmp_path, solves):
    def train(model):
        settings = hf.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=ROWS,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=1e-2,
            eval_strategy="epoch",
            logging_steps=1,
            disable_tqdm=True,
            use_cpu=True,
        )
        rows = [{"input_ids": text} for text in texts()]
        trainer = hf.Trainer(
            model,
            settings,
            lambda batch: padded([row["input_ids"] for row in batch]),
            rows,
            rows[:4],
        )
        trainer.train()
        losses = [own.get("loss", own.get("eval_loss", 0)) for own in trainer.state.log_history]
        return dict(model.state_dict()) | {"losses": torch.tensor(losses)}

    planned = optimized(llama(), accumulate=2)
    with counted_traces() as traces:
        assert_same(train(planned), train(llama()), **ROUNDING)
    assert len(traces) == 1  # the Trainer passes an argument that the example lacks
    assert len(solves) == 1


@pytest.mark.thorough
def test_peft_with_a_scale_and_an_adapter_that_change():
    peft = pytest.importorskip("peft")

    def build():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(llama(), config)

    def train(model):
        optimizer, seen = torch.optim.AdamW(model.parameters(), lr=0.01), {}
        for step, batch in enumerate(loader()):
            for layer in model.modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    layer.set_scale("default", 1 / (1 + step))
            with torch.no_grad(), model.disable_adapter():
                seen[f"reference {step}"] = model(**batch).loss
            seen[f"loss {step}"] = loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return seen | model.state_dict()

    assert_same(train(optimized(build())), train(build()), **ROUNDING)


def test_accelerate_with_mixed_precision_and_after_unwrapping(without_dynamo):
    accelerate = pytest.importorskip("accelerate")

    def train(model):
        accelerate.state.AcceleratorState._reset_state(True)
        runner = accelerate.Accelerator(
            cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, batches = runner.prepare(model, optimizer, loader())
        for batch in batches:
            with runner.accumulate(model):
                runner.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        accelerate.state.AcceleratorState._reset_state(True)
        return runner.unwrap_model(model, keep_fp32_wrapper=False)

    planned = train(meshplan.optimize(llama(), kwargs=largest()))
    assert_same(planned.state_dict(), train(llama()).state_dict(), rtol=1e-2, atol=1e-4)
    with counted_traces() as traces:
        planned(**largest())
    assert traces


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning")


def fit(lightning, module):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet
    )
    trainer.fit(module, loader())
    return module.state_dict()


def test_lightning_with_a_forward_that_reads_the_global_step(lightning, without_dynamo):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def forward(self, **batch):
            return self.model(**batch).loss * min(1, (self.global_step + 1) / 4)

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    assert_same(fit(lightning, optimized(Module())), fit(lightning, Module()), **ROUNDING)


def test_lightning_with_a_step_that_calls_the_inner_model(lightning, without_dynamo):
    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    class WithForward(Module):
        def forward(self, **batch):
            return self.model(**batch)

    expected = fit(lightning, Module(llama()))
    assert_same(fit(lightning, Module(optimized(llama()))), expected, **ROUNDING)
    for kind in (Module, WithForward):
        with pytest.raises(InputError, match=r"module\.model = meshplan\.optimize\(module\.model"):
            fit(lightning, meshplan.optimize(kind(llama()), kwargs=largest()))


def test_a_preference_loss_over_two_passes(without_dynamo):
    def score(output, input_ids):
        chances = output.logits[:, :-1].log_softmax(-1)
        return chances.gather(2, input_ids[:, 1:, None]).sum() / len(input_ids)

    def train(policy, model):
        optimizer, reference = torch.optim.AdamW(model.parameters(), lr=0.01), llama()
        batches = [batch["input_ids"] for batch in loader()]
        for pair in zip(batches[::2], batches[1::2], strict=True):
            with torch.no_grad():
                before = [score(reference(input_ids=ids), ids) for ids in pair]
            chosen, rejected = (policy(input_ids=ids) for ids in pair)
            F.logsigmoid(0.1 * (chosen - before[0] - rejected + before[1])).neg().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    eager, example = llama(), {"input_ids": largest()["input_ids"]}
    planned = meshplan.optimize(
        llama(), kwargs=example, loss_fn=score, in_flight=2, objective="memory", time_limit=1
    )
    expected = train(lambda input_ids: score(eager(input_ids=input_ids), input_ids), eager)
    assert_same(train(planned, planned), expected, **ROUNDING)
