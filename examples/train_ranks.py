"""Trains a small Llama on several ranks, under a plan from the service.

meshplan serve &
torchrun --standalone --nproc-per-node 4 examples/train_ranks.py --server http://127.0.0.1:8000
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import meshplan

MIB = 2**20

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--server", help="The service's URL. Default: rank 0 solves by itself.")
parser.add_argument("--mesh", help="Such as 2x2. Default: one axis of all ranks.")
parser.add_argument("--memory", help="Per rank. Default: 12MiB on the CPU, and all of a GPU.")
parser.add_argument("--time-limit", type=float, default=15)
parser.add_argument("--text", type=Path, default=Path(__file__))
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--rows", type=int, default=2, help="Of each rank's batch.")
parser.add_argument("--seq", type=int, default=128)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")


def train(options: argparse.Namespace) -> list[float]:
    shape = tuple(map(int, (options.mesh or str(dist.get_world_size())).split("x")))
    mesh = init_device_mesh(options.device, shape)
    say = print if dist.get_rank() == 0 else lambda text: None

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)

    # Each rank draws its own rows, as a data loader with a DistributedSampler would.
    text = torch.tensor(list(options.text.read_bytes()), device=options.device)
    windows = text.unfold(0, options.seq, 1)
    sampler = torch.Generator().manual_seed(dist.get_rank())

    def next_batch() -> dict[str, torch.Tensor]:
        rows = windows[torch.randint(len(windows), (options.rows,), generator=sampler)]
        return {"input_ids": rows, "labels": rows}

    model = meshplan.optimize(
        model,
        kwargs=next_batch(),
        mesh=mesh,
        inputs="local",
        memory=options.memory or ("12MiB" if options.device == "cpu" else None),
        server=options.server,
        time_limit=options.time_limit,
    )
    summary = model.plan.summary
    say(
        f"budget {summary.memory_budget_bytes / MIB:.1f} MiB per rank, "
        f"predicted peak {summary.peak_bytes / MIB:.1f} MiB"
    )

    # The parameters are DTensors now, so the optimizer comes after.
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for step in range(options.steps):
        loss = model(**next_batch()).loss  # of the whole batch, and the same on every rank
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        say(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    try:
        train(arguments)
    finally:
        dist.destroy_process_group()
