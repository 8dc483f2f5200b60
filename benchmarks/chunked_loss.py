"""The output head and the loss in chunks: one measured step, and one large plan.

    python -m benchmarks.chunked_loss [measured planned] [--device cuda]

`measured` gives small models with a vocabulary of 32,000 and a width of 128 a quarter of eager's
peak. The two take turns, as in `benchmarks.peers`. A step ends with AdamW, and the loop holds the
model's output until then. `planned` is Llama-3-8B with adapters, on the meta device.
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

import meshplan
from benchmarks.peers import MIB, Step, times_in_turns_s
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.plans.solved import devices_in_use
from meshplan.schemas.plan import Plan, Run

VOCABULARY, WIDTH = 32_000, 128
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0},
    "llama": {
        "hidden_size": WIDTH,
        "intermediate_size": 3 * WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
}
LLAMA_8B = Path(__file__).parents[1] / "examples/models/llama-3-8b.json"
LORA_BUDGET = "24GiB"


def chunks_in(plan: Plan) -> int | None:
    steps = (step for step in plan.phases[0].steps if isinstance(step, Run))
    return next((step.pieces for step in steps if step.pieces), None)


def training(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Step, Callable[[], int]]:
    """A step, and what measures its peak."""
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        output = model(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if output.loss.is_cuda:
            torch.cuda.synchronize()

    def measure() -> int:
        step()
        states = [tensor for state in optimizer.state.values() for tensor in state.values()]
        return peak_bytes(step, [*batch.values(), *model.parameters(), *model.buffers(), *states])

    return step, measure


def gradients(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
    torch.manual_seed(1)
    return torch.autograd.grad(model(**batch).loss, list(model.parameters()))


def measured(name: str, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    sizes = CONFIGS[name] | {"vocab_size": VOCABULARY, "use_cache": False}
    config = transformers.AutoConfig.for_model(name, **sizes)
    eager = transformers.AutoModelForCausalLM.from_config(config).to(options.device).train()
    tokens = torch.randint(VOCABULARY, (options.batch, options.seq), device=options.device)
    batch = {"input_ids": tokens, "labels": tokens}
    eager_step, measure_eager = training(eager, batch)
    eager_bytes = measure_eager()
    devices = devices_in_use(tokens.device, options.device)
    # The measured peaks leave out what the runtime reserves, so the budget does too.
    devices = devices.model_copy(update={"reserve_bytes": 0})
    ours = meshplan.optimize(
        copy.deepcopy(eager), (), batch, memory=eager_bytes // 4, devices=devices, time_limit=10
    )
    pairs = list(zip(gradients(ours, batch), gradients(eager, batch), strict=True))
    error = max(float((found - wanted).abs().max()) for found, wanted in pairs)
    relative = max(float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs)
    del pairs
    own_step, measure_own = training(ours, batch)
    own_bytes = measure_own()
    eager_s, own_s = times_in_turns_s([eager_step, own_step], options.rounds)
    ratio = statistics.median(own / other for own, other in zip(own_s, eager_s, strict=True))
    cells = (
        f"{eager_bytes / MIB:.0f} | {statistics.median(eager_s) * 1e3:.0f}",
        f"{own_bytes / MIB:.0f} | {statistics.median(own_s) * 1e3:.0f} | {chunks_in(ours.plan)}",
        f"{own_bytes / eager_bytes:.3f} | {ratio:.2f} | {error:.0e} | {relative:.0e}",
    )
    return f"| {name} | {' | '.join(cells)} |"


def planned(time_limit_s: float) -> None:
    config = transformers.AutoConfig.for_model(**json.loads(LLAMA_8B.read_text()), use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        tokens = torch.zeros(2, 4096, dtype=torch.long)
    graph = meshplan.capture(model.train(), (), {"input_ids": tokens, "labels": tokens})
    print("| offload | predicted GiB | predicted ms | chunks | recomputed | offloaded | status |")
    print("|---|---|---|---|---|---|---|")
    for offload in (False, True):
        plan = meshplan.plan(graph, "h100", LORA_BUDGET, time_limit=time_limit_s, offload=offload)
        summary, choices = plan.summary, plan.choices
        assert summary.peak_bytes and summary.step_time_s
        print(
            f"| {'allowed' if offload else 'forbidden'} | {summary.peak_bytes / 2**30:.2f} | "
            f"{summary.step_time_s * 1e3:.0f} | {chunks_in(plan)} | {len(choices.recomputed)} | "
            f"{len(choices.offloaded)} | {summary.status} |",
            flush=True,
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure and plan losses in chunks.")
    parser.add_argument("parts", nargs="*", default=["measured", "planned"], metavar="PART")
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--time-limit", type=float, default=30, help="Seconds per large solve.")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - {"measured", "planned"}:
        parser.error(f"unknown part {unknown.pop()!r}; choose from measured, planned")
    transformers.logging.set_verbosity_error()
    if "measured" in options.parts:
        print(
            "| model | eager MiB | ms | meshplan MiB | ms | chunks | peak ratio | time ratio "
            "| largest gradient error | relative to its norm |"
        )
        print("|---" * 10 + "|")
        for name in options.models:
            print(measured(name, options), flush=True)
    if "planned" in options.parts:
        print()
        planned(options.time_limit)


if __name__ == "__main__":
    main()
