"""meshplan beside PyTorch's own ways to save memory, on one device.

    python -m benchmarks.peers [--models gpt2 llama] [--device cuda] [--rounds 7]

Each peer's peak is measured, and meshplan is given that peak as its budget. The two then take
turns, so that a busy machine slows both. A step is forward and backward, with no optimizer; peaks
include the parameters and gradients, and FLOPs are those of matmuls outside fused attention.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._functorch.config
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import meshplan
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.plans.solved import devices_in_use

aten = torch.ops.aten
Step = Callable[[], None]
MIB = 2**20
MEMORY_FRACTIONS = (1.0, 0.8, 0.4, 0.0)
KEPT_BY_SELECTIVE = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2": json.loads((Path(__file__).parents[1] / "examples/models/gpt2-tiny.json").read_text()),
    "llama": {
        "model_type": "llama",
        "vocab_size": 4096,
        "hidden_size": 256,
        "intermediate_size": 896,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    },
}


class LanguageModelLoss(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        settings = transformers.AutoConfig.for_model(**config, use_cache=False)
        self.model = transformers.AutoModelForCausalLM.from_config(settings)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss


class Cost(NamedTuple):
    peak_bytes: int
    flops: int


def peers(model: LanguageModelLoss, tokens: Tensor) -> Iterator[tuple[str, nn.Module]]:
    yield "eager", model
    selective = partial(create_selective_checkpoint_contexts, KEPT_BY_SELECTIVE)
    for name, extra in (("every layer", {}), ("selective", {"context_fn": selective})):
        peer = copy.deepcopy(model)
        for block in next(m for m in peer.modules() if isinstance(m, nn.ModuleList)):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **extra)
        yield f"checkpoint: {name}", peer
    for fraction in MEMORY_FRACTIONS:
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=fraction):
            compiled = torch.compile(model, backend="aot_eager_decomp_partition")
            step_of(compiled, tokens)()
            yield f"activation_memory_budget {fraction}", compiled


def step_of(model: nn.Module, tokens: Tensor) -> Step:
    def step() -> None:
        model(tokens).backward()
        model.zero_grad()
        if tokens.is_cuda:
            torch.cuda.synchronize()

    return step


def cost_of(model: nn.Module, tokens: Tensor) -> Cost:
    step = step_of(model, tokens)
    step()
    held = [tokens, *model.parameters(), *model.buffers()]
    return Cost(peak_bytes(step, held), matmul_flops(step, hasattr(model, "_orig_mod")))


def matmul_flops(step: Step, is_compiled: bool) -> int:
    """The counter switches compilation off; the profiler counts selective checkpoints twice."""
    if is_compiled:
        with torch.profiler.profile(with_flops=True) as profiler:
            step()
        return sum(event.flops for event in profiler.events() if event.name.endswith("mm"))
    with FlopCounterMode(display=False) as counter:
        step()
    return sum(n for op, n in counter.get_flop_counts()["Global"].items() if str(op).endswith("mm"))


def median_times_s(steps: list[Step], rounds: int) -> list[float]:
    return [statistics.median(own) for own in times_in_turns_s(steps, rounds)]


def times_in_turns_s(steps: list[Step], rounds: int) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return times


def compare(name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = LanguageModelLoss(CONFIGS[name]).to(options.device).train()
    shape = (options.batch, options.seq)
    tokens = torch.randint(CONFIGS[name]["vocab_size"], shape, device=options.device)
    # The measured peaks leave out what the runtime reserves, so the budget does too.
    devices = devices_in_use(tokens.device, tokens.device.type).model_copy(
        update={"reserve_bytes": 0}
    )
    optimize = partial(
        meshplan.optimize,
        model,
        (tokens,),
        optimizer="none",
        devices=devices,
        time_limit=options.time_limit,
    )
    print(f"\n{name}, {options.batch} x {options.seq}, float32, on {options.device}\n")
    print("| peer | MiB | GFLOP | ms | meshplan MiB | GFLOP | ms | time ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for label, peer in peers(model, tokens):
        cost = cost_of(peer, tokens)
        print_row(label, peer, cost, optimize(memory=cost.peak_bytes), tokens, options.rounds)
    least = optimize(objective="memory")
    print_row("eager; least memory", model, cost_of(model, tokens), least, tokens, options.rounds)


def print_row(
    label: str, peer: nn.Module, cost: Cost, planned: nn.Module, tokens: Tensor, rounds: int
) -> None:
    costs = (cost, cost_of(planned, tokens))
    times_s = median_times_s([step_of(peer, tokens), step_of(planned, tokens)], rounds)
    cells = [
        f"{own.peak_bytes / MIB:.1f} | {own.flops / 1e9:.2f} | {time_s * 1e3:.0f}"
        for own, time_s in zip(costs, times_s, strict=True)
    ]
    print(f"| {label} | {' | '.join(cells)} | {times_s[1] / times_s[0]:.2f} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare with PyTorch's ways to save memory.")
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--time-limit", type=float, default=5, help="Seconds per solve.")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    for name in options.models:
        compare(name, options)


if __name__ == "__main__":
    main()
