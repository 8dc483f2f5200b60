"""`compile=True` beside `torch.compile` with `activation_memory_budget`, both through Inductor.

    python -m benchmarks.compiled [--models gpt2 llama] [--layers 2] [--device cuda]

The method is that of `benchmarks.peers`: the peer's measured peak is meshplan's budget, and the two
take turns. The time ratio is the median over those pairs of steps, which cancels a machine's slow
spells. The gradient error is the largest of any parameter, relative to the norm of eager's.
"""

import argparse
import statistics

import torch
import torch._functorch.config
import transformers
from torch import Tensor, nn

import meshplan
from benchmarks.peers import CONFIGS, MIB, LanguageModelLoss, Step, step_of, times_in_turns_s
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.profile.machine import profile

DEPTH = {"gpt2": "n_layer", "llama": "num_hidden_layers"}
LEAST_ROUNDS = 10
CLOSE = 0.1


def measured_peak_bytes(model: nn.Module, tokens: Tensor) -> int:
    step = step_of(model, tokens)
    step()
    return peak_bytes(step, [tokens, *model.parameters(), *model.buffers()])


def gradients(model: nn.Module, tokens: Tensor) -> tuple[Tensor, ...]:
    torch.manual_seed(1)
    return torch.autograd.grad(model(tokens), list(model.parameters()))


def race(peer: Step, ours: Step, most_rounds: int) -> tuple[float, float, float]:
    """Both times and their ratio. A close race goes on, as noise could decide a short one."""
    pairs: list[tuple[float, float]] = []
    while True:
        pairs += zip(*times_in_turns_s([peer, ours], LEAST_ROUNDS), strict=True)
        ratio = statistics.median(own_s / peer_s for peer_s, own_s in pairs)
        if len(pairs) >= most_rounds or abs(ratio - 1) > CLOSE:
            peer_s, own_s = map(statistics.median, zip(*pairs, strict=True))
            return peer_s, own_s, ratio


def compare(name: str, devices: meshplan.Devices, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    config = CONFIGS[name] | {DEPTH[name]: options.layers}
    model = LanguageModelLoss(config).to(options.device).train()
    shape = (options.batch, options.seq)
    tokens = torch.randint(config["vocab_size"], shape, device=options.device)
    expected = gradients(model, tokens)
    for fraction in options.fractions:
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=fraction):
            peer = torch.compile(model)
            budget_bytes = measured_peak_bytes(peer, tokens)
        row = f"| {name} | {fraction} | {budget_bytes / MIB:.1f} |"
        try:
            ours = meshplan.optimize(
                model,
                tokens,
                memory=budget_bytes,
                devices=devices,
                optimizer="none",
                time_limit=options.time_limit,
                compile=True,
            )
        except meshplan.NoPlanError:
            print(f"{row} | no plan | | | |", flush=True)
            continue
        own_bytes = measured_peak_bytes(ours, tokens)
        pairs = zip(gradients(ours, tokens), expected, strict=True)
        error = max(float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs)
        peer_s, own_s, ratio = race(step_of(peer, tokens), step_of(ours, tokens), options.rounds)
        cells = f"{peer_s * 1e3:.0f} | {own_bytes / MIB:.1f} | {own_s * 1e3:.0f}"
        print(f"{row} {cells} | {ratio:.2f} | {error:.0e} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare compiled steps with torch.compile.")
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--fractions", nargs="+", type=float, default=[1.0, 0.5, 0.2])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=60, help="The most, in a close race.")
    parser.add_argument("--time-limit", type=float, default=5, help="Seconds per solve.")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    # The measured peaks leave out what the runtime reserves, so the budget does too.
    devices = profile(options.device).devices.model_copy(update={"reserve_bytes": 0})
    print("| model | fraction | MiB | ms | meshplan MiB | ms | time ratio | gradient error |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.models:
        compare(name, devices, options)


if __name__ == "__main__":
    main()
