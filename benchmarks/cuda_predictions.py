"""Predictions against measurements for full-size models on one GPU.

    python -m benchmarks.cuda_predictions [--models gpt2 vit]

A step is forward, backward and the optimizer. Peaks are what PyTorch allocates, so both sides
leave out the preset's reserve. The gradient error is the norm of the difference from eager's
gradients over the norm of those; eager's own row shows how much two eager runs differ.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

import meshplan
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.plans.solved import devices_in_use

GIB = 2**30
ROUNDS = 5
TIME_LIMIT_S = 10
LLAMA = json.loads((Path(__file__).parents[1] / "examples/models/llama-3-8b.json").read_text())


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[], dict[str, Tensor]]
    budgets: tuple[float, ...]
    autocast: bool = True
    optimizer: str = "adamw"


def tokens(batch: int, seq: int) -> dict[str, Tensor]:
    ids = torch.randint(30_000, (batch, seq))
    return {"input_ids": ids, "labels": ids.clone()}


def images(batch: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.randint(2, (batch,))}


def language_model(dtype: torch.dtype, **config: Any) -> nn.Module:
    settings = hf.AutoConfig.for_model(**config, use_cache=False)
    return hf.AutoModelForCausalLM.from_config(settings, dtype=dtype)


CASES = {
    "gpt2": Case(
        partial(language_model, torch.float32, model_type="gpt2"),
        partial(tokens, 16, 1024),
        (0.8, 0.6),
    ),
    "bert": Case(lambda: hf.BertForMaskedLM(hf.BertConfig()), partial(tokens, 32, 512), (0.8, 0.6)),
    "vit": Case(
        lambda: hf.ViTForImageClassification(hf.ViTConfig()), partial(images, 128), (0.7, 0.4)
    ),
    "resnet50": Case(
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig()), partial(images, 256), (0.7, 0.5)
    ),
    "llama-3-8b": Case(
        partial(language_model, torch.bfloat16, **LLAMA),
        partial(tokens, 1, 6144),
        (0.8, 0.6),
        autocast=False,
        optimizer="sgd",
    ),
}


class Trainer:
    """Its learning rate is zero, so that every step sees the same weights."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model, self.batch = case.build().train(), case.batch()
        self.autocast = partial(torch.autocast, "cuda", torch.bfloat16, enabled=case.autocast)
        kind = torch.optim.AdamW if case.optimizer == "adamw" else torch.optim.SGD
        self.optimizer = kind(self.model.parameters(), lr=0.0)

    def backward(self, model: nn.Module) -> None:
        torch.manual_seed(1)
        with self.autocast():
            output = model(**self.batch)
        output.loss.backward()

    def step(self, model: nn.Module) -> None:
        self.backward(model)
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.cuda.synchronize()

    def gradients(self, model: nn.Module) -> Tensor:
        """A strided sample of every gradient: all of them would not fit beside the model."""
        self.backward(model)
        parts = [p.grad.flatten()[::61].float().cpu() for p in self.model.parameters()]
        self.optimizer.zero_grad()
        return torch.cat(parts)

    def measure(self, model: nn.Module, reference: Tensor) -> tuple[int, float, float]:
        self.step(model)
        states = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        held = [*self.model.parameters(), *self.model.buffers(), *self.batch.values(), *states]
        peak = peak_bytes(partial(self.step, model), held)
        times_s = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            self.step(model)
            times_s.append(time.perf_counter() - start)
        error = (self.gradients(model) - reference).norm() / reference.norm()
        return peak, statistics.median(times_s), float(error)


def compare(name: str, case: Case) -> None:
    trainer = Trainer(case)
    reference = trainer.gradients(trainer.model)
    eager_bytes, time_s, error = trainer.measure(trainer.model, reference)
    print(f"| {name} | eager | | {eager_bytes / GIB:.3f} | | {time_s * 1e3:.0f} | {error:.0e} |")
    devices = devices_in_use(torch.device("cuda", 0), "cuda")
    for share in (1.0, *case.budgets):
        budget = int(share * eager_bytes)
        try:
            with trainer.autocast():
                planned = meshplan.optimize(
                    trainer.model,
                    (),
                    trainer.batch,
                    memory=budget + devices.reserve_bytes,
                    optimizer=case.optimizer,
                    time_limit=TIME_LIMIT_S,
                )
        except meshplan.NoPlanError as refusal:
            print(f"| | {budget / GIB:.3f} | {refusal.summary.status} | | | | |")
            continue
        summary, reserve_bytes = planned.plan.summary, planned.plan.reserve_bytes
        peak, time_s, error = trainer.measure(planned, reference)
        print(
            f"| | {budget / GIB:.3f} | {(summary.peak_bytes - reserve_bytes) / GIB:.3f} "
            f"| {peak / GIB:.3f} | {summary.step_time_s * 1e3:.0f} | {time_s * 1e3:.0f} "
            f"| {error:.0e} |",
            flush=True,
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Hold predictions against a GPU.")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args(arguments).models
    if not torch.cuda.is_available():
        print("This benchmark needs a GPU, and there is none.")
        return
    hf.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| model | budget GiB | predicted | measured | predicted ms | measured | gradient error |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in names:
        compare(name, CASES[name])
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
